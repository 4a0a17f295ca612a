"""onnxruntime's CUDA provider as a `Device`, and what only it can do: DLPack arrays, and noise made in place."""

import collections
import contextlib
import importlib.util
import io
import math
import weakref
from typing import Any

import numpy as np
import onnxruntime as ort

from rlserve_runtime.engines.gpu.cuda import Driver
from rlserve_runtime.engines.gpu.providers.device import Buffer
from rlserve_runtime.engines.gpu.providers.device_lock import Held, turn
from rlserve_runtime.errors import DeviceError
from rlserve_runtime.support import dlpack
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.dlpack import Borrowed, DeviceArray

_NON_BLOCKING = 1
_SPARE_RESULTS = 32


class Cuda:
    """Copies, kernels and graphs all go on one stream, so a step needs one wait, at its end.

    Memory comes from the driver. A session's own pool would hand out what a captured graph still uses as scratch.
    """

    provider = "CUDAExecutionProvider"
    advice = "onnxruntime-gpu needs a recent driver, and CUDA and cuDNN: pip install 'onnxruntime-gpu[cuda,cudnn]'."
    memory_kind = "cuda"
    software = False

    def __init__(self, index: int, driver: Driver) -> None:
        self.name, self.index, self.adapter, self._driver = f"cuda:{index}", index, driver.adapter, driver
        with driver:
            self.stream = driver.get("cuStreamCreate", _NON_BLOCKING)
        self._returned: collections.deque[Buffer] = collections.deque()
        self._spare: dict[int, list[Buffer]] = collections.defaultdict(list)
        if importlib.util.find_spec("nvidia"):  # Its libraries from pip are on no search path.
            with contextlib.redirect_stdout(io.StringIO()):
                ort.preload_dlls()

    def session(self, model: bytes, options: Any, *, capture: bool, tf32: bool) -> Any:
        settings = {
            "device_id": self.index,
            "user_compute_stream": self.stream,
            "enable_cuda_graph": int(capture),
            "use_tf32": int(tf32),
            "cudnn_conv_algo_search": "HEURISTIC",  # The default times every algorithm anew for each batch size.
        }
        providers = [(self.provider, {key: str(value) for key, value in settings.items()})]
        with self._driver:
            return ort.InferenceSession(model, options, providers=providers, enable_fallback=False)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        return Buffer(shape, dtype, self._memory("cuMemAlloc_v2", "cuMemFree_v2", _size(shape, dtype)))

    def staging(self, shape: tuple[int, ...], dtype: str) -> Array:
        pinned = self._memory("cuMemAllocHost_v2", "cuMemFreeHost", _size(shape, dtype))
        return np.asarray(Borrowed(pinned.value, shape, dtype, None, pinned))

    def bind(self, binding: Any, name: str, buffer: Buffer, *, output: bool) -> None:
        bind = binding.bind_output if output else binding.bind_input
        with self._driver:
            bind(name, self.memory_kind, self.index, np.dtype(buffer.dtype), buffer.shape, buffer.memory.value)

    def upload(self, buffer: Buffer, values: Array) -> None:
        with self._driver:
            self._queue("cuMemcpyHtoDAsync_v2", buffer.memory.value, values.ctypes.data, values.nbytes)

    def run(self, session: Any, binding: Any, options: Any) -> None:
        with self._driver:
            session.run_with_iobinding(binding, options)

    def download(self, buffer: Buffer, values: Array) -> None:
        with self._driver:
            self._queue("cuMemcpyDtoHAsync_v2", values.ctypes.data, buffer.memory.value, values.nbytes)
            self._queue("cuStreamSynchronize")

    def borrow(self, what: str, value: Any) -> Borrowed:
        """Has the array's library make our stream wait for it. Only the caller's thread knows its current stream."""
        # Not while another thread is capturing on our stream. And PyTorch exports only from the current device.
        with turn(), self._driver:
            return dlpack.borrow(what, value, self.stream)

    def take_in(self, buffer: Buffer, array: Borrowed) -> None:
        """Queues a copy within the device: a captured graph reads only the addresses that it was captured with."""
        with self._driver:
            self._queue("cuMemcpyDtoDAsync_v2", buffer.memory.value, array.address, _size(array.shape, array.dtype))

    def hand_out(self, buffer: Buffer, shape: tuple[int, ...]) -> DeviceArray:
        """Queues a copy of the buffer's first rows into memory that is the caller's for as long as it is kept."""
        size = _size(shape, buffer.dtype)
        with self._driver:
            block = self._result_block(1 << (max(size, 256) - 1).bit_length())
            self._queue("cuMemcpyDtoDAsync_v2", block.memory.value, buffer.memory.value, size)
        memory = Borrowed(block.memory.value, shape, buffer.dtype, None, block)
        weakref.finalize(memory, self._returned.append, block)
        return DeviceArray(memory, self.index)

    def _result_block(self, size: int) -> Buffer:
        # A result that its owner has let go may still be read by work queued on any stream. One wait for
        # the whole device makes many of them safe to use again.
        if not self._spare[size] and (count := len(self._returned)) >= _SPARE_RESULTS:
            self._driver.call("cuCtxSynchronize")
            for block in [self._returned.popleft() for _ in range(count)]:
                if len(spare := self._spare[block.shape[0]]) < _SPARE_RESULTS:
                    spare.append(block)
        return self._spare[size].pop() if self._spare[size] else self.allocate((size,), "uint8")

    def _memory(self, allocate: str, free: str, size: int) -> Held:
        driver = self._driver

        def release(address: int) -> None:
            with contextlib.suppress(DeviceError), driver:  # At exit, the driver may have shut down first.
                driver.call(free, address)

        with driver:
            return Held(driver.get(allocate, size), release)

    def _queue(self, function: str, *arguments: int) -> None:
        self._driver.call(function, *arguments, self.stream)


def _size(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize
