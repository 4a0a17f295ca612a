"""The few calls into NVIDIA's driver that onnxruntime does not offer: streams, pinned memory and a kernel."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from rlserve_runtime.errors import DeviceError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_ADDRESS = _HANDLE = _OUT = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, _OUT),
    "cuDeviceGetCount": (_OUT,),
    "cuDeviceGet": (_OUT, c_int),
    "cuDeviceGetName": (_OUT, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_OUT, c_int),
    "cuCtxPushCurrent_v2": (_HANDLE,),
    "cuCtxPopCurrent_v2": (_OUT,),
    "cuCtxSynchronize": (),
    "cuStreamCreate": (_OUT, c_uint),
    "cuStreamSynchronize": (_HANDLE,),
    "cuMemAlloc_v2": (_OUT, c_size_t),
    "cuMemFree_v2": (_ADDRESS,),
    "cuMemAllocHost_v2": (_OUT, c_size_t),
    "cuMemFreeHost": (_ADDRESS,),
    "cuMemcpyHtoDAsync_v2": (_ADDRESS, _ADDRESS, c_size_t, _HANDLE),
    "cuMemcpyDtoHAsync_v2": (_ADDRESS, _ADDRESS, c_size_t, _HANDLE),
    "cuMemcpyDtoDAsync_v2": (_ADDRESS, _ADDRESS, c_size_t, _HANDLE),
    "cuModuleLoadData": (_OUT, c_char_p),
    "cuModuleGetFunction": (_OUT, _HANDLE, c_char_p),
    "cuLaunchKernel": (_HANDLE, *[c_uint] * 7, _HANDLE, _ADDRESS, _ADDRESS),
}


class Driver:
    """One device's primary context, which is the one that onnxruntime, PyTorch, CuPy and JAX use.

    Inside `with driver:` that context is current. The thread's own is put back afterwards.
    """

    def __init__(self, index: int, library: str = LIBRARY) -> None:
        try:
            loaded = ctypes.CDLL(library)
        except OSError:
            raise DeviceError(
                f"NVIDIA's driver ({library}) is missing. Install it, or start the container with --gpus all."
            ) from None
        self._functions = {name: getattr(loaded, name) for name in _SIGNATURES}
        for name, types in _SIGNATURES.items():
            self._functions[name].argtypes = types
        try:
            self.call("cuInit", 0)
        except DeviceError as error:
            raise DeviceError(f"{error} Check nvidia-smi and CUDA_VISIBLE_DEVICES.") from None
        self.count = self.get("cuDeviceGetCount", kind=c_int)
        if index >= self.count:
            raise DeviceError(f"The driver sees {self.count} GPUs. Count from cuda:0, and check CUDA_VISIBLE_DEVICES.")
        device, text = self.get("cuDeviceGet", index, kind=c_int), ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", text, len(text), device)
        self.adapter = text.value.decode(errors="replace")
        self._context = self.get("cuDevicePrimaryCtxRetain", device)

    def __enter__(self) -> None:
        self.call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        self.get("cuCtxPopCurrent_v2")

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            text = c_char_p()
            self._functions["cuGetErrorString"](status, byref(text))
            raise DeviceError(f"CUDA's {name} failed: {(text.value or b'unknown error').decode()} ({status}).")

    def get(self, name: str, *arguments: Any, kind: Any = c_void_p) -> int:
        """For the functions whose first parameter is their result."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return int(result.value or 0)
