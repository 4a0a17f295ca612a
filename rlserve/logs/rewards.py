"""Reads rewards by decision id, from CSV or JSON Lines as spreadsheets and warehouses write them."""

import codecs
import csv
import io
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rlserve.logs.reading import lines_of, opened
from rlserve.logs.tally import Tally
from rlserve_runtime.errors import InputError
from rlserve_runtime.support import limits
from rlserve_runtime.support.messages import brief

OPENING = '{"received":"'  # Every line that the server writes starts with this.
LIMIT = 1e38  # Rewards stay below this, since the trainer computes in float32.

_BEFORE_OPENING = re.compile(f"(?<=.)(?={re.escape(OPENING)})")
_ID_COLUMNS = ("decision_id", "id")
_DELIMITERS = ",;\t|"
_HEADER_LINES = 30  # A report's title and notes may come first.
_JSON_LINE = re.compile(r'\{"[^"]*":')
_NULLS = frozenset({"", "null", "none", "nan", "na", "n/a", "#n/a", r"\n"})
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-"} | dict.fromkeys("$€£¥ \xa0\u202f\u2009'\u2019"))
_NUMBERS = {
    ".": re.compile(r"[+-]?(([0-9]{1,3}(,[0-9]{3})+|[0-9]+)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?"),
    ",": re.compile(r"[+-]?(([0-9]{1,3}(\.[0-9]{3})+|[0-9]+)(,[0-9]*)?|,[0-9]+)(e[+-]?[0-9]+)?"),
}


@dataclass(frozen=True, kw_only=True)
class Rewards:
    """Where the rewards are, and how to read them.

    Attributes:
        id_column: The default is `decision_id`, or else `id`.
        decimal: The decimal mark. Without it, a number such as 1,234 that could be read two ways is an error.
        duplicates: How to combine an id's differing rewards. With None, a few such ids are allowed, and get the last.
        missing: The reward for a decision that has none, or "unknown" to skip it. With None, only a few may have none.
    """

    paths: tuple[Path, ...]
    id_column: str | None = None
    reward_column: str = "reward"
    decimal: Literal[".", ","] | None = None
    duplicates: Literal["last", "first", "sum"] | None = None
    missing: float | Literal["unknown"] | None = None


def read_rewards(source: Rewards, torn: Tally | None = None) -> Iterator[tuple[str, float | None]]:
    """Yields each row's id, and its reward or None for an empty cell.

    A line that a killed server cut short is skipped, and counted in `torn`.
    """
    torn = Tally() if torn is None else torn
    for path in source.paths:
        with opened(path, "rewards") as file:
            start = file.peek(8)[:8]  # type: ignore[attr-defined]
            if start.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
                raise InputError(f"{path} is a workbook, an archive or Parquet. Export it as CSV or JSON Lines.")
            # Letters from a legacy code page are harmless in other columns. In an id, they leave the reward unmatched.
            text = io.TextIOWrapper(file, json.detect_encoding(start), errors="replace", newline="")
            lines = lines_of(text, path, limits.REWARD_ROW)
            head = list(itertools.islice(lines, _HEADER_LINES))
            is_json = "".join(head).lstrip().startswith(("{", "[{", "[\n", "[\r")) or any(map(_JSON_LINE.match, head))
            rows = _json_rows(source, path, head, lines, torn) if is_json else _csv_rows(source, path, head, lines)
            for number, id, reward, decimal in rows:
                try:
                    yield _id(id), _number(reward, source.decimal, decimal)
                except ValueError as error:
                    raise InputError(f"In line {number:,} of {path}, {error}") from None


_Row = tuple[int, Any, Any, str | None]
"""A line's number, id and reward, and the decimal mark that the file's kind implies."""


def _json_rows(source: Rewards, path: Path, head: list[str], rest: Iterable[str], torn: Tally) -> Iterator[_Row]:
    names: tuple[str, ...] = ()
    misnamed = None  # This error is raised at the end if no line has a reward.
    lines = enumerate(itertools.chain(head, rest), 1)
    rows = ((number, row) for number, text in lines for row in _objects(text, path, number, torn))
    for number, row in rows:
        if not (names and names[0] in row and names[1] in row):
            id_name, reward_name = _find(source, row)
            if id_name is None:
                raise _no_columns(source, f"Line {number:,} of {path}", list(row))
            if reward_name is None:  # Data warehouses omit the key of a null value.
                if misnamed is None and len(row) > 1:
                    misnamed = _no_columns(source, f"Line {number:,} of {path}", list(row))
                yield number, row[id_name], None, "."
                continue
            names = (id_name, reward_name)
        yield number, row[names[0]], row[names[1]], "."
    if misnamed and not names:
        raise misnamed


def _objects(text: str, path: Path, number: int, torn: Tally) -> list[dict[str, Any]]:
    """Parses a line, usually as one object. In a shared file, one can follow a killed server's partial line."""
    if not (text := text.lstrip(codecs.BOM_UTF8.decode()).strip(" \t\r\n\x1a\0")):
        return []
    try:
        row = json.loads(text)
    except (ValueError, RecursionError):
        if len(parts := _BEFORE_OPENING.split(text)) > 1:
            return [row for part in parts for row in _objects(part, path, number, torn)]
        if OPENING.startswith(text[: len(OPENING)]):
            torn.add(f"line {number:,} of {path}")
            return []
        row = None
    if not isinstance(row, dict):
        raise InputError(f"Line {number:,} of {path} is not a JSON object. Write one whole object on each line.")
    return [row]


