"""A step's arrays that stay on the device: the caller's inputs, which are read in place, and the results."""

import collections
import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlserve_runtime.engines import inputs
from rlserve_runtime.engines.gpu.cuda import Cuda, Resource
from rlserve_runtime.engines.gpu.stepper import RESET
from rlserve_runtime.engines.inputs import Ids
from rlserve_runtime.engines.signature import Signature
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import TensorType
from rlserve_runtime.support import dlpack
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.dlpack import Borrowed, DeviceArray

_FLAGS = ("bool", "uint8", "int8", "int32", "int64", "float32")
_TAKEN_FOR = {"float32": ("float32", "float64"), "int32": ("int32", "int64"), "uint8": ("uint8",)}
_SPARE_BLOCKS = 32
_ALIGNMENT = 256  # JAX copies an array that has a smaller alignment.

Layout = Mapping[str, tuple[tuple[int, ...], str]]
"""A shape and a dtype, by name."""


class Block:
    """Memory for results. It returns to its pool when the caller releases the last of those results."""

    __slots__ = ("_memory", "_returned", "_size", "address")

    def __init__(self, memory: Resource, size: int, returned: collections.deque[tuple[int, Resource]]) -> None:
        self._memory, self._size, self._returned, self.address = memory, size, returned, memory.address

    def __del__(self) -> None:
        self._returned.append((self._size, self._memory))


class ResultPool:
    """A pool of device memory for results. Safe to share between threads.

    Work queued on any stream may still read a result that the caller has released. So its memory is reused only
    after the entire device is synchronised. That occasionally replaces a step's wait for its own stream.
    """

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._returned: collections.deque[tuple[int, Resource]] = collections.deque()
        self._spare: dict[int, collections.deque[Resource]] = {}

    def take(self, size: int) -> Block:
        size = 1 << (size - 1).bit_length()
        try:
            memory = self._spare[size].pop()
        except LookupError:
            memory = self._cuda.allocate(size)
        return Block(memory, size, self._returned)

    def wait(self, stream: int) -> None:
        if len(self._returned) < _SPARE_BLOCKS:
            self._cuda.wait(stream)
            return
        returned = []
        with contextlib.suppress(IndexError):
            while True:
                returned.append(self._returned.popleft())
        self._cuda.wait_for_all_streams()
        for size, memory in returned:
            self._spare.setdefault(size, collections.deque(maxlen=2 * _SPARE_BLOCKS)).append(memory)


class ResultMemory:
    """Places all results of a step in one block."""

    def __init__(self, pool: ResultPool, index: int, layout: Layout) -> None:
        self.starts, size = offsets(layout)
        self.take, self.wait, self._index = functools.partial(pool.take, size), pool.wait, index
        self._parts = [(name, start, *layout[name]) for name, start in self.starts.items()]

    def buffers_in(self, block: Block) -> dict[str, Borrowed]:
        return {
            name: Borrowed(block.address + start, shape, dtype, None, block)
            for name, start, shape, dtype in self._parts
        }

    def arrays_in(self, block: Block) -> dict[str, DeviceArray]:
        return {name: DeviceArray(memory, self._index) for name, memory in self.buffers_in(block).items()}


class DeviceArrays:
    """Handles one stepper's device arrays. Call its methods, except `on_host`, inside `with cuda:`."""

    def __init__(self, cuda: Cuda, pool: ResultPool, signature: Signature, unbatched: bool) -> None:
        self._cuda, self._pool, self._unbatched, self.wait = cuda, pool, unbatched, pool.wait
        # For each input: its name in messages, the shape of its rows, and its dtypes.
        self._expected: dict[str, tuple[str, tuple[int, ...], tuple[str, ...]]] = {RESET: ("reset", (), _FLAGS)}
        for name, entry in signature.observations.items():
            self._expected[name] = f"Observation {entry.name!r}", entry.shape, _TAKEN_FOR[entry.tensor_type.dtype]
        for name, action in signature.masks.items():
            self._expected[name] = f"The mask of action {action.name!r}", (action.choices,), _FLAGS

    def borrow(self, given: Mapping[str, Any], ids: Ids, own_stream: bool = False) -> tuple[dict[str, Borrowed], int]:
        """Returns the arrays that are on the device, and a stream to read them on. Values are not checked.

        It uses the stream of the arrays' library if that is known, because no synchronisation is then needed.
        """
        cuda, borrowed, lender, stream = self._cuda, {}, None, self._cuda.stream if own_stream else 0
        for name, value in given.items():
            if type(value) is np.ndarray:
                continue
            what, row_shape, dtypes = self._expected[name]
            exchange = dlpack.exchange_of(value.__class__)
            if exchange and (not stream or exchange is lender) and (array := exchange.borrow(what, value, cuda.index)):
                stream, lender = stream or exchange.current_stream(cuda.index), exchange
            elif (index := dlpack.cuda_index(value)) is None:
                continue
            elif index != cuda.index:
                raise InputError(f"{what} is on cuda:{index}, but the policy is on {cuda.name}. Move one of them.")
            else:
                array = dlpack.borrow(what, value, stream := stream or cuda.stream)
            if array.shape != (shape := row_shape if self._unbatched else (len(ids), *row_shape)):
                inputs.check_shape(what, array.shape, shape, row_shape, ids)
            if array.dtype not in dtypes:
                raise InputError(f"{what} has dtype {array.dtype}. On the device, pass {' or '.join(dtypes)}.")
            if array.strides:
                raise InputError(f"{what} is not contiguous. Copy it first, as with .contiguous() in PyTorch.")
            borrowed[name] = array
        return borrowed, stream or cuda.stream

    def on_host(self, borrowed: Mapping[str, Borrowed]) -> dict[str, Array]:
        """Returns host copies of the arrays, so that the host's checks can build the error message."""
        with self._cuda:
            return {name: self._cuda.download(x.address, x.shape, x.dtype) for name, x in borrowed.items()}

    def results(self, types: Mapping[str, TensorType], count: int) -> ResultMemory:
        return ResultMemory(self._pool, self._cuda.index, layout_of_rows(types, count))


def layout_of_rows(types: Mapping[str, TensorType], count: int) -> Layout:
    return {name: ((count, *kind.shape), kind.dtype) for name, kind in types.items()}


def offsets(layout: Layout) -> tuple[dict[str, int], int]:
    """Returns each array's offset, and the total size, which is never 0."""
    starts, end = {}, 0
    for name, (shape, dtype) in layout.items():
        starts[name] = end + -end % _ALIGNMENT
        end = starts[name] + math.prod(shape) * np.dtype(dtype).itemsize
    return starts, max(end, 1)
