"""The CUDA target: one kernel that runs a complete step for a tile of rows. Start with kernels/tile.cuh."""

import dataclasses
import itertools
import math
import re
import textwrap
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.graph import Graph, Node, Port
from rlserve_runtime.compiler.layers import padded_panels
from rlserve_runtime.compiler.ops import Flag
from rlserve_runtime.compiler.passes.schedule import Phase, Schedule
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.c_source import FLAGS, index_of, kernel_text, loop_body, sum_of
from rlserve_runtime.compiler.targets.cuda_tiles import (
    CARDS,
    THREADS,
    Card,
    Cut,
    Tile,
    choose_cut,
    choose_tile,
    wanted_rows,
)
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.support.arrays import Array

KINDS = {"float32": 0, "float64": 1, "float16": 2, "bool": 3, "uint8": 4, "int8": 5, "int16": 6, "int32": 7, "int64": 8}
KINDS |= {f"u{name}": KINDS[name] for name in ("int16", "int32", "int64")}  # Only results have these.
NUMBER, DRAWN, ABSENT = 9, 10, 11
AGENT = np.dtype([("key", "i8"), ("t", "i8"), ("place", "u4"), ("is_fresh", "u4")])
PARAMETER_BYTES = 4096

_HEADERS = ("platform.cuh", "elements.h", "scalar.h", "noise.h", "maths.h", "tile.cuh", "dense.cuh")
_MOST_NODES, _MOST_LAYERS = 2000, 128  # With more, NVRTC would take minutes.
_MOST_BLOCKS = 65_535
_SMALL_CONSTANT = 1024
_LIGHT_SUMS = 32
_SHORT_LOOP = 20  # In nodes.


@dataclass(frozen=True)
class CudaSource:
    """The CUDA source of one variant of a policy, for one GPU and one tile size.

    Attributes:
        launches: Each kernel's name, and how many blocks it takes for each tile.
        inputs, outputs: `Call.ports`, in this order.
        weights: `Call.weights`, as flat float32 arrays. The source itself holds only scalars.
    """

    text: str
    tile: Tile
    launches: Sequence[tuple[str, int]]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    weights: Sequence[Array]


def render(graph: Graph, card: Card, most_rows: int) -> CudaSource:
    nodes = sum(len(node.inputs) if node.op == "concat" else node.op != "constant" for node in graph.nodes)
    if nodes > _MOST_NODES or len(graph.layers) > _MOST_LAYERS:
        raise UnsupportedError("it has too many ops for one kernel, once its loops are unrolled")
    schedule = Schedule(graph)
    tile = choose_tile(schedule, card, most_rows)
    cuts = {layer: choose_cut(tile, layer) for layer in graph.layers}
    renderer = _Renderer(graph, schedule, tile, cuts)
    parts = [list(run) for _, run in itertools.groupby(schedule.phases, lambda phase: tile.is_split and phase.layer)]
    names = [f"step_{number}" for number in range(len(parts))] if tile.is_split else ["step"]
    # Without launch bounds, the assembler may spill registers to fit more blocks. With two blocks, a thread has 128
    # registers.
    is_light = tile.fits_twice(card) and all(cut.rows * cut.columns <= _LIGHT_SUMS for cut in cuts.values())
    bounds = f"__launch_bounds__(THREADS, {1 + is_light})"
    kernels = [
        f'extern "C" __global__ void {bounds} {name}(const Call call) {{\n{_indented(renderer.kernel(phases))}\n}}\n'
        for name, phases in zip(names, parts, strict=True)
    ]
    weights, ports = renderer.weights(), len(graph.inputs) + len(graph.outputs)
    if 64 + 16 * ports + 8 * len(weights) > PARAMETER_BYTES:
        raise UnsupportedError("it has too many tensors for one kernel")
    sizes = {"THREADS": THREADS, "ROWS": tile.rows, "STRIDE": tile.stride, "SLOTS": tile.slots, "SLAB": tile.slab}
    sizes |= {"IS_SPLIT": int(tile.is_split), "PORTS": ports, "WEIGHTS": len(weights)}
    text = [
        f"/* Written by rlserve. Launch {THREADS} threads for each {tile.rows} rows, "
        f"with {tile.shared_bytes} bytes of dynamic shared memory. */\nnamespace rlserve {{\n",
        "".join(f"constexpr int {name} = {value};\n" for name, value in sizes.items()),
        FLAGS,
        *map(kernel_text, _HEADERS),
        *kernels,
        "}\n",
    ]
    blocks = [cuts[layer].pieces(layer) if tile.is_split and (layer := phases[0].layer) else 1 for phases in parts]
    if max(blocks) > _MOST_BLOCKS:
        raise UnsupportedError("one of its layers is too large for a launch")
    return CudaSource(
        "\n".join(text), tile, list(zip(names, blocks, strict=True)), graph.inputs, graph.outputs, weights
    )


def launches_for(data: bytes, manifest: Manifest) -> int:
    """Returns the kernel launches per step of this ONNX policy on an H100. Raises UnsupportedError if unsupported."""
    graph, card = Compiler(data, manifest).graph({}, [*manifest.outputs, *manifest.extras]), CARDS["sm_90"]
    return len(render(graph, card, wanted_rows(card, 1)).launches)


