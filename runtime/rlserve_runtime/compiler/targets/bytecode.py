"""The target of the native engine: a flat plan of steps over slots. engines/native/c/plan.h says what each does.

A plan has no shapes. A node's result is an array of slot numbers, so an op that only moves elements adds no step.
Copies are made only where a step needs its input in one run of slots.
"""

import dataclasses
import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.graph import Graph, Node, Tensor
from rlserve_runtime.compiler.layers import FEWEST_LAYER_PRODUCTS, padded_panels, windows_of
from rlserve_runtime.compiler.ops import OPS, Flag, Kind, named
from rlserve_runtime.compiler.passes.memory import Allocation, place_in_order
from rlserve_runtime.compiler.pipeline import MOST_VALUES
from rlserve_runtime.support.arrays import Array

_OTHER_STEPS = """reduce_sum reduce_prod reduce_max input output constant copy broadcast gather_static lookup dense
where argmax gather cumsum check_finite check_true conv depthwise matmul"""
OPCODES = {
    name: code for code, name in enumerate(["none", *named(Kind.UNARY), *named(Kind.BINARY), *_OTHER_STEPS.split()])
}
PANEL = SLACK = 16

_BLOCK = 2**32  # Before placement, a slot's number is its block times this, plus its offset in the block.
_MOST_STEPS = 50_000
_NO_SLOT = 2**32 - 1
_MOST_TINY_WINDOWS = 64
_LONG_CONSTANT = 256  # Above this size, a constant that repeats itself is stored once.


