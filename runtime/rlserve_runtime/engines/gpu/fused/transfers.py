"""The data that one step uploads and downloads. There is one copy each way, and the buffers are reused."""

import ctypes

import numpy as np

from rlserve_runtime.compiler.targets.cuda import KINDS, PARAMETER_BYTES
from rlserve_runtime.engines.gpu.cuda import Cuda, Resource
from rlserve_runtime.engines.gpu.cuda_arrays import Layout, offsets
from rlserve_runtime.support.arrays import Array


class Transfers:
    """The buffers and kernel arguments of a step. Only one step may use them at a time.

    Attributes:
        flags: The kernel's error flags. They are in host memory, so reading them needs no copy.
        call: The kernel's parameter.
        parameters: A pointer to `call`, in the form that the driver takes.
    """

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._flag_memory = cuda.pinned(4)
        self.flags_address = self._flag_memory.ctypes.data
        self.flags = ctypes.c_uint32.from_address(self.flags_address)
        self.call = (ctypes.c_uint64 * (PARAMETER_BYTES // 8))()
        self._parameters = ctypes.pointer(self.call)
        self.parameters = ctypes.addressof(self._parameters)
        self.sent, self.fetched = Staging(cuda), Staging(cuda)
        self._workspace: tuple[int, Resource] | None = None

    def workspace(self, size: int) -> int:
        """Returns the address of a device buffer of at least `size` bytes."""
        if not self._workspace or self._workspace[0] < size:
            self._workspace = size, self._cuda.allocate(size)
        return self._workspace[1].address


class Staging:
    """Arrays packed into one pinned host buffer, with the same layout in a device buffer.

    Attributes:
        ports: Each array's address on the device, and its kind.
    """

    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self._capacity, self._used = cuda, 0, 0
        self.ports: dict[str, tuple[int, int]] = {}

    def lay_out(self, layout: Layout) -> dict[str, Array]:
        """Returns host arrays for this layout. They replace any earlier ones."""
        starts, self._used = offsets(layout)
        if self._used > self._capacity:
            size = max(self._used, self._capacity * 3 // 2)
            self._host, self._device, self._capacity = self._cuda.pinned(size), self._cuda.allocate(size), size
        self.ports = {name: (self._device.address + starts[name], KINDS[dtype]) for name, (_, dtype) in layout.items()}
        return {name: np.ndarray(*layout[name], self._host.data, start) for name, start in starts.items()}

    def queue_upload(self, stream: int) -> None:
        self._cuda.queue_upload(self._device.address, self._host.ctypes.data, self._used, stream)

    def queue_download(self, stream: int) -> None:
        self._cuda.queue_download(self._host.ctypes.data, self._device.address, self._used, stream)
