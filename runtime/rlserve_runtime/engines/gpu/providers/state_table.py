"""The recurrent state of a group of agents, on the device."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlserve_runtime.engines.gpu.providers import io_graph
from rlserve_runtime.engines.gpu.providers.device import Device
from rlserve_runtime.engines.gpu.providers.device_lock import Held
from rlserve_runtime.engines.onnxruntime.engine import run_options
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.support.arrays import Array


class Table:
    """Two matrices: a step reads `sides[side]` and writes the other, so one that fails changes nothing.

    Attributes:
        fresh: The rows that count as zeros, whatever the device holds. So a reset costs no transfer.
        lanes: What is bound to this table, by graph and then by batch bucket.
    """

    def __init__(self, gpu: Device, manifest: Manifest, capacity: int) -> None:
        self.gpu, self.manifest, self.capacity = gpu, manifest, capacity
        self._types = io_graph.state_types(manifest)
        self._shape = (capacity, io_graph.width_of(self._types))
        self.sides = [gpu.allocate(self._shape, "float32") for _ in range(2 if self._types else 0)]
        self.side = 0
        self.fresh = np.ones(capacity, np.bool_)
        self.lanes: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()
        self.has_captures = False

    def advance(self, rows: Array | slice) -> None:
        """Accepts the step that these rows have just made."""
        self.fresh[rows] = False
        if self.sides:
            self.side ^= 1

    def read(self, rows: Array | slice) -> list[Array]:
        return list(io_graph.views_of(self._on_host()[rows], self._types).values())

    def write(self, rows: Array | slice, values: Sequence[Array]) -> None:
        if not any(each.any() for each in values):
            self.fresh[rows] = True
            return
        matrix = self._on_host()
        for view, each in zip(io_graph.views_of(matrix, self._types).values(), values, strict=True):
            view[rows] = each
        self.gpu.upload(self.sides[self.side], matrix)
        self.fresh[rows] = False

    def take_rows(self, source: "Table", rows: Array, mover: Held) -> None:
        """Makes its first rows those `rows` of `source`, which may be this table, within the device."""
        fresh = np.ones(self.capacity, np.bool_)
        fresh[: len(rows)] = source.fresh[rows]
        if self.sides and not fresh.all():
            sources, binding = self.gpu.allocate((self.capacity,), "int32"), mover.value.io_binding()
            self.gpu.upload(sources, np.pad(rows.astype(np.int32), (0, self.capacity - len(rows))))
            self.gpu.bind(binding, io_graph.SOURCES, sources, output=False)
            self.gpu.bind(binding, io_graph.TABLE, source.sides[source.side], output=False)
            self.gpu.bind(binding, io_graph.NEXT_TABLE, self.sides[self.side ^ 1], output=True)
            self.gpu.run(mover.value, binding, run_options())
            self.side ^= 1
        self.fresh = fresh

    def _on_host(self) -> Array:
        matrix = np.zeros(self._shape, np.float32)
        if self.sides and not self.fresh.all():
            self.gpu.download(self.sides[self.side], matrix)
            matrix[self.fresh] = 0
        return matrix
