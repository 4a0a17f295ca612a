"""Other libraries' arrays, read and handed out where they lie, through DLPack."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve_runtime.errors import InputError

CPU, CUDA, PINNED = 1, 2, 3

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6


class _Tensor(ctypes.Structure):
    """DLTensor, with which a capsule named "dltensor" begins."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Borrowed:
    """Memory that stays valid while `owner` lives.

    Attributes:
        strides: In bytes; None if the array is C-contiguous.
    """

    address: int
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None
    owner: object

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data, typestr = (self.address, False), np.dtype(self.dtype).str
        return {"version": 3, "data": data, "shape": self.shape, "strides": self.strides, "typestr": typestr}


def cuda_index(value: Any) -> int | None:
    """Which CUDA device an array is on, if any."""
    if type(value) is np.ndarray or not hasattr(value, "__dlpack_device__"):
        return None
    try:
        kind, index = value.__dlpack_device__()
    except (BufferError, RuntimeError, TypeError, ValueError):  # It lies on several devices, or on none.
        return None
    return int(index) if kind == CUDA else None


def borrow(what: str, value: Any, stream: int | None = None) -> Borrowed:
    """With `stream`, the array's library makes that CUDA stream wait for the work that fills the array."""
    if getattr(value, "is_neg", bool)():  # DLPack would drop the sign that PyTorch has yet to apply.
        raise InputError(f"{what} is a lazily negated tensor. Call .resolve_neg() on it.")
    try:
        capsule = value.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{what} cannot be read through DLPack: {error}") from None
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape, size = tuple(tensor.shape[: tensor.ndim]), tensor.bits // 8
    dtype = "bool" if tensor.kind == _BOOL else f"{_KINDS.get(tensor.kind, 'an unknown type of width ')}{tensor.bits}"
    strides = tuple(step * size for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    if strides and all(n == 1 or strides[axis] == size * math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape)):
        strides = None
    return Borrowed(
        tensor.data + tensor.byte_offset, shape, dtype, strides if strides and all(shape) else None, capsule
    )


def on_host(what: str, value: Any) -> Any:
    """A numpy view of an array in host memory. Any other is its library's to copy, if it is willing."""
    try:
        if value.__dlpack_device__()[0] in (CPU, PINNED) and (borrowed := borrow(what, value)).address:
            return np.asarray(borrowed)
    except (AttributeError, BufferError, InputError, RuntimeError, TypeError, ValueError):
        pass  # Its own conversion below may work, and words the reason best if it does not.
    try:
        return np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        if (index := cuda_index(value)) is None:
            raise InputError(f"{what} cannot be read as an array of numbers: {error}") from None
        raise InputError(
            f"{what} is on cuda:{index}. Move it to the CPU: only the observations, masks and resets of "
            f"an ONNX policy that was loaded with device='cuda:{index}' may stay there."
        ) from None


class DeviceArray:
    """A result on a CUDA device, for `torch.from_dlpack`, `cupy.from_dlpack` or `jax.dlpack.from_dlpack`.

    It is complete when `act` returns, so any stream may read it at once.
    """

    def __init__(self, memory: Borrowed, index: int) -> None:
        self.shape, self.dtype = memory.shape, np.dtype(memory.dtype)
        self._memory, self._index = memory, index

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._index

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("rlserve hands its results over in place. Take one with from_dlpack, and then copy it.")
        # numpy makes the capsule and keeps the memory alive for it. It never reads through the address.
        capsule = np.asarray(self._memory).__dlpack__()
        tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule

    def __repr__(self) -> str:
        return f"<rlserve result {self.dtype} {list(self.shape)} on cuda:{self._index}>"

    def __reduce__(self) -> Any:
        raise InputError("A result on a CUDA device cannot be copied or pickled. Take it with from_dlpack first.")
