"""What an environment's wrappers do to its observations and actions, as plain data that a checkpoint can store."""

from dataclasses import dataclass
from typing import Literal

from rlserve_runtime.format.manifest import Action, Observation


@dataclass(frozen=True, kw_only=True)
class Transform:
    """What one wrapper does. It takes and gives a list of arrays: the leaves of a space, in order.

    Lists of numbers are flat, and None is an infinite bound.

    Attributes:
        frames: For "stack", how many it shows.
        padding: For "stack", each leaf's value before the episode. Without it, the first observation is repeated.
        sizes, start: For "flatten", the choices of each leaf that becomes one-hot. They are empty for the others.
        positions: For "select", the leaves to keep.
    """

    kind: Literal["affine", "clip", "flatten", "reshape", "select", "stack"]
    scale: tuple[float, ...] = ()
    offset: tuple[float, ...] = ()
    low: tuple[float | None, ...] = ()
    high: tuple[float | None, ...] = ()
    shape: tuple[int, ...] = ()
    frames: int = 1
    padding: tuple[tuple[float, ...], ...] = ()
    sizes: tuple[tuple[int, ...], ...] = ()
    start: tuple[tuple[int, ...], ...] = ()
    positions: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Unwrapping:
    """An environment without the wrappers that a policy can take over.

    Attributes:
        on_observations, on_actions: What those wrappers do, in the order in which a value meets them.
        folded: Their names.
        kept: The names of the other wrappers that may change an observation or an action.
        wrappers: What is left of the manifest's `wrappers`.
    """

    observations: tuple[Observation, ...]
    actions: tuple[Action, ...]
    on_observations: tuple[Transform, ...]
    on_actions: tuple[Transform, ...]
    folded: tuple[str, ...]
    kept: tuple[str, ...]
    wrappers: tuple[str, ...]
