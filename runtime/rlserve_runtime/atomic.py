"""Writes that either finish or leave the destination as it was."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rlserve_runtime.errors import Error

STAGING_PREFIX = ".rlserve-partial-"


@contextlib.contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A scratch folder beside `destination`, so on its file system, which is removed afterwards."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=destination.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise Error(
            f"Cannot write {destination}: {error.strerror or error}. Check the folder's permissions and free space."
        ) from error


def commit(staged: Path, destination: Path) -> None:
    """Flushes a finished file or folder to disk and moves it into place."""
    for path in staged.rglob("*") if staged.is_dir() else [staged]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    if not (staged.is_dir() and destination.is_dir()):
        staged.replace(destination)
        return
    # No rename replaces a folder. A kill between these two leaves the old one under the name `previous`.
    previous = destination.with_name(f"{destination.name}.previous{staged.parent.name}")
    destination.rename(previous)
    try:
        staged.rename(destination)
    except BaseException:
        previous.rename(destination)
        raise
    shutil.rmtree(previous, ignore_errors=True)


def write_bytes(destination: Path, data: bytes) -> None:
    with staging(destination) as folder:
        (folder / "partial").write_bytes(data)
        commit(folder / "partial", destination)
