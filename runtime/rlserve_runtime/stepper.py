"""One step of a policy over buffers that are made and bound once. Agents and groups both act through it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlserve_runtime import inputs
from rlserve_runtime.arrays import Array, all_finite
from rlserve_runtime.errors import Error, InputError
from rlserve_runtime.executor import Executor, Fixed
from rlserve_runtime.inputs import Ids
from rlserve_runtime.manifest import ACTION, MASK, NEXT_STATE, OBSERVATION, STATE
from rlserve_runtime.options import Knobs, Options
from rlserve_runtime.structure import pack, unpack

_PRUNABLE = frozenset({("temperature", 0.0), ("temperature", 1.0), ("epsilon", 0.0)})


def padded(rows: int) -> int:
    """Rounds a batch up by at most 1/16. Each size that runs costs a binding and a memory plan, so few may."""
    step = 1 << max(0, rows.bit_length() - 5)
    return -(-rows // step) * step


class Stepper:
    """Buffers for up to `capacity` rows or, with None, for one agent that has no row axis.

    State has two sides. A step reads one and writes the other, and they swap only once the results are
    seen to be good, so a failed step changes nothing.
    """

    def __init__(self, executor: Executor, options: Options, capacity: int | None) -> None:
        manifest = executor.manifest
        self._executor, self._manifest, self._options = executor, manifest, options
        self._lone = capacity is None
        self.capacity = 1 if capacity is None else padded(capacity)
        self._buffers = {
            name: np.zeros((self.capacity, *kind.shape), kind.dtype)
            for name, kind in executor.types.items()
            if name in options.extras or name not in manifest.extras
        }
        for entry in manifest.observations:
            if entry.start:  # Padding rows run too, and must hold values that the graph can look up.
                self._buffers[OBSERVATION + entry.tensor][...] = np.reshape(entry.start, entry.shape)
        self._discrete = [action for action in manifest.actions if action.sizes]
        self._needs_mask = any(action.masked for action in self._discrete)
        self._side = 0
        self._runs: dict[tuple[Fixed, int], list[Callable[[], None]]] = {}

        usual = [(MASK + action.tensor, 1.0) for action in self._discrete if not action.masked]
        self._usual: Fixed = (*usual, *_prunable(options.knobs))
        self._knobs_are_fixed = len(_prunable(options.knobs)) == len(options.knobs)
        executor.program(self._usual, options.extras)  # So that the first decision is as quick as the rest.
        self._resize(self.capacity)

    @property
    def state(self) -> list[Array]:
        """The state that the next step reads: one `[capacity, ...]` array for each manifest entry."""
        prefix = (STATE, NEXT_STATE)[self._side]
        return [self._buffers[prefix + entry.tensor] for entry in self._manifest.state]

    def step(
        self, obs: Any, mask: Any, knobs: Knobs, noise: Array | None, ids: Ids
    ) -> tuple[Any, Any, dict[str, Array]]:
        """Acts on the first `len(ids)` rows, and returns the action, its log-probability and the extras."""
        if len(ids) != self._rows:
            self._resize(len(ids))
        layout = self._executor.observation_layout
        for position, value in ((0, obs),) if layout == 0 else unpack(layout, obs, "obs"):
            entry, buffer = self._observations[position]
            inputs.write_observation(entry, value, buffer, ids)
        if mask is None and knobs is self._options.knobs and self._knobs_are_fixed and not self._needs_mask:
            fixed = self._usual
        else:
            fixed = self._write_rule(mask, knobs, ids)
        if noise is not None:
            self._noise[...] = noise
        if ids:
            if fixed is not self._fixed:
                self._select(fixed)
            try:
                self._run[self._side]()
            except Exception as error:  # The engines' own errors share no base class but this one.
                raise InputError(f"The policy's graph failed on these observations: {error}", ids) from error

        log_prob = float(self._log_prob) if self._lone else self._log_prob.copy()
        finite = math.isfinite(log_prob) if isinstance(log_prob, float) else all_finite(log_prob)
        for result in self._results[self._side]:
            finite = finite and all_finite(result)
        if not finite:
            raise self._non_finite(ids)
        actions = [buffer.astype(dtype) if buffer.ndim else dtype(buffer) for buffer, dtype in self._actions]
        extras = (
            {name: self._views[name].copy() for name in self._options.extras} if self._options.extras else {}
        )
        self._side ^= 1
        layout = self._executor.action_layout
        return actions[0] if layout == 0 else pack(layout, actions), log_prob, extras

    def _write_rule(self, mask: Any, knobs: Knobs, ids: Ids) -> Fixed:
        """Fills the masks and knobs that vary, and returns those that do not."""
        fixed = []
        for action, given in zip(self._discrete, inputs.masks_by_action(self._discrete, mask), strict=True):
            if given is None:
                fixed.append((MASK + action.tensor, 1.0))
            else:
                inputs.write_mask(action, given, self._views[MASK + action.tensor], ids)
        for name, value in knobs.items():
            self._views[name][...] = value
        result = (*fixed, *_prunable(knobs))
        return self._fixed if result == self._fixed else result

    def _resize(self, rows: int) -> None:
        """Cuts the views through which this many rows are written and read."""
        manifest = self._manifest
        index: Any = (0, ...) if self._lone else slice(rows)
        views = self._views = {name: buffer[index] for name, buffer in self._buffers.items()}
        self._rows = rows
        self._fixed: Fixed | None = None
        self._observations = [(entry, views[OBSERVATION + entry.tensor]) for entry in manifest.observations]
        self._actions = [(views[ACTION + a.tensor], np.dtype(a.dtype).type) for a in manifest.actions]
        self._log_prob = views["log_prob"]
        if manifest.noise:
            self._noise = self._buffers["noise"][:rows]
        results = [views[ACTION + a.tensor] for a in manifest.actions if not a.sizes]
        results += [views[name] for name in self._options.extras]
        self._results = [
            results + [views[written + entry.tensor] for entry in manifest.state]
            for written in (NEXT_STATE, STATE)
        ]

    def _select(self, fixed: Fixed) -> None:
        key = (fixed, padded(self._rows))
        if key not in self._runs:
            self._runs[key] = self._bind(*key)
        self._run, self._fixed = self._runs[key], self._usual if fixed == self._usual else fixed

    def _bind(self, fixed: Fixed, rows: int) -> list[Callable[[], None]]:
        """A call for each side of the state."""
        program = self._executor.program(fixed, self._options.extras)
        arrays = {name: buffer[:rows] for name, buffer in self._buffers.items()}
        # An engine that cannot prune a fixed input still has to be fed it.
        arrays |= {name: np.full_like(arrays[name], value) for name, value in fixed if name in program.inputs}
        if not self._manifest.state:
            return [program.bind(arrays)] * 2
        swapped = dict(arrays)
        for entry in self._manifest.state:
            this, other = STATE + entry.tensor, NEXT_STATE + entry.tensor
            swapped[this], swapped[other] = arrays[other], arrays[this]
        return [program.bind(arrays), program.bind(swapped)]

    def _non_finite(self, ids: Ids) -> Error:
        results = [self._log_prob, *self._results[self._side]]
        good = np.all([np.isfinite(result).reshape(len(ids), -1).all(axis=1) for result in results], axis=0)
        rows = np.flatnonzero(~good)
        reach = {
            entry.name: np.abs(buffer.reshape(len(ids), -1)[rows[0]]).max()
            for entry, buffer in self._observations
        }
        largest = max(reach, key=lambda name: reach[name])
        return InputError(
            f"The policy computed NaN or infinity in {inputs.name_rows(rows, ids)}, where observation "
            f"{largest!r} reaches {reach[largest]:.3g}. Check the observations' units and the temperature.",
            [ids[row] for row in rows],
        )


def _prunable(knobs: Knobs) -> list[tuple[str, float]]:
    return [
        (name, value) for name, value in knobs.items() if type(value) is float and (name, value) in _PRUNABLE
    ]
