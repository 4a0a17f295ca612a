"""What one step sends to the device and fetches back: one copy each way, from memory that is kept for the next."""

import ctypes
from typing import Self

import numpy as np

from rlserve_runtime.compiler.targets.cuda import PARAMETER_BYTES
from rlserve_runtime.engines.gpu.cuda import Cuda, Resource
from rlserve_runtime.engines.gpu.cuda_arrays import Layout, offsets
from rlserve_runtime.support.arrays import Array


class Transfers:
    """It serves one step at a time.

    Attributes:
        flags: Where the kernel raises its error flags. They are in host memory, so a good step copies nothing back.
        parameter: The kernel's `Call`.
        parameters: As the driver takes it.
    """

    def __init__(self, cuda: Cuda, idle: "list[Transfers]") -> None:
        """At the end of a `with` block, it joins `idle`."""
        self._cuda, self._idle = cuda, idle
        self._flag_memory = cuda.pinned(4)
        self.flags_address = self._flag_memory.ctypes.data
        self.flags = ctypes.c_uint32.from_address(self.flags_address)
        self.parameter = (ctypes.c_uint64 * (PARAMETER_BYTES // 8))()
        self._parameters = ctypes.pointer(self.parameter)
        self.parameters = ctypes.addressof(self._parameters)
        self.sent, self.fetched = Staging(cuda), Staging(cuda)
        self._workspace: tuple[int, Resource] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._idle.append(self)

    def workspace(self, size: int) -> int:
        """The address of at least that many bytes."""
        if not self._workspace or self._workspace[0] < size:
            self._workspace = size, self._cuda.allocate(size)
        return self._workspace[1].address


class Staging:
    """Arrays that lie side by side in pinned memory, and again on the device.

    Attributes:
        addresses: Of each array on the device.
    """

    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self._capacity, self._used = cuda, 0, 0
        self.addresses: dict[str, int] = {}

    def lay_out(self, layout: Layout) -> dict[str, Array]:
        """The arrays on the host. They take the place of any earlier ones."""
        starts, self._used = offsets(layout)
        if self._used > self._capacity:
            size = max(self._used, self._capacity * 3 // 2)
            self._host, self._device, self._capacity = self._cuda.pinned(size), self._cuda.allocate(size), size
        self.addresses = {name: self._device.address + start for name, start in starts.items()}
        return {name: np.ndarray(*layout[name], self._host.data, start) for name, start in starts.items()}

    def queue_upload(self, stream: int) -> None:
        self._cuda.queue_upload(self._device.address, self._host.ctypes.data, self._used, stream)

    def queue_download(self, stream: int) -> None:
        self._cuda.queue_download(self._host.ctypes.data, self._device.address, self._used, stream)
