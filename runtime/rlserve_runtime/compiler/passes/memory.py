"""Places blocks in one arena, so that those which are alive at the same time do not overlap."""

import bisect
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


class Block(NamedTuple):
    """It is alive from time `first` to time `last`, both included. The size includes any padding."""

    first: int
    last: int
    size: int


def place(blocks: Mapping[_Key, Block]) -> tuple[dict[_Key, int], int]:
    """Where each block starts, and the arena's size. The lowest gap is taken, so as to stay in the cache."""
    starts: dict[_Key, int] = {}
    taken: list[tuple[int, int, int]] = []
    total = 0
    for key, block in sorted(blocks.items(), key=lambda item: item[1].first):
        taken = [each for each in taken if each[2] >= block.first]
        start = 0
        for begin, end, _ in taken:
            if begin - start >= block.size:
                break
            start = end
        bisect.insort(taken, (start, start + block.size, block.last))
        starts[key], total = start, max(total, start + block.size)
    return starts, total
