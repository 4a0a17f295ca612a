"""The stepper of the native engine, whose `act` is one C call."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from rlserve_runtime.engines import Programs, inputs
from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.engines.failures import explain
from rlserve_runtime.engines.host.state import HostState
from rlserve_runtime.engines.inputs import Ids
from rlserve_runtime.engines.members import Members, keys_of
from rlserve_runtime.engines.native._core import Act
from rlserve_runtime.engines.native.program import NativeProgram
from rlserve_runtime.engines.options import ResolvedOptions, Sampling, Specialization
from rlserve_runtime.engines.signature import FROM_QUEUE
from rlserve_runtime.format.manifest import STATE
from rlserve_runtime.format.nesting import unpack
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.support.arrays import Array


class NativeStepper(HostState):
    """The C call takes plain arrays as they are, makes the noise, and builds the Decision.

    If it returns None, inputs.py converts the arguments or raises an error, and the call is made again.
    """

    def __init__(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> None:
        super().__init__(programs, options, capacity)
        self.capacity = 1 if capacity is None else capacity
        self._states = {
            STATE + entry.tensor: np.zeros((2, self.capacity, *entry.shape), np.float32)
            for entry in self._manifest.state
        }
        self._state = [sides[0] for sides in self._states.values()]
        self._discrete = self._manifest.discrete_actions
        self._acts: dict[Specialization, Act] = {}
        self._rules: dict[bool, tuple[Specialization, Act, list[Any]]] = {}

        signature = self._signature
        fixed = signature.usual(options)
        self._usual = self._act(fixed)
        for each in signature.implied(options):  # Made now, so that no first decision stalls.
            self._program(each)
        all_fixed = len(fixed) == len(signature.masks) + len(options.sampling)
        self._from_queue = None if signature.queue is None else self._act(FROM_QUEUE)
        self._takes_obs_alone = signature.observation_layout == 0 and all_fixed and not self._from_queue

    @property
    def state(self) -> list[Array]:
        return self._state

    def fast_act(self, sampling: Sampling) -> Callable[..., Decision | None] | None:
        return self._usual.one if self._takes_obs_alone and sampling == self._options.sampling else None

    def act_one(self, obs: Any, mask: Any, sampling: Sampling, seed: int, id: AgentId, number: int, t: int) -> Decision:
        fixed, act, arguments = self._arguments(obs, mask, sampling)
        if self._from_queue and self._all_queued(slice(1)):
            fixed, act = FROM_QUEUE, self._from_queue
        if decision := act.one(seed, id, number, t, *arguments):
            return decision
        given = self._converted(obs, mask, (id,))
        if decision := act.one(seed, id, number, t, *self._listed({k: x[0, ...] for k, x in given.items()}, sampling)):
            return decision
        keys, program = keys_of(np.array([seed]), [id]), self._program(fixed)
        raise explain(
            self._programs, program, {**given, **sampling}, self.state, None, keys, np.array([t], np.int64), (id,)
        )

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
        """Increments `members.t` directly, so `members.steps` stays at 0."""
        seeds, keys, t = members.seeds, members.keys, members.t
        if self._takes_obs_alone and mask is None and sampling is self._options.sampling:
            decision = self._usual.many(seeds, keys, t, ids, rows, reset, obs)
            if decision is not None:
                return decision
        fixed, act, arguments = self._arguments(obs, mask, sampling)
        if self._from_queue and self._all_queued(slice(len(ids)) if rows is None else rows):
            is_reset = reset is not None and inputs.checked_resets(reset, ids).size
            fixed, act = (fixed, act) if is_reset else (FROM_QUEUE, self._from_queue)
        if decision := act.many(seeds, keys, t, ids, rows, reset, *arguments):
            return decision
        resets = np.zeros(len(ids), np.bool_)
        if reset is not None:
            resets[inputs.checked_resets(reset, ids)] = True
        given, rows = self._converted(obs, mask, ids), None if rows is None else rows.astype(np.int64)
        if decision := act.many(seeds, keys, t, ids, rows, resets, *self._listed(given, sampling)):
            return decision
        acting = slice(len(ids)) if rows is None else rows
        program, states = self._program(fixed), self.read_state(acting)
        raise explain(self._programs, program, {**given, **sampling}, states, resets, keys[acting], t[acting], ids)

    def _arguments(self, obs: Any, mask: Any, sampling: Sampling) -> tuple[Specialization, Act, list[Any]]:
        """Returns the variant for this kind of call, and its arguments: observations, masks and sampling settings."""
        layout = self._signature.observation_layout
        arguments = [obs]
        if layout != 0:
            arguments *= len(self._manifest.observations)
            for position, value in unpack(layout, obs, "obs"):
                arguments[position] = value
        if sampling is not self._options.sampling or not (mask is None or type(mask) is np.ndarray):
            fixed, act, rest = self._rule(mask, sampling)
            return fixed, act, arguments + rest
        if (mask is None) not in self._rules:
            self._rules[mask is None] = self._rule(None if mask is None else True, sampling)
        fixed, act, rest = self._rules[mask is None]
        return fixed, act, arguments + rest if mask is None else [*arguments, mask, *rest[1:]]

    def _rule(self, mask: Any, sampling: Sampling) -> tuple[Specialization, Act, list[Any]]:
        masks = inputs.masks_by_action(self._discrete, mask)
        fixed = self._signature.specialization(masks, sampling)
        return fixed, self._act(fixed), [*masks, *sampling.values()]

    def _converted(self, obs: Any, mask: Any, ids: Ids) -> dict[str, Array]:
        return self._signature.converted(self._signature.by_tensor(obs, mask), ids, self._unbatched)

    def _listed(self, given: Mapping[str, Array], sampling: Sampling) -> list[Any]:
        return [*map(given.get, (*self._signature.observations, *self._signature.masks)), *sampling.values()]

    def _act(self, fixed: Specialization) -> Act:
        if fixed not in self._acts:
            self._acts[fixed] = self._program(fixed).act(self._manifest, self._states, self.capacity, self._unbatched)
        return self._acts[fixed]

    def _program(self, fixed: Specialization) -> NativeProgram:
        return cast(NativeProgram, self._programs.program(fixed, self._options.extras))
