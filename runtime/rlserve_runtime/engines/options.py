"""How an agent or group explores, and which extras it wants."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve_runtime.engines.inputs import Ids, checked_setting
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.format.snapshot import RequestedOptions
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief, suggest

Sampling = Mapping[str, float | Array]

Specialization = tuple[tuple[str, float], ...]
"""The inputs that a graph variant assumes constant: absent masks, temperature 0 or 1, and epsilon 0."""


@dataclass(frozen=True)
class ResolvedOptions:
    """The caller's options, with this policy's defaults filled in.

    Attributes:
        sampling: A value for each sampling setting that the graph takes.
        extras: In the manifest's order.
    """

    requested: RequestedOptions
    sampling: Sampling
    extras: tuple[str, ...]


def requested_options(deterministic: bool, temperature: Any, epsilon: Any, extras: Iterable[str]) -> RequestedOptions:
    if deterministic not in (True, False):
        raise InputError(f"deterministic is {brief(deterministic)}, but must be True or False.")
    sampling = [
        None if given is None else float(checked_setting(name, given, None))
        for name, given in (("temperature", temperature), ("epsilon", epsilon))
    ]
    if deterministic and any(sampling):
        raise InputError("deterministic=True means temperature 0 and epsilon 0. Pass it or them, not both.")
    names = tuple(extras) if isinstance(extras, Iterable) and not isinstance(extras, str) else (extras,)
    return RequestedOptions(0.0, 0.0, names) if deterministic else RequestedOptions(sampling[0], sampling[1], names)


def resolve(manifest: Manifest, requested: RequestedOptions) -> ResolvedOptions:
    offered = manifest.extras
    for name in requested.extras:
        if name not in offered:
            raise InputError(f"The policy has no extra named {brief(name)}. {suggest(name, offered)}")
    sampling = override(manifest.sampling, requested.temperature, requested.epsilon, None)
    return ResolvedOptions(requested, sampling, tuple(name for name in offered if name in requested.extras))


def override(sampling: Sampling, temperature: Any, epsilon: Any, ids: Ids | None) -> Sampling:
    """Returns `sampling` updated with the values that are not None. With a group's `ids`, they may differ by row."""
    result = dict(sampling)
    for name, given in (("temperature", temperature), ("epsilon", epsilon)):
        if given is None:
            continue
        value = checked_setting(name, given, ids)
        if name in sampling:
            result[name] = value
        elif np.any(value):  # Zero is allowed: it means no exploration, which is what this policy does.
            lacks = "discrete action to sample" if name == "epsilon" else "distribution to sample from"
            raise InputError(f"{name} has no effect on this policy, which has no {lacks}. Leave it out.")
    return result


def sampling_by_row(manifest: Manifest, options: ResolvedOptions, records: Array, ids: Ids) -> Sampling:
    """Returns the group's sampling settings, or per-row values if agents from snapshots have different ones."""
    requested = (
        np.where(np.isnan(records[name]), manifest.sampling.get(name, 0.0), records[name])
        for name in ("temperature", "epsilon")
    )
    sampling = override(options.sampling, next(requested), next(requested), ids)
    return options.sampling if all(np.all(sampling[name] == options.sampling[name]) for name in sampling) else sampling
