"""The data that a step needs about a group's agents: their seeds, noise keys and decision numbers."""

from collections.abc import Sequence

import numpy as np

from rlserve_runtime.format.noise import AgentId, agent_keys
from rlserve_runtime.support.arrays import Array


class Members:
    """Row `i` of each array belongs to the agent whose state is in row `i` of the stepper.

    Agent `i` makes decision number `t[i] + steps` next. So a step of all agents only increments `steps`, in constant
    time. While `steps` is above 0, nothing writes to `t`.

    Attributes:
        seeds, keys, t: int64. An agent's key determines its noise.
        epoch: Replaced whenever `t` changes here. A stepper may keep what it derived from `t` until then.
    """

    __slots__ = ("_store", "epoch", "keys", "seeds", "steps", "t")

    def __init__(self, seeds: Array, keys: Array, t: Array) -> None:
        self.seeds, self.keys, self.t = seeds, keys, t
        self.steps, self.epoch = 0, object()
        self._store: Array | None = None  # The growable buffer that the three arrays are views of, or None.

    def append(self, seeds: Array, keys: Array, t: Array) -> None:
        before, after = len(self.t), len(self.t) + len(t)
        if self.steps or self._store is None or after > self._store.shape[1]:
            self._store = np.empty((3, max(after, before * 3 // 2)), np.int64)
            self._store[:, :before] = self.seeds, self.keys, self.next_t()
        self._store[:, before:after] = seeds, keys, t
        self.seeds, self.keys, self.t = self._store[:, :after]
        self.steps, self.epoch = 0, object()

    def next_t(self, rows: Array | slice = slice(None)) -> Array:
        return self.t[rows] + self.steps

    def advance(self, rows: Array | None, by: int = 1) -> tuple[Array, Array]:
        """Counts a step of these rows, or of all. Returns their seeds, and the `t` of that step."""
        if rows is None:
            before = self.seeds.copy(), self.next_t()
            self.steps += by
            return before
        if self.steps:
            self.t, self.steps, self._store = self.next_t(), 0, None
        before = self.seeds[rows], self.t[rows]
        self.t[rows], self.epoch = before[1] + by, object()
        return before


def keys_of(seeds: Array, ids: Sequence[AgentId]) -> Array:
    return agent_keys(seeds, ids).view("int64")
