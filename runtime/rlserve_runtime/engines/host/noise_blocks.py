"""Noise that is made on the host, for many steps at once to spread the cost of each numpy call."""

import numpy as np

from rlserve_runtime.engines.members import Members
from rlserve_runtime.format.noise import draw, uniforms
from rlserve_runtime.support.arrays import Array

_MOST_STEPS = 256
_MOST_VALUES = 32_768  # Few enough to stay in cache, and to keep the call that makes them short.


class NoiseBlocks:
    """Blocks start at one step, and grow while the same agents keep acting. So a short-lived agent wastes little work.

    Each method returns the step of `block` that has the noise for the next decision.

    Attributes:
        block: `[steps, agents, columns]`. Each block is a new array.
    """

    __slots__ = ("_agents", "_columns", "_first", "_steps", "block")

    def __init__(self, columns: int) -> None:
        self._columns, self._first, self._steps = columns, 0, 0
        self._agents: object = None

    def for_agent(self, seed: int, number: int, t: int) -> int:
        if not (0 <= t - self._first < self._steps and self._agents == (seed, number)):
            keys = draw(np.array([seed], np.uint64), np.array([number], np.uint64))
            self._refill((seed, number), t, keys, np.array([t], np.int64))
        return t - self._first

    def for_members(self, members: Members, rows: Array | None) -> int:
        position = members.steps
        if rows is not None:
            self._refill(object(), position, members.keys[rows], members.next_t(rows))
        elif not (0 <= position - self._first < self._steps and self._agents is members.epoch):
            self._refill(members.epoch, position, members.keys, members.next_t())
        return position - self._first

    def _refill(self, agents: object, position: int, keys: Array, t: Array) -> None:
        most = min(_MOST_STEPS, _MOST_VALUES // max(1, len(keys) * (self._columns + 1)))
        steps = max(1, min(4 * self._steps, most)) if agents == self._agents else 1
        self.block: Array = uniforms(keys.view(np.uint64), t + np.arange(steps, dtype=np.int64)[:, None], self._columns)
        self._agents, self._first, self._steps = agents, position, steps
