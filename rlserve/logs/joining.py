"""Joins logged decisions with their rewards. The ids are kept in a temporary database, so memory stays bounded."""

import contextlib
import json
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlserve.logs.meaning import HasSpaces, require_same_meaning
from rlserve.logs.reading import Line, read_log
from rlserve.logs.rewards import Rewards, read_rewards
from rlserve.logs.tally import Tally
from rlserve_runtime.errors import Error, InputError
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief

_TABLES = """
pragma journal_mode = off;
pragma cache_size = -32768;
create table rewards (id text primary key, reward real, first real, rows int, differ int, used int) without rowid;
create table decisions (id text primary key, content int) without rowid;
"""
_CHOICES = {"last": "excluded.reward", "first": "reward", "sum": "reward + excluded.reward"}
_ADD_REWARD = """
insert into rewards values (?1, ?2, ?2, 1, 0, 0)
on conflict do update set reward = {}, rows = rows + 1, differ = differ or first != excluded.reward
"""
_LISTED = "(select value from json_each(?))"
_INPUTS = ("policy_id", "temperature", "epsilon", "state", "obs")
_MOST_REUSED = 0.01
_FEW, _SMALL_SHARE = 3, 0.01

MEANINGS = {
    "without_reward": "decisions have no reward",
    "unmatched_rewards": "rewards match no decision",
    "empty_rewards": "rows have an empty id or reward",
    "duplicate_rewards": "rows repeat an earlier row's id",
    "conflicting_rewards": "ids have rewards that differ",
    "duplicate_decisions": "lines repeat a decision, as a retry does",
    "conflicting_decisions": "lines reuse a decision's id for another, and are left out",
    "torn_lines": "lines were cut short",
}


@dataclass
class Counts:
    """Statistics of a join. They are complete only after the join has been read to its end.

    Attributes:
        decisions, used: The number of distinct decisions in the log, and how many of them were given a reward.
        notes: A tally for each key of `MEANINGS`.
    """

    decisions: int = 0
    used: int = 0
    notes: dict[str, Tally] = field(default_factory=lambda: {key: Tally() for key in MEANINGS})

    @property
    def doubts(self) -> tuple[str, ...]:
        """The reasons to distrust the join. A few reused ids are normal: they come from retries across a swap."""
        reused = self.notes["conflicting_decisions"].count
        if reused <= _MOST_REUSED * self.decisions:
            return ()
        return (
            f"{reused:,} lines reuse the id of another decision, so a reward may be joined to the wrong one. "
            "Give each decision its own id, or each run its own log.",
        )

    def lines(self, source: Rewards) -> list[str]:
        choice = "their sum is used" if source.duplicates == "sum" else f"the {source.duplicates or 'last'} is used"
        fate = "left out" if source.missing is None or source.missing == "unknown" else f"taken as {source.missing:g}"
        advice = {"without_reward": f": {fate} (--missing-reward)", "conflicting_rewards": f": {choice} (--duplicates)"}
        return [f"{self.used:,} of {self.decisions:,} decisions are used."] + [
            f"{tally.count:,} {MEANINGS[key]}{advice.get(key, '')}. For example: {', '.join(tally.examples)}."
            for key, tally in self.notes.items()
            if tally
        ]


def joined(
    logs: Sequence[Path], source: Rewards, counts: Counts, *readers: HasSpaces
) -> Iterator[tuple[list[Line], Array]]:
    """Yields chunks of decisions with their rewards. At `t` 0, a reward may also use the agent's `id`.

    Args:
        readers: The policies that will be given these decisions.
    """
    missing = None if source.missing == "unknown" else source.missing
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.executescript(_TABLES)
            database.executemany(_ADD_REWARD.format(_CHOICES[source.duplicates or "last"]), _filled(source, counts))
            for chunk in read_log(logs, counts.notes["torn_lines"]):
                require_same_meaning(chunk, readers)
                lines, rewards = _rewarded(database, _first_seen(database, chunk, counts), missing, counts)
                if lines:
                    yield lines, np.array(rewards)
            _count_rewards(database, counts)
    except sqlite3.OperationalError as error:
        raise Error(f"The join's scratch file failed: {error}. Set TMPDIR to a folder with more room.") from error
    if not counts.decisions:
        raise InputError(f"There is no decision in {', '.join(map(str, logs))}.")
    _require_clear_rewards(source, counts)


