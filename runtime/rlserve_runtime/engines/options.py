"""How an agent or group explores, and which extras it wants."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve_runtime.engines.inputs import Ids, checked_knob
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.format.snapshot import RequestedOptions
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief, suggest

Knobs = Mapping[str, float | Array]

Specialization = tuple[tuple[str, float], ...]
"""The inputs that a variant of the graph takes to be filled with one value: absent masks, and knobs at 0 or 1."""


@dataclass(frozen=True)
class ResolvedOptions:
    """The caller's options, with this policy's defaults filled in.

    Attributes:
        knobs: A value for each knob that the graph takes.
        extras: In the manifest's order.
    """

    wishes: RequestedOptions
    knobs: Knobs
    extras: tuple[str, ...]


def requested_options(deterministic: bool, temperature: Any, epsilon: Any, extras: Iterable[str]) -> RequestedOptions:
    if deterministic not in (True, False):
        raise InputError(f"deterministic is {brief(deterministic)}, but must be True or False.")
    knobs = [
        None if given is None else float(checked_knob(name, given, None))
        for name, given in (("temperature", temperature), ("epsilon", epsilon))
    ]
    if deterministic and any(knobs):
        raise InputError("deterministic=True means temperature 0 and epsilon 0. Pass it or them, not both.")
    names = tuple(extras) if isinstance(extras, Iterable) and not isinstance(extras, str) else (extras,)
    return RequestedOptions(0.0, 0.0, names) if deterministic else RequestedOptions(knobs[0], knobs[1], names)


def resolve(manifest: Manifest, wishes: RequestedOptions) -> ResolvedOptions:
    offered = manifest.extras
    for name in wishes.extras:
        if name not in offered:
            raise InputError(f"The policy has no extra named {brief(name)}. {suggest(name, offered)}")
    knobs = override(manifest.knobs, wishes.temperature, wishes.epsilon, None)
    return ResolvedOptions(wishes, knobs, tuple(name for name in offered if name in wishes.extras))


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
            lacks = "discrete action to sample" if name == "epsilon" else "distribution to sample from"
            raise InputError(f"{name} has no effect on this policy, which has no {lacks}. Leave it out.")
    return result


def knobs_by_row(manifest: Manifest, options: ResolvedOptions, records: Array, ids: Ids) -> Knobs:
    """A group's own knobs, unless agents that joined from snapshots brought others."""
    wished = (
        np.where(np.isnan(records[name]), manifest.knobs.get(name, 0.0), records[name])
        for name in ("temperature", "epsilon")
    )
    knobs = override(options.knobs, next(wished), next(wished), ids)
    return options.knobs if all(np.all(knobs[name] == options.knobs[name]) for name in knobs) else knobs
