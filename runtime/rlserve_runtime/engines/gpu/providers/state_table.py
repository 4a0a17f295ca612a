"""The recurrent state of a group of agents, on a provider's device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlserve_runtime.engines.gpu.providers.device import Device
from rlserve_runtime.engines.gpu.providers.device_lock import DeviceHandle
from rlserve_runtime.engines.gpu.providers.io_graph import NEXT_TABLE, ROWS, TABLE, state_columns
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.support.arrays import Array


class StateTable:
    """Two matrices: a step reads the first and writes the second, so one that fails changes nothing.

    Attributes:
        fresh: The rows that count as zeros, whatever the device holds. So a reset costs no transfer.
    """

    def __init__(self, device: Device, manifest: Manifest, capacity: int) -> None:
        self._device, self._entries, self._columns = device, manifest.state, list(state_columns(manifest).values())
        self._shape = (max(capacity, 1), self._columns[-1].stop if self._columns else 0)
        self.sides = [device.allocate(self._shape, "float32") for _ in range(2 if self._columns else 0)]
        self.fresh = np.ones(self._shape[0], np.bool_)

    def bind(self, binding: Any, rows: Array, source: "StateTable") -> None:
        """Binds a graph that reads these rows of `source`, and writes this table's second matrix."""
        binding.bind_cpu_input(ROWS, rows.astype(np.int32))
        self._device.bind(binding, TABLE, source.sides[0], output=False)
        self._device.bind(binding, NEXT_TABLE, self.sides[1], output=True)

    def advance(self, rows: Array) -> None:
        """Commits the step that these rows have just made."""
        self.fresh[rows] = False
        self.sides.reverse()

    def read(self, rows: Array | slice) -> list[Array]:
        matrix = self._on_host()[rows]
        return [
            matrix[:, span].reshape(-1, *entry.shape) for entry, span in zip(self._entries, self._columns, strict=True)
        ]

    def write(self, rows: Array | slice, values: Sequence[Array]) -> None:
        is_blank = not any(each.any() for each in values)
        if not is_blank:
            matrix = self._on_host()
            matrix[rows] = np.hstack([each.reshape(len(each), -1) for each in values])
            self._device.upload(self.sides[0], matrix)
        self.fresh[rows] = is_blank

    def take_rows(self, source: "StateTable", rows: Array, mover: DeviceHandle) -> None:
        """Copies `rows` of `source` to this table's first rows, on the device. `source` may be this table."""
        fresh = np.ones_like(self.fresh)
        fresh[: len(rows)] = source.fresh[rows]
        if self.sides and not fresh.all():
            binding = DeviceHandle(mover.value.io_binding())
            self.bind(binding.value, np.pad(rows, (0, len(fresh) - len(rows))), source)
            mover.value.run_with_iobinding(binding.value)
            self.sides.reverse()
        self.fresh = fresh

    def _on_host(self) -> Array:
        if not self.sides or self.fresh.all():
            return np.zeros(self._shape, np.float32)
        matrix = self._device.download(self.sides[0])
        matrix[self.fresh] = 0
        return matrix
