"""What agents and groups act through: the keeper of their buffers and recurrent state, wherever those lie."""

from collections.abc import Sequence
from typing import Any, Protocol

from rlserve_runtime.engines.decision import Results
from rlserve_runtime.engines.host.noise_blocks import Lookahead
from rlserve_runtime.engines.inputs import Ids
from rlserve_runtime.engines.options import Knobs
from rlserve_runtime.support.arrays import Array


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
