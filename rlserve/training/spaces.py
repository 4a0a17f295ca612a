"""All that a network needs to know of its environment, and so all that a checkpoint keeps of it."""

from dataclasses import dataclass

from rlserve_runtime.format.manifest import Action, Entry


@dataclass(frozen=True)
class Spaces:
    observations: tuple[Entry, ...]
    actions: tuple[Action, ...]
    control_period: float | None = None
