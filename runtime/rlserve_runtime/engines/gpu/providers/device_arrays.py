"""The tensors of a step that never visit the host: a caller's CUDA arrays, large noise, and results."""

from collections.abc import Mapping
from typing import Any

from rlserve_runtime.engines import inputs
from rlserve_runtime.engines.gpu.providers.bound_graph import Lane
from rlserve_runtime.engines.gpu.providers.cuda import Cuda
from rlserve_runtime.engines.gpu.providers.io_graph import RESET
from rlserve_runtime.engines.inputs import Ids
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import MASK, OBSERVATION, Manifest
from rlserve_runtime.support import dlpack
from rlserve_runtime.support.dlpack import Borrowed, DeviceArray

_FLAGS = ("bool", "uint8", "int8", "int32", "int64", "float32")
_TAKEN_FOR = {"float32": ("float32", "float64"), "int32": ("int32", "int64"), "uint8": ("uint8",)}


def borrow(cuda: Cuda, manifest: Manifest, given: Mapping[str, Any], lone: bool, ids: Ids) -> dict[str, Borrowed]:
    """Those of a call's arrays that are on a CUDA device, checked in all but their values."""
    borrowed = {}
    for name, value in given.items():
        if (index := dlpack.cuda_index(value)) is None:
            continue
        what, row_shape, dtypes = _expected(manifest, name)
        if index != cuda.index:
            raise InputError(f"{what} is on cuda:{index}, but the policy is on {cuda.name}. Move one of them.")
        array = borrowed[name] = cuda.borrow(what, value)
        inputs.check_shape(what, array.shape, row_shape if lone else (len(ids), *row_shape), row_shape, ids)
        if array.dtype not in dtypes:
            raise InputError(f"{what} has dtype {array.dtype}. On the device, pass {' or '.join(dtypes)}.")
        if array.strides:
            raise InputError(f"{what} is not contiguous. Copy it first, as with .contiguous() in PyTorch.")
    return borrowed


def fill(cuda: Cuda, lane: Lane, borrowed: Mapping[str, Borrowed]) -> list[str]:
    """Queues the work that fills the lane's resident inputs, and returns their names."""
    for name, array in borrowed.items():
        cuda.take_in(lane.buffers[name], array)
    return list(borrowed)


def hand_out(cuda: Cuda, lane: Lane, count: int) -> dict[str, DeviceArray]:
    apart = lane.frame.received.apart
    return {name: cuda.hand_out(lane.buffers[name], (count, *kind.shape)) for name, kind in apart.items()}


def _expected(manifest: Manifest, name: str) -> tuple[str, tuple[int, ...], tuple[str, ...]]:
    """An input's name in messages, the shape of its rows, and its dtypes."""
    if name == RESET:
        return "reset", (), _FLAGS
    for action in manifest.actions:
        if name == MASK + action.tensor:
            return f"The mask of action {action.name!r}", (action.choices,), _FLAGS
    entry = next(entry for entry in manifest.observations if name == OBSERVATION + entry.tensor)
    return f"Observation {entry.name!r}", entry.shape, _TAKEN_FOR[entry.tensor_type.dtype]
