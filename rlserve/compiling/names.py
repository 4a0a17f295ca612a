"""Chooses the name of a compiled policy's files and functions."""

import os
from pathlib import Path

from rlserve_runtime.compiler.targets.c.text import identifier
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.policy_file import Source
from rlserve_runtime.support.messages import brief

_LONGEST = 100

# NAME.h would hide one of these system headers, or NAME_OK would be one of POSIX's macros.
_TAKEN = """
alloca assert complex ctype direct dirent dlfcn endian errno error fcntl features fenv float immintrin inttypes io
limits link locale malloc math memory poll process pthread sched search semaphore setjmp signal stdalign stdarg
stdatomic stdbool stddef stdint stdio stdlib string strings tgmath threads time uchar unistd wait wchar wctype windows
f r w x
"""


def checked_name(name: object, file: Source) -> str:
    if name is None:
        return _usable(Path(file).stem) if isinstance(file, str | os.PathLike) else "policy"
    if not isinstance(name, str) or name != _usable(name):
        raise InputError(
            f"name cannot be {brief(name)}. It must be letters and digits with single underscores between them, "
            f"and not the name of a system header. Try {_usable(str(name))!r}."
        )
    return name


def _usable(text: str) -> str:
    name = identifier(text)[:_LONGEST].rstrip("_")
    return name if name[:1].isalpha() and name.lower() not in _TAKEN.split() else f"policy_{name}".rstrip("_")
