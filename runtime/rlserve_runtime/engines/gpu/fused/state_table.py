"""A group's recurrent state on a CUDA device."""

import math
from collections.abc import Sequence

import numpy as np

from rlserve_runtime.compiler.targets.cuda import KINDS
from rlserve_runtime.engines.gpu.cuda import Cuda
from rlserve_runtime.format.manifest import NEXT_STATE, STATE, State
from rlserve_runtime.support.arrays import Array


class StateTable:
    """Each agent has two adjacent places. A step reads one and writes the other, so a failed step changes nothing.

    The host knows which place is current, and which agents count as zeros whatever the device holds. So a reset,
    a subset or a removal moves no state. Call the methods that copy state inside `with cuda:`.

    Attributes:
        ports: The kernel's ports for the state and the next state.
        steps: The number of steps of the entire group since any other change to the table. They are applied to
            the places only when the places are needed.
    """

    def __init__(self, cuda: Cuda, entries: Sequence[State], capacity: int) -> None:
        self._cuda, self._entries, self._row_bytes = cuda, entries, [4 * math.prod(each.shape) for each in entries]
        self._memories = [cuda.allocate(2 * capacity * size) for size in self._row_bytes]
        self.ports = {
            prefix + entry.tensor: (memory.address, KINDS["float32"])
            for entry, memory in zip(entries, self._memories, strict=True)
            for prefix in (STATE, NEXT_STATE)
        }
        self._places, self._fresh = 2 * np.arange(capacity, dtype=np.uint32), np.ones(capacity, np.bool_)
        self.steps = self._stepping = 0

    def describe(self, agents: Array, rows: Array | slice) -> None:
        """Fills in the `place` and `is_fresh` of these rows' `AGENT` records."""
        self._settle()
        agents["place"], agents["is_fresh"] = self._places[rows], self._fresh[rows]

    def advance(self, rows: Array | slice) -> None:
        """Commits the step that these rows have just made."""
        self._places[rows] ^= 1
        self._fresh[rows] = False

    def advance_all(self, count: int) -> None:
        """Commits a step of the first `count` rows, in constant time."""
        self.steps, self._stepping = self.steps + 1, count

    def clear(self, rows: Array | slice) -> None:
        self._settle()
        self._fresh[rows] = True

    def read(self, rows: Array | slice) -> list[Array]:
        self._settle()
        places, held = self._places[rows], ~self._fresh[rows]
        states = [np.zeros((len(places), *entry.shape), np.float32) for entry in self._entries]
        if held.any():
            first, spans = self._spanning(places[held])
            for state, span in zip(states, spans, strict=True):
                state[held] = span[places[held] - first]
        return states

    def write(self, rows: Array | slice, values: Sequence[Array]) -> None:
        self._settle()
        if not any(each.any() for each in values):
            self._fresh[rows] = True
            return
        first, spans = self._spanning(places := self._places[rows])
        for span, each, memory, size in zip(spans, values, self._memories, self._row_bytes, strict=True):
            span[places - first] = each
            self._cuda.upload(memory.address + first * size, span)
        self._fresh[rows] = False

    def keep(self, rows: Array) -> None:
        """Makes `rows` the table's first rows, and clears the others."""
        self._settle()
        order = np.concatenate([rows, np.setdiff1d(np.arange(len(self._places)), rows, assume_unique=True)])
        self._places, self._fresh = self._places[order], self._fresh[order]
        self._fresh[len(rows) :] = True

    def copy_to(self, larger: "StateTable") -> None:
        self._settle()
        count = len(self._places)
        if not self._fresh.all():
            for to, source, size in zip(larger._memories, self._memories, self._row_bytes, strict=True):
                self._cuda.copy(to.address, source.address, 2 * count * size)
        larger._places[:count], larger._fresh[:count] = self._places, self._fresh

    def _settle(self) -> None:
        if self.steps:
            self._places[: self._stepping] ^= self.steps & 1
            self._fresh[: self._stepping] = False
            self.steps = 0

    def _spanning(self, places: Array) -> tuple[int, list[Array]]:
        """Returns the lowest of these places, and each entry's state from there to the highest."""
        first, count = int(places.min()), int(np.ptp(places)) + 1
        return first, [
            self._cuda.download(memory.address + first * size, (count, *entry.shape), "float32")
            for entry, memory, size in zip(self._entries, self._memories, self._row_bytes, strict=True)
        ]
