"""Noise that is made on the host ahead of its use."""

import numpy as np

from rlserve_runtime.format.noise import uniforms
from rlserve_runtime.support.arrays import Array

_AHEAD_STEPS = 256
_AHEAD_VALUES = 32_768  # Few enough to stay in cache, and to keep the call that makes them short.


class Lookahead:
    """Noise for agents that step together, made many steps at once to spread the cost of each call.

    Blocks start at one step and grow, so a short-lived agent pays for little that it does not use.

    Attributes:
        t: The block's decision numbers, `[steps, agents]`. Each block has a new array.
        index: The step in the block that is next. Call `refill` when it reaches `steps`.
    """

    __slots__ = ("_columns", "_first", "index", "keys", "steps", "t")

    def __init__(self, keys: Array, t: Array, columns: int) -> None:
        self.keys, self._first, self._columns = keys, t, columns
        self.index = self.steps = 0

    def refill(self) -> None:
        affordable = _AHEAD_VALUES // max(1, len(self.keys) * (self._columns + 1))
        steps = max(1, min(4 * self.steps, _AHEAD_STEPS, affordable))
        first = self.next_t()
        self.t: Array = first + np.arange(steps, dtype=np.int64)[:, None]
        self._first, self.index, self.steps = first, 0, steps

    def noise(self) -> Array:
        """Makes the block, `[steps, agents, columns]`."""
        return uniforms(self.keys, self.t, self._columns)

    def next_t(self) -> Array:
        return self._first + self.index
