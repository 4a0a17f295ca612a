"""A lock on an open file, between threads and processes. The system releases it when its holder dies."""

import contextlib
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def locked(file: BinaryIO, *, wait: bool) -> Iterator[bool]:
    """Yields True, or False on a file system that has no locks.

    Raises:
        BlockingIOError: Someone else holds the lock, and `wait` is False.
    """
    import filelock  # Imported here, so that an application with no log starts faster.

    try:
        is_held = filelock.lock_descriptor(file.fileno(), blocking=wait, poll_interval=0.0002)
    except OSError:
        is_held = None
    if is_held is False:
        raise BlockingIOError
    try:
        yield bool(is_held)
    finally:
        if is_held:  # Closing the file is not enough, since a child that was forked meanwhile has it open too.
            filelock.unlock_descriptor(file.fileno())
