"""Many agents that act in one batch, each exactly as it would alone."""

import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlserve_runtime.acting import unseeded
from rlserve_runtime.acting.log import DecisionLog
from rlserve_runtime.acting.roster import Roster, listed
from rlserve_runtime.acting.swap import StateChoice, Successor, carried_state, checked_successor, clears_state
from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.engines.inputs import Ids, checked_resets
from rlserve_runtime.engines.options import ResolvedOptions, Sampling, override, resolve, sampling_by_row
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import noise, snapshot
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.format.snapshot import RECORD, Departed, Header, Snapshot
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array

if TYPE_CHECKING:
    from rlserve_runtime.compatibility.report import Report

_MOST_CALLS_WITH_GAPS = 8  # Compacting the rows costs about as much as this many calls with gaps.


class Group:
    """A batch of agents, made by `Policy.group` or `Policy.restore`. Calls from several threads run one at a time."""

    def __init__(
        self,
        verified: VerifiedPolicy,
        options: ResolvedOptions,
        seed: int,
        log: DecisionLog | None,
        departed: Departed | None = None,
    ) -> None:
        self._verified, self._options, self._seed, self._log = verified, options, seed, log
        self._stepper, self._lock = verified.stepper(options, 0), threading.RLock()
        self._roster = Roster(departed)
        self._were_reset: set[AgentId] = set()  # The agents whose next log line must record a reset.
        self._sampling_differs = False  # Agents added from snapshots may have their own temperature or epsilon.
        self._settled: tuple[Ids, Sampling] | None = None  # Cached for calls without `ids`, until the members change.
        self._calls_with_gaps = 0

    @property
    def seed(self) -> int:
        """The seed of the group's agents. Agents added from a snapshot keep their own seed."""
        return self._seed

    @property
    def ids(self) -> tuple[AgentId, ...]:
        """The agents' ids, in the order in which they were added."""
        with self._lock:
            return self._roster.ids

    def __len__(self) -> int:
        return len(self._roster.rows)

    def __contains__(self, id: object) -> bool:
        return id in self._roster.rows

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
        """Decides for every agent, or only for `ids`. A failed call changes no agent.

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
            if ids is None and self._settled:
                (acting, sampling), rows = self._settled, None
            else:
                acting, rows, sampling = self._select(ids)
            if temperature is not None or epsilon is not None:
                sampling = override(sampling, temperature, epsilon, acting)
            if self._log is None:
                return self._stepper.act_many(obs, mask, sampling, self._roster.members, acting, rows, reset, on_device)
            if on_device:
                raise InputError("A log needs the results on the host. Leave out on_device, or the log.")
            return self._act_and_log(self._log, obs, mask, sampling, acting, rows, reset)

    def reset(self, ids: Iterable[AgentId] | None = None) -> None:
        """Starts a new episode for every agent, or only for `ids`."""
        with self._lock:
            chosen, rows = self._find_or_all(ids)
            self._stepper.clear_state(rows)
            self._note_resets(chosen)

    def add(self, ids: Iterable[AgentId] | bytes, *, t: int | None = None, state: StateChoice = None) -> None:
        """Adds agents at the end of the group.

        Args:
            ids: The ids of new agents, which start a new episode. Or a snapshot of an agent or a group, whose members
                continue with their own seed, `t`, temperature, epsilon and state.
            t: The number of their first decision. The default is 0, but an id that was removed earlier continues from
                its last `t`, so that it does not repeat its noise.
            state: For a snapshot that another policy made, as in `Policy.restore`.
        """
        with self._lock:
            is_snapshot = isinstance(ids, bytes | bytearray | memoryview)
            if t if is_snapshot else state is not None:
                raise InputError("t is for new agents, and state is for a snapshot. Pass only the one that applies.")
            if is_snapshot:
                self._take_in(snapshot.decode(ids), state)
                return
            given = listed(ids)
            _check_room(self._verified.manifest, len(self) + len(given))
            new = tuple(map(noise.checked_id, given))
            records = np.frombuffer(snapshot.new_record(self._seed, 0, self._options.requested), RECORD).repeat(
                len(new)
            )
            records["t"] = self._roster.unused_t(new) if t is None else noise.checked_counter("t", t)
            self._append(new, records, None)

    def remove(self, ids: Iterable[AgentId]) -> None:
        """Removes agents, but remembers their `t`. The other agents keep their order, state and noise."""
        with self._lock:
            gone, rows = self._roster.find(ids)
            self._roster.remove(gone, rows)
            self._were_reset.difference_update(gone)
            self._settled, self._calls_with_gaps = None, 0
            if 2 * len(self) < self._roster.size:
                self._close_gaps()

    def snapshot(self, ids: Iterable[AgentId] | None = None) -> bytes:
        """Returns bytes from which `Policy.restore` or `Group.add` can continue every agent, or only `ids`."""
        with self._lock:
            return snapshot.encode(self._snapshot(ids))

    def swap(self, new: Successor, *, state: StateChoice = None, waivers: Mapping[str, str] | None = None) -> "Report":
        """Switches every agent to another policy, like `Agent.swap`. A refused swap changes nothing."""
        with self._lock:
            verified, report = checked_successor(self._verified, new, self._options.extras, waivers)
            saved, manifest, count = self._snapshot(None), verified.manifest, len(self)
            options = resolve(manifest, self._options.requested)
            _check_room(manifest, count)
            carried = carried_state(saved, manifest, state)
            sampling = sampling_by_row(manifest, options, saved.records, self.ids)
            stepper = verified.stepper(options, count)
            stepper.write_state(slice(count), carried)
            self._verified, self._options, self._stepper = verified, options, stepper
            self._roster.close_gaps()
            self._sampling_differs, self._settled = sampling is not options.sampling, None
            if clears_state(manifest, state):
                self._note_resets(self.ids)
            return report

    def __copy__(self, memo: object = None) -> "Group":
        """Returns an independent copy with no log. The copy has the same noise only if a seed was given."""
        with self._lock:
            return unseeded.copied(self, restore_group(self._verified, self._snapshot(None), None, None))

    __deepcopy__ = __copy__

    def __reduce__(self) -> Any:
        raise InputError("A group cannot be pickled. Store snapshot(), and give it to policy.restore().")

    def __repr__(self) -> str:
        return f"<rlserve.Group of {len(self)} seed={self._seed} policy={self._verified.manifest.id}>"

    def _act_and_log(
        self, log: DecisionLog, obs: Any, mask: Any, sampling: Sampling, acting: Ids, rows: Array | None, reset: Any
    ) -> Decision:
        places = np.arange(len(acting)) if rows is None else rows
        before = self._stepper.read_state(places)
        decision = self._stepper.act_many(obs, mask, sampling, self._roster.members, acting, rows, reset, False)
        try:
            resets, start = (
                np.array([each in self._were_reset for each in acting], np.bool_),
                [x.copy() for x in before],
            )
            if reset is not None:
                resets[checked_resets(reset, acting)] = True
            for state in start:
                state[resets] = 0
            log.write_decision(self._verified, decision, obs, mask, sampling, start, resets.tolist())
        except BaseException:
            self._stepper.write_state(places, before)
            self._roster.members.advance(places, by=-1)
            raise
        self._were_reset.difference_update(acting)
        return decision

    def _note_resets(self, ids: Iterable[AgentId]) -> None:
        if self._log is not None:
            self._were_reset.update(ids)

    def _select(self, ids: Iterable[AgentId] | None) -> tuple[Ids, Array | None, Sampling]:
        """Returns the acting ids, their rows (None means the first rows, in order) and their sampling settings."""
        if ids is None:
            self._calls_with_gaps += 1
            if self._calls_with_gaps > _MOST_CALLS_WITH_GAPS and len(self) < self._roster.size:
                self._close_gaps()
        acting, rows = self._find_or_all(ids)
        sampling = self._options.sampling
        if self._sampling_differs:
            sampling = sampling_by_row(self._verified.manifest, self._options, self._roster.records(rows), acting)
        if not isinstance(rows, slice):
            return acting, rows, sampling
        self._settled, self._sampling_differs = (acting, sampling), sampling is not self._options.sampling
        return acting, None, sampling

    def _close_gaps(self) -> None:
        self._stepper = self._stepper.holding(np.arange(self._roster.size)[self._roster.everyone()], len(self))
        self._roster.close_gaps()

    def _snapshot(self, ids: Iterable[AgentId] | None) -> Snapshot:
        chosen, rows = self._find_or_all(ids)
        manifest, requested = self._verified.manifest, self._options.requested
        header = Header(
            kind="group", policy_id=manifest.id, seed=self._seed, wishes=requested, state=manifest.state_shapes
        )
        records, state = self._roster.records(rows).tobytes(), snapshot.state_as_bytes(self._stepper.read_state(rows))
        return Snapshot(header, chosen, records, state, self._roster.departed if ids is None else None)

    def _take_in(self, saved: Snapshot, choice: StateChoice) -> None:
        manifest, ids = self._verified.manifest, saved.ids
        _check_room(manifest, len(self) + len(ids))
        sampling = sampling_by_row(manifest, self._options, saved.records, ids)
        self._append(ids, saved.records, carried_state(saved, manifest, choice))
        self._sampling_differs |= sampling is not self._options.sampling
        if clears_state(manifest, choice):
            self._note_resets(ids)

    def _append(self, ids: tuple[AgentId, ...], records: Array, states: Sequence[Array] | None) -> None:
        self._roster.require_new(ids)
        before, after = self._roster.size, self._roster.size + len(ids)
        if after > self._stepper.capacity:
            self._stepper = self._stepper.holding(np.arange(before), max(after, before * 3 // 2))
        self._stepper.clear_state(slice(before, after))
        if states is not None:
            self._stepper.write_state(slice(before, after), states)
        self._roster.append(ids, records)
        self._settled = None

    def _find_or_all(self, ids: Iterable[AgentId] | None) -> tuple[tuple[AgentId, ...], Array | slice]:
        return (self._roster.ids, self._roster.everyone()) if ids is None else self._roster.find(ids)

    def _replace_seed(self, seed: int) -> None:
        self._roster.replace_seed(self._seed, seed)
        self._seed = seed


def restore_group(verified: VerifiedPolicy, saved: Snapshot, choice: StateChoice, log: DecisionLog | None) -> Group:
    header = saved.header
    group = Group(verified, resolve(verified.manifest, header.wishes), header.seed, log, saved.departed)
    group._take_in(saved, choice)
    return group


def _check_room(manifest: Manifest, count: int) -> None:
    limits.AGENTS.check(count, "The group")
    limits.GROUP_STATE.check(count * sum(map(math.prod, manifest.state_shapes.values())), "The group")