def _require_clear_rewards(source: Rewards, counts: Counts) -> None:
    """Raises if more than a few rewards are missing or conflicting, and the user has not said how to treat them."""
    few = max(_FEW, _SMALL_SHARE * counts.decisions)
    unrewarded = counts.notes["without_reward"].count
    if unrewarded == counts.decisions:
        ours, theirs = (", ".join(counts.notes[key].examples) for key in ("without_reward", "unmatched_rewards"))
        raise InputError(
            f"No reward matches a decision. The log has ids such as {ours}, and the rewards have {theirs or 'none'}. "
            "Store each reply's decision_id with its reward."
        )
    if source.missing is None and unrewarded > few:
        raise InputError(
            f"{unrewarded:,} of {counts.decisions:,} decisions have no reward. If only successes are recorded, as with "
            "clicks, pass --missing-reward 0. If theirs were lost or have not come yet, pass --missing-reward unknown."
        )
    if source.duplicates is None and (conflicting := counts.notes["conflicting_rewards"]).count > few:
        raise InputError(
            f"{conflicting.count:,} ids have several rewards that differ, such as {', '.join(conflicting.examples)}. "
            "If they add up, pass --duplicates sum. If one corrects the others, pass --duplicates last or first."
        )


def _filled(source: Rewards, counts: Counts) -> Iterator[tuple[str, float]]:
    for id, reward in read_rewards(source, counts.notes["torn_lines"]):
        if id and reward is not None:
            yield id, reward
        else:
            counts.notes["empty_rewards"].add(brief(id))


def _first_seen(database: sqlite3.Connection, chunk: Sequence[Line], counts: Counts) -> dict[str, Line]:
    ids = [line.record["decision_id"].encode(errors="replace").decode() for line in chunk]
    seen = dict(database.execute(f"select id, content from decisions where id in {_LISTED}", [json.dumps(ids)]))
    new = {}
    for id, line in zip(ids, chunk, strict=True):
        content = digest_of_inputs(line.record)
        if id in seen:
            counts.notes["duplicate_decisions" if seen[id] == content else "conflicting_decisions"].add(brief(id))
        else:
            seen[id], new[id] = content, line
    database.executemany("insert or ignore into decisions values (?, ?)", ((id, seen[id]) for id in new))
    counts.decisions += len(new)
    return new


def digest_of_inputs(record: Mapping[str, Any]) -> int:
    """Hashes a decision's inputs. An all-allowed mask counts as no mask, since batching can add one to a request."""
    mask = record.get("mask") or {}
    if isinstance(mask, dict):
        mask = {name: row for name, row in mask.items() if not (isinstance(row, list) and all(row))}
    return zlib.crc32(repr([*map(record.get, _INPUTS), mask]).encode())


def _rewarded(
    database: sqlite3.Connection, lines: dict[str, Line], missing: float | None, counts: Counts
) -> tuple[list[Line], list[float]]:
    def take(ids: list[str], among: str) -> dict[str, float]:
        query = f"update rewards set used = 1 where id in {_LISTED} and {among} returning id, reward"
        return dict(database.execute(query, [json.dumps(ids)]))

    found = take(list(lines), "true")
    own = {id: str(line.record["id"]) for id, line in lines.items() if id not in found and line.record["t"] == 0}
    by_own_id = take(list(own.values()), "not used")
    query = f"select id from rewards where id in {_LISTED}"
    rewarded_ids = {id for (id,) in database.execute(query, [json.dumps(list(own.values()))])}
    kept, rewards = [], []
    for id, line in lines.items():
        reward = found[id] if id in found else by_own_id.pop(own.get(id, ""), None)
        # A decision with another seed took this reward, perhaps wrongly.
        if reward is None and own.get(id) in rewarded_ids:
            counts.notes["conflicting_decisions"].add(brief(id))
        elif reward is None:
            counts.notes["without_reward"].add(brief(id))
            reward = missing
        if reward is not None:
            kept.append(line)
            rewards.append(reward)
    counts.used += len(kept)
    return kept, rewards


def _count_rewards(database: sqlite3.Connection, counts: Counts) -> None:
    for id, rows, differ, used in database.execute(
        "select id, rows, differ, used from rewards where rows > 1 or not used"
    ):
        for key, count in (
            ("duplicate_rewards", rows - 1),
            ("conflicting_rewards", differ),
            ("unmatched_rewards", not used),
        ):
            if count:
                counts.notes[key].add(brief(id), count)