@dataclass(slots=True)
class Step:
    """One step of a plan.

    Attributes:
        operands: The first slots of a, b and c. None is for a field that holds `index` or `c` instead.
        index: A port or a constant.
        gathered: The first slot of each run to copy.
        table: A convolution's parts and taps, of which `count` are parts.
    """

    op: str
    width: int
    out: int = 0
    operands: tuple[int | None, ...] = ()
    n: int = 0
    index: int = 0
    c: int = 0
    gathered: Array | None = None
    table: Array | None = None
    count: int = 0
    activation: str | None = None

    def blocks(self) -> set[int]:
        """Returns the blocks that the step reads or writes."""
        gathered = () if self.gathered is None else np.unique(self.gathered // _BLOCK).tolist()
        return {*(slot // _BLOCK for slot in (self.out, *self.operands) if slot), *gathered}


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
        # A tile of many rows runs tiny convolutions faster, as a dense step for each window.
        self._are_tiny = _are_tiny([node for node in graph.nodes if node.op in ("conv", "depthwise", "matmul")])
        checks = {node.inputs[0].node: node for node in graph.nodes if node.op == "check_finite"}
        for node in graph.nodes:
            for each in (node, checks.get(node, node) if node.op == "input" else node):  # So an image is soon free.
                if each.op != "constant" and each not in self._slots:
                    self._slots[each] = self._add(each)

    def encode(self) -> bytes:
        starts, shared, slots = self._placed()
        shifts = np.array([starts.get(block, 0) - block * _BLOCK for block in range(len(self._sizes))])
        rows, tables = [], list[int]()
        for step in self.steps:
            out, a, b, c = (
                slot + shifts[slot // _BLOCK] if slot else 0 for slot in (step.out, *step.operands, 0, 0, 0)[:4]
            )
            rows += [OPCODES[step.op], step.width, out, a, b + step.index, c + step.c, step.n]
            rows += [OPCODES[step.activation or "none"], step.count, len(tables)]
            table = step.table if step.gathered is None else step.gathered + shifts[step.gathered // _BLOCK]
            tables += () if table is None else table.tolist()
        counts = len(self.inputs), len(self.outputs), len(self.constants), len(self.steps), len(tables)
        sizes = [*(port.size for port in (*self.inputs, *self.outputs)), *map(len, self.constants)]
        return np.array([slots, shared, *counts, *sizes, *rows, *tables], np.uint32).tobytes()

    def _placed(self) -> tuple[dict[int, int], int, int]:
        """Returns each block's first slot, the number of shared slots, and the number of all slots."""
        times: dict[int, list[int]] = {}
        for time, step in enumerate(self.steps):
            for block in step.blocks():
                times.setdefault(block, []).append(time)
        is_row_major = any(step.table is not None for step in self.steps)
        dense_before = [0, *itertools.accumulate(step.op == "dense" for step in self.steps)]
        shared, own = dict[int, Allocation](), dict[int, Allocation]()
        for block, uses in times.items():
            # Each block is padded, because a step's last vector may write past the end.
            padded = (self._sizes[block] + 2 * SLACK - 2) // SLACK * SLACK
            is_shared = is_row_major and dense_before[uses[0]] == dense_before[uses[-1] + 1]
            (shared if is_shared else own)[block] = Allocation(uses[0], uses[-1], padded)
        (starts, count), (own_starts, own_count) = place_in_order(shared), place_in_order(own)
        return starts | {block: count + start for block, start in own_starts.items()}, count, count + own_count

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
        if node.op in ("dense", "lookup") or (node.op == "conv" and self._are_tiny):
            out = self._repeated(node)
        else:
            out = (self._conv if node.is_layer else self._matmul if node.op == "matmul" else self._single)(node)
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
        n, width, is_dense = len(node.data), node.data[0].size, node.is_layer
        op = "dense" if is_dense else node.op
        key = (op, id(node.data), is_dense and node.bias.tobytes())  # The steps of a sequence share weights.
        if key not in self._made:
            self._made[key] = self._constant(_panels(node.data, node.bias) if is_dense else node.data)
        runs = [self._run_of(each) for each in self._slots_of(node.inputs[0]).reshape(-1, n if is_dense else 1)]
        out, size, index = self._block(node.size), node.data.itemsize * is_dense, self._made[key]
        for at, run in zip(itertools.count(out, width), runs):  # In ascending order, as each may write past its end.
            self.steps.append(Step(op, width, at, (run,), n, index, size, activation=node.activation))
        return out

    def _conv(self, node: Node) -> int:
        (n, width), (x, *residual) = node.data.shape, node.inputs
        if (key := ("conv", id(node.data), node.bias.tobytes())) not in self._made:
            bias = np.pad(node.bias, (0, -width % PANEL))
            # Each weight is used often, so a smaller one would be no faster.
            panels = padded_panels(node.data.astype(np.float32), PANEL)
            self._made[key] = self._constant(np.concatenate([bias, panels.ravel()]))
        first, parts, taps = windows_of(node)
        operands = (self._run(x.node.result()) + first, None, *map(self._run, residual))
        step = Step(node.op, width, self._block(node.size), operands, n, self._made[key], 0 if residual else _NO_SLOT)
        step.table, step.count, step.activation = np.concatenate([parts, taps]), len(parts), node.activation
        self.steps.append(step)
        return step.out

    def _matmul(self, node: Node) -> int:
        (a, b), (m, width), (first, parts, taps) = node.inputs, node.shape[-2:], windows_of(node)
        lefts, rights = self._run(a.node.result()) + first + a.offsets(1, -2), self._run(b.node.result()) + b.offset
        out, table = self._block(node.size), np.concatenate([parts, taps])
        for position, operands in enumerate(zip(lefts.tolist(), (rights + b.offsets(1, -2)).tolist(), strict=True)):
            at = out + position * m * width
            self.steps.append(Step("matmul", width, at, operands, len(taps), c=b.strides[0], table=table, count=m))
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
        lengths = [length if stride else 1 for length, stride in zip(x.shape, x.strides, strict=True)]
        first = self._run(once := dataclasses.replace(x, shape=tuple(lengths)) if x.size > _LONG_CONSTANT else x)
        return np.broadcast_to(np.arange(first, first + once.size).reshape(once.shape), x.shape)

    def _run(self, x: Tensor) -> int:
        """Returns the first of the consecutive slots that hold the tensor. A constant is reloaded for each use."""
        if x.node.op == "constant" and (x.size <= _LONG_CONSTANT or all(stride for _, stride in x.axes())):
            out = self._block(x.size)
            self.steps.append(Step("constant", x.size, out, index=self._constant(x.values())))
            return out
        if x.node.op not in ("concat", "gather_static", "constant") and x.is_contiguous:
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
            stride, width = _regular_runs(slots)
            if (slots == slots[0]).all():
                self.steps.append(Step("broadcast", slots.size, out, (int(slots[0]),)))
            elif 8 * len(starts) > slots.size or (width >= 8 and len(starts) > 4):
                self.steps.append(Step("gather_static", width, out, n=stride, gathered=slots[::width]))
                self.steps[-1].count = slots.size // width
            else:  # In ascending order, as each may write past its end.
                for start, end in zip(starts, [*starts[1:], slots.size], strict=True):
                    self.steps.append(Step("copy", end - start, out + start, (int(slots[start]),)))
        return self._made[key]


def _are_tiny(nodes: list[Node]) -> bool:
    return (
        all(node.op == "conv" and len(node.inputs) == 1 for node in nodes)
        and sum(node.size // len(node.bias) for node in nodes) <= _MOST_TINY_WINDOWS
        and sum(node.size * len(node.data) for node in nodes) < FEWEST_LAYER_PRODUCTS
    )


def _regular_runs(slots: Array) -> tuple[int, int]:
    """Returns a stride and a width, such that each `width` slots in turn are that far apart."""
    stride = int(slots[1] - slots[0])
    width = int(np.gcd.reduce([slots.size, *((np.diff(slots) != stride).nonzero()[0] + 1)]))
    return (stride, width) if width > 1 and 0 <= stride < _BLOCK // 2 else (1, 1)


def _panels(weights: Array, bias: Array) -> Array:
    """Returns each panel's biases and then its weights. Smaller weights are packed into the floats' bytes."""
    biases = padded_panels(bias[None], PANEL)
    return np.hstack([biases.view(np.uint8), padded_panels(weights, PANEL).view(np.uint8)]).view(np.float32)
