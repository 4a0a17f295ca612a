"""The target of the native engine: a flat plan of steps over slots. engines/native/c/plan.h says what each does.

A plan has no shapes. A node's result is an array of slot numbers, so an op that only moves elements adds no step.
Copies are made only where a step needs its input in one run of slots.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.graph import Graph, Node, Tensor
from rlserve_runtime.compiler.ops import OPS, Flag, Kind, named
from rlserve_runtime.compiler.passes.memory import Allocation, place_in_order
from rlserve_runtime.compiler.pipeline import MOST_VALUES
from rlserve_runtime.support.arrays import Array

_OTHER_STEPS = """reduce_sum reduce_prod reduce_max input output constant copy broadcast gather_static lookup dense
where argmax gather cumsum check_finite check_true"""
OPCODES = {
    name: code for code, name in enumerate(["none", *named(Kind.UNARY), *named(Kind.BINARY), *_OTHER_STEPS.split()])
}
PANEL = SLACK = 16

_BLOCK = 2**32  # Before placement, a slot's number is its block times this, plus its offset in the block.
_MOST_STEPS = 50_000


@dataclass(slots=True)
class Step:
    """One step of a plan. `operands` are the first slots of a, b and c. `index` selects a port or a constant."""

    op: str
    width: int
    out: int = 0
    operands: tuple[int, ...] = ()
    n: int = 0
    index: int = 0
    gathered: Array | None = None
    activation: str | None = None

    def blocks(self) -> set[int]:
        """Returns the blocks that the step reads or writes."""
        read = self.operands if self.gathered is None else self.gathered.tolist()
        return {slot // _BLOCK for slot in (self.out, *read)}


class Plan:
    """A graph as steps. A block is a set of slots that consecutive steps write once. Block 0 means no block.

    Attributes:
        constants: Flat float32 arrays, padded to full panels. They are not in the encoded plan, so plans share them.
    """

    def __init__(self, graph: Graph) -> None:
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.steps: list[Step] = []
        self.constants: list[Array] = []
        self._ports = {port: index for ports in (self.inputs, self.outputs) for index, port in enumerate(ports)}
        self._sizes, self._total = [0], 0
        self._slots: dict[Node, Array] = {}
        self._made: dict[Hashable, int] = {}
        for node in graph.nodes:
            if node.op != "constant":
                self._slots[node] = self._add(node)

    def encode(self) -> bytes:
        times: dict[int, list[int]] = {}
        for time, step in enumerate(self.steps):
            for block in step.blocks() - {0}:
                times.setdefault(block, []).append(time)
        # Each block is padded, because a step's last vector may write past the end.
        padded = [(size + 2 * SLACK - 2) // SLACK * SLACK for size in self._sizes]
        starts, slots = place_in_order(
            {block: Allocation(uses[0], uses[-1], padded[block]) for block, uses in times.items()}
        )
        shifts = np.array([starts.get(block, 0) - block * _BLOCK for block in range(len(padded))])
        rows, gathered = [], list[int]()
        for step in self.steps:
            out, a, b, c = (slot + shifts[slot // _BLOCK] for slot in (step.out, *step.operands, 0, 0, 0)[:4])
            b += step.index if step.gathered is None else len(gathered)
            if step.gathered is not None:
                gathered += (step.gathered + shifts[step.gathered // _BLOCK]).tolist()
            rows += [OPCODES[step.op], step.width, out, a, b, c, step.n, OPCODES[step.activation or "none"]]
        header = (slots, len(self.inputs), len(self.outputs), len(self.constants), len(self.steps), len(gathered))
        sizes = [*(port.size for port in (*self.inputs, *self.outputs)), *map(len, self.constants)]
        return np.array([*header, *sizes, *rows, *gathered], np.uint32).tobytes()

    def _add(self, node: Node) -> Array:
        """Adds the node's steps, and returns the slots of its result."""
        if node.op == "concat":
            return np.concatenate([self._slots_of(each) for each in node.inputs], node.axis).ravel()
        if node.op == "gather_static":
            return np.asarray(self._slots_of(node.inputs[0]).ravel()[node.data.ravel()])
        if OPS[node.op].kind is Kind.EFFECT:
            index = self._ports[node.port] if node.port else 0
            flag = node.flag if node.flag == Flag.BAD_INDEX else int(bool(node.flag))  # plan.h has two flags.
            self.steps.append(Step(node.op, node.size, 0, (self._run(node.inputs[0]),), flag, index))
            return np.empty(0)
        out = self._repeated(node) if node.op in ("dense", "lookup") else self._single(node)
        return np.arange(out, out + node.size)

    def _single(self, node: Node) -> int:
        op, operands, out = node.op, tuple(map(self._run, node.inputs)), self._block(node.size)
        n = node.inputs[0].shape[0] if OPS[op].kind is Kind.REDUCTION or op in ("gather", "cumsum") else 0
        if op == "dot":
            self.steps.append(Step("mul", n * node.size, products := self._block(n * node.size), operands))
            op, operands = "reduce_sum", (products,)
        width = node.size // n if op == "cumsum" else node.size
        self.steps.append(Step(op, width, out, operands, n, self._ports[node.port] if node.port else 0))
        return out

    def _repeated(self, node: Node) -> int:
        """Adds one step for each input vector of a layer, or each index of a lookup. Returns the first result slot."""
        n, width, is_dense = len(node.data), node.data[0].size, node.op == "dense"
        key = (node.op, id(node.data), is_dense and node.bias.tobytes())  # The steps of a sequence share weights.
        if key not in self._made:
            self._made[key] = self._constant(_panels(node.data, node.bias) if is_dense else node.data)
        runs = [self._run_of(each) for each in self._slots_of(node.inputs[0]).reshape(-1, n if is_dense else 1)]
        out = self._block(node.size)
        for position, run in enumerate(runs):  # In ascending order, as each may write past its end.
            self.steps.append(
                Step(node.op, width, out + position * width, (run,), n, self._made[key], activation=node.activation)
            )
        return out

    def _block(self, size: int) -> int:
        """Adds a block, and returns its first slot."""
        self._total += size
        if self._total > MOST_VALUES or len(self.steps) > _MOST_STEPS:
            raise UnsupportedError("it computes too many values for each row")
        self._sizes.append(size)
        return (len(self._sizes) - 1) * _BLOCK

    def _constant(self, values: Array) -> int:
        self.constants.append(padded := np.zeros(values.size + -values.size % PANEL, np.float32))
        padded[: values.size].reshape(values.shape)[...] = values
        return len(self.constants) - 1

    def _slots_of(self, x: Tensor) -> Array:
        if x.node.op != "constant":
            return np.asarray(self._slots[x.node][x.indices()])
        first = self._run(x)
        return np.arange(first, first + x.size).reshape(x.shape)

    def _run(self, x: Tensor) -> int:
        """Returns the first of the consecutive slots that hold the tensor. A constant is reloaded for each use."""
        if x.node.op == "constant":
            out = self._block(x.size)
            self.steps.append(Step("constant", x.size, out, index=self._constant(x.node.data.ravel()[x.indices()])))
            return out
        if x.node.op not in ("concat", "gather_static") and x.is_contiguous:
            return int(self._slots[x.node][x.offset])
        return self._run_of(self._slots_of(x).ravel())

    def _run_of(self, slots: Array) -> int:
        """Returns the first of these slots if they are consecutive, or else the first slot of a consecutive copy."""
        starts = [0, *((slots[1:] - slots[:-1] != 1).nonzero()[0] + 1).tolist()]
        if len(starts) == 1:
            return int(slots[0])
        key = slots.tobytes()
        if key not in self._made:
            self._made[key] = out = self._block(slots.size)
            if (slots == slots[0]).all():
                self.steps.append(Step("broadcast", slots.size, out, (int(slots[0]),)))
            elif 8 * len(starts) > slots.size:
                self.steps.append(Step("gather_static", slots.size, out, gathered=slots))
            else:  # In ascending order, as each may write past its end.
                for start, end in zip(starts, [*starts[1:], slots.size], strict=True):
                    self.steps.append(Step("copy", end - start, out + start, (int(slots[start]),)))
        return self._made[key]


def _panels(weights: Array, bias: Array) -> Array:
    n, width = weights.shape
    padded = np.zeros((n + 1, width + -width % PANEL), np.float32)
    padded[0, :width], padded[1:, :width] = bias, weights
    return padded.reshape(n + 1, -1, PANEL).transpose(1, 0, 2)