class _Renderer:
    """The CUDA dialect, and the code around the loops."""

    def __init__(self, graph: Graph, schedule: Schedule, tile: Tile, cuts: Mapping[Node, Cut]) -> None:
        self._schedule, self._tile, self._cuts = schedule, tile, cuts
        self._ports = {port: index for index, port in enumerate([*graph.inputs, *graph.outputs])}
        self._small: list[Array] = []  # The small constants share the first array.
        self._large: list[Array] = []
        self._names: dict[Hashable, str] = {}

    def weights(self) -> list[Array]:
        return [np.concatenate([*self._small, np.zeros(1, np.float32)]), *self._large]

    def kernel(self, phases: Sequence[Phase]) -> Iterator[str]:
        layers = [phase.layer for phase in phases if phase.layer]
        following = dict(itertools.pairwise(layers))
        yield "Tile tile = begin(call);"
        if layers:
            yield f"fetch(tile, {self._first_slab(layers[0])});"
        if not phases[0].layer:
            yield "load_agents(tile, call);"
        for phase in phases:
            yield ""
            if phase.layer:
                yield from self._layer(phase.layer, following.get(phase.layer))
                continue
            if phase is not self._schedule.phases[0]:
                yield "__syncthreads();"
            yield from map(self._input, phase.inputs)
            for length, nodes in phase.loops.items():
                is_long = length * self._tile.rows >= 8 * THREADS and len(nodes) <= _SHORT_LOOP
                yield f"#pragma unroll {1 + is_long}"
                yield f"FOR_EACH({length}, {_together(length) if any(node.port for node in nodes) else 1}) {{"
                yield _indented(loop_body(nodes, self._schedule, self))
                yield "}"
        yield "finish(tile, call);"

    def slot(self, index: str) -> str:
        return f"tile.at({index}, r)"

    def constant(self, data: Array, index: str) -> str:
        if id(data) not in self._names:
            flat = data.astype(np.float32).ravel()
            if len(flat) > _SMALL_CONSTANT:
                self._names[id(data)] = self._own_array(flat)
            else:
                self._names[id(data)] = f"call.weights[0] + {sum(map(len, self._small))}"
                self._small.append(flat)
        return f"__ldg({self._names[id(data)]} + ({index}))"

    def effect(self, node: Node, value: str) -> str:
        if not node.port:
            fails = f"!is_finite({value})" if node.op == "check_finite" else f"{value} == 0"
            return f"if ({fails}) tile.flags |= {Flag(node.flag).name};"
        is_float = node.port.dtype == "float32" and node.port.role != "action"
        function = "store_state" if node.port.role == "next_state" else "store_float" if is_float else "store_result"
        return f"{function}<{node.size}>(tile, {self._port(node.port)}, r, i, {value});"

    def before_loop(self, turns: int) -> list[str]:
        return ["#pragma unroll 4"] * (turns > 16)  # Without a limit, the compiler spends seconds on long loops.

    def _input(self, node: Node) -> str:
        assert node.port
        sizes = f"<{node.size}, {_together(node.size)}>"
        function = {"noise": f"load_noise<{node.size}>", "state": f"load_state{sizes}"}.get(
            node.port.role, f"load_input{sizes}"
        )
        return f"{function}(tile, {self._schedule.slots[node]}, {self._port(node.port)});"

    def _layer(self, node: Node, following: Node | None) -> Iterator[str]:
        (x, *residual), slots = node.inputs, self._schedule.slots
        taps = x.axes(node.axis, x.ndim - (node.op == "depthwise"))
        source = sum_of(slots[x.node] + x.offset, [*index_of(x.axes(0, node.axis), "part"), *index_of(taps, "k")])
        options = [f"v_{node.activation or 'none'}", *(str(slots[each.node] + each.offset) for each in residual)]
        yield f"{self._type_of(node)}::run<{', '.join(options)}>(tile, {slots[node]}, {self._panels_of(node)},"
        yield f"    {self._first_slab(following) if following else 'Slab{}'},"
        yield f"    [](uint32_t part, uint32_t k) -> int {{ return {source}; }});"

    def _type_of(self, layer: Node) -> str:
        sizes = (*layer.data.shape, layer.size // len(layer.bias), int(layer.op == "depthwise"))
        return f"Layer<{', '.join(map(str, sizes + dataclasses.astuple(self._cuts[layer])))}>"

    def _first_slab(self, layer: Node) -> str:
        return f"{self._type_of(layer)}::first_slab({self._panels_of(layer)})"

    def _panels_of(self, layer: Node) -> str:
        panel = self._cuts[layer].panel
        if (key := (id(layer.data), layer.bias.tobytes(), panel)) not in self._names:
            self._names[key] = self._own_array(padded_panels(np.vstack([layer.bias, layer.data]), panel).ravel())
        return self._names[key]

    def _own_array(self, flat: Array) -> str:
        self._large.append(flat)
        return f"call.weights[{len(self._large)}]"

    def _port(self, port: Port) -> str:
        """Renders a port. Its name comes from the file, so only letters, digits and `_` may reach the source."""
        return f"call.ports[{self._ports[port]}] /* {re.sub(r'[^A-Za-z0-9_]', '_', port.name)} */"


def _together(size: int) -> int:
    """Returns how many neighbouring threads access one row.

    Eight floats fill a sector of global memory. A short row uses a divisor of its size, so that no thread is idle.
    """
    return 8 if size > 32 else math.gcd(size, 8)


def _indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
