"""Streams a log's lines, and turns them into the arrays of one policy."""

import base64
import contextlib
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, AnyStr, NamedTuple, TypeVar, cast

import numpy as np

from rlserve.logs.tally import Tally
from rlserve_runtime.acting.batch import leaves, stacked_masks, stacked_observations
from rlserve_runtime.acting.log import OPENING, VERSION
from rlserve_runtime.engines.inputs import masks_by_action
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Action, Entry, State
from rlserve_runtime.format.nesting import layout_of
from rlserve_runtime.format.versions import RELEASE
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array, all_finite
from rlserve_runtime.support.messages import brief

T = TypeVar("T")

_CHUNK_LINES, _CHUNK_BYTES = 2048, 2**21
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_CLOSING = re.compile(rb'"version":[0-9]+}\W*$')
_KEYS = {"decision_id": str, "policy_id": str, "seed": int, "id": int | str, "t": int, "log_prob": int | float | None}


class Line(NamedTuple):
    record: dict[str, Any]
    path: Path
    number: int

    @property
    def place(self) -> str:
        return f"line {self.number:,} of {self.path}"


@contextlib.contextmanager
def opened(path: Path, what: str) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the {what} {path}: {reason}. Check the path, and that it is complete.") from None


def lines_of(file: IO[AnyStr], path: Path, limit: limits.Limit) -> Iterator[AnyStr]:
    """Yields lines one at a time, each within the size limit, so that a small .gz cannot fill the memory."""
    while line := file.readline(limit.most + 1):
        if len(line) > limit.most:
            raise InputError(limit.refusal(f"A line of {path}"))
        yield line


def read_log(paths: Sequence[Path], torn: Tally) -> Iterator[list[Line]]:
    """Yields bounded chunks of lines. A line cut short by a killed writer is counted in `torn`. Other damage raises."""
    for path in paths:
        chunk, size = [], 0
        with opened(path, "log") as file:
            for number, text in enumerate(lines_of(file, path, limits.LINE), 1):
                chunk += _decisions(text, path, number, torn)
                size += len(text)
                if len(chunk) >= _CHUNK_LINES or (chunk and size > _CHUNK_BYTES):
                    yield chunk
                    chunk, size = [], 0
        if chunk:
            yield chunk


def blaming_line(lines: Sequence[Line], convert: Callable[[Sequence[Line]], T]) -> T:
    """Returns `convert(lines)`. If that fails, the error names the first line that it refuses."""
    try:
        return convert(lines)
    except InputError as error:
        if len(lines) == 1:
            raise InputError(f"The policy does not fit {lines[0].place}. {error}") from None
        for half in (lines[: len(lines) // 2], lines[len(lines) // 2 :]):
            blaming_line(half, convert)
        raise


def observations(entries: Sequence[Entry], lines: Sequence[Line]) -> list[Array]:
    return list(map(stacked_observations, entries, _columns(entries, "obs", lines)))


def actions(entries: Sequence[Action], lines: Sequence[Line]) -> list[Array]:
    try:
        return list(map(stacked_observations, entries, _columns(entries, "action", lines)))
    except InputError as error:
        raise InputError(str(error).replace("Observation", "Action", 1)) from None


def masks(entries: Sequence[Action], lines: Sequence[Line]) -> dict[str, Array]:
    discrete, given = [action for action in entries if action.sizes], [line.record.get("mask") for line in lines]
    if not any(given) and not any(action.masked for action in discrete):
        return {}
    columns = zip(*(masks_by_action(discrete, mask) for mask in given), strict=True)
    return {action.name: stacked_masks(action, column) for action, column in zip(discrete, columns, strict=True)}


def states(entries: Sequence[State], lines: Sequence[Line]) -> list[Array]:
    result = []
    for entry in entries:
        try:
            parts = [base64.b64decode(line.record["state"][entry.tensor], validate=True) for line in lines]
            result.append(np.stack([np.frombuffer(part, "<f4").reshape(entry.shape) for part in parts]))
        except (KeyError, TypeError, ValueError):
            raise InputError(f"It has no state {entry.tensor!r} of shape {list(entry.shape)}.") from None
        if not all_finite(result[-1]):
            raise InputError(f"Its state {entry.tensor!r} is not finite.")
    return result


def column(key: str, lines: Iterable[Line]) -> list[Any]:
    return [line.record[key] for line in lines]


def _columns(entries: Sequence[Entry], key: str, lines: Sequence[Line]) -> Iterable[Sequence[Any]]:
    layout, values = layout_of(entries), column(key, lines)
    return (
        [values]
        if layout == 0
        else zip(*map(leaves, itertools.repeat(layout), values, itertools.repeat(key)), strict=True)
    )


def _decisions(text: bytes, path: Path, number: int, torn: Tally) -> list[Line]:
    """Parses a line, usually as one decision.

    In a shared file, a decision can follow a killed writer's partial line.
    """
    try:
        line = Line(json.loads(text), path, number)
    except (ValueError, RecursionError):
        first, *others = text.split(OPENING)
        if len(parts := [first] * bool(first) + [OPENING + each for each in others]) > 1:
            return [each for part in parts for each in _decisions(part, path, number, torn)]
        if _is_torn(text.strip(b"\r\n\0")):
            torn.add(Line({}, path, number).place)
        elif text.strip(b" \t\r\n\0"):
            raise _not_a_decision(Line({}, path, number), "it is not JSON") from None
        return []
    _check(line)
    return [line]


def _is_torn(text: bytes) -> bool:
    return bool(text) and OPENING.startswith(text[: len(OPENING)]) and not _CLOSING.search(text)


def _check(line: Line) -> None:
    record: Any = line.record
    if type(record) is not dict or type(record.get("version")) is not int:
        raise _not_a_decision(line, "it has no version that is a whole number")
    if record["version"] != VERSION:
        raise InputError(
            f"In {line.place} the version is {brief(record['version'])}, but rlserve {RELEASE} reads {VERSION}. "
            "Upgrade rlserve."
        )
    for key, kind in _KEYS.items():
        if not isinstance(record.get(key), kind):
            raise _not_a_decision(line, f"its {key} is {brief(record.get(key))}")
    if not (record.keys() >= {"log_prob", "obs", "action"} and abs(record["log_prob"] or 0) < _LARGEST_FLOAT32):
        raise _not_a_decision(line, "it lacks an obs, an action or a finite log_prob")
    if record["log_prob"] is not None:  # A diffusion or flow policy has none.
        record["log_prob"] = float(record["log_prob"])  # numpy would store a very large integer as an object.


def _not_a_decision(line: Line, fault: str) -> InputError:
    return InputError(f"There is no decision in {line.place}: {fault}. Pass a file that --log or log= wrote.")
