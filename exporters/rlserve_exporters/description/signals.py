"""What an entry's `signal` implies: its name, its size and its units."""

import dataclasses
from typing import Any, TypeVar

from rlserve_runtime.format.spec import ActionSpec, EntrySpec, Spec

E = TypeVar("E", bound=EntrySpec)

_AXES = ("x", "y", "z")
_BASE: dict[str, dict[str, tuple[str, ...]]] = {
    "base_lin_vel": {"labels": _AXES, "units": ("m/s",)},
    "base_ang_vel": {"labels": _AXES, "units": ("rad/s",)},
    "base_quat": {"labels": ("w", *_AXES)},
    "projected_gravity": {"labels": _AXES},
    "command": {"labels": ("forward", "left", "turn"), "units": ("m/s", "m/s", "rad/s")},
}
BASE_SIZES = {signal: len(keys["labels"]) for signal, keys in _BASE.items()}
"""The sizes of the signals that do not have an element for each joint."""


def is_per_joint(entry: EntrySpec) -> bool:
    return entry.signal is not None and entry.signal not in BASE_SIZES


def named_by_signals(spec: Spec) -> Spec:
    """Names each entry that has a signal and no name after its signal."""

    def named(entry: E) -> E:
        return dataclasses.replace(entry, name=entry.name or entry.signal)

    return dataclasses.replace(
        spec, observations=tuple(map(named, spec.observations)), actions=tuple(map(named, spec.actions))
    )


def completed_by_signals(spec: Spec) -> Spec:
    """Fills in the keys that follow from each entry's signal."""
    spec = named_by_signals(spec)
    return dataclasses.replace(
        spec, observations=tuple(map(_completed, spec.observations)), actions=tuple(map(_completed, spec.actions))
    )


def _completed(entry: E) -> E:
    if entry.signal is None:
        return entry
    implied: dict[str, Any] = dict(_BASE.get(entry.signal, {}))
    if labels := implied.get("labels", entry.labels):
        implied["shape"] = (len(labels),)
    if isinstance(entry, ActionSpec):
        implied["distribution"] = "deterministic"
    return dataclasses.replace(entry, **{key: value for key, value in implied.items() if getattr(entry, key) is None})
