from collections.abc import Callable, Sequence
from typing import Any

from rlserve_runtime.engines.decision import Decision, Origin
from rlserve_runtime.support.arrays import Array

OPS: str
"""The names of the steps, in the order of their codes."""

def instruction_sets() -> tuple[str, ...]:
    """Returns the instruction sets that this processor can run, the fastest first."""

class Runner:
    """An encoded plan, checked to stay in bounds, on one instruction set. Safe to share between threads."""

    def __init__(self, plan: bytes, constants: tuple[Array, ...], instruction_set: str, threads: int, /) -> None: ...
    def run(self, inputs: tuple[Array, ...], outputs: tuple[Array, ...], rows: int, /) -> int:
        """Fills the outputs, and returns the error flags that any row raised."""

class Act:
    """A runner, bound to the state of `capacity` agents.

    `one` and `many` return None, and change nothing, if an argument needs conversion in Python or
    the plan raises an error flag.

    Args:
        arguments: How many of a call's arguments it reads. It ignores any more.
        inputs, outputs: A `Binding` for each port. The first `results` outputs are results, and the rest state.
        arrange: Builds (action, log_prob, extras) from the results. With None, they are the action and log_prob.
        toolkit: ndarray, empty and int64 from numpy; Decision, and its slots in the order of its arguments.
    """

    def __init__(
        self,
        runner: Runner,
        capacity: int,
        arguments: int,
        results: int,
        inputs: tuple[Any, ...],
        outputs: tuple[Any, ...],
        origin: Origin,
        arrange: Callable[..., tuple[Any, Any, dict[str, Array]]] | None,
        toolkit: tuple[Any, ...],
        /,
    ) -> None: ...
    def one(self, seed: int, id: int | str, number: int, t: int, /, *arguments: Any) -> Decision | None:
        """Decides for the first agent, whose arrays have no row axis. `number` stands for `id` in the noise."""

    def many(
        self,
        seeds: Array,
        keys: Array,
        t: Array,
        ids: Sequence[int | str],
        places: Array | None,
        reset: Any,
        /,
        *arguments: Any,
    ) -> Decision | None:
        """Decides for `ids`, the agents at `places` or else the first ones, and adds 1 to their `t`.

        `seeds`, `keys` and `t` are int64, with an element for every agent.
        """
