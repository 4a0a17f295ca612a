"""The interface of an engine. Code outside this package does not depend on which engine is used.

An engine provides programs, which run a graph on plain arrays, and steppers, which keep agents' state and act.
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
        """Returns the inputs for noise `[N, K]`: the noise itself, or values precomputed from it for each row."""
        return {"noise": noise} if "noise" in self.inputs else {}

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        """Binds a C-contiguous array to each input and output, and ignores the other arrays.

        Each call of the returned function reads the current inputs, and fills the outputs. Only one thread
        may use that function at a time.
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

    Only one thread may use it at a time.
    """

    capacity: int

    def act_one(self, obs: Any, mask: Any, sampling: Sampling, seed: int, id: AgentId, number: int, t: int) -> Decision:
        """Acts on the first row, with arrays that have no row axis. `number` stands for `id` in the noise."""

    def fast_act(self, sampling: Sampling) -> Callable[[int, AgentId, int, int, Any], Decision | None] | None:
        """Returns a faster `act_one` for these sampling settings and no mask, or None if there is none.

        That function takes `(seed, id, number, t, obs)`, and returns None if it cannot handle the call.
        """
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
        """Acts on `rows`, whose agents are `ids`, and advances their `t`. `rows=None` means all members."""

    def read_state(self, rows: Array | slice) -> list[Array]:
        """Returns one array for each of the manifest's state entries. They are valid until the next call."""

    def write_state(self, rows: Array | slice, values: Sequence[Array]) -> None: ...

    def clear_state(self, rows: Array | slice) -> None: ...

    def holding(self, rows: Array, capacity: int) -> Self:
        """Returns a stepper with room for `capacity` rows, which starts with these `rows`. It may be `self`."""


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
        """Returns a program that may assume that each input in `fixed` is filled with that value."""

    def stepper(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> Stepper:
        """Returns a stepper for up to `capacity` rows or, with None, for a single agent."""
