"""Many agents that act in one batch, each exactly as it would alone."""

import itertools
import math
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from rlserve_runtime.acting.log import DecisionLog
from rlserve_runtime.acting.swap import StateChoice, Successor, carried_state, checked_successor, clears_state
from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.engines.inputs import Ids, checked_resets
from rlserve_runtime.engines.members import Members, keys_of
from rlserve_runtime.engines.options import Knobs, ResolvedOptions, knobs_by_row, override, resolve
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import noise, snapshot
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.format.snapshot import RECORD, Header, Snapshot, new_records
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief

if TYPE_CHECKING:
    from rlserve_runtime.compatibility.report import Report


class Group:
    """Made by `Policy.group` or `Policy.restore`. Calls from several threads take turns."""

    def __init__(self, verified: VerifiedPolicy, options: ResolvedOptions, seed: int, log: DecisionLog | None) -> None:
        self._verified, self._options, self._seed, self._log = verified, options, seed, log
        self._stepper, self._lock = verified.stepper(options, 0), threading.RLock()
        self._rows: dict[AgentId, int] = {}
        self._were_reset: set[AgentId] = set()  # Those whose next line in the log is to say so.
        self._set_members((), np.empty(0, RECORD), np.empty(0, np.int64), options.knobs)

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
        with self._lock:
            if ids is None:
                acting, rows, knobs = self._ids, None, self._knobs
            else:
                acting, rows = self._find(ids)
                knobs = self._knobs
                if knobs is not self._options.knobs:
                    knobs = {name: np.asarray(values)[rows] for name, values in knobs.items()}
            if temperature is not None or epsilon is not None:
                knobs = override(knobs, temperature, epsilon, acting)
            if self._log is None:
                return self._stepper.act_many(obs, mask, knobs, self._members, acting, rows, reset, on_device)
            if on_device:
                raise InputError("A log needs the results on the host. Leave out on_device, or the log.")
            return self._act_and_log(self._log, obs, mask, knobs, acting, rows, reset)

    def reset(self, ids: Iterable[AgentId] | None = None) -> None:
        """Starts a new episode for every agent, or for `ids` alone."""
        with self._lock:
            chosen, rows = self._find_or_all(ids)
            self._stepper.clear_state(rows)
            self._note_resets(chosen)

    def add(self, ids: Iterable[AgentId] | bytes, *, t: int = 0, state: StateChoice = None) -> None:
        """Adds agents after the others.

        Args:
            ids: New agents, each at the start of an episode and at decision `t`. Or a snapshot of an agent or
                a group, whose members go on with their own seed, `t`, knobs and state.
            state: For a snapshot that another policy made, as in `Policy.restore`.
        """
        with self._lock:
            is_snapshot = isinstance(ids, bytes | bytearray | memoryview)
            if t if is_snapshot else state is not None:
                raise InputError("t is for new agents, and state is for a snapshot. Pass only the one that applies.")
            if is_snapshot:
                self._take_in(snapshot.decode(ids), state)
            else:
                listed = _listed(ids)
                _check_room(self._verified.manifest, len(self._ids) + len(listed))
                new = tuple(map(noise.checked_id, listed))
                records = new_records(len(new), self._seed, noise.checked_counter("t", t), self._options.wishes)
                self._append(new, records, None)

    def remove(self, ids: Iterable[AgentId]) -> None:
        """Forgets agents. The others keep their order, state and noise."""
        with self._lock:
            gone, rows = self._find(ids)
            kept = np.ones(len(self._ids), np.bool_)
            kept[rows] = False
            left, records = tuple(itertools.compress(self._ids, kept.tolist())), self._records(kept)
            knobs = knobs_by_row(self._verified.manifest, self._options, records, left)
            self._stepper = self._stepper.holding(np.flatnonzero(kept), len(left))
            self._set_members(left, records, self._members.keys[kept], knobs)
            self._rows = dict(zip(left, itertools.count(), strict=False))
            self._were_reset.difference_update(gone)

    def snapshot(self, ids: Iterable[AgentId] | None = None) -> bytes:
        """All that `Policy.restore` or another group's `add` needs for every agent, or `ids` alone, to go on."""
        with self._lock:
            return snapshot.encode(self._snapshot(ids))

    def swap(self, new: Successor, *, state: StateChoice = None, waivers: Mapping[str, str] | None = None) -> "Report":
        """Moves every agent to another policy, as `Agent.swap` does for one. A refusal changes nothing."""
        with self._lock:
            verified, report = checked_successor(self._verified, new, self._options.extras, waivers)
            saved, manifest, count = self._snapshot(None), verified.manifest, len(self._ids)
            options = resolve(manifest, self._options.wishes)
            _check_room(manifest, count)
            carried, knobs = (
                carried_state(saved, manifest, state),
                knobs_by_row(manifest, options, saved.records, self._ids),
            )
            stepper = verified.stepper(options, count)
            stepper.write_state(slice(count), carried)
            self._verified, self._options, self._stepper = verified, options, stepper
            self._set_members(self._ids, saved.records, self._members.keys, knobs)
            if clears_state(manifest, state):
                self._note_resets(self._ids)
            return report

    def __copy__(self, memo: object = None) -> "Group":
        """A copy goes on by itself, with the same noise and no log. A shallow one would share this one's buffers."""
        with self._lock:
            return restore_group(self._verified, self._snapshot(None), None, None)

    __deepcopy__ = __copy__

    def __reduce__(self) -> Any:
        raise InputError("A group cannot be pickled. Store snapshot(), and give it to policy.restore().")

    def __repr__(self) -> str:
        return f"<rlserve.Group of {len(self)} seed={self._seed} policy={self._verified.manifest.id}>"

    def _act_and_log(
        self, log: DecisionLog, obs: Any, mask: Any, knobs: Knobs, acting: Ids, rows: Array | None, reset: Any
    ) -> Decision:
        places = np.arange(len(acting)) if rows is None else rows
        before = self._stepper.read_state(places)
        decision = self._stepper.act_many(obs, mask, knobs, self._members, acting, rows, reset, False)
        try:
            resets, start = (
                np.array([each in self._were_reset for each in acting], np.bool_),
                [x.copy() for x in before],
            )
            if reset is not None:
                resets[checked_resets(reset, acting)] = True
            for state in start:
                state[resets] = 0
            log.write_decision(self._verified, decision, obs, mask, knobs, start, resets.tolist())
        except BaseException:
            self._stepper.write_state(places, before)
            self._members.advance(places, by=-1)
            raise
        self._were_reset.difference_update(acting)
        return decision

    def _note_resets(self, ids: Iterable[AgentId]) -> None:
        if self._log is not None:
            self._were_reset.update(ids)

    def _records(self, rows: Array | slice = slice(None)) -> Array:
        records = self._first_records[rows].copy()
        records["t"] = self._members.next_t(rows)
        return records

    def _snapshot(self, ids: Iterable[AgentId] | None) -> Snapshot:
        chosen, rows = self._find_or_all(ids)
        manifest, wishes = self._verified.manifest, self._options.wishes
        shapes = manifest.state_shapes
        header = Header(kind="group", policy_id=manifest.id, seed=self._seed, wishes=wishes, state=shapes, ids=chosen)
        return Snapshot(header, self._records(rows), dict(zip(shapes, self._stepper.read_state(rows), strict=True)))

    def _take_in(self, saved: Snapshot, choice: StateChoice) -> None:
        manifest, ids = self._verified.manifest, saved.header.ids
        _check_room(manifest, len(self._ids) + len(ids))
        self._append(ids, saved.records, carried_state(saved, manifest, choice))
        if clears_state(manifest, choice):
            self._note_resets(ids)

    def _append(self, new: tuple[AgentId, ...], added: Array, states: Sequence[Array] | None) -> None:
        _refuse_repeats(new)
        if present := [each for each in new if each in self._rows]:
            raise InputError(f"The group already has the ids {brief(present)}. Remove them first.", present)
        before, ids, records = len(self._ids), self._ids + new, np.concatenate([self._records(), added])
        knobs = knobs_by_row(self._verified.manifest, self._options, records, ids)
        if len(ids) > self._stepper.capacity:
            self._stepper = self._stepper.holding(np.arange(before), max(len(ids), before * 3 // 2))
        self._stepper.clear_state(slice(before, len(ids)))
        if states is not None:
            self._stepper.write_state(slice(before, len(ids)), states)
        self._set_members(ids, records, np.concatenate([self._members.keys, keys_of(added["seed"], new)]), knobs)
        self._rows.update(zip(new, itertools.count(before), strict=False))

    def _set_members(self, ids: tuple[AgentId, ...], records: Array, keys: Array, knobs: Knobs) -> None:
        """Row i of each of these, and of the stepper's state, belongs to agent `ids[i]`."""
        self._ids, self._first_records, self._knobs = ids, records, knobs
        self._members = Members(records["seed"].copy(), keys, records["t"].copy())

    def _find_or_all(self, ids: Iterable[AgentId] | None) -> tuple[tuple[AgentId, ...], Array | slice]:
        return (self._ids, slice(len(self._ids))) if ids is None else self._find(ids)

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


def restore_group(verified: VerifiedPolicy, saved: Snapshot, choice: StateChoice, log: DecisionLog | None) -> Group:
    group = Group(verified, resolve(verified.manifest, saved.header.wishes), saved.header.seed, log)
    group._take_in(saved, choice)
    return group


def _check_room(manifest: Manifest, count: int) -> None:
    limits.AGENTS.check(count, "The group")
    limits.GROUP_STATE.check(count * sum(map(math.prod, manifest.state_shapes.values())), "The group")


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
