"""One thread at a time in onnxruntime's GPU providers. With two, WebGPU's crashes, even to free a buffer."""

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
    """An object of onnxruntime's, which is freed under the lock whichever thread lets go of it."""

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
    """A daemon thread that is inside onnxruntime when Python stops it aborts the process."""
    if owns_gpus():
        _lock.acquire(timeout=10)
