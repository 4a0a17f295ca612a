"""How an agent or group explores, and which extras it wants."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve_runtime.arrays import Array
from rlserve_runtime.errors import InputError
from rlserve_runtime.executor import Executor
from rlserve_runtime.inputs import Ids, checked_knob
from rlserve_runtime.schema import brief, suggest

Knobs = Mapping[str, float | Array]


@dataclass(frozen=True)
class Options:
    """Attributes:
    knobs: A value for each knob that the graph takes.
    extras: In the manifest's order.
    """

    knobs: Knobs
    extras: tuple[str, ...]


def checked_options(
    executor: Executor, deterministic: bool, temperature: Any, epsilon: Any, extras: Iterable[str]
) -> Options:
    knobs = override(executor.knobs, temperature, epsilon, None)
    if deterministic:
        if temperature or epsilon:
            raise InputError("deterministic=True means temperature 0 and epsilon 0. Pass it or them, not both.")
        knobs = dict.fromkeys(knobs, 0.0)
    offered = executor.manifest.extras
    wanted = list(extras) if isinstance(extras, Iterable) and not isinstance(extras, str) else [extras]
    for name in wanted:
        if name not in offered:
            raise InputError(f"The policy has no extra named {brief(name)}. {suggest(name, offered)}")
    return Options(knobs, tuple(name for name in offered if name in wanted))


def override(knobs: Knobs, temperature: Any, epsilon: Any, ids: Ids | None) -> Knobs:
    """`knobs` with the values that are not None. With a group's `ids`, values may differ by row."""
    result = dict(knobs)
    for name, given in (("temperature", temperature), ("epsilon", epsilon)):
        if given is None:
            continue
        value = checked_knob(name, given, ids)
        if name in knobs:
            result[name] = value
        elif np.any(value):  # Zero asks for no exploration, which such a policy gives.
            lacks = "discrete action" if name == "epsilon" else "distribution to sample from"
            raise InputError(f"{name} has no effect on this policy, which has no {lacks}. Leave it out.")
    return result
