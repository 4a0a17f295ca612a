"""Lets one thread at a time use onnxruntime's GPU providers. With two, WebGPU crashes, even when freeing a buffer."""

import atexit
import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from rlserve_runtime.engines.gpu.process import claim_gpus, owns_gpus

_lock = threading.RLock()
_dropped: collections.deque[Any] = collections.deque()


class DeviceHandle:
    """Holds an onnxruntime object, and frees it under the lock, whichever thread releases it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __del__(self) -> None:
        _dropped.append(vars(self).pop("value"))
        if owns_gpus() and _lock.acquire(blocking=False):
            try:
                _dropped.clear()
            finally:
                _lock.release()


@contextlib.contextmanager
def device_lock() -> Iterator[None]:
    claim_gpus()
    with _lock:
        _dropped.clear()
        yield


@atexit.register
def _keep_the_lock() -> None:
    """Takes the lock at exit. The process aborts if Python stops a daemon thread that is inside onnxruntime."""
    if owns_gpus():
        _lock.acquire(timeout=10)
