"""Writes the decision log. docs/log.md describes the format."""

import base64
import functools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlserve_runtime.acting.batch import BatchInputs, BatchOutputs, leaves
from rlserve_runtime.acting.line_file import Kind, LineFile, timestamp
from rlserve_runtime.acting.recent import RecentDecisions
from rlserve_runtime.engines.decision import Decision, decision_id
from rlserve_runtime.engines.options import Sampling
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Entry, Manifest, unprocessed
from rlserve_runtime.format.nesting import pack_rows
from rlserve_runtime.support import schema
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief

VERSION = 1
OPENING = b'{"decision_id":"'  # Every line starts with this.

# A rewards file from elsewhere may open alike, but has no policy id.
_KIND = Kind("decision log", "log", OPENING, mark=b'"policy_id":')
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def _encode(record: Any) -> bytes:
    return _to_json(record).encode()


class DecisionLog:
    """Logs all of a call's decisions, or raises `LogError` and logs none. Threads and processes may share the file."""

    def __init__(self, path: Path) -> None:
        self._file = LineFile(path, _KIND)
        self._described: set[str] = set()  # The ids of the policies whose spaces are already in the file.
        self._recent = RecentDecisions()

    def probe(self) -> None:
        self._file.probe()

    def write_decision(
        self,
        verified: VerifiedPolicy,
        decision: Decision,
        obs: Any,
        mask: Any,
        sampling: Sampling,
        state: Sequence[Array],
        resets: Sequence[bool],
    ) -> None:
        """Logs one `act` call of an agent or a group. `state` is the state before the call."""
        manifest, signature, unbatched = verified.manifest, verified.signature, isinstance(decision.id, int | str)
        ids = (decision.id,) if unbatched else decision.id
        given = signature.converted(signature.by_tensor(obs, mask), ids, unbatched)
        rows = BatchInputs(
            seeds=np.ravel(decision.seed).tolist(),
            ids=ids,
            t=np.ravel(decision.t).tolist(),
            sampling=sampling,
            state=state,
            obs=[given[name] for name in signature.observations],
            masks={action.name: given[name] for name, action in signature.masks.items() if name in given},
        )
        actions = zip(manifest.actions, leaves(signature.action_layout, decision.action, "action"), strict=True)
        taken = [np.reshape(value, (len(ids), *action.shape)) for action, value in actions]
        self.write(manifest, rows, resets, BatchOutputs(taken, np.ravel(decision.log_prob), [], {}))

    def write(
        self,
        manifest: Manifest,
        rows: BatchInputs,
        resets: Sequence[bool],
        outcome: BatchOutputs,
        encode: Callable[[Any], bytes] = _encode,
    ) -> None:
        """Logs a batch. A caller that has a faster encoder of compact JSON than Python's passes it as `encode`."""
        if not rows.ids:
            return
        records = _records(manifest, rows, resets, outcome)
        lines = list(map(encode, records))
        with self._file.appending() as (append, is_new_file):
            if is_new_file:
                self._described, self._recent = set(), RecentDecisions()
            entries = self._recent.checked(manifest, rows)
            if manifest.id not in self._described:
                lines[0] = _encode(records[0] | {"spaces": _spaces(manifest)})
            append(lines)
            self._recent.add(entries)
            self._described.add(manifest.id)


def open_log(path: str | os.PathLike[str]) -> DecisionLog:
    """Returns this process's shared writer for the file, after checking that the file is writable."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"log is {brief(path)}, but must be the path of a file, such as 'decisions.jsonl'.")
    log = _writer(Path(path).absolute())
    log.probe()
    return log


_writer = functools.lru_cache(maxsize=64)(DecisionLog)


def by_row(entries: Sequence[Entry], columns: Sequence[Array]) -> list[Any]:
    """Returns each row as JSON data, in the environment's structure."""
    return pack_rows(entries, [column.tolist() for column in columns])


def _records(
    manifest: Manifest, rows: BatchInputs, resets: Sequence[bool], outcome: BatchOutputs
) -> list[dict[str, Any]]:
    count = len(rows.ids)
    columns: dict[str, Sequence[Any]] = {
        "decision_id": list(map(decision_id, rows.seeds, rows.ids, rows.t)),
        "time": [timestamp()] * count,
        "policy_id": [manifest.id] * count,
        "seed": rows.seeds,
        "id": rows.ids,
        "t": rows.t,
        **{name: np.broadcast_to(value, count).tolist() for name, value in rows.sampling.items()},
        "reset": resets,
    }
    if manifest.state:
        states = dict(zip(manifest.state_shapes, (state.astype("<f4") for state in rows.state), strict=True))
        columns["state"] = [
            {key: base64.b64encode(state[row].tobytes()).decode() for key, state in states.items()}
            for row in range(count)
        ]
    columns["obs"] = by_row(manifest.observations, rows.obs)
    if rows.masks:
        masks = zip(*(mask.astype(np.uint8).tolist() for mask in rows.masks.values()), strict=True)
        columns["mask"] = [dict(zip(rows.masks, row, strict=True)) for row in masks]
    columns["action"] = by_row(manifest.actions, outcome.actions)
    columns["log_prob"] = outcome.log_prob.tolist() if manifest.has_log_prob else [None] * count
    columns["version"] = [VERSION] * count
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _spaces(manifest: Manifest) -> dict[str, Any]:
    spaces: dict[str, Any] = {
        key: list(map(unprocessed, getattr(manifest, key))) for key in ("observations", "actions")
    }
    spaces |= {key: getattr(manifest, key) for key in ("control_period", "wrappers")}
    return {key: schema.plain(value) for key, value in spaces.items() if value is not None}
