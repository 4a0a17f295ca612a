"""Appends whole lines to a file that threads and local processes share. The log and the rewards file are such files."""

import contextlib
import datetime
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rlserve_runtime.errors import Error
from rlserve_runtime.support.file_lock import locked

_open_privately = functools.partial(os.open, mode=0o600)  # The lines hold users' data.


class LogError(Error):
    """The file cannot be written, so the call had no effect."""


class Kind(NamedTuple):
    """How to recognise a kind of file.

    Attributes:
        name, short_name: What messages call it.
        opening: What every line starts with.
        mark: What every complete line contains.
    """

    name: str
    short_name: str
    opening: bytes
    mark: bytes


class LineFile:
    """Appends all of a call's lines, or none.

    The file is opened and locked for every write. So a killed process loses no buffered lines, there is no open file
    to close or for a forked child to inherit, and a new file is started after log rotation.
    """

    def __init__(self, path: Path, kind: Kind) -> None:
        self._path, self._kind = path, kind
        self._end = (0, 0)  # The file's inode and size after the last write.
        self._unwritten = 0  # The size of the last write, if it failed.

    def probe(self) -> None:
        """Raises `LogError` if the file is not writable. After a failed write, it test-writes the same size."""
        with self._opened() as file:
            if os.fstat(file.fileno()).st_size:
                self._require_kind(file)
            if self._unwritten:
                with locked(file, wait=True):
                    size = os.fstat(file.fileno()).st_size
                    try:
                        _write_all(file, self._kind.opening.ljust(self._unwritten))  # A reader sees a truncated line.
                    finally:
                        file.truncate(size)
                self._unwritten = 0

    @contextlib.contextmanager
    def appending(self) -> Iterator[tuple[Callable[[Sequence[bytes]], None], bool]]:
        """Holds the lock. Yields a function to call once with the lines, and whether the file is a new one."""
        with self._opened() as file, locked(file, wait=True) as alone:
            found = os.fstat(file.fileno())
            inode, size, torn = found.st_ino, found.st_size, False
            if size and (inode, size) != self._end:
                self._require_kind(file)
                file.seek(-1, os.SEEK_END)  # A writer that was killed may have left half a line.
                torn = file.read(1) != b"\n"

            def append(lines: Sequence[bytes]) -> None:
                data = b"\n".join([*[b""] * torn, *lines, b""])
                try:
                    self._unwritten = len(data)
                    _write_all(file, data)
                except BaseException:
                    if alone:  # The caller is told that the call failed, so none of its lines may count.
                        with contextlib.suppress(OSError):
                            file.truncate(size)
                    raise
                self._end, self._unwritten = (inode, size + len(data)), 0

            yield append, inode != self._end[0] or size < self._end[1]

    def _require_kind(self, file: BinaryIO) -> None:
        """Raises unless the file is of this kind. Its first lines may be truncated."""
        name, _, opening, mark = self._kind
        file.seek(0)
        for line in map(bytes.rstrip, file.read(1024).splitlines()):
            opens_alike = line and opening.startswith(line[: len(opening)])
            if not opens_alike or (line.endswith(b"}") and mark not in line):
                raise LogError(f"{self._path} is not a {name}, so nothing was added to it. Name another file.")
            if len(line) >= len(opening):  # A shorter one, such as the "{" of indented JSON, shows too little.
                return

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with open(self._path, "a+b", buffering=0, opener=_open_privately) as file:
                yield file
        except OSError as error:
            raise LogError(
                f"Cannot write the {self._kind.short_name} {self._path}: {error.strerror or error}. "
                "Check its folder, its permissions and the free space."
            ) from error


def timestamp() -> str:
    """Returns the time for a line: UTC, in ISO 8601."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def _write_all(file: BinaryIO, data: bytes) -> None:
    left = memoryview(data)
    while left:
        left = left[file.write(left) :]
