"""Collects steps, then drops, fuses, places and encodes them. c/plan.h says what each step does."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array

UNARY_OPS = "relu elu tanh sigmoid softplus exp log sqrt erf sin cos abs round"
OPS = f"""none {UNARY_OPS} add sub mul div min max pow less equal sum product largest
load store constant copy spread take lookup dense where argmax pick cumsum finite require"""
PANEL = SLACK = 16
ALARM_CHECK, ALARM_INDEX = 1, 2

_CODES = {name: code for code, name in enumerate(OPS.split())}
_ACTIVATIONS = frozenset(UNARY_OPS.split())
_EFFECTS = frozenset({"store", "finite", "require"})

_BLOCK = 2**32  # Until it is placed, a cell is numbered: its block times this, plus its offset in the block.
_MOST_WEIGHTS = 2**21
_MOST_STEPS = 50_000
_MOST_CELLS = 2**22  # Over all the blocks. It bounds the memory that a file can make the lowering use.


@dataclass(slots=True)
class Step:
    """`operands` are the first cells of a, b and c. `data` goes into the pool, or for `take` into the table."""

    op: str
    width: int
    out: int = 0
    operands: tuple[int, ...] = ()
    n: int = 0
    port: int = 0
    data: Array | None = None
    bias: Array | None = None
    then: str = "none"

    def blocks_read(self) -> set[int]:
        if self.op == "take" and self.data is not None:
            return set((self.data // _BLOCK).tolist())
        return {cell // _BLOCK for cell in self.operands}


class Plan:
    """A block is the cells that one step, or a few in a row, write once. Block 0 stands for none."""

    def __init__(self, only_if_faster: bool = False) -> None:
        self._only_if_faster = only_if_faster
        self.steps: list[Step] = []
        self.inputs: dict[str, int] = {}
        self.outputs: dict[str, int] = {}
        self._sizes = [0]
        self._total = 0
        self._known: dict[Hashable, int] = {}

    def drawback(self, reason: str) -> None:
        """Notes that onnxruntime may be faster, for this reason. The limits come from `benchmarks.engines`."""
        if self._only_if_faster:
            raise UnsupportedError(reason)

    def block(self, size: int) -> int:
        """The first cell of a new block."""
        self._total += size
        if self._total > _MOST_CELLS or len(self.steps) > _MOST_STEPS:
            raise UnsupportedError("it computes too many values for each row")
        if not size:
            raise UnsupportedError("it computes with an empty tensor")
        self._sizes.append(size)
        return (len(self._sizes) - 1) * _BLOCK

    def compute(self, op: str, width: int, *operands: int, n: int = 0) -> int:
        """Adds a step, unless an equal one is there already, and returns its first cell."""
        key = (op, width, operands, n)
        if key not in self._known:
            self._known[key] = out = self.block(width * n if op == "cumsum" else width)
            self.steps.append(Step(op, width, out, operands, n))
        return self._known[key]

    def load(self, name: str, width: int) -> int:
        self.steps.append(Step("load", width, self.block(width), port=len(self.inputs)))
        self.inputs[name] = width
        return self.steps[-1].out

    def store(self, name: str, cells: Array) -> None:
        self.steps.append(Step("store", cells.size, operands=(self.run_of(cells),), port=len(self.outputs)))
        self.outputs[name] = cells.size

    def constant(self, values: Array) -> int:
        self.steps.append(Step("constant", values.size, self.block(values.size), data=values))
        return self.steps[-1].out

    def run_of(self, cells: Array) -> int:
        """The first of a run of cells with the same values as `cells`: those very cells, or else copies."""
        if cells.size == 1:
            return int(cells.item())
        cells = cells.ravel()
        starts = [0, *((cells[1:] - cells[:-1] != 1).nonzero()[0] + 1).tolist()]
        if len(starts) == 1 and cells.size:
            return int(cells[0])
        key = cells.tobytes()
        if key not in self._known:
            self._known[key] = out = self.block(cells.size)
            if (cells == cells[0]).all():
                self.steps.append(Step("spread", cells.size, out, (int(cells[0]),)))
            elif 8 * len(starts) > cells.size:
                self.steps.append(Step("take", cells.size, out, data=cells))
            else:  # In ascending order, as each may write past its end.
                for start, end in zip(starts, [*starts[1:], cells.size], strict=True):
                    self.steps.append(Step("copy", end - start, out + start, (int(cells[start]),)))
        return self._known[key]

    def finish(self) -> None:
        """Drops the steps that lead to nothing, and moves biases and activations into their dense steps."""
        self.steps = _needed(_fused(_needed(self.steps), self._sizes))
        products = sum(step.n * step.width for step in self.steps if step.op == "dense")
        limits.OPERATIONS.check(products, "it", UnsupportedError)
        weights = {id(step.data): step.n * step.width for step in self.steps if step.op == "dense"}
        if sum(weights.values()) > _MOST_WEIGHTS:
            self.drawback("its weights are too many for a processor's cache")
        loads, given = [step for step in self.steps if step.op == "load"], list(self.inputs)
        self.inputs = {given[step.port]: step.width for step in loads}
        for port, step in enumerate(loads):
            step.port = port

    def encode(self) -> bytes:
        starts, cells = _placed(self.steps, self._sizes)
        shifts = [start - block * _BLOCK for block, start in enumerate(starts)]
        pool, table, rows = _Store(np.float32, PANEL), _Store(np.uint32, 1), []
        packed: dict[Hashable, int] = {}
        for step in self.steps:
            out, a, b, c = (cell + shifts[cell // _BLOCK] for cell in (step.out, *step.operands, 0, 0, 0)[:4])
            if step.data is None:
                b += step.port
            elif step.op == "take":
                b = table.add(step.data + np.array(shifts)[step.data // _BLOCK])
            elif step.bias is None:
                b = pool.add(step.data)
            else:  # The steps of a sequence share their weights.
                key = (id(step.data), step.bias.tobytes())
                b = packed[key] = packed[key] if key in packed else pool.add(_panels(step.data, step.bias))
            rows.append((_CODES[step.op], step.width, out, a, b, c, step.n, _CODES[step.then]))
        header = (cells, len(self.inputs), len(self.outputs), len(rows), table.size, pool.size)
        lists = np.array([*header, *self.inputs.values(), *self.outputs.values()], np.uint32)
        return b"".join([lists.data, np.array(rows, np.uint32).data, *table.parts, *pool.parts])


class _Store:
    def __init__(self, dtype: type, alignment: int) -> None:
        self._dtype, self._alignment = dtype, alignment
        self.parts: list[memoryview | bytes] = []
        self.size = 0

    def add(self, values: Array) -> int:
        start, padding = self.size, -values.size % self._alignment
        self.parts += [np.ascontiguousarray(values, self._dtype).data, bytes(4 * padding)]
        self.size += values.size + padding
        return start


def _panels(weights: Array, bias: Array) -> Array:
    n, width = weights.shape
    padded = np.zeros((n + 1, width + -width % PANEL), np.float32)
    padded[0, :width], padded[1:, :width] = bias, weights
    return padded.reshape(n + 1, -1, PANEL).transpose(1, 0, 2)


def _needed(steps: list[Step]) -> list[Step]:
    live: set[int] = set()
    kept = []
    for step in reversed(steps):
        if step.op in _EFFECTS or step.out // _BLOCK in live:
            live |= step.blocks_read()
            kept.append(step)
    return kept[::-1]


def _fused(steps: list[Step], sizes: list[int]) -> list[Step]:
    """Where one step alone reads all that dense steps wrote, they do its work and write to its block."""
    readers = Counter(block for step in steps for block in step.blocks_read())
    writers: dict[int, list[Step]] = defaultdict(list)
    kept = []
    for step in steps:
        sources = [writers[cell] if sizes[cell // _BLOCK] == step.width else [] for cell in step.operands]
        if step.op == "add" and sources[0] and sources[0][0].op == "constant":
            sources.reverse()
        layers = sources[0] if sources else []
        bias = sources[1][0].data if step.op == "add" and sources[1] and sources[1][0].op == "constant" else None
        first = layers[0].out if layers else 0
        is_open = layers and layers[0].op == "dense" and layers[0].then == "none" and readers[first // _BLOCK] == 1
        if is_open and (bias is not None or step.op in _ACTIVATIONS):
            for layer in layers:
                offset = layer.out - first
                layer.out = step.out + offset
                if bias is None:
                    layer.then = step.op
                else:
                    layer.bias = layer.bias + bias.ravel()[offset : offset + layer.width]
            writers[step.out] = layers
        else:
            writers[step.out - step.out % _BLOCK].append(step)
            kept.append(step)
    return kept


def _placed(steps: list[Step], sizes: list[int]) -> tuple[list[int], int]:
    """The first cell of each block, and how many cells there are. Cells are reused, to stay in the cache."""
    last_use = {block: index for index, step in enumerate(steps) for block in (*step.blocks_read(), step.out // _BLOCK)}
    starts, cells = [0] * len(sizes), 0
    taken: list[tuple[int, int, int]] = []
    seen = {0}
    for index, step in enumerate(steps):
        if (block := step.out // _BLOCK) in seen:
            continue
        seen.add(block)
        size = (sizes[block] + 2 * SLACK - 2) // SLACK * SLACK  # With room for a last vector that overruns.
        taken = [each for each in taken if last_use[each[2]] >= index]
        start = 0
        for first, end, _ in taken:
            if first - start >= size:
                break
            start = end
        bisect.insort(taken, (start, start + size, block))
        starts[block], cells = start, max(cells, start + size)
    return starts, cells
