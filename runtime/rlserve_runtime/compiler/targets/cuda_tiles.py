"""Sizes the work of a CUDA block from the card's limits: how many rows it takes, and how it splits each layer."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from rlserve_runtime.compiler.graph import Node
from rlserve_runtime.compiler.passes.schedule import Schedule

THREADS = 256

_ROWS = (128, 64, 32, 16, 8, 4)
_MOST_SPLIT_ROWS = 32
_SLABS = (8704, 4608, 2304, 1152)  # In floats, with room for biases. A larger one needs fewer barriers.
_ALONE = 1.5  # The slowdown of a warp that has no other warp to hide the latency of its reads.
_ROW_BYTES = 16  # The size of a Row in kernels/tile.cuh.
_RESERVED_BYTES = 1024  # The shared memory that the driver reserves for each block.


@dataclass(frozen=True)
class Card:
    """The properties of a GPU that the compiler needs.

    Attributes:
        arch: As NVRTC names it, such as "sm_90".
        shared_bytes: The most shared memory that a block may use.
    """

    arch: str
    shared_bytes: int
    processors: int


CARDS = {
    arch: Card(arch, kilobytes * 1024, processors)
    for arch, kilobytes, processors in [
        ("sm_75", 64, 40),  # T4
        ("sm_80", 163, 108),  # A100
        ("sm_86", 99, 82),  # RTX 3090
        ("sm_87", 163, 16),  # Jetson AGX Orin
        ("sm_89", 99, 128),  # RTX 4090
        ("sm_90", 227, 132),  # H100
        ("sm_100", 227, 148),  # B200
        ("sm_120", 99, 170),  # RTX 5090
    ]
}
"""A well-known card of each architecture, for compiling without one. `load` asks the driver instead."""


@dataclass(frozen=True)
class Tile:
    """One block's share of a batch.

    Attributes:
        slots: The number of slots for each row.
        slab: The floats in each of the two buffers through which weights stream.
        is_split: The slots do not fit in shared memory. They are in a workspace, and each layer has its own launch.
    """

    rows: int
    slots: int
    slab: int
    is_split: bool = False

    @property
    def stride(self) -> int:
        """The floats from one slot to the next. The padding spreads one row's slots over the memory banks."""
        return self.rows + 4 * (self.rows >= 16)

    @property
    def slot_bytes(self) -> int:
        return 4 * self.slots * self.stride

    @property
    def shared_bytes(self) -> int:
        return _ROW_BYTES * self.rows + 8 * self.slab + (0 if self.is_split else self.slot_bytes)

    def fits_twice(self, card: Card) -> bool:
        """Whether a processor has the shared memory to run two blocks at once."""
        return 2 * self.shared_bytes + _RESERVED_BYTES <= card.shared_bytes


@dataclass(frozen=True)
class Cut:
    """How a block computes a layer: the TM, TN, TOGETHER, PANEL and DEPTH of kernels/dense.cuh."""

    rows: int
    columns: int
    parts: int
    panel: int
    depth: int

    def pieces(self, layer: Node) -> int:
        """Returns the number of turns in which one block would compute the layer."""
        return math.ceil(layer.size / len(layer.bias) / self.parts) * math.ceil(len(layer.bias) / self.panel)


def wanted_rows(card: Card, batch: int) -> int:
    """Returns the rows per tile. More rows reuse each weight more, but every processor should get a block."""
    return next((rows for rows in _ROWS if batch / rows >= 0.9 * card.processors), _ROWS[-1])


def choose_tile(schedule: Schedule, card: Card, most_rows: int) -> Tile:
    layers = [phase.layer.data.shape for phase in schedule.phases if phase.layer]
    largest = max(((1 + n) * _rounded(width, 8) for n, width in layers), default=0)
    whole = (Tile(rows, schedule.size, min(slab, largest)) for rows in _ROWS if rows <= most_rows for slab in _SLABS)
    split = (Tile(min(most_rows, _MOST_SPLIT_ROWS), schedule.size, min(slab, largest), True) for slab in _SLABS[1:])
    return next(tile for tile in itertools.chain(whole, split) if tile.shared_bytes <= card.shared_bytes)


def choose_cut(tile: Tile, layer: Node) -> Cut:
    return min(_cuts(tile, layer), key=lambda cut: cut.pieces(layer) * _cycles(tile, cut, len(layer.data)))


def _cuts(tile: Tile, layer: Node) -> Iterator[Cut]:
    n, width = layer.data.shape
    counts = [2**power for power in range((layer.size // width - 1).bit_length() + 1)]
    for (rows, columns), parts in itertools.product([(8, 8), (8, 4), (4, 4), (4, 1), (1, 4), (1, 1)], counts):
        widest = min(THREADS * rows // (tile.rows * parts) * columns, tile.slab // 2)
        if rows > tile.rows or widest < 4 or (layer.op == "depthwise" and columns > 1):
            continue
        even = math.ceil(width / math.ceil(width / widest))
        for panel in sorted({_rounded(even, max(4, columns)), _rounded(even, 8 * columns)}):
            if panel <= widest:
                most = min(n, tile.slab // panel - 1)
                depth = next((each for each in range(most, most // 2, -1) if n % each == 0), most)
                yield Cut(rows, columns, parts, panel, depth)


def _cycles(tile: Tile, cut: Cut, n: int) -> float:
    """Estimates the cycles of one piece of a layer.

    A processor issues one instruction per cycle for each of four warps, and they all use one shared memory.
    """
    row_groups, column_groups = tile.rows // cut.rows * cut.parts, cut.panel // cut.columns
    warps = math.ceil(row_groups * column_groups / 32)
    turns, products = math.ceil(warps / 4), cut.rows * cut.columns
    wide_read = 2 if row_groups % 4 == 0 and column_groups % 8 == 0 else 3
    reads = [cost for count in (cut.rows, cut.columns) for cost in ([1] if count == 1 else [wide_read] * (count // 4))]
    each_input = max(max(turns, _ALONE) * (products + len(reads)), warps * sum(reads), 6) + 60 / cut.depth
    return 400 + n * each_input + 12 * turns * products


def _rounded(size: int, unit: int) -> int:
    return size + -size % unit
