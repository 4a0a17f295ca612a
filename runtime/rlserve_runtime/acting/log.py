"""Writes the decision log. docs/log.md describes the format."""

import base64
import contextlib
import datetime
import functools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rlserve_runtime.acting.batch import BatchInputs, BatchOutputs, leaves
from rlserve_runtime.acting.recent import RecentDecisions
from rlserve_runtime.engines.decision import Decision, decision_id
from rlserve_runtime.engines.options import Sampling
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import Error, InputError
from rlserve_runtime.format.manifest import Entry, Manifest, unprocessed
from rlserve_runtime.format.nesting import layout_of, pack
from rlserve_runtime.support import schema
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.file_lock import locked
from rlserve_runtime.support.messages import brief

VERSION = 1
OPENING = b'{"decision_id":"'  # Every line starts with this.

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_open_privately = functools.partial(os.open, mode=0o600)  # A log holds raw observations.


class LogError(Error):
    """The log cannot be written, so the decision was not returned."""


class DecisionLog:
    """Appends all of a call's lines, or none. Threads and local processes may share the file.

    The file is opened and locked for every write. So a killed process loses no buffered lines, there is no open file
    to close or for a forked child to inherit, and a new file is started after log rotation.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._end = (0, 0)  # The file's inode and size after the last write.
        self._described: set[str] = set()  # The ids of the policies whose spaces are already in the file.
        self._recent = RecentDecisions()
        self._unwritten = 0  # The size of the last write, if it failed.

    def probe(self) -> None:
        """Raises `LogError` if the log is not writable. After a failed write, it test-writes the same size."""
        with self._opened() as file:
            if os.fstat(file.fileno()).st_size:
                self._require_log(file)
            if self._unwritten:
                with locked(file, wait=True):
                    size = os.fstat(file.fileno()).st_size
                    try:
                        _write_all(file, OPENING.ljust(self._unwritten))  # A reader sees this as a truncated line.
                    finally:
                        file.truncate(size)
                self._unwritten = 0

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

    def write(self, manifest: Manifest, rows: BatchInputs, resets: Sequence[bool], outcome: BatchOutputs) -> None:
        if not rows.ids:
            return
        records = _records(manifest, rows, resets, outcome)
        lines = [_encode(record).encode() for record in records]
        with self._opened() as file, locked(file, wait=True) as alone:
            found = os.fstat(file.fileno())
            torn = False
            if (found.st_ino, found.st_size) != self._end:
                if found.st_ino != self._end[0] or found.st_size < self._end[1]:
                    self._described, self._recent = set(), RecentDecisions()
                if found.st_size:
                    self._require_log(file)
                    file.seek(-1, os.SEEK_END)  # A writer that was killed may have left half a line.
                    torn = file.read(1) != b"\n"
            entries = self._recent.checked(manifest, rows)
            if manifest.id not in self._described:
                lines[0] = _encode(records[0] | {"spaces": _spaces(manifest)}).encode()
            data = b"\n".join([*[b""] * torn, *lines, b""])
            end = (found.st_ino, found.st_size + len(data))
            try:
                self._unwritten = len(data)
                _write_all(file, data)
            except BaseException:
                if alone:  # Remove the lines, or they would get the rewards of the decisions that replace them.
                    with contextlib.suppress(OSError):
                        file.truncate(found.st_size)
                raise
            self._end, self._unwritten = end, 0
            self._recent.add(entries)
            self._described.add(manifest.id)

    def _require_log(self, file: BinaryIO) -> None:
        """Raises unless the file is a decision log.

        Its first lines may be truncated. A complete line without a policy id may come from a rewards file.
        """
        file.seek(0)
        for line in map(bytes.rstrip, file.read(1024).splitlines()):
            opens_alike = line and OPENING.startswith(line[: len(OPENING)])
            if not opens_alike or (line.endswith(b"}") and b'"policy_id":' not in line):
                raise LogError(f"{self._path} is not a decision log, so nothing was added to it. Name another file.")
            if len(line) >= len(OPENING):  # A shorter one, such as the "{" of indented JSON, shows too little.
                return

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with open(self._path, "a+b", buffering=0, opener=_open_privately) as file:
                yield file
        except OSError as error:
            raise LogError(
                f"Cannot write the log {self._path}: {error.strerror or error}. "
                "Check its folder, its permissions and the free space."
            ) from error


def _write_all(file: BinaryIO, data: bytes) -> None:
    left = memoryview(data)
    while left:
        left = left[file.write(left) :]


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
    if not entries[0].path:
        return list(columns[0].tolist())
    layout = layout_of(entries)
    return [pack(layout, row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def _records(
    manifest: Manifest, rows: BatchInputs, resets: Sequence[bool], outcome: BatchOutputs
) -> list[dict[str, Any]]:
    count = len(rows.ids)
    columns: dict[str, Sequence[Any]] = {
        "decision_id": list(map(decision_id, rows.seeds, rows.ids, rows.t)),
        "time": [datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")[:-6] + "Z"] * count,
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
