"""Reads the TOML and JSON files that people type, however their editor saved them."""

import codecs
import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlserve_runtime.errors import InputError


def read_document(path: str | os.PathLike[str], what: str) -> dict[str, Any]:
    """Reads one table. `what` names the file's role in errors: "spec", "config"."""
    path = Path(path)
    try:
        text = _decode(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"Line {line} of the {what} {path} is not UTF-8. Save the file as UTF-8.") from None
    if not text.strip():
        raise InputError(f"The {what} {path} is empty. Write it again, or leave it out.")
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        document = json.loads(text, object_pairs_hook=_unique_keys) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " Replace its curly quotes with straight ones." if set(text) & set("\u201c\u201d") else ""
        hint += " Replace its non-breaking spaces with plain ones." * ("\xa0" in text)
        language = "JSON" if is_json else "TOML"
        raise InputError(f"The {what} {path} is not valid {language}: {error}.{hint}") from None
    if not isinstance(document, dict):
        raise InputError(f"The {what} {path} must hold keys and values, not a {type(document).__name__}.")
    return document


def without_numpy(value: Any) -> Any:
    """A document written in Python, with flat lists for arrays and plain numbers for numpy's."""
    if isinstance(value, Mapping):
        return {key: without_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_numpy(item) for item in value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return (array.ravel() if array.ndim else array).tolist()
    return value


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:  # UTF-16 without a byte-order mark; the first character is ASCII.
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table
