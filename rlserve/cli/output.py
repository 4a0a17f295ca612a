"""Plain-text output that the commands share."""

import json
from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file cannot forge a line or drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(rows: Sequence[Sequence[object]], align: str = "") -> str:
    """Columns padded to fit. `align` has a `>` for each right-aligned column, and `<` for the others."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = align.ljust(len(widths), "<")
    lines = ("  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in cells)
    return "\n".join(lines)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def file_size(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
