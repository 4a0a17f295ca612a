"""An ONNX policy on a GPU: its programs, and the memory and captured graphs that its agents reuse."""

import collections
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve_runtime.engines import Program, Programs, Stepper
from rlserve_runtime.engines.gpu.providers import io_graph
from rlserve_runtime.engines.gpu.providers.bound_graph import Graph, Lane, batch_size, bucket
from rlserve_runtime.engines.gpu.providers.device import Device
from rlserve_runtime.engines.gpu.providers.device_lock import Held, in_turn
from rlserve_runtime.engines.gpu.providers.io_graph import RESET, Route
from rlserve_runtime.engines.gpu.providers.sessions import device_errors, strict_session
from rlserve_runtime.engines.gpu.providers.state_table import Table
from rlserve_runtime.engines.gpu.providers.stepper import GpuStepper
from rlserve_runtime.engines.onnxruntime.engine import OnnxRuntimeEngine
from rlserve_runtime.engines.options import ResolvedOptions
from rlserve_runtime.format.manifest import NEXT_STATE, STATE, Manifest
from rlserve_runtime.format.shortcuts import prune
from rlserve_runtime.support.arrays import Array


class GpuEngine:
    name = "onnxruntime"

    def __init__(self, file_name: str, data: bytes, manifest: Manifest, gpu: Device, tf32: bool) -> None:
        self.file_name, self.manifest, self.gpu, self.device = file_name, manifest, gpu, gpu.name
        self._data, self._tf32, self._host = data, tf32 and gpu.name != "webgpu", OnnxRuntimeEngine(data, 1)
        self.inputs, self.outputs = self._host.inputs, self._host.outputs
        self._idle: dict[int, list[Table]] = collections.defaultdict(list)

    def prepare(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> Program:
        if self.outputs.keys().isdisjoint(outputs):  # The version numbers are constants, with nothing to compute.
            return self._host.prepare(fixed, outputs)
        return self.routed(fixed, outputs, Route())

    def stepper(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> Stepper:
        return GpuStepper(self, programs, options, capacity)

    def routed(self, fixed: Mapping[str, float], outputs: Sequence[str], route: Route) -> "GpuProgram":
        kept = [*outputs, *io_graph.score_types(self.manifest)]

        def graph(exact: bool) -> Graph:
            model, types = prune(self._data, fixed, kept), {name: self.outputs[name] for name in outputs}
            framed = io_graph.put_around(model, self.manifest, fixed, types, route, exact=exact)
            data, tf32 = model.SerializeToString(), self._tf32 and not exact
            session = in_turn(lambda: strict_session(self.gpu, self.file_name, data, framed.capturable, tf32))
            return Graph(session, framed, dict(fixed), collections.Counter(), itertools.count())

        exact, halves = graph(True), any(action.dtype == "float16" for action in self.manifest.actions)
        acting = graph(False) if self._tf32 or (route.results_stay and halves) else exact
        inputs = [name for name in self.inputs if name in exact.frame.sent.columns or name in exact.frame.sent.apart]
        return GpuProgram(self, inputs, outputs, exact, {route: acting})

    def take_table(self, capacity: int) -> Table:
        """A table of zeros. One that was given back brings its captured graphs."""
        with device_errors(self.gpu, f"Making room for {capacity} agents"):
            table = self._idle[capacity].pop() if self._idle[capacity] else Table(self.gpu, self.manifest, capacity)
        table.fresh[...] = True
        return table

    def give_back(self, table: Table) -> None:
        """A captured graph is tied to its table's addresses, and CUDA's cannot be freed, so such tables are kept."""
        if table.has_captures:
            self._idle[table.capacity].append(table)

    @functools.cached_property
    def mover(self) -> Held:
        return strict_session(self.gpu, self.file_name, io_graph.mover(), capture=False)


@dataclass(eq=False)
class GpuProgram:
    """`bind` is for replays. It goes through the tables, lanes and captured graphs that a `GpuStepper` uses.

    Attributes:
        exact: The graph that replays. It has no TF32 or float16, which round beyond the reference's tolerances.
        routes: The graphs that act: this program's own and, once they are proved, its other routes'.
    """

    engine: GpuEngine
    inputs: Sequence[str]
    outputs: Sequence[str]
    exact: Graph
    routes: dict[Route, Graph]

    def noise_inputs(self, noise: Array) -> dict[str, Array]:
        return {"noise": noise}

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        return lambda: in_turn(lambda: self._replay(arrays))

    def _replay(self, arrays: Mapping[str, Any]) -> None:
        engine, route, count = self.engine, self.exact.frame.route, len(arrays["log_prob"])
        tensors = [entry.tensor for entry in engine.manifest.state]
        rows = 2 * np.arange(count)[::-1] if route.subset else np.arange(count)
        with device_errors(engine.gpu, engine.file_name):
            table = engine.take_table(bucket(2 * count if route.subset else count))
            table.write(rows, [arrays[STATE + tensor] for tensor in tensors])
            lane = Lane.of(table, self.exact, batch_size(count, table.capacity))
            lane.launch(table, rows)  # The first run captures. What must be proved is a replay, on other inputs.
            lane.collect()
            for name, staged in lane.inputs.items():
                staged[:count] = 0 if name == RESET else arrays[name]
            lane.launch(table, rows)
            lane.collect()
            table.advance(rows)
            for name, values in ({name: lane.fetch(name) for name in lane.frame.received.apart} | lane.results).items():
                arrays[name][...] = values[:count]
            for tensor, values in zip(tensors, table.read(rows), strict=True):
                arrays[NEXT_STATE + tensor][...] = values
        engine.give_back(table)
