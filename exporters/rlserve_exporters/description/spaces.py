"""The description of an environment that a network needs, and that a checkpoint stores."""

from dataclasses import dataclass

from rlserve_exporters.description.unwrapping import Unwrapping
from rlserve_runtime.format.manifest import Action, Observation


@dataclass(frozen=True)
class Spaces:
    """An environment's observations and actions. The last two are None if they are unknown, as for a log."""

    observations: tuple[Observation, ...]
    actions: tuple[Action, ...]
    control_period: float | None = None
    wrappers: tuple[str, ...] | None = None
    unwrapping: Unwrapping | None = None
