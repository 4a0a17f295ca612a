"""Works out which columns of a network's input each entry fills."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from rlserve_runtime.format.manifest import Observation
from rlserve_runtime.format.processing import HistorySpec


@dataclass(frozen=True)
class Columns:
    """An entry's frames begin at `start`, and are `stride` columns apart."""

    entry: Observation
    start: int
    stride: int


def blocks_of(entries: Sequence[Observation], history: HistorySpec | None) -> list[list[Observation]]:
    """Groups the entries whose frames are interleaved. By frame, those are neighbours with the same frames."""
    if history and history.layout == "by_frame":
        return [list(run) for _, run in itertools.groupby(entries, lambda each: (each.history or 1, each.delay or 0))]
    return [[entry] for entry in entries]


def columns_of(entries: Sequence[Observation], history: HistorySpec | None) -> list[Columns]:
    """Lays out the entries of one input, which are in the network's order."""
    columns, start = [], 0
    for block in blocks_of(entries, history):
        *offsets, stride = itertools.accumulate((entry.size for entry in block), initial=0)
        columns += [Columns(entry, start + offset, stride) for entry, offset in zip(block, offsets, strict=True)]
        start += stride * (block[0].history or 1)
    return columns
