"""Many agents that act in one batch, each exactly as it would alone."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from rlserve_runtime.acting import swap
from rlserve_runtime.acting.swap import StateChoice
from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.engines.host.noise_blocks import Lookahead
from rlserve_runtime.engines.native.stepper import NativeStepper
from rlserve_runtime.engines.options import Knobs, ResolvedOptions, knobs_by_row, override, resolve
from rlserve_runtime.engines.select import make_stepper
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import noise, snapshot
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.format.snapshot import RECORD, Header, Snapshot, new_records
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief

if TYPE_CHECKING:
    from rlserve_runtime.acting.policy import Policy
    from rlserve_runtime.compatibility.report import Report


class Group:
    """Made by `Policy.group` or `Policy.restore`. It belongs to one thread at a time."""

    def __init__(self, verified: VerifiedPolicy, options: ResolvedOptions, seed: int) -> None:
        self._verified, self._options, self._seed = verified, options, seed
        self._columns = verified.manifest.noise
        self._stepper = make_stepper(verified, options, 0)
        self._ahead: Lookahead | None = None  # While all step together, it counts in place of the records' `t`.
        self._rows: dict[AgentId, int] = {}
        self._set_members((), np.empty(0, RECORD), np.empty(0, np.uint64), options.knobs)

    @property
    def seed(self) -> int:
        """The seed of its agents, but for those that joined from a snapshot."""
        return self._seed

    @property
    def ids(self) -> tuple[AgentId, ...]:
        """The agents, in the order in which they were added."""
        return self._ids

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, id: object) -> bool:
        return id in self._rows

    def act(
        self,
        obs: Any,
        mask: Any = None,
        *,
        ids: Iterable[AgentId] | None = None,
        reset: Any = None,
        temperature: Any = None,
        epsilon: Any = None,
        on_device: bool = False,
    ) -> Decision:
        """Decides for every agent, or for `ids` alone. A failed call changes no agent.

        Args:
            obs: In the environment's structure, each array with one row for each acting agent.
            mask: One batched array, or a dict of them by action name.
            ids: The acting agents, in the order of the rows. The default is `group.ids`.
            reset: True in the rows whose observation starts a new episode.
            temperature, epsilon: For this call only: one number, or one for each row.
            on_device: Leave the results on a CUDA device, as arrays for any library's `from_dlpack`.

        Raises:
            InputError: An argument is wrong, or the policy computed NaN or infinity from it.
                Its `ids` are the agents at fault.
        """
        if ids is None:
            acting, rows, knobs = self._ids, None, self._knobs
        else:
            acting, rows = self._find(ids)
            knobs = self._knobs
            if knobs is not self._options.knobs:
                knobs = {name: np.asarray(values)[rows] for name, values in knobs.items()}
        if temperature is not None or epsilon is not None:
            knobs = override(knobs, temperature, epsilon, acting)
        stepper = self._stepper
        if isinstance(stepper, NativeStepper):
            return stepper.decide_many(obs, mask, knobs, self._members, acting, rows, reset)
        seeds = self._seeds.copy() if rows is None else self._seeds[rows]
        if rows is None:
            ahead = self._ahead = self._ahead or Lookahead(self._keys, self._t, self._columns)
        else:
            self._settle()
            ahead = Lookahead(self._keys[rows], self._t[rows], self._columns)
        if ahead.index == ahead.steps:
            ahead.refill()
        action, log_prob, extras = stepper.step_rows(obs, mask, knobs, acting, ahead, rows, reset, on_device)
        t = ahead.t[ahead.index]
        ahead.index += 1
        if rows is not None:
            self._t[rows] = t + 1
        return Decision(action, log_prob, extras, self._verified.manifest.id, seeds, acting, t)

    def reset(self, ids: Iterable[AgentId] | None = None) -> None:
        """Starts a new episode for every agent, or for `ids` alone."""
        self._stepper.clear_state(slice(None) if ids is None else self._find(ids)[1])

    def add(self, ids: Iterable[AgentId] | bytes, *, t: int = 0, state: StateChoice = None) -> None:
        """Adds agents after the others.

        Args:
            ids: New agents, each at the start of an episode and at decision `t`. Or a snapshot of an agent or
                a group, whose members go on with their own seed, `t`, knobs and state.
            state: For a snapshot that another policy made, as in `Policy.restore`.
        """
        is_snapshot = isinstance(ids, bytes | bytearray | memoryview)
        if t if is_snapshot else state is not None:
            raise InputError("t is for new agents, and state is for a snapshot. Pass only the one that applies.")
        if is_snapshot:
            self._take_in(snapshot.decode(ids), state)
        else:
            listed = _listed(ids)
            self._check_room(len(listed))
            new = tuple(map(noise.checked_id, listed))
            records = new_records(len(new), self._seed, noise.checked_counter("t", t), self._options.wishes)
            self._append(new, records, None)

    def remove(self, ids: Iterable[AgentId]) -> None:
        """Forgets agents. The others keep their order, state and noise."""
        kept = np.ones(len(self._ids), np.bool_)
        kept[self._find(ids)[1]] = False
        self._settle()
        left, records = tuple(itertools.compress(self._ids, kept.tolist())), self._records[kept]
        self._stepper = self._stepper.holding(np.flatnonzero(kept), len(left))
        self._set_members(left, records, self._keys[kept], knobs_by_row(self._verified, self._options, records, left))
        self._rows = dict(zip(left, itertools.count(), strict=False))

    def snapshot(self, ids: Iterable[AgentId] | None = None) -> bytes:
        """All that `Policy.restore` or another group's `add` needs for every agent, or `ids` alone, to go on."""
        return snapshot.encode(self._snapshot(ids))

    def swap(self, new: "Policy", *, state: StateChoice = None, waivers: Mapping[str, str] | None = None) -> "Report":
        """Moves every agent to another policy, as `Agent.swap` does for one. A refusal changes nothing."""
        verified, report = swap.checked_successor(self._verified, new, self._options.extras, waivers)
        vars(self).update(vars(restore_group(verified, self._snapshot(None), state)))
        return report

    def __copy__(self, memo: object = None) -> "Group":
        """A copy goes on by itself, with the same noise. A shallow one would share this one's buffers."""
        return restore_group(self._verified, self._snapshot(None), None)

    __deepcopy__ = __copy__

    def __reduce__(self) -> Any:
        raise InputError("A group cannot be pickled. Store snapshot(), and give it to policy.restore().")

    def __repr__(self) -> str:
        return f"<rlserve.Group of {len(self)} seed={self._seed} policy={self._verified.manifest.id}>"

    def _settle(self) -> None:
        """Brings `_t` up to date and drops the noise made ahead, before agents go their own ways."""
        if self._ahead is not None:
            self._t[...], self._ahead = self._ahead.next_t(), None

    def _snapshot(self, ids: Iterable[AgentId] | None) -> Snapshot:
        chosen, rows = (self._ids, slice(len(self._ids))) if ids is None else self._find(ids)
        manifest, wishes = self._verified.manifest, self._options.wishes
        shapes = manifest.state_shapes
        header = Header(kind="group", policy_id=manifest.id, seed=self._seed, wishes=wishes, state=shapes, ids=chosen)
        self._settle()
        state = dict(zip(shapes, self._stepper.read_state(rows), strict=True))
        return Snapshot(header, self._records[rows], state)

    def _take_in(self, saved: Snapshot, choice: StateChoice) -> None:
        self._check_room(len(saved.header.ids))
        self._append(saved.header.ids, saved.records, swap.carried_state(saved, self._verified.manifest, choice))

    def _check_room(self, added: int) -> None:
        count, shapes = len(self._ids) + added, self._verified.manifest.state_shapes.values()
        limits.AGENTS.check(count, "The group")
        limits.GROUP_STATE.check(count * sum(map(math.prod, shapes)), "The group")

    def _append(self, new: tuple[AgentId, ...], added: Array, states: Sequence[Array] | None) -> None:
        _refuse_repeats(new)
        if present := [each for each in new if each in self._rows]:
            raise InputError(f"The group already has the ids {brief(present)}. Remove them first.", present)
        self._settle()
        before, ids, records = len(self._ids), self._ids + new, np.concatenate([self._records, added])
        knobs = knobs_by_row(self._verified, self._options, records, ids)
        if len(ids) > self._stepper.capacity:
            self._stepper = self._stepper.holding(np.arange(before), max(len(ids), before * 3 // 2))
        self._stepper.clear_state(slice(before, len(ids)))
        if states is not None:
            self._stepper.write_state(slice(before, len(ids)), states)
        self._set_members(ids, records, np.concatenate([self._keys, noise.agent_keys(added["seed"], new)]), knobs)
        self._rows.update(zip(new, itertools.count(before), strict=False))

    def _set_members(self, ids: tuple[AgentId, ...], records: Array, keys: Array, knobs: Knobs) -> None:
        """Row i of each of these, and of the stepper's state, belongs to agent `ids[i]`."""
        self._ids, self._records, self._keys, self._knobs = ids, records, keys, knobs
        self._t, self._seeds = records["t"], records["seed"].copy()
        self._members = (self._seeds, keys.view(np.int64), self._t)

    def _find(self, ids: Iterable[AgentId]) -> tuple[tuple[AgentId, ...], Array]:
        """The ids as plain ints and strings, and their rows."""
        listed = _listed(ids)
        integers = isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.ndim == 1
        if not integers and not set(map(type, listed)) <= {int, str}:  # True and 1.0 would find agent 1.
            listed = tuple(map(noise.checked_id, listed))
        try:
            rows = np.fromiter(map(self._rows.__getitem__, listed), np.intp, len(listed))
        except KeyError:
            unknown = [each for each in listed if each not in self._rows]
            raise InputError(f"The group lacks the ids {brief(unknown)}. Add them first.", unknown) from None
        _refuse_repeats(listed)
        return listed, rows


def restore_group(verified: VerifiedPolicy, saved: Snapshot, choice: StateChoice) -> Group:
    group = Group(verified, resolve(verified, saved.header.wishes), saved.header.seed)
    group._take_in(saved, choice)
    return group


def _listed(ids: Any) -> tuple[Any, ...]:
    if isinstance(ids, np.ndarray):
        ids = ids.tolist()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InputError(f"ids is {brief(ids)}, but must be a list of ids, such as [{brief(ids)}].")
    if isinstance(ids, Sized):
        limits.AGENTS.check(len(ids), "The group")
        return tuple(ids)
    return tuple(itertools.islice(ids, limits.AGENTS.most + 1))


def _refuse_repeats(ids: Sequence[AgentId]) -> None:
    if len(set(ids)) != len(ids):
        repeated = [each for each, count in Counter(ids).items() if count > 1]
        raise InputError(f"The ids {brief(repeated)} are repeated. Name each agent once.", repeated)
