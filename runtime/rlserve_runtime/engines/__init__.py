"""What the runtime asks of an engine: to run a policy's graph on arrays that the runtime owns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from rlserve_runtime.format.manifest import TensorType
from rlserve_runtime.support.arrays import Array


class Program(Protocol):
    """A policy's graph, prepared for some of its outputs. Safe to share between threads."""

    inputs: Sequence[str]
    outputs: Sequence[str]

    def noise_inputs(self, noise: Array) -> dict[str, Array]:
        """The inputs that carry noise `[N, K]`: it alone, or rows of what the graph would first make of it."""

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        """Ties a C-contiguous array to each input and output, and ignores the other arrays.

        Each call of the result reads the inputs as they are then, and fills the outputs. It belongs to
        one thread at a time.
        """


class Engine(Protocol):
    """One policy file's graph, opened on one device.

    Attributes:
        inputs, outputs: The graph's batched tensors, as the graph itself declares them.
    """

    name: str
    device: str
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]

    def prepare(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> Program:
        """A program that may assume that each input in `fixed` is filled with that value."""
