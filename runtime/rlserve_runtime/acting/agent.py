"""One agent: a stream of noise and a recurrent state, acting one observation at a time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rlserve_runtime.acting import swap
from rlserve_runtime.acting.swap import StateChoice
from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.engines.host.noise_blocks import Lookahead
from rlserve_runtime.engines.native.stepper import NativeStepper
from rlserve_runtime.engines.options import ResolvedOptions, override, resolve
from rlserve_runtime.engines.select import make_stepper
from rlserve_runtime.engines.stepper import Stepper
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import snapshot
from rlserve_runtime.format.noise import AgentId, agent_keys, number_of
from rlserve_runtime.format.snapshot import Header, Snapshot, new_records

if TYPE_CHECKING:
    from rlserve_runtime.acting.policy import Policy
    from rlserve_runtime.compatibility.report import Report

_ROW = slice(1)


class Agent:
    """Made by `Policy.agent` or `Policy.restore`. It belongs to one thread at a time."""

    def __init__(
        self,
        verified: VerifiedPolicy,
        options: ResolvedOptions,
        stepper: Stepper | NativeStepper,
        seed: int,
        id: AgentId,
        t: int,
    ) -> None:
        manifest = verified.manifest
        self._verified, self._policy_id, self._options, self._stepper = verified, manifest.id, options, stepper
        self._seed, self._id, self._ids, self._number, self._t = seed, id, (id,), number_of(id), t
        self._fast_act = stepper.fast_act(options.knobs) if isinstance(stepper, NativeStepper) else None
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
        t, call = self._t, self._fast_act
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
        verified, report = swap.checked_successor(self._verified, new, self._options.extras, waivers)
        vars(self).update(vars(restore_agent(verified, self._snapshot(), state)))
        return report

    def __copy__(self, memo: object = None) -> "Agent":
        """A copy goes on by itself, with the same noise. A shallow one would share this one's buffers."""
        return restore_agent(self._verified, self._snapshot(), None)

    __deepcopy__ = __copy__

    def __reduce__(self) -> Any:
        raise InputError("An agent cannot be pickled. Store snapshot(), and give it to policy.restore().")

    def __repr__(self) -> str:
        return f"<rlserve.Agent id={self.id!r} seed={self._seed} t={self._t} policy={self._policy_id}>"

    def _snapshot(self) -> Snapshot:
        shapes, wishes = self._verified.manifest.state_shapes, self._options.wishes
        header = Header(
            kind="agent", policy_id=self._policy_id, seed=self._seed, wishes=wishes, state=shapes, ids=self._ids
        )
        records = new_records(1, self._seed, self._t, wishes)
        return Snapshot(header, records, dict(zip(shapes, self._stepper.read_state(_ROW), strict=True)))


def restore_agent(verified: VerifiedPolicy, saved: Snapshot, choice: StateChoice) -> Agent:
    carried = swap.carried_state(saved, verified.manifest, choice)
    options = resolve(verified, saved.header.wishes)
    stepper = make_stepper(verified, options, None)
    stepper.write_state(_ROW, carried)
    return Agent(verified, options, stepper, saved.header.seed, saved.header.ids[0], int(saved.records["t"][0]))
