"""Reads hand-written TOML and JSON files, in any UTF encoding and with any line endings."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlserve_runtime.errors import InputError
from rlserve_runtime.support import limits

_SLIPS = {
    "[\u201c\u201d]": "Replace its curly quotes with straight ones.",
    "\xa0": "Replace its non-breaking spaces with plain ones.",
    "^```": "Remove the ``` lines around it.",
}
_JSON_SLIPS = {
    r",\s*+[]}]": "Remove the comma before a closing bracket.",
    r"^[ \t]*+(#|//|/\*)": "Remove its comments, which JSON lacks, or write it as TOML.",
}
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{limits.NESTING.most}}}")


def read_document(path: str | os.PathLike[str], what: str) -> dict[str, Any]:
    """Reads one table. `what` names the file's role in errors: "spec", "config"."""
    path = Path(path)
    text = read_text(path, what)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        document = json.loads(text, object_pairs_hook=_unique_keys) if is_json else parse_toml(text)
    except RecursionError:
        raise InputError(limits.NESTING.refusal(f"The {what} {path}")) from None
    except ValueError as error:
        hint = slips_in(text, _SLIPS | _JSON_SLIPS if is_json else _SLIPS)
        language = "JSON" if is_json else "TOML"
        raise InputError(f"The {what} {path} is not valid {language}: {error}.{hint}") from None
    if not isinstance(document, dict):
        raise InputError(f"The {what} {path} must hold keys and values, not a {type(document).__name__}.")
    limits.check_nesting(document, f"The {what} {path}")
    return document


def read_text(path: Path, what: str) -> str:
    try:
        text = _decode(limits.read_file(path, limits.DOCUMENT, role=f"the {what} "))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"Line {line} of the {what} {path} is not UTF-8. Save the file as UTF-8.") from None
    if not text.strip():
        raise InputError(f"The {what} {path} is empty. Write it again, or leave it out.")
    return text


def slips_in(text: str, slips: Mapping[str, str] = _SLIPS) -> str:
    """Returns a sentence for each likely cause of a syntax error."""
    return "".join(f" {fix}" for pattern, fix in slips.items() if re.search(pattern, text, re.MULTILINE))


def parse_toml(text: str) -> dict[str, Any]:
    """Parses TOML. Raises RecursionError for a key with very many parts, on which tomllib needs quadratic memory."""
    if _DEEP_KEY.search(text):
        raise RecursionError
    return tomllib.loads(text)


def plain_document(value: Mapping[str, Any], what: str) -> Any:
    """Returns a copy of a Python dict, with arrays as flat lists and numpy scalars as plain numbers."""
    limits.check_nesting(value, f"The {what}")
    return _without_numpy(value)


def _without_numpy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_numpy(item) for item in value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return (array.ravel() if array.ndim else array).tolist()
    return value


def _decode(data: bytes) -> str:
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table
