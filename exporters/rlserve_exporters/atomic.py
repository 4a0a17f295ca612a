"""Writes that either finish or leave the destination as it was.

A writer works in a staging folder and locks a file beside it. The lock file is created first and removed last,
so an unlocked one means that its writer was killed. The next writer in that folder removes the leftovers.
"""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from rlserve_runtime.errors import Error
from rlserve_runtime.support.file_lock import locked

STAGING_PREFIX = ".rlserve-partial-"

_SET_ASIDE = "set-aside"


@contextlib.contextmanager
def writing(destination: Path) -> Iterator[None]:
    """Turns an `OSError` into an rlserve `Error` that names the destination."""
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot write {destination}: {error.strerror or error}. Check the folder's permissions and free space."
        ) from error


@contextlib.contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """Yields a temporary folder beside `destination`, and so on the same file system. It is removed afterwards."""
    with writing(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with _staging_in(destination.parent) as folder:
            yield folder


def probe(folder: Path) -> None:
    """Raises `OSError` unless the folder can be written to or created."""
    with _staging_in(next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())):
        pass


def commit(staged: Path, destination: Path) -> None:
    """Flushes a finished file or folder to disk, and moves it from its staging folder into place."""
    for path in [*(staged.rglob("*") if staged.is_dir() else ()), staged]:
        _flush(path)
    if not (staged.is_dir() and destination.is_dir()):
        staged.replace(destination)
    elif not _exchange(staged, destination):  # No plain rename replaces a folder.
        aside = staged.parent / _SET_ASIDE
        aside.mkdir()
        destination.replace(aside / destination.name)
        staged.replace(destination)
    _flush(destination.parent)


def write_bytes(destination: Path, data: bytes) -> None:
    with staging(destination) as folder:
        (folder / "partial").write_bytes(data)
        commit(folder / "partial", destination)


def sweep(folder: Path) -> None:
    """Removes what killed writers left in a folder. The files of running writers are kept."""
    for lock in list(folder.glob(f"{STAGING_PREFIX}*.lock")):
        # The writer is still running, has just finished, or belongs to another user.
        with contextlib.suppress(OSError):
            with lock.open("r+b", buffering=0) as file, locked(file, wait=False) as held:
                if not held or _is_foreign(lock.with_suffix("")):
                    continue
                _clear(lock.with_suffix(""))
            _retire(lock)


@contextlib.contextmanager
def _staging_in(parent: Path) -> Iterator[Path]:
    sweep(parent)
    folder = parent / (STAGING_PREFIX + os.urandom(6).hex())
    lock = folder.with_suffix(".lock")
    try:
        with lock.open("xb", buffering=0) as file, locked(file, wait=True):
            try:
                folder.mkdir()
                yield folder
            finally:
                _clear(folder)
    finally:
        _retire(lock)


def _is_foreign(folder: Path) -> bool:
    """Whether it is a symlink or another user's. In a shared folder, those could make a sweep touch other files."""
    if folder.is_symlink() or (folder / _SET_ASIDE).is_symlink():
        return True
    return sys.platform != "win32" and folder.exists() and folder.lstat().st_uid != os.geteuid()


def _clear(folder: Path) -> None:
    """Removes a staging folder. If an old folder was moved aside but never replaced, it is restored first."""
    with contextlib.suppress(OSError):  # On failure the folder stays for a later sweep.
        for old in list((folder / _SET_ASIDE).glob("*")):
            if not (folder.parent / old.name).exists():
                old.replace(folder.parent / old.name)
            else:
                old.replace(folder / "replaced")  # If removal stops halfway, a later sweep must not restore it.
        shutil.rmtree(folder)


def _retire(lock: Path) -> None:
    with contextlib.suppress(OSError):
        if not lock.with_suffix("").exists():
            lock.unlink()


def _flush(path: Path) -> None:
    if path.is_file():
        with path.open("rb+") as file:  # Windows flushes only what is open for writing.
            os.fsync(file.fileno())
        return
    with contextlib.suppress(OSError):  # Windows cannot open a folder, and some file systems cannot flush one.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two folders in one step, if the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_fdcwd, rename_exchange = -100, 2
    return bool(rename and rename(at_fdcwd, os.fsencode(one), at_fdcwd, os.fsencode(other), rename_exchange) == 0)