def _csv_rows(source: Rewards, path: Path, head: list[str], rest: Iterable[str]) -> Iterator[_Row]:
    skipped, delimiter, header = _header(source, path, head)
    id_at, reward_at = (header.index(str(name)) for name in _find(source, header))
    row_size = 0

    def counted(line: str) -> str:  # A quoted cell may hold line ends, so one row can be any number of lines.
        nonlocal row_size
        if (row_size := row_size + len(line)) > limits.REWARD_ROW.most:
            raise InputError(limits.REWARD_ROW.refusal(f"A row of {path}"))
        return line

    lines = map(counted, itertools.chain(head[skipped:], rest))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            number, row_size = skipped + reader.line_num, 0
            if any(cell.strip() for cell in row[len(header) :]):
                raise InputError(
                    f"Line {number:,} of {path} has {len(row)} cells, but the header has {len(header)}. "
                    f"Put quotes around a cell that holds {delimiter!r}."
                )
            id, reward = (row[at].strip(" \t\xa0\x1a") if at < len(row) else "" for at in (id_at, reward_at))
            if (id or reward) and reward != header[reward_at].strip():  # Files that were joined repeat their header.
                yield number, id, reward, "." if delimiter == "," else None
    except csv.Error as error:
        raise InputError(
            f"Line {skipped + reader.line_num:,} of {path} is not CSV: {error}. Check its quotes."
        ) from None


def _header(source: Rewards, path: Path, head: list[str]) -> tuple[int, str, list[str]]:
    """Returns the number of lines up to and including the header, the delimiter, and the header's cells."""
    widest: list[str] = []
    for (index, text), delimiter in itertools.product(enumerate(head), _DELIMITERS):
        try:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            continue
        id_name, reward_name = _find(source, cells)
        if id_name is not None and reward_name is not None:
            for name in (id_name, reward_name):
                if list(map(_folded, cells)).count(_folded(name)) > 1:
                    raise InputError(f"{path} has two columns named {name!r}. Rename one.")
            return index + 1, delimiter, cells
        widest = max(widest, cells, key=len)
    if not "".join(head).strip():
        raise InputError(f"{path} is empty. It needs the columns decision_id and reward.")
    raise _no_columns(source, str(path), widest)


def _find(source: Rewards, names: Iterable[str]) -> tuple[str | None, str | None]:
    known = {_folded(name): name for name in names}
    wanted = _ID_COLUMNS if source.id_column is None else [source.id_column]
    return next((known[key] for key in map(_folded, wanted) if key in known), None), known.get(
        _folded(source.reward_column)
    )


def _folded(name: str) -> str:
    """Normalises a column name, so that "Decision ID", "decisionId" and "DECISION_ID" are equal."""
    return re.sub(r"[\W_]", "", name.casefold())


def _no_columns(source: Rewards, place: str, found: list[str]) -> InputError:
    return InputError(
        f"{place} has the columns {brief(found)}, but needs {source.id_column or 'decision_id'!r} and "
        f"{source.reward_column!r}. Add a header, or name yours with --id-column and --reward-column."
    )


def _id(value: object) -> str:
    if isinstance(value, str):
        return value.strip().encode(errors="replace").decode()
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    raise ValueError(f"the id is {brief(value)}. It must be text or a whole number.")


def _number(value: object, decimal: str | None, implied: str | None) -> float | None:
    if value is None or isinstance(value, bool):
        return None if value is None else float(value)
    text = repr(value) if isinstance(value, int | float) else value
    if isinstance(text, str):
        number = _parsed(text, ".", ".") if text is not value else _parsed(text, decimal, implied)
        if number is None or abs(number) < LIMIT:
            return number
    raise ValueError(f"the reward is {brief(value)}. It must be a finite number, true or false, or empty.")


def _parsed(given: str, decimal: str | None, implied: str | None) -> float | None:
    """Parses a reward's text. Returns None for a null, and infinity for text that is not a number."""
    text = unicodedata.normalize("NFKC", given).lower().translate(_SIGNS)
    if text in _NULLS or text in _WORDS:
        return _WORDS.get(text)
    scale = 100 if text.endswith("%") else 1
    text = re.sub(r"^\((.*)\)$", r"-\1", text.removesuffix("%")) if text[-1] in ")%" else text
    marks = [mark for mark in decimal or ".," if _NUMBERS[mark].fullmatch(text)]
    if len(marks) == 2 and ("." in text or "," in text):  # A mark with three digits after it may group thousands.
        if text.lstrip("+-").startswith("0") or (implied == "." and "." in text):
            marks = ["." if "." in text else ","]
        else:
            raise ValueError(f"the reward {brief(given)} can be read two ways. Pass --decimal . or --decimal ,")
    if not marks:
        return math.inf
    return float(text.replace(",", "") if marks[0] == "." else text.replace(".", "").replace(",", ".")) / scale
