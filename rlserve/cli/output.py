"""Plain-text output that the commands share."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from rlserve_runtime.support.messages import printable

FOUND_A_FAULT, COULD_NOT_RUN = 1, 2
"""Exit statuses."""


def print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


def table(rows: Sequence[Sequence[object]], align: str = "") -> str:
    """Formats rows as padded columns. `align` has `>` for each right-aligned column, and `<` for the others."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = align.ljust(len(widths), "<")
    lines = ("  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in cells)
    return "\n".join(lines)


def print_json(data: Any) -> None:
    print(_json(data, "").replace("##[", r"##\u005b"))


def _json(data: Any, indent: str) -> str:
    """Formats indented JSON, with each list of plain values on one line so that it reads and diffs well."""
    inner = indent + "  "
    if isinstance(data, dict) and data:
        lines, ends = [f"{json.dumps(key)}: {_json(value, inner)}" for key, value in data.items()], "{}"
    elif isinstance(data, list | tuple) and any(isinstance(item, dict) for item in data):
        lines, ends = [_json(item, inner) for item in data], "[]"
    else:
        return json.dumps(data, allow_nan=False)
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"


def file_size(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
