"""Fuses a graph's nodes into loops, and orders the loops in phases, for a target that renders source.

Within a phase nothing depends on another element, so many threads can share it, with one barrier at its end. A value
that only its own loop reads stays in a variable. The others get slots, which are used again once they are dead.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rlserve_runtime.compiler.graph import Graph, Node, Tensor
from rlserve_runtime.compiler.ops import OPS, Kind
from rlserve_runtime.compiler.passes.memory import Allocation, place_by_size

_SMALL_INPUT = 64  # Up to this size, inputs are loaded together. A larger one is loaded at its first use.


@dataclass
class Phase:
    """One layer, or else the inputs to load and the loops to run, keyed by loop length."""

    layer: Node | None = None
    inputs: list[Node] = field(default_factory=list)
    loops: dict[int, list[Node]] = field(default_factory=dict)


class Schedule:
    """A graph's phases and slots.

    The first phase reads no noise or state, so a target can use it to look up the acting agents.

    Attributes:
        slots: The first slot of each node that has slots.
        size: The total number of slots.
    """

    def __init__(self, graph: Graph, lanes: int = 1) -> None:
        """With `lanes`, it prepares for loops over vectors of that many floats.

        Only elementwise nodes then share a loop, and each of their inputs is consecutive or repeats one element.
        A vector may read or write from any of a node's slots, so there is room for one after the last.
        """
        self._has_vectors = lanes > 1
        nodes = [node for node in self._with_copies(_with_functions_of_parts(graph)) if node.op != "constant"]
        readers: dict[Node, list[tuple[Node, bool]]] = {node: [] for node in nodes}
        self.phases, times = [Phase()], dict[Node, int]()
        for node in nodes:
            times[node] = self._earliest(node, times)
            for source, fuses in self._sources(node):
                readers[source].append((node, fuses))
        for node in reversed(nodes):
            times[node] = self._beside_its_readers(node, readers[node], times)

        blocks = {}
        for node, time in times.items():
            if node.op == "input":
                self.phases[time].inputs.append(node)
            elif not node.is_layer:
                length = node.size // node.shape[0] if node.op == "cumsum" else node.size
                self.phases[time].loops.setdefault(length, []).append(node)
            if (last := max((times[reader] for reader, _ in readers[node]), default=time)) > time:
                blocks[node] = Allocation(time, last, (node.size + 2 * lanes - 2) // lanes * lanes)
        self.slots, self.size = place_by_size(blocks)
        self.phases[1:] = [phase for phase in self.phases[1:] if phase != Phase()]

    def _earliest(self, node: Node, times: Mapping[Node, int]) -> int:
        if node.is_layer:
            # The empty phase is for checks and stores, which can free slots before the layer.
            self.phases += [Phase(), Phase(layer=node)]
            return len(self.phases) - 1
        time = max((times[source] + (not fuses) for source, fuses in self._sources(node)), default=0)
        if node.op == "input":  # Slots are scarcest during a layer, so load an input after the layers scheduled so far.
            layers = [index for index, phase in enumerate(self.phases) if phase.layer]
            time = len(self.phases) - 1 if node.size > _SMALL_INPUT else max(layers, default=0)
        if node.port and node.port.role in ("noise", "state", "next_state"):
            time = max(time, 1)
        while time < len(self.phases) and self.phases[time].layer:
            time += 1
        if time == len(self.phases):
            self.phases.append(Phase())
        return time

    def _beside_its_readers(self, node: Node, readers: list[tuple[Node, bool]], times: Mapping[Node, int]) -> int:
        """Returns the phase of the node's readers, if the node needs no slots there.

        It never moves a node past a layer, because its inputs would have to stay alive.
        """
        wanted = {times[reader] for reader, _ in readers}
        if len(wanted) != 1 or not all(fuses for _, fuses in readers):
            return times[node]
        (time,) = wanted
        return times[node] if any(phase.layer for phase in self.phases[times[node] : time]) else time

    def _sources(self, node: Node) -> Iterator[tuple[Node, bool]]:
        """Yields each node that `node` reads, and whether the two can share a loop."""
        for position, each in enumerate(node.inputs):
            if self._has_vectors:
                fuses = is_elementwise(node) and is_elementwise(each.node)
            else:
                reads_own_element = is_elementwise(node) or (node.op == "gather" and position == 1)
                fuses = reads_own_element and not each.node.is_layer and each.node.op not in ("input", "cumsum")
            if each.node.op != "constant":
                yield each.node, fuses and each.is_whole

    def _with_copies(self, graph: Graph) -> Iterator[Node]:
        """Copies each input that its reader cannot take as a view. The copy is a concat of one part."""
        for node in graph.nodes:
            inputs = list(node.inputs)
            for position, x in enumerate(inputs):
                if self._needs_copy(node, x):
                    yield (copy := Node("concat", (x,), x.shape))
                    inputs[position] = copy.result()
            node.inputs = tuple(inputs)
            yield node

    def _needs_copy(self, node: Node, x: Tensor) -> bool:
        if node.op == "dense":
            return x.node.op == "constant" or x.axes(x.ndim - 1) not in ((), ((x.shape[-1], 1),))
        is_regular = x.node.op == "constant" or x.is_contiguous or x.axes() == ((x.size, 0),)
        return self._has_vectors and is_elementwise(node) and not is_regular


def is_elementwise(node: Node) -> bool:
    """Whether element `i` of the node depends only on element `i` of its inputs."""
    return OPS[node.op].kind in (Kind.UNARY, Kind.BINARY, Kind.EFFECT) or node.op == "where"


def _with_functions_of_parts(graph: Graph) -> Graph:
    """Rewrites `f(x)[a:b]` as `f(x[a:b])`, which can share its reader's loop. Recurrent gates have this form."""
    read = Counter[Node]()
    for node in graph.nodes:
        for x in node.inputs:
            read[x.node] += x.size

    def pushed(x: Tensor) -> Tensor:
        whole = x.node
        if OPS[whole.op].kind is not Kind.UNARY or x.is_whole or read[whole] > whole.size:
            return x
        if not (source := whole.inputs[0]).is_contiguous:
            return x
        part = dataclasses.replace(x, node=source.node, offset=source.offset + x.offset)
        return Node(whole.op, (part,), x.shape).result(x.dtype, x.bounds)

    for node in graph.nodes:
        node.inputs = tuple(map(pushed, node.inputs))
    return Graph.reaching(node for node in graph.nodes if OPS[node.op].kind is Kind.EFFECT)
