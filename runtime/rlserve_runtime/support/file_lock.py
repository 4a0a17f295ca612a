"""A lock on an open file, between threads and processes. The system releases it when its holder dies."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def locked(file: BinaryIO, *, wait: bool) -> Iterator[bool]:
    """Yields whether the lock is held, which it is unless the file system has none. It may move the file's position.

    Raises:
        BlockingIOError: Another holds it, and `wait` is False.
    """
    try:
        _lock(file, wait)
        held = True
    except BlockingIOError:
        raise
    except (OSError, ImportError):
        held = False
    try:
        yield held
    finally:
        if held:  # Closing the file would not do, since a child that was forked meanwhile has it open too.
            _unlock(file)


if sys.platform == "win32":
    import msvcrt

    _FAR = 2**40  # Windows keeps readers out of a locked range, so it lies past any file's end.

    def _lock(file: BinaryIO, wait: bool) -> None:
        file.seek(_FAR)
        while True:
            try:
                return msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            except PermissionError:
                if not wait:
                    raise BlockingIOError from None
            time.sleep(0.001)  # Its own way of waiting tries once a second.

    def _unlock(file: BinaryIO) -> None:
        file.seek(_FAR)
        msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)

else:

    def _lock(file: BinaryIO, wait: bool) -> None:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _unlock(file: BinaryIO) -> None:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_UN)
