"""One thread at a time on the GPU, and few threads ever.

The WebGPU provider crashes the process when two threads use it at once, even to free a buffer. The CUDA
provider captures every graph anew on each thread that runs it, and keeps them all. So one lock guards every
use, and the threads other than the main one hand their work to a single worker.
"""

import atexit
import collections
import contextlib
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rlserve_runtime.errors import DeviceError

T = TypeVar("T")

_lock = threading.RLock()
_jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
_dropped: collections.deque[tuple[Any, Callable[[Any], None] | None]] = collections.deque()
_owner: int | None = None  # The process that first used a GPU.


class Held:
    """Something that lives on a device, and is released in turn whichever thread lets go of it."""

    def __init__(self, value: Any, release: Callable[[Any], None] | None = None) -> None:
        self.value, self._release = value, release

    def __del__(self) -> None:
        _dropped.append((vars(self).pop("value"), self._release))
        if _owner == os.getpid() and _lock.acquire(blocking=False):
            try:
                _release_dropped()
            finally:
                _lock.release()


def in_turn(work: Callable[[], T]) -> T:
    if threading.current_thread() in (threading.main_thread(), _worker):
        with turn():
            _release_dropped()
            return work()
    with turn():
        if _worker.ident is None:
            _worker.start()
    future: Future[T] = Future()
    _jobs.put((work, future))
    return future.result()


def turn() -> contextlib.AbstractContextManager[object]:
    """For work that must stay on the caller's thread. It may not call `in_turn`."""
    global _owner
    if _owner not in (None, pid := os.getpid()):
        raise DeviceError(
            "This process was forked from one that had used a GPU, and drivers do not survive that. "
            "Start workers with multiprocessing's 'spawn' method, and load the policy in each."
        )
    _owner = pid
    return _lock


@atexit.register
def _take_the_last_turn() -> None:
    """A daemon thread that is inside onnxruntime when Python stops it aborts the process."""
    if _owner == os.getpid():
        _lock.acquire(timeout=10)


def _release_dropped() -> None:
    while _dropped:
        value, release = _dropped.popleft()
        if release:
            release(value)


def _do(work: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(in_turn(work))
    except BaseException as error:
        future.set_exception(error)


def _serve() -> None:
    while True:
        _do(*_jobs.get())


# A daemon, not an executor's thread: those refuse work once the main thread has ended.
_worker = threading.Thread(target=_serve, name="rlserve-gpu", daemon=True)
