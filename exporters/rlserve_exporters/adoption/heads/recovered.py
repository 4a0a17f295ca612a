"""An action whose parameters were traced back from the output that a spec named."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rlserve_runtime.format.spec import ActionSpec
from rlserve_runtime.support.arrays import Array


@dataclass(frozen=True)
class Recovered:
    """The result of tracing one action. Tracing can be wrong, so verification tests `holds` on every step.

    Attributes:
        spec: The action, now reading tensors from inside the graph.
        change: What to tell the user.
        sampled: Whether the original samples. If so, the policy also samples by default.
        holds: Whether the original's own output follows from the parameters. It gets `tensors`, each
            `[B, n]`, and the mask that the graph was given.
        inverts_mask: Whether the graph's mask has 1 for a forbidden choice.
    """

    spec: ActionSpec
    change: str
    sampled: bool
    tensors: tuple[str, ...] = ()
    holds: Callable[[Mapping[str, Array], Array], bool] = lambda values, mask: True
    inverts_mask: bool = False
