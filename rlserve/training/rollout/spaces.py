"""All that a network needs to know of its environment, and so all that a checkpoint keeps of it."""

from dataclasses import dataclass

from rlserve_runtime.format.manifest import Action, Observation


@dataclass(frozen=True)
class Spaces:
    """`wrappers` is None where they are not known, as for a log."""

    observations: tuple[Observation, ...]
    actions: tuple[Action, ...]
    control_period: float | None = None
    wrappers: tuple[str, ...] | None = None
