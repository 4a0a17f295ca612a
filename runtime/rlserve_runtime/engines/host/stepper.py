"""The stepper whose arrays are in host memory. They are allocated and bound once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlserve_runtime.engines import Programs, inputs
from rlserve_runtime.engines.decision import Decision, Results, action_reader, unknown_log_prob
from rlserve_runtime.engines.host.buffers import Buffers
from rlserve_runtime.engines.host.noise_blocks import NoiseBlocks
from rlserve_runtime.engines.host.state import HostState
from rlserve_runtime.engines.inputs import Ids
from rlserve_runtime.engines.members import Members
from rlserve_runtime.engines.options import ResolvedOptions, Sampling, Specialization
from rlserve_runtime.engines.signature import FROM_QUEUE
from rlserve_runtime.errors import DeviceError
from rlserve_runtime.format.manifest import ACTION, NEXT_STATE, OBSERVATION, STATE
from rlserve_runtime.format.nesting import pack, unpack
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.support.arrays import Array

_FLOAT32 = np.dtype(np.float32)

_Noise = tuple[Array, int]
"""A block of noise, and which of its steps to take."""


def padded(rows: int) -> int:
    """Rounds a batch size up by at most 1/32.

    This limits the sizes, each of which needs a binding and a memory plan.
    """
    step = 1 << max(0, rows.bit_length() - 6)
    return -(-rows // step) * step


class HostStepper(HostState):
    """Acts through the programs of any engine.

    State has two buffers (sides). A step reads one and writes the other. They swap only after the results
    pass their checks, so a failed step changes nothing.
    """

    def __init__(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> None:
        super().__init__(programs, options, capacity)
        self._extras = options.extras
        self._scratch: HostStepper | None = None  # For subsets, whose state is gathered and scattered.
        self.capacity = 1 if capacity is None else padded(capacity)
        self._buffers = Buffers(programs, options.extras, self.capacity)
        arrays, entries = self._buffers.arrays, self._manifest.state
        self._states = [[arrays[prefix + entry.tensor] for entry in entries] for prefix in (STATE, NEXT_STATE)]
        self._side = 0
        self._blocks = NoiseBlocks(self._manifest.noise)
        self._noise_buffers: dict[str, Array] = {}
        self._discrete = self._manifest.discrete_actions
        self._runs: dict[tuple[Specialization, int], list[Callable[[], None]]] = {}
        self._resize(self.capacity)

        # The usual call has no mask and the options' sampling settings. It takes a fast path if those are all fixed.
        self._usual = self._signature.usual(options)
        all_fixed = len(self._usual) == len(self._discrete) + len(options.sampling)
        self._usual_sampling = options.sampling if all_fixed else None
        for each in self._signature.implied(options):  # Made now, so that no first decision stalls.
            programs.program(each, options.extras)
        self._has_queue = self._signature.queue is not None
        if self._has_queue:
            programs.program(FROM_QUEUE, options.extras)

    @property
    def state(self) -> list[Array]:
        return self._states[self._side]

    def act_one(self, obs: Any, mask: Any, sampling: Sampling, seed: int, id: AgentId, number: int, t: int) -> Decision:
        index = self._blocks.for_agent(seed, number, t)
        action, log_prob, extras = self._step(obs, mask, sampling, (id,), (self._blocks.block, index))
        return Decision(action, log_prob, extras, self._signature.origin, seed, id, t)

    def act_many(
        self,
        obs: Any,
        mask: Any,
        sampling: Sampling,
        members: Members,
        ids: Ids,
        rows: Array | None,
        reset: Any,
        on_device: bool,
    ) -> Decision:
        index = self._blocks.for_members(members, rows)
        action, log_prob, extras = self._step_rows(obs, mask, sampling, ids, (self._blocks.block, index), rows, reset)
        seeds, t = members.advance(rows)
        return Decision(action, log_prob, extras, self._signature.origin, seeds, ids, t)

    def _step(self, obs: Any, mask: Any, sampling: Sampling, ids: Ids, noise: _Noise) -> Results:
        """Acts on the first `len(ids)` rows."""
        if len(ids) != self._rows:
            self._resize(len(ids))
        layout = self._signature.observation_layout
        for position, value in ((0, obs),) if layout == 0 else unpack(layout, obs, "obs"):
            entry, buffer, shape = self._observations[position]
            if type(value) is np.ndarray and value.dtype is _FLOAT32 and value.shape == shape:
                buffer[...] = value  # NaN is checked below, in one pass with the results.
            else:
                inputs.write_observation(entry, value, buffer, ids)
        fixed = (
            self._usual if mask is None and sampling is self._usual_sampling else self._write_rule(mask, sampling, ids)
        )
        if self._has_queue and self._all_queued(slice(self._rows)):
            fixed = FROM_QUEUE
        if fixed is not self._fixed:
            self._select(fixed)
        block, index = noise
        if block is not self._block:
            self._take_block(block)
        for buffer, steps in self._noise:
            buffer[...] = steps[index]

        side = self._side
        try:
            self._run[side]()
        except DeviceError:
            raise
        except Exception as error:  # The engines' own errors share no base class but this one.
            self._check_observations(ids)
            raise inputs.failed_graph(error, ids) from error
        if not self._all_finite[side]():
            self._check_observations(ids)
            self._check_results(ids)

        actions = [read() for read in self._actions]
        log_prob = self._log_prob.item() if self._unbatched else self._log_prob.copy()
        if not self._has_log_prob:
            log_prob = unknown_log_prob(log_prob)
        extras = {name: self._views[name].copy() for name in self._extras} if self._extras else {}
        self._side = side ^ 1
        layout = self._signature.action_layout
        return actions[0] if layout == 0 else pack(layout, actions), log_prob, extras

    def _step_rows(
        self, obs: Any, mask: Any, sampling: Sampling, ids: Ids, noise: _Noise, rows: Array | None, reset: Any
    ) -> Results:
        resets = None if reset is None else inputs.checked_resets(reset, ids)
        if rows is not None:
            return self._step_gathered(obs, mask, sampling, ids, noise, rows, resets)
        if resets is None or not resets.size:
            return self._step(obs, mask, sampling, ids, noise)
        before = [(state, state[resets]) for state in self.state]
        try:
            self.clear_state(resets)
            return self._step(obs, mask, sampling, ids, noise)
        except BaseException:
            for state, values in before:
                state[resets] = values
            raise

    def _step_gathered(
        self, obs: Any, mask: Any, sampling: Sampling, ids: Ids, noise: _Noise, rows: Array, resets: Array | None
    ) -> Results:
        scratch = self._scratch = self._scratch or HostStepper(self._programs, self._options, self.capacity)
        for state, gathered in zip(self.state, scratch.state, strict=True):
            state.take(rows, axis=0, out=gathered[: len(rows)], mode="clip")  # "raise" would copy twice.
        if resets is not None:
            scratch.clear_state(resets)
        results = scratch._step(obs, mask, sampling, ids, noise)
        for state, advanced in zip(self.state, scratch.state, strict=True):
            state[rows] = advanced[: len(rows)]
        return results

    def _write_rule(self, mask: Any, sampling: Sampling, ids: Ids) -> Specialization:
        """Writes the masks and sampling settings to their buffers, and returns the inputs that are fixed."""
        masks = inputs.masks_by_action(self._discrete, mask)
        for name, value in zip(self._signature.masks, masks, strict=True):
            if value is not None:
                self._signature.write(name, value, self._views[name], ids)
        for name, value in sampling.items():
            self._views[name][...] = value
        result = self._signature.specialization(masks, sampling)
        return self._fixed if result == self._fixed else result

    def _resize(self, rows: int) -> None:
        """Creates the views through which this many rows are written and read."""
        manifest, buffers = self._manifest, self._buffers
        index: Any = (0, ...) if self._unbatched else slice(rows)
        views = self._views = {name: array[index] for name, array in buffers.arrays.items()}
        self._rows = rows
        self._fixed: Specialization | None = None
        self._observations = []
        for entry in manifest.observations:
            view = views[OBSERVATION + entry.tensor]
            self._observations.append((entry, view, view.shape if view.dtype is _FLOAT32 else None))
        self._actions = [action_reader(action, views[ACTION + action.tensor]) for action in manifest.actions]
        self._log_prob, self._has_log_prob = views["log_prob"], self._manifest.has_log_prob
        self._all_finite = [buffers.all_finite_test(side, rows) for side in (0, 1)]

    def _select(self, fixed: Specialization) -> None:
        self._program = self._programs.program(fixed, self._extras)
        key = (fixed, padded(self._rows))
        if key not in self._runs:
            self._runs[key] = self._bind(*key)
        self._run, self._fixed = self._runs[key], fixed
        self._block: Array | None = None

    def _take_block(self, block: Array) -> None:
        steps, rows, columns = block.shape
        made = self._program.noise_inputs(block.reshape(steps * rows, columns)) if block.size else {}
        self._noise = [
            (self._noise_buffers[name][:rows], values.reshape(steps, rows, *values.shape[1:]))
            for name, values in made.items()
        ]
        self._block = block

    def _bind(self, fixed: Specialization, rows: int) -> list[Callable[[], None]]:
        """Returns one bound call for each side of the state."""
        if not rows:
            return [lambda: None] * 2
        program = self._program
        for name, row in program.noise_inputs(np.full((1, self._manifest.noise), 0.5, np.float32)).items():
            if name not in self._noise_buffers:
                self._noise_buffers[name] = row.repeat(self.capacity, axis=0)
        arrays = {name: array[:rows] for name, array in (self._buffers.arrays | self._noise_buffers).items()}
        # An engine that cannot prune a fixed input still has to be fed it. A state already holds its value.
        fed = (each for each in fixed if each[0] in program.inputs and not each[0].startswith(STATE))
        arrays |= {name: np.full_like(arrays[name], value) for name, value in fed}
        if not self._manifest.state:
            return [program.bind(arrays)] * 2
        swapped = dict(arrays)
        for entry in self._manifest.state:
            this, other = STATE + entry.tensor, NEXT_STATE + entry.tensor
            swapped[this], swapped[other] = arrays[other], arrays[this]
        return [program.bind(arrays), program.bind(swapped)]

    def _check_observations(self, ids: Ids) -> None:
        for entry, buffer, _ in self._observations:
            inputs.write_observation(entry, buffer, buffer, ids)

    def _check_results(self, ids: Ids) -> None:
        """Raises if an acting row is not finite. Spare rows are cleared, as they may have failed the quick test."""
        bad = np.zeros(len(ids), np.bool_)
        for name in self._buffers.checked[self._side]:
            array = self._buffers.arrays[name]
            array[len(ids) :] = 0
            bad |= ~np.isfinite(array[: len(ids)]).all(axis=tuple(range(1, array.ndim)))
        if bad.any():
            raise self._signature.non_finite(bad, self._views, [x[: len(ids)] for x in self.state], ids)
