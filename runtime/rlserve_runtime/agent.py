"""One agent: a stream of noise and a recurrent state, acting one observation at a time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rlserve_runtime import handover, snapshot
from rlserve_runtime.decision import Decision
from rlserve_runtime.errors import InputError
from rlserve_runtime.executor import Executor
from rlserve_runtime.handover import StateChoice
from rlserve_runtime.native.stepper import NativeStepper
from rlserve_runtime.noise import AgentId, Lookahead, agent_keys, number_of
from rlserve_runtime.options import Options, grant, override
from rlserve_runtime.snapshot import Header, Snapshot, new_records
from rlserve_runtime.stepper import Stepper, make_stepper

if TYPE_CHECKING:
    from rlserve_runtime.compatibility.report import Report
    from rlserve_runtime.policy import Policy

_ROW = slice(1)


class Agent:
    """Made by `Policy.agent` or `Policy.restore`. It belongs to one thread at a time."""

    def __init__(
        self, executor: Executor, options: Options, stepper: Stepper | NativeStepper, seed: int, id: AgentId, t: int
    ) -> None:
        manifest = executor.manifest
        self._executor, self._policy_id, self._options, self._stepper = executor, manifest.id, options, stepper
        self._seed, self._id, self._ids, self._number, self._t = seed, id, (id,), number_of(id), t
        self._bare_call = stepper.bare_call(options.knobs) if isinstance(stepper, NativeStepper) else None
        if not isinstance(stepper, NativeStepper):
            self._ahead = Lookahead(agent_keys(seed, self._ids), np.array([t], np.int64), manifest.noise)

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def id(self) -> AgentId:
        return self._id

    @property
    def t(self) -> int:
        """The number of the next decision. An episode's reset does not rewind it."""
        return self._t

    def act(
        self, obs: Any, mask: Any = None, *, temperature: float | None = None, epsilon: float | None = None
    ) -> Decision:
        """Decides on one observation, and advances the state and the noise. A failed call changes neither.

        Args:
            obs: Raw, in the environment's structure, with no batch axis.
            mask: True where a discrete choice is allowed: one array, or a dict by action name.
            temperature, epsilon: For this call only.

        Raises:
            InputError: An argument is wrong, or the policy computed NaN or infinity from it.
        """
        t, call = self._t, self._bare_call
        if call is not None and mask is None and temperature is None and epsilon is None:
            decision = call(self._seed, self._id, self._number, t, obs)
            if decision is not None:
                self._t = t + 1
                return decision
        knobs, stepper = self._options.knobs, self._stepper
        if temperature is not None or epsilon is not None:
            knobs = override(knobs, temperature, epsilon, None)
        if isinstance(stepper, NativeStepper):
            decision = stepper.decide_one(obs, mask, knobs, self._seed, self._id, self._number, t)
        else:
            ahead = self._ahead
            if ahead.index == ahead.steps:
                ahead.refill()
            action, log_prob, extras = stepper.step(obs, mask, knobs, self._ids, ahead)
            ahead.index += 1
            decision = Decision(action, log_prob, extras, self._policy_id, self._seed, self._id, t)
        self._t = t + 1
        return decision

    def reset(self) -> None:
        """Starts a new episode: the recurrent state goes back to zeros."""
        self._stepper.clear_state(_ROW)

    def snapshot(self) -> bytes:
        """All that `Policy.restore` or `Group.add` needs to go on as this agent would."""
        return snapshot.encode(self._snapshot())

    def swap(self, new: "Policy", *, state: StateChoice = None, waivers: Mapping[str, str] | None = None) -> "Report":
        """Goes on under another policy, with the same seed, id, `t` and options. A refusal changes nothing.

        Args:
            state: "reset" or "keep". A recurrent agent in mid-episode must say which.
            waivers: A reason for each rule, by id, whose findings are accepted.

        Returns:
            The differences between the two policies, none of them breaking.

        Raises:
            IncompatibleModelError: The new policy does not fit, or `state` is needed.
        """
        executor, report = handover.checked_successor(self._executor, new, self._options.extras, waivers)
        vars(self).update(vars(restore_agent(executor, self._snapshot(), state)))
        return report

    def __copy__(self, memo: object = None) -> "Agent":
        """A copy goes on by itself, with the same noise. A shallow one would share this one's buffers."""
        return restore_agent(self._executor, self._snapshot(), None)

    __deepcopy__ = __copy__

    def __reduce__(self) -> Any:
        raise InputError("An agent cannot be pickled. Store snapshot(), and give it to policy.restore().")

    def __repr__(self) -> str:
        return f"<rlserve.Agent id={self.id!r} seed={self._seed} t={self._t} policy={self._policy_id}>"

    def _snapshot(self) -> Snapshot:
        shapes, wishes = self._executor.manifest.state_shapes, self._options.wishes
        header = Header(
            kind="agent", policy_id=self._policy_id, seed=self._seed, wishes=wishes, state=shapes, ids=self._ids
        )
        records = new_records(1, self._seed, self._t, wishes)
        return Snapshot(header, records, dict(zip(shapes, self._stepper.read_state(_ROW), strict=True)))


def restore_agent(executor: Executor, saved: Snapshot, choice: StateChoice) -> Agent:
    carried = handover.carried_state(saved, executor.manifest, choice)
    options = grant(executor, saved.header.wishes)
    stepper = make_stepper(executor, options, None)
    stepper.write_state(_ROW, carried)
    return Agent(executor, options, stepper, saved.header.seed, saved.header.ids[0], int(saved.records["t"][0]))
