"""What agents and groups act through: the keeper of their buffers and recurrent state, wherever those lie."""

from collections.abc import Sequence
from typing import Any, Protocol

from rlserve_runtime.arrays import Array
from rlserve_runtime.decision import Results
from rlserve_runtime.executor import Executor
from rlserve_runtime.host_stepper import HostStepper
from rlserve_runtime.inputs import Ids
from rlserve_runtime.native.stepper import NativeStepper
from rlserve_runtime.noise import Lookahead
from rlserve_runtime.options import Knobs, Options


class Stepper(Protocol):
    """Holds `capacity` rows of state, all zeros at first. A step that fails changes none of them.

    A step takes the noise at `ahead.index`, and leaves it to the caller to move on.
    """

    capacity: int

    def step(self, obs: Any, mask: Any, knobs: Knobs, ids: Ids, ahead: Lookahead) -> Results:
        """Acts on the first `len(ids)` rows."""

    def step_rows(
        self,
        obs: Any,
        mask: Any,
        knobs: Knobs,
        ids: Ids,
        ahead: Lookahead,
        rows: Array | None,
        reset: Any,
        on_device: bool,
    ) -> Results:
        """As `step`, with all that `Group.act` adds. `rows` is None for the first `len(ids)`."""

    def read_state(self, rows: Array | slice) -> list[Array]:
        """One array for each of the manifest's state entries, valid until the next call."""

    def write_state(self, rows: slice, values: Sequence[Array]) -> None: ...

    def clear_state(self, rows: Array | slice) -> None: ...

    def holding(self, rows: Array, capacity: int) -> "Stepper":
        """A stepper with room for `capacity` rows, whose first ones are these `rows`. It may be this one."""


def make_stepper(executor: Executor, options: Options, capacity: int | None) -> Stepper | NativeStepper:
    """For up to `capacity` rows or, with None, for one agent whose arrays have no row axis."""
    if executor.engine.name == "native":
        return NativeStepper(executor, options, capacity)
    if executor.engine.device == "cpu" or executor.engine.name == "tensorflow":
        return HostStepper(executor, options, capacity)
    from rlserve_runtime.gpu.stepper import GpuStepper

    return GpuStepper(executor, options, capacity)
