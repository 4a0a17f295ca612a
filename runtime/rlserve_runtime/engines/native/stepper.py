"""The stepper of the native engine, whose `act` is one C call."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from rlserve_runtime.engines import inputs
from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.engines.host.state import HostState
from rlserve_runtime.engines.inputs import Ids
from rlserve_runtime.engines.options import Knobs, ResolvedOptions, prunable, usual_fixed
from rlserve_runtime.engines.verified import Specialization, VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import noise
from rlserve_runtime.format.manifest import MASK, OBSERVATION, STATE
from rlserve_runtime.format.nesting import unpack
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.support.arrays import Array

if TYPE_CHECKING:
    from rlserve_runtime.engines.native._core import Act
    from rlserve_runtime.engines.native.engine import NativeProgram

_Check = tuple[str, Callable[[Any, Array, Ids], None]]
"""The tensor of an observation or mask, and what fills it."""


class NativeStepper(HostState):
    """Holds state as a `Stepper` does, but makes its own noise and the whole Decision.

    The C call takes plain arrays as they are. If it declines, the arguments go through inputs.py, which
    converts them or says what is wrong, and the call is made again.
    """

    def __init__(self, verified: VerifiedPolicy, options: ResolvedOptions, capacity: int | None) -> None:
        super().__init__(verified, options, capacity)
        self.capacity = 1 if capacity is None else capacity
        self._states = {
            STATE + entry.tensor: np.zeros((2, self.capacity, *entry.shape), np.float32)
            for entry in self._manifest.state
        }
        self._state = [sides[0] for sides in self._states.values()]
        self._discrete = self._manifest.discrete_actions
        self._checks: list[_Check] = []  # Not a cached_property, whose lock a forked child could find taken.
        self._acts: dict[Specialization, Act] = {}
        self._rules: dict[bool, tuple[Specialization, Act, list[Any]]] = {}

        fixed = usual_fixed(verified, options)
        self._usual = self._act(fixed)  # Made now, so that the first decision is as quick as the rest.
        self._is_bare = verified.observation_layout == 0 and len(fixed) == len(self._discrete) + len(options.knobs)

    @property
    def state(self) -> list[Array]:
        return self._state

    def fast_act(self, knobs: Knobs) -> Callable[..., Decision | None] | None:
        """`Act.one`, if with these knobs and no mask its only argument is the observation."""
        return self._usual.one if self._is_bare and knobs == self._options.knobs else None

    def decide_one(self, obs: Any, mask: Any, knobs: Knobs, seed: int, id: AgentId, number: int, t: int) -> Decision:
        """`number` is the one that stands for `id` in the noise."""
        fixed, act, arguments = self._arguments(obs, mask, knobs)
        decision = act.one(seed, id, number, t, *arguments)
        if decision is None:
            arguments = self._converted(arguments, (id,))
            decision = act.one(seed, id, number, t, *arguments)
        if decision is None:
            keys = noise.agent_keys(seed, [id])
            raise self._failure(fixed, arguments, (id,), keys, np.array([t], np.int64), slice(1), None)
        return decision

    def decide_many(
        self, obs: Any, mask: Any, knobs: Knobs, members: tuple[Array, ...], ids: Ids, rows: Array | None, reset: Any
    ) -> Decision:
        """Acts on `rows`, or on all. `members` is every agent's seed, key and `t`, which it advances."""
        seeds, keys, t = members
        if self._is_bare and mask is None and knobs is self._options.knobs:
            decision = self._usual.many(seeds, keys, t, ids, rows, reset, obs)
            if decision is not None:
                return decision
        fixed, act, arguments = self._arguments(obs, mask, knobs)
        decision = act.many(seeds, keys, t, ids, rows, reset, *arguments)
        if decision is None:
            flags = np.zeros(len(ids), np.bool_)
            if reset is not None:
                flags[inputs.checked_resets(reset, ids)] = True
            arguments = self._converted(arguments, ids)
            rows = None if rows is None else rows.astype(np.int64)
            decision = act.many(seeds, keys, t, ids, rows, flags, *arguments)
            if decision is None:
                acting = slice(len(ids)) if rows is None else rows
                raise self._failure(fixed, arguments, ids, keys[acting].view(np.uint64), t[acting], acting, flags)
        return decision

    def _arguments(self, obs: Any, mask: Any, knobs: Knobs) -> tuple[Specialization, "Act", list[Any]]:
        """The program for this kind of call, and its arguments: observations, masks and knobs."""
        layout = self._verified.observation_layout
        arguments = [obs]
        if layout != 0:
            arguments *= len(self._manifest.observations)
            for position, value in unpack(layout, obs, "obs"):
                arguments[position] = value
        if knobs is not self._options.knobs or not (mask is None or type(mask) is np.ndarray):
            fixed, act, rest = self._rule(mask, knobs)
            return fixed, act, arguments + rest
        if (mask is None) not in self._rules:
            self._rules[mask is None] = self._rule(None if mask is None else True, knobs)
        fixed, act, rest = self._rules[mask is None]
        return fixed, act, arguments + rest if mask is None else [*arguments, mask, *rest[1:]]

    def _rule(self, mask: Any, knobs: Knobs) -> tuple[Specialization, "Act", list[Any]]:
        masks = inputs.masks_by_action(self._discrete, mask)
        absent = [action for action, given in zip(self._discrete, masks, strict=True) if given is None]
        fixed = (*[(MASK + action.tensor, 1.0) for action in absent], *prunable(knobs))
        return fixed, self._act(fixed), [*masks, *knobs.values()]

    def _act(self, fixed: Specialization) -> "Act":
        if fixed not in self._acts:
            self._acts[fixed] = self._program(fixed).tied(self._manifest, self._states, self.capacity, self._unbatched)
        return self._acts[fixed]

    def _program(self, fixed: Specialization) -> "NativeProgram":
        return cast("NativeProgram", self._verified.program(fixed, self._options.extras))

    def _make_checks(self) -> list[_Check]:
        observations = self._manifest.observations
        return [
            *(
                (OBSERVATION + entry.tensor, functools.partial(inputs.write_observation, entry))
                for entry in observations
            ),
            *((MASK + action.tensor, functools.partial(inputs.write_mask, action)) for action in self._discrete),
        ]

    def _converted(self, arguments: list[Any], ids: Ids) -> list[Any]:
        converted, self._checks = list(arguments), self._checks or self._make_checks()
        for position, (name, write) in enumerate(self._checks):
            if name.startswith(OBSERVATION) or arguments[position] is not None:
                kind = self._verified.types[name]
                converted[position] = np.empty(kind.shape if self._unbatched else (len(ids), *kind.shape), kind.dtype)
                write(arguments[position], converted[position], ids)
        return converted

    def _failure(
        self,
        fixed: Specialization,
        arguments: list[Any],
        ids: Ids,
        keys: Array,
        t: Array,
        rows: Array | slice,
        reset: Any,
    ) -> InputError:
        """Sound arguments raised an alarm. Running the step again, with its results kept, shows in which rows."""
        program, types = self._program(fixed), self._verified.types
        arrays = {name: np.zeros((len(ids), *kind.shape), kind.dtype) for name, kind in types.items()}
        for name, value in zip([*dict(self._checks), *self._options.knobs], arguments, strict=True):
            arrays[name][...] = 1 if value is None else value
        for name, state in zip(self._states, self.read_state(rows), strict=True):
            arrays[name][...] = state
            if reset is not None:
                arrays[name][reset] = 0
        try:
            program.bind(arrays | {"noise": noise.uniforms(keys, t, self._manifest.noise)})()
        except IndexError as error:
            return inputs.failed_graph(error, ids)
        finite = [np.isfinite(arrays[name]).reshape(len(ids), -1).all(axis=1) for name in program.outputs]
        observations = {entry.name: arrays[OBSERVATION + entry.tensor] for entry in self._manifest.observations}
        return inputs.unsound_results(~np.all(finite, axis=0), observations, ids)
