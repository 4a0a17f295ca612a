"""Places blocks in one arena, so that those which are alive at the same time do not overlap."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


class Allocation(NamedTuple):
    """A block that is alive from time `first` to time `last`, both included. The size includes any padding."""

    first: int
    last: int
    size: int


def place_in_order(blocks: Mapping[_Key, Allocation]) -> tuple[dict[_Key, int], int]:
    """Returns each block's start and the arena's size. It is fast, and soon reuses memory that a step frees."""
    starts: dict[_Key, int] = {}
    alive: list[_Key] = []
    for key, block in sorted(blocks.items(), key=lambda item: item[1].first):
        alive = [each for each in alive if blocks[each].last >= block.first]
        starts[key] = _lowest_gap(block.size, [(starts[each], blocks[each].size) for each in alive])
        alive.append(key)
    return starts, _end(starts, blocks)


def place_by_size(blocks: Mapping[_Key, Allocation]) -> tuple[dict[_Key, int], int]:
    """Like `place_in_order`, but places the largest blocks first. It is slower, and leaves fewer holes."""
    starts: dict[_Key, int] = {}
    for key, (first, last, size) in sorted(blocks.items(), key=lambda item: -item[1].size):
        met = [
            (start, other.size)
            for each, start in starts.items()
            if (other := blocks[each]).first <= last and first <= other.last
        ]
        starts[key] = _lowest_gap(size, met)
    return starts, _end(starts, blocks)


def _lowest_gap(size: int, taken: list[tuple[int, int]]) -> int:
    start = 0
    for begin, length in sorted(taken):
        if begin - start >= size:
            break
        start = max(start, begin + length)
    return start


def _end(starts: Mapping[_Key, int], blocks: Mapping[_Key, Allocation]) -> int:
    return max((start + blocks[key].size for key, start in starts.items()), default=0)
