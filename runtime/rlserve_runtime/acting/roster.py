"""Tracks a group's agents and their rows. Adding or removing takes time proportional to the number of ids passed."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np

from rlserve_runtime.engines.members import Members, keys_of
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.noise import AgentId, checked_id
from rlserve_runtime.format.snapshot import RECORD, Departed
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief

MOST_DEPARTED = 65_536


class Roster:
    """Maps agents to rows. A removed agent leaves an unused row (a gap) until `close_gaps` is called.

    Attributes:
        rows: The row of each agent, in the order in which the agents were added.
        size: The number of rows in use, including gaps.
    """

    def __init__(self, departed: Departed | None) -> None:
        self.rows: dict[AgentId, int] = {}
        self.size, self.members = 0, Members(*np.empty((3, 0), np.int64))
        self._records, self._is_live = np.empty(0, RECORD), np.empty(0, np.bool_)
        self._ids: tuple[AgentId, ...] | None = ()
        self._departed = OrderedDict(zip(departed.ids, departed.t, strict=True) if departed else ())
        self._first_t = departed.first_t if departed else 0

    @property
    def ids(self) -> tuple[AgentId, ...]:
        if self._ids is None:
            self._ids = tuple(self.rows)
        return self._ids

    @property
    def departed(self) -> Departed | None:
        return (
            Departed(tuple(self._departed), tuple(self._departed.values()), self._first_t) if self._departed else None
        )

    def everyone(self) -> Array | slice:
        return slice(self.size) if self.size == len(self.rows) else np.flatnonzero(self._is_live[: self.size])

    def find(self, ids: Iterable[AgentId]) -> tuple[tuple[AgentId, ...], Array]:
        """Returns the ids as plain ints and strings, and their rows."""
        given = listed(ids)
        integers = isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.ndim == 1
        if not integers and not set(map(type, given)) <= {int, str}:  # True and 1.0 would find agent 1.
            given = tuple(map(checked_id, given))
        try:
            rows = np.fromiter(map(self.rows.__getitem__, given), np.intp, len(given))
        except KeyError:
            unknown = [each for each in given if each not in self.rows]
            raise InputError(f"The group lacks the ids {brief(unknown)}. Add them first.", unknown) from None
        _refuse_repeats(given)
        return given, rows

    def records(self, rows: Array | slice) -> Array:
        records = self._records[rows].copy()
        records["seed"], records["t"] = self.members.seeds[rows], self.members.next_t(rows)
        return records

    def unused_t(self, ids: Sequence[AgentId]) -> list[int] | int:
        """Returns, for each id, the first `t` whose noise that id has not yet used in this group."""
        return [self._departed.get(each, self._first_t) for each in ids] if self._departed else 0

    def require_new(self, ids: Sequence[AgentId]) -> None:
        _refuse_repeats(ids)
        if present := [each for each in ids if each in self.rows]:
            raise InputError(f"The group already has the ids {brief(present)}. Remove them first.", present)

    def append(self, ids: Sequence[AgentId], records: Array) -> None:
        before, after = self.size, self.size + len(ids)
        if after > len(self._records):
            room = max(after, before * 3 // 2)
            self._records, self._is_live = np.resize(self._records, room), np.resize(self._is_live, room)
        self._records[before:after], self._is_live[before:after] = records, True
        self.members.append(records["seed"], keys_of(records["seed"], ids), records["t"])
        self.rows.update(zip(ids, itertools.count(before), strict=False))
        self.size, self._ids = after, None

    def remove(self, ids: Sequence[AgentId], rows: Array) -> None:
        for each, t in zip(ids, self.members.next_t(rows).tolist(), strict=True):
            del self.rows[each]
            if furthest := max(t, self._departed.pop(each, 0)):
                self._departed[each] = furthest
        while len(self._departed) > MOST_DEPARTED:
            self._first_t = max(self._first_t, self._departed.popitem(last=False)[1])
        self._is_live[rows], self._ids = False, None

    def close_gaps(self) -> None:
        """Moves the agents to the first rows, and keeps their order."""
        rows, members = self.everyone(), self.members
        self.members = Members(members.seeds[rows], members.keys[rows], members.next_t(rows))
        self._records, self._is_live = self._records[rows], self._is_live[rows]
        self.rows = dict(zip(self.ids, itertools.count(), strict=False))
        self.size = len(self.rows)

    def replace_seed(self, old: int, new: int) -> None:
        members, rows = self.members, self.everyone()
        seeds, keys = np.where(members.seeds == old, new, members.seeds), members.keys.copy()
        keys[rows] = keys_of(seeds[rows], self.ids)
        self.members = Members(seeds, keys, members.next_t())


def listed(ids: Any) -> tuple[Any, ...]:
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
