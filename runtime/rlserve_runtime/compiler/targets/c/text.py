"""Turns a file's text and numbers into source. Text from a policy reaches the source only through these functions."""

import importlib.resources
import json
import re
import string
import textwrap
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import ArrayLike

from rlserve_runtime.compiler.targets.c_source import kernel_text, literal

_WIDTH = 120


def template(name: str) -> string.Template:
    """Returns a file of `templates`, with each file that it includes in quotes written in its place."""
    return string.Template(_HEX_FLOAT.sub(_as_decimal, _with_includes(name)))


def identifier(text: str) -> str:
    """Returns the text's runs of ASCII letters and digits, joined by underscores. It may be empty."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))


def label_name(label: str) -> str:
    """Like `identifier`, but it spells out a sign at either end, which may be all that tells two labels apart."""
    return identifier(re.sub(r"^[-+]|[-+]$", lambda sign: " minus " if sign[0] == "-" else " plus ", label))


def distinct(name: str, taken: set[str], reserved: Collection[str] = ()) -> str:
    """Returns `name`, with a number added if it is taken or reserved, and adds the result to `taken`."""
    result, number = name + "_" * (name in reserved), 1
    while result in taken:
        result = f"{name}_{(number := number + 1)}"
    taken.add(result)
    return result


def quoted(text: str) -> str:
    """Quotes text for a comment. It cannot end the comment or the line, or form a trigraph."""
    return json.dumps(text).replace("*", r"\u002a").replace("??", r"?\u003f")


def string_literal(text: str) -> str:
    escaped = (
        chr(byte) if re.fullmatch(rb"[ !#-)+->@-\[\]-~]", bytes([byte])) else _escape(byte) for byte in text.encode()
    )
    return f'"{"".join(escaped)}"'


def numbers(values: ArrayLike) -> list[str]:
    flat = np.ravel(values)
    return list(map(literal if flat.dtype.kind == "f" else str, flat.tolist()))


def wrapped(items: Iterable[str], indent: int = 4) -> str:
    """Returns the items of an initialiser, in lines."""
    lines, line = [], ""
    for item in items:
        if line and indent + len(line) + len(item) + 2 > _WIDTH:
            lines.append(line)
            line = ""
        line += f"{' ' * bool(line)}{item},"
    return indented([*lines, line], indent)


def indented(lines: Iterable[str], indent: int = 4) -> str:
    return textwrap.indent("\n".join(lines), " " * indent)


def _escape(byte: int) -> str:
    return r"\"" if byte == ord('"') else f"\\{byte:03o}"


def _with_includes(name: str) -> str:
    file = importlib.resources.files(__package__).joinpath("templates", name)
    text = file.read_text(encoding="utf-8") if file.is_file() else kernel_text(name)
    return re.sub(r'^#include "([\w.]+)"\n', lambda found: _with_includes(found[1]), text, flags=re.MULTILINE)


_HEX_FLOAT = re.compile(r"(0x1(?:\.[0-9a-f]+)?p-?\d+)(f?)")  # C++ has these only from C++17.


def _as_decimal(found: re.Match[str]) -> str:
    return literal(float.fromhex(found[1])) if found[2] else repr(float.fromhex(found[1]))
