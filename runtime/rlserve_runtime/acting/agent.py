"""An agent acts on one observation at a time, with its own noise stream and recurrent state."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rlserve_runtime.acting import unseeded
from rlserve_runtime.acting.log import DecisionLog
from rlserve_runtime.acting.swap import StateChoice, Successor, carried_state, checked_successor, clears_state
from rlserve_runtime.engines import Stepper
from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.engines.options import ResolvedOptions, Sampling, override, resolve
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import snapshot
from rlserve_runtime.format.noise import AgentId, number_of
from rlserve_runtime.format.snapshot import Header, Snapshot

if TYPE_CHECKING:
    from rlserve_runtime.compatibility.report import Report

_ROW = slice(1)
_SHARED = "Another thread is using this agent. Give each thread its own, or use a group or policy.decide()."


class Agent:
    """One agent, made by `Policy.agent` or `Policy.restore`. Calls from two threads at once raise InputError."""

    def __init__(
        self,
        verified: VerifiedPolicy,
        options: ResolvedOptions,
        stepper: Stepper,
        seed: int,
        id: AgentId,
        t: int,
        log: DecisionLog | None,
    ) -> None:
        self._seed, self._id, self._number, self._t = seed, id, number_of(id), t
        self._log, self._was_reset = log, False  # True if the next log line must record a reset.
        self._is_busy = False
        self._use(verified, options, stepper)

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
            obs: The raw observation, in the environment's structure, with no batch axis. A discrete value may be its
                label, and an array of one value may be a bare number.
            mask: True where a discrete choice is allowed: one array, or a dict by action name.
            temperature, epsilon: For this call only.

        Raises:
            InputError: An argument is wrong, or the policy computed NaN or infinity from it.
        """
        # This is `_alone`, inlined for speed. A lock would make a small step 20% slower.
        was_busy, self._is_busy = self._is_busy, True
        if was_busy:
            raise InputError(_SHARED)
        try:
            t, call = self._t, self._fast_act
            if call is not None and mask is None and temperature is None and epsilon is None:
                decision = call(self._seed, self._id, self._number, t, obs)
                if decision is not None:
                    self._t = t + 1
                    return decision
            sampling = self._options.sampling
            if temperature is not None or epsilon is not None:
                sampling = override(sampling, temperature, epsilon, None)
            if self._log is None:
                decision = self._stepper.act_one(obs, mask, sampling, self._seed, self._id, self._number, t)
            else:
                decision = self._act_and_log(self._log, obs, mask, sampling)
            self._t = t + 1
            return decision
        finally:
            self._is_busy = False

    def reset(self) -> None:
        """Starts a new episode: the recurrent state goes back to zeros."""
        with self._alone():
            self._stepper.clear_state(_ROW)
            self._was_reset = True

    def snapshot(self) -> bytes:
        """Returns bytes from which `Policy.restore` or `Group.add` can continue this agent exactly."""
        with self._alone():
            return snapshot.encode(self._snapshot())

    def swap(self, new: Successor, *, state: StateChoice = None, waivers: Mapping[str, str] | None = None) -> "Report":
        """Switches to another policy, and keeps the seed, id, `t` and options. A refused swap changes nothing.

        Args:
            state: "reset" or "keep". It is required for a recurrent agent in the middle of an episode.
            waivers: Maps a rule id to the reason why that rule's findings are accepted.

        Returns:
            The differences between the two policies, none of them breaking.

        Raises:
            IncompatibleModelError: The new policy does not fit, or `state` is needed.
        """
        with self._alone():
            verified, report = checked_successor(self._verified, new, self._options.extras, waivers)
            self._use(verified, *_carried_over(verified, self._snapshot(), state))
            self._was_reset |= clears_state(verified.manifest, state)
            return report

    def __copy__(self, memo: object = None) -> "Agent":
        """Returns an independent copy with no log. The copy has the same noise only if a seed was given."""
        with self._alone():
            return unseeded.copied(self, restore_agent(self._verified, self._snapshot(), None, None))

    __deepcopy__ = __copy__

    def __reduce__(self) -> Any:
        raise InputError("An agent cannot be pickled. Store snapshot(), and give it to policy.restore().")

    def __repr__(self) -> str:
        return f"<rlserve.Agent id={self.id!r} seed={self._seed} t={self._t} policy={self._verified.manifest.id}>"

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True  # Python switches threads only at a call or a loop.
        if was_busy:
            raise InputError(_SHARED)
        try:
            yield
        finally:
            self._is_busy = False

    def _replace_seed(self, seed: int) -> None:
        self._seed = seed

    def _use(self, verified: VerifiedPolicy, options: ResolvedOptions, stepper: Stepper) -> None:
        self._verified, self._options, self._stepper = verified, options, stepper
        self._fast_act = stepper.fast_act(options.sampling) if self._log is None else None

    def _act_and_log(self, log: DecisionLog, obs: Any, mask: Any, sampling: Sampling) -> Decision:
        before = [state.copy() for state in self._stepper.read_state(_ROW)]
        decision = self._stepper.act_one(obs, mask, sampling, self._seed, self._id, self._number, self._t)
        try:
            log.write_decision(self._verified, decision, obs, mask, sampling, before, [self._was_reset])
        except BaseException:
            self._stepper.write_state(_ROW, before)
            raise
        self._was_reset = False
        return decision

    def _snapshot(self) -> Snapshot:
        manifest, requested = self._verified.manifest, self._options.requested
        header = Header(
            kind="agent", policy_id=manifest.id, seed=self._seed, wishes=requested, state=manifest.state_shapes
        )
        state = snapshot.state_as_bytes(self._stepper.read_state(_ROW))
        return Snapshot(header, (self._id,), snapshot.new_record(self._seed, self._t, requested), state)


def restore_agent(verified: VerifiedPolicy, saved: Snapshot, choice: StateChoice, log: DecisionLog | None) -> Agent:
    header, t = saved.header, int(saved.records["t"][0])
    agent = Agent(verified, *_carried_over(verified, saved, choice), header.seed, saved.ids[0], t, log)
    agent._was_reset = clears_state(verified.manifest, choice)
    return agent


def _carried_over(verified: VerifiedPolicy, saved: Snapshot, choice: StateChoice) -> tuple[ResolvedOptions, Stepper]:
    carried = carried_state(saved, verified.manifest, choice)
    options = resolve(verified.manifest, saved.header.wishes)
    stepper = verified.stepper(options, None)
    stepper.write_state(_ROW, carried)
    return options, stepper
