"""One graph, bound to one table at one batch size: buffers that are made once, and a capture for each side."""

import collections
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve_runtime.engines.gpu.providers import io_graph
from rlserve_runtime.engines.gpu.providers.device import Buffer
from rlserve_runtime.engines.gpu.providers.device_lock import Held
from rlserve_runtime.engines.gpu.providers.io_graph import ALARM, APART, FRESH, ROW, Frame
from rlserve_runtime.engines.gpu.providers.state_table import Table
from rlserve_runtime.engines.onnxruntime.engine import UNCAPTURED, run_options
from rlserve_runtime.format.manifest import MASK, OBSERVATION, Manifest
from rlserve_runtime.support.arrays import Array, all_finite

MOST_CAPTURED = 4
"""How many of a graph's lanes of one size are captured. Later ones run node by node, to the same results."""

_SHARES = (64, 16, 4, 2, 1)


def bucket(rows: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    step = 1 << max(0, (rows - 1).bit_length() - 2)
    return max(1, -(-rows // step) * step)


def batch_size(rows: int, capacity: int) -> int:
    """One of five shares of the table. Each size keeps scratch memory as large as the table, so there are few."""
    return next(size for share in _SHARES if (size := -(-capacity // share)) >= rows)


@dataclass(frozen=True, eq=False)
class Graph:
    """A session for one kind of call.

    Attributes:
        captured: How many lanes are captured, by the sizes of their table and batch.
        ids: onnxruntime replays what an id first ran, whatever is bound later, so none is used twice.
    """

    session: Held
    frame: Frame
    fixed: Mapping[str, float]
    captured: collections.Counter[tuple[int, int]]
    ids: Iterator[int]

    def claim_capture(self, sizes: tuple[int, int]) -> bool:
        if granted := self.frame.capturable and self.captured[sizes] < MOST_CAPTURED:
            self.captured[sizes] += 1
        return granted


class Lane:
    """Rows beyond the acting ones run too, on whatever they last held, and are ignored.

    Attributes:
        inputs: Host arrays to fill before `launch`, by tensor name.
        results: Host arrays that `collect` fills. Those that stay on the device are not among them.
        buffers: The device's side of the tensors that travel apart.
        noise_rows: Keys and decision numbers on the device and the host, where the device makes the noise.
    """

    @classmethod
    def of(cls, table: Table, graph: Graph, size: int) -> "Lane":
        lanes = table.lanes.setdefault(graph, {})
        if size not in lanes:
            lanes[size] = cls(table, graph, size)
        lane: Lane = lanes[size]
        return lane

    def __init__(self, table: Table, graph: Graph, size: int) -> None:
        gpu, sent, received = table.gpu, graph.frame.sent, graph.frame.received
        self.size, self.frame = size, graph.frame
        self._gpu, self._session = gpu, graph.session
        self._sent = gpu.staging((size, io_graph.width_of(sent.columns)), "float32")
        self._received = gpu.staging((size, io_graph.width_of(received.columns)), "float32")
        self._columns = io_graph.views_of(self._sent, sent.columns)
        self._whole_numbers = [name for name, kind in sent.columns.items() if kind.dtype != "float32"]

        self.inputs = {name: view for name, view in self._columns.items() if name not in (FRESH, ROW)}
        self.inputs |= {name: np.empty((size, *sent.columns[name].shape), np.int32) for name in self._whole_numbers}
        self.inputs |= {name: gpu.staging((size, *kind.shape), kind.dtype) for name, kind in sent.apart.items()}
        self.results = io_graph.views_of(self._received, received.columns)
        del self.results[ALARM]
        apart = {**sent.apart, **received.apart}
        self.buffers = {name: gpu.allocate((size, *kind.shape), kind.dtype) for name, kind in apart.items()}
        if not graph.frame.route.results_stay:
            self.results |= {name: gpu.staging((size, *k.shape), k.dtype) for name, k in received.apart.items()}

        self._sent[...] = 0
        for name, array in self.inputs.items():
            array[...] = graph.fixed.get(name, _harmless(table.manifest, name))
            if name in sent.apart:
                gpu.upload(self.buffers[name], array)
        self._matrices = [gpu.allocate(each.shape, "float32") for each in (self._sent, self._received)]
        self.noise_rows: tuple[Buffer, Array] | None = None
        self._sources = None
        if table.sides and graph.frame.route.subset:
            self._sources = gpu.allocate((table.capacity,), "int32"), gpu.staging((table.capacity,), "int32")
        captured = graph.claim_capture((table.capacity, size))
        table.has_captures |= captured
        self._runs = [
            (self._bind(table, side), run_options(next(graph.ids) if captured else UNCAPTURED, wait=False))
            for side in range(len(table.sides) or 1)
        ]

    def launch(self, table: Table, rows: Array | slice, resets: Array | None = None, skip: Container[str] = ()) -> None:
        """Sends the inputs but those in `skip`, and queues the graph. `resets` count among the acting `rows`."""
        gpu, fresh = self._gpu, table.fresh[rows]
        self._columns[FRESH][: len(fresh)] = fresh
        if resets is not None:
            self._columns[FRESH][resets] = 1
        for name in self._whole_numbers:
            self._columns[name][...] = self.inputs[name]
        if self._sources:
            buffer, sources = self._sources
            places = np.arange(len(fresh), dtype=np.int32)
            self._columns[ROW][: len(fresh)] = places if isinstance(rows, slice) else rows
            sources[...] = -1
            sources[rows] = places
            gpu.upload(buffer, sources)
        gpu.upload(self._matrices[0], self._sent)
        for name in self.frame.sent.apart:
            if name not in skip:
                gpu.upload(self.buffers[name], self.inputs[name])
        binding, options = self._runs[table.side]
        gpu.run(self._session.value, binding.value, options)

    def collect(self) -> None:
        """Waits for the graph, and fills `results`."""
        for name in self.frame.received.apart:
            if name in self.results:
                self._gpu.download(self.buffers[name], self.results[name])
        self._gpu.download(self._matrices[1], self._received)

    def unsound(self, count: int) -> Array | None:
        """Which of the first rows hold NaN or infinity in a result or in their next state, if any does."""
        received = self._received[:count]
        return None if all_finite(received) else np.asarray(~np.isfinite(received).all(axis=1))

    def fetch(self, name: str) -> Array:
        """A copy of a tensor that is otherwise on the device only."""
        buffer = self.buffers[name]
        self._gpu.download(buffer, values := np.empty(buffer.shape, buffer.dtype))
        return values

    def _bind(self, table: Table, side: int) -> Held:
        inputs = {io_graph.SENT: self._matrices[0]} | {
            APART + name: self.buffers[name] for name in self.frame.sent.apart
        }
        outputs = {io_graph.RECEIVED: self._matrices[1]}
        outputs |= {APART + name: self.buffers[name] for name in self.frame.received.apart}
        if table.sides:
            inputs[io_graph.TABLE], outputs[io_graph.NEXT_TABLE] = table.sides[side], table.sides[side ^ 1]
        if self._sources:
            inputs[io_graph.SOURCES] = self._sources[0]
        binding = Held(self._session.value.io_binding())
        for name, buffer in (inputs | outputs).items():
            self._gpu.bind(binding.value, name, buffer, output=name in outputs)
        return binding


def _harmless(manifest: Manifest, name: str) -> Any:
    """A value for an input's spare rows, on which the graph can run."""
    for entry in manifest.observations:
        if name == OBSERVATION + entry.tensor and entry.start:
            return np.reshape(entry.start, entry.shape)
    return 1 if name.startswith(MASK) else 0.5 if name == "noise" else 0
