"""What the runtime asks of an engine. Nothing above this package asks which engine it has.

An engine gives programs, which run a graph on plain arrays, and steppers, which keep agents' state and act.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.engines.inputs import Ids
from rlserve_runtime.engines.members import Members
from rlserve_runtime.engines.options import ResolvedOptions, Sampling, Specialization
from rlserve_runtime.engines.signature import Signature
from rlserve_runtime.format.manifest import Manifest, TensorType
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.support.arrays import Array


class Program(Protocol):
    """A policy's graph, prepared for some of its outputs. Safe to share between threads."""

    inputs: Sequence[str]
    outputs: Sequence[str]

    def noise_inputs(self, noise: Array) -> dict[str, Array]:
        """The inputs that carry noise `[N, K]`: it alone, or rows of what the graph would first make of it."""
        return {"noise": noise} if "noise" in self.inputs else {}

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        """Binds a C-contiguous array to each input and output, and ignores the other arrays.

        Each call of the result reads the inputs as they are then, and fills the outputs. It belongs to
        one thread at a time.
        """


class Programs(Protocol):
    """Where a stepper gets its programs: a `VerifiedPolicy`."""

    manifest: Manifest
    signature: Signature
    types: dict[str, TensorType]

    def program(self, fixed: Specialization, extras: tuple[str, ...]) -> Program: ...

    def verify(self, program: Program, fixed: Specialization) -> None: ...


class Stepper(Protocol):
    """Holds `capacity` rows of recurrent state, all zeros at first, and acts on them. A failed step changes nothing.

    It belongs to one thread at a time.
    """

    capacity: int

    def act_one(self, obs: Any, mask: Any, sampling: Sampling, seed: int, id: AgentId, number: int, t: int) -> Decision:
        """Acts on the first row, with arrays that have no row axis. `number` stands for `id` in the noise."""

    def fast_act(self, sampling: Sampling) -> Callable[[int, AgentId, int, int, Any], Decision | None] | None:
        """Perhaps a quicker `act_one` for this sampling and no mask. It takes `(seed, id, number, t, obs)`, and may
        decline with None."""
        return None

    def act_many(
        self,
        obs: Any,
        mask: Any,
        sampling: Sampling,
        members: Members,
        ids: Ids,
        rows: Array | None,
        reset: Any,
        on_device: bool,
    ) -> Decision:
        """Acts on `rows`, whose agents are `ids`, and advances their `t`. None is all the members."""

    def read_state(self, rows: Array | slice) -> list[Array]:
        """One array for each of the manifest's state entries, valid until the next call."""

    def write_state(self, rows: Array | slice, values: Sequence[Array]) -> None: ...

    def clear_state(self, rows: Array | slice) -> None: ...

    def holding(self, rows: Array, capacity: int) -> Self:
        """A stepper with room for `capacity` rows, whose first ones are these `rows`. It may be this one."""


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

    def stepper(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> Stepper:
        """For up to `capacity` rows or, with None, for one agent."""
