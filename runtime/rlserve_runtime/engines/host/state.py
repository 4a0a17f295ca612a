"""Recurrent state in numpy arrays, as the steppers on the CPU keep it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from rlserve_runtime.engines import Programs, Stepper
from rlserve_runtime.engines.options import ResolvedOptions
from rlserve_runtime.support.arrays import Array


class HostState(Stepper, ABC):
    """The part of a `Stepper` that reads, writes and moves state."""

    capacity: int

    def __init__(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> None:
        self._programs, self._options = programs, options
        self._manifest, self._signature = programs.manifest, programs.signature
        self._unbatched = capacity is None

    @property
    @abstractmethod
    def state(self) -> list[Array]:
        """The state that the next step reads: one `[capacity, ...]` array for each manifest entry."""

    def _all_queued(self, rows: Array | slice) -> bool:
        queue = self._signature.queue
        return queue is not None and bool(self.state[queue][rows].all())

    def read_state(self, rows: Array | slice) -> list[Array]:
        return [state[rows] for state in self.state]

    def write_state(self, rows: Array | slice, values: Sequence[Array]) -> None:
        for state, each in zip(self.state, values, strict=True):
            state[rows] = each

    def clear_state(self, rows: Array | slice) -> None:
        for state in self.state:
            state[rows] = 0

    def holding(self, rows: Array, capacity: int) -> Self:
        result = self if capacity <= self.capacity else type(self)(self._programs, self._options, capacity)
        result.write_state(slice(len(rows)), self.read_state(rows))
        return result
