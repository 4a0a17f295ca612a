"""An NVIDIA GPU, through its driver: memory, copies, kernels and waits."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from rlserve_runtime.compiler.targets.cuda_tiles import THREADS, Card
from rlserve_runtime.engines.gpu.process import claim_gpus, owns_gpus
from rlserve_runtime.errors import DeviceError
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.dlpack import Borrowed

_ATTRIBUTE = driver.CUdevice_attribute

_stream_of = functools.lru_cache(maxsize=256)(driver.CUstream)


class Resource:
    """Memory or a module, which is released when nothing refers to it. `address` is the driver's handle."""

    __slots__ = ("_cuda", "_release", "address")

    def __init__(self, cuda: "Cuda", handle: Any, release: Callable[[int], Any]) -> None:
        self._cuda, self.address, self._release = cuda, int(handle), release

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # At exit, the driver or this module may already be unloaded.
            if owns_gpus():
                with self._cuda:
                    self._release(self.address)


class Cuda:
    """One device's primary context, which is the one that PyTorch, CuPy, JAX and onnxruntime use.

    Call its methods inside `with cuda:`, which makes that context current and then puts the thread's own back.
    Any number of threads may do so at once.

    Attributes:
        name: The device's name, as passed to `load`.
        adapter: The hardware's own name.
        driver_major: The newest major version of CUDA whose cubins the driver takes.
        stream: rlserve's own stream, which does not wait for the default stream.
    """

    def __init__(self, index: int) -> None:
        if index >= (count := device_count()):
            raise DeviceError(f"The driver sees {count} GPUs. Count from cuda:0, and check CUDA_VISIBLE_DEVICES.")
        device = _call(driver.cuDeviceGet, index)
        self.index, self.name = index, f"cuda:{index}"
        self.adapter: str = _call(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(errors="replace")
        major, minor, shared_bytes, processors = (
            _call(driver.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )
        )
        self.card = Card(f"sm_{major}{minor}", shared_bytes, processors)
        self.driver_major: int = _call(driver.cuDriverGetVersion) // 1000
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)
        with self:
            self.stream = int(_call(driver.cuStreamCreate, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def __enter__(self) -> None:
        claim_gpus()
        _call(driver.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def allocate(self, size: int) -> Resource:
        return Resource(self, _call(driver.cuMemAlloc, max(size, 1)), driver.cuMemFree)

    def pinned(self, size: int) -> Array:
        """Allocates pinned host memory, for asynchronous copies. A kernel can access it too."""
        memory = Resource(self, _call(driver.cuMemAllocHost, size), driver.cuMemFreeHost)
        return np.asarray(Borrowed(memory.address, (size,), "uint8", None, memory))

    def queue_upload(self, to: int, source: int, size: int, stream: int) -> None:
        """Queues a copy to the device. Do not change the source until the stream has finished."""
        _call(driver.cuMemcpyHtoDAsync, to, source, size, _stream_of(stream))

    def queue_download(self, to: int, source: int, size: int, stream: int) -> None:
        _call(driver.cuMemcpyDtoHAsync, to, source, size, _stream_of(stream))

    def queue_copy(self, to: int, source: int, size: int, stream: int) -> None:
        _call(driver.cuMemcpyDtoDAsync, to, source, size, _stream_of(stream))

    def upload(self, to: int, values: Array) -> None:
        """Copies and waits, as `download` and `copy` do."""
        source = np.ascontiguousarray(values)
        self.queue_upload(to, source.ctypes.data, source.nbytes, self.stream)
        self.wait(self.stream)

    def download(self, source: int, shape: Sequence[int], dtype: str) -> Array:
        values = np.empty(shape, dtype)
        if math.prod(shape):
            self.queue_download(values.ctypes.data, source, values.nbytes, self.stream)
            self.wait(self.stream)
        return values

    def copy(self, to: int, source: int, size: int) -> None:
        self.queue_copy(to, source, size, self.stream)
        self.wait(self.stream)

    def load(self, cubin: bytes, names: Sequence[str], shared_bytes: int) -> tuple[Resource, list[Any]]:
        """Loads a cubin. Returns the module and the named kernels, each allowed `shared_bytes` of shared memory."""
        module = _call(driver.cuModuleLoadData, cubin)
        held = Resource(self, module, lambda handle: driver.cuModuleUnload(driver.CUmodule(handle)))
        kernels = [_call(driver.cuModuleGetFunction, module, name.encode()) for name in names]
        for kernel in kernels:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(driver.cuFuncSetAttribute, kernel, limit, shared_bytes)
        return held, kernels

    def launch(self, kernel: Any, across: int, down: int, shared_bytes: int, stream: int, parameters: int) -> None:
        """Launches a kernel. `parameters` points to a list of parameter addresses, which the driver reads at once."""
        _call(
            driver.cuLaunchKernel,
            kernel,
            across,
            down,
            1,
            THREADS,
            1,
            1,
            shared_bytes,
            _stream_of(stream),
            parameters,
            0,
        )

    def wait(self, stream: int) -> None:
        _call(driver.cuStreamSynchronize, _stream_of(stream))

    def wait_for_all_streams(self) -> None:
        _call(driver.cuCtxSynchronize)


def device_count() -> int:
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        raise DeviceError(
            "NVIDIA's driver (libcuda) is missing. Install it, or start the container with --gpus all."
        ) from None
    if status:
        raise DeviceError(f"NVIDIA's driver cannot start: {status.name}. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    claim_gpus()
    return int(_call(driver.cuDeviceGetCount))


def _call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Calls a driver function, and returns its result if it has one. Raises DeviceError on failure."""
    returned = function(*arguments)
    if returned[0]:
        advice = " Use a smaller group, or free some of the GPU's memory." * ("MEMORY" in returned[0].name)
        raise DeviceError(f"CUDA's {function.__name__} failed: {returned[0].name}.{advice}")
    return returned[-1]
