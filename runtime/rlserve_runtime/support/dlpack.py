"""Exchanges arrays with other libraries through DLPack, without copying."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve_runtime.errors import InputError

CPU, CUDA, PINNED = 1, 2, 3

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_DEFAULT_STREAM = 1  # The number of CUDA's legacy default stream, in both DLPack and the driver.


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


_FIELDS = struct.Struct("=Q16s8xQQ")
"""Reads from a `_Tensor`: the address; the device, rank and dtype together; the strides' address; the offset."""

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ExchangeTable(ctypes.Structure):
    """DLPackExchangeAPI, of major version 1."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_Tensor))),
        (
            "current_stream",
            ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_size_t)),
        ),
    )


@dataclass(slots=True)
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
    """Returns the index of the CUDA device that an array is on, or None."""
    if type(value) is np.ndarray or not hasattr(value, "__dlpack_device__"):
        return None
    try:
        kind, index = value.__dlpack_device__()
    except (BufferError, RuntimeError, TypeError, ValueError):  # The array is on several devices, or on none.
        return None
    return int(index) if kind == CUDA else None


def borrow(what: str, value: Any, stream: int | None = None) -> Borrowed:
    """Borrows an array's memory. With `stream`, its library makes that CUDA stream wait until the array is filled."""
    try:
        capsule = value.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{what} cannot be read through DLPack: {error}") from None
    return _borrowed(what, value, _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), capsule)


class Exchange:
    """DLPack's table of C functions, which a library may offer beside `__dlpack__`, as PyTorch does.

    It does not synchronise streams. Instead it gives the library's current stream, which the reader then uses.
    """

    def __init__(self, table: _ExchangeTable) -> None:
        self._describe, self._current_stream = table.describe, table.current_stream

    def borrow(self, what: str, value: Any, index: int) -> Borrowed | None:
        """Returns None unless `value` is an ordinary array on that CUDA device. `__dlpack__` then gives the error."""
        tensor = _Tensor()
        try:
            self._describe(value, tensor)
        except Exception:  # The standard does not say which exception.
            return None
        is_here = tensor.device_type == CUDA and tensor.device_id == index and tensor.data
        return _borrowed(what, value, tensor, value) if is_here else None

    def locator(self, example: Any) -> Callable[[Any], int]:
        """Returns a function that gives the address of an array just like `example`, and 0 for anything else.

        Only one thread may use that function at a time.
        """
        kind, tensor, describe, is_neg = (
            type(example),
            _Tensor(),
            self._describe,
            getattr(type(example), "is_neg", None),
        )
        describe(example, tensor)
        # `shape` and `strides` are views of the pointer fields, so they change when `tensor` is refilled.
        axes, shape, strides = tensor.ndim, tensor.shape, tensor.strides
        expected = _FIELDS.unpack(tensor)[1], shape[:axes], strides[:axes] if strides else 0

        def locate(value: Any) -> int:
            if type(value) is not kind or (is_neg and is_neg(value)):
                return 0
            try:
                describe(value, tensor)
            except Exception:  # The standard does not say which exception.
                return 0
            data, header, has_strides, offset = _FIELDS.unpack(tensor)
            is_alike = header == expected[0] and (header, shape[:axes], has_strides and strides[:axes]) == expected
            return int(data and is_alike and data + offset)

        return locate

    def current_stream(self, index: int) -> int:
        stream = ctypes.c_size_t()
        self._current_stream(CUDA, index, stream)
        return stream.value or _DEFAULT_STREAM


@functools.cache
def exchange_of(kind: object) -> Exchange | None:
    """Returns the `Exchange` of an array type, or None if the type has none."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":  # Drafts of the standard had an integer.
        return None
    table = _ExchangeTable.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))
    return Exchange(table) if table.major == 1 and table.describe else None


def _borrowed(what: str, value: Any, tensor: _Tensor, owner: object) -> Borrowed:
    if getattr(value, "is_neg", bool)():  # DLPack would drop the sign that PyTorch has yet to apply.
        raise InputError(f"{what} is a lazily negated tensor. Call .resolve_neg() on it.")
    axes, steps = tensor.ndim, tensor.strides
    shape = tuple(tensor.shape[:axes])
    dtype, strides = _described(tensor.kind, tensor.bits, shape, tuple(steps[:axes]) if steps else None)
    return Borrowed(tensor.data + tensor.byte_offset, shape, dtype, strides, owner)


@functools.lru_cache(maxsize=256)
def _described(
    kind: int, bits: int, shape: tuple[int, ...], steps: tuple[int, ...] | None
) -> tuple[str, tuple[int, ...] | None]:
    dtype = "bool" if kind == _BOOL else f"{_KINDS.get(kind, 'an unknown type of width ')}{bits}"
    if not steps or not all(shape) or all(n == 1 or steps[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape)):
        return dtype, None
    return dtype, tuple(step * (bits // 8) for step in steps)


def on_host(what: str, value: Any) -> Any:
    """Returns a numpy view of an array in host memory. For any other array, it asks the library for a copy."""
    try:
        if value.__dlpack_device__()[0] in (CPU, PINNED) and (borrowed := borrow(what, value)).address:
            return np.asarray(borrowed)
    except (AttributeError, BufferError, InputError, RuntimeError, TypeError, ValueError):
        pass  # The library's conversion below may work, and gives the best error if it does not.
    try:
        return np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        if (index := cuda_index(value)) is None:
            raise InputError(f"{what} cannot be read as an array of numbers: {error}") from None
        raise InputError(
            f"{what} is on cuda:{index}. Move it to the CPU: only the observations, masks and resets of "
            f"an ONNX policy that was loaded with device='cuda:{index}' may stay there, and only without a log."
        ) from None


class DeviceArray:
    """A result on a CUDA device, for `torch.from_dlpack`, `cupy.from_dlpack` or `jax.dlpack.from_dlpack`.

    It is complete when `act` returns, so any stream may read it at once.
    """

    __slots__ = ("_index", "_memory")

    def __init__(self, memory: Borrowed, index: int) -> None:
        self._memory, self._index = memory, index

    @property
    def shape(self) -> tuple[int, ...]:
        return self._memory.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._memory.dtype)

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
