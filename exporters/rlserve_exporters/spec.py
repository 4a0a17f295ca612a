"""The spec: what a graph alone cannot say about a policy. See docs/export.md."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rlserve_exporters.blueprint import Blueprint
from rlserve_runtime import schema
from rlserve_runtime.documents import read_document
from rlserve_runtime.errors import InputError
from rlserve_runtime.manifest import Defaults, DType, Entry, Int32
from rlserve_runtime.schema import Bound, Count, Natural, Positive, SchemaError, suggest

SpecSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class EntrySpec:
    """The keys of a manifest entry, all optional, and the model's tensor. One number stands for a list."""

    name: str | None = None
    source: str | None = None
    path: tuple[str | Natural, ...] | None = None
    dtype: DType | None = None
    shape: tuple[Count, ...] | None = None
    sizes: tuple[Count, ...] | None = None
    start: tuple[Int32, ...] | None = None
    low: tuple[Bound | None, ...] | None = None
    high: tuple[Bound | None, ...] | None = None
    labels: tuple[str, ...] | None = None
    units: tuple[str, ...] | None = None

    def lists(self, size: int) -> dict[str, Any]:
        """The per-element keys that were given, spelt as a manifest spells them."""
        given = {key: getattr(self, key) for key in ("sizes", "start", "low", "high", "units")}
        values = {key: value * size if len(value) == 1 else value for key, value in given.items() if value}
        for key in values.keys() & {"low", "high"}:
            values[key] = tuple(None if bound is None or math.isinf(bound) else bound for bound in values[key])
        return values | ({"labels": self.labels} if self.labels else {})


@dataclass(frozen=True, kw_only=True)
class ObservationSpec(EntrySpec):
    mean: tuple[float, ...] | None = None
    stddev: tuple[Positive, ...] | None = None
    clip: Positive | None = None
    history: Count | None = None
    feedback: str | None = None


@dataclass(frozen=True, kw_only=True)
class ActionSpec(EntrySpec):
    kind: Literal["discrete", "continuous"] | None = None
    masked: bool | None = None
    distribution: Literal["deterministic", "gaussian", "tanh_gaussian", "beta"] | None = None
    stddev: tuple[Positive, ...] | str | None = None
    log_stddev: tuple[float, ...] | str | None = None
    clip: Positive | None = None
    scale: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class StateSpec:
    name: str
    source: str
    next: str
    shape: tuple[Count, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Spec:
    observations: tuple[ObservationSpec, ...] = ()
    actions: tuple[ActionSpec, ...] = ()
    state: tuple[StateSpec, ...] = ()
    constants: dict[str, float] = field(default_factory=dict)
    extras: tuple[str, ...] = ()
    defaults: Defaults = field(default_factory=Defaults)
    control_period: Positive | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            json.dumps(self.metadata, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise SchemaError(f"metadata must be plain JSON data: {error}. Put dates in quotes.") from None


def read_spec(source: SpecSource) -> Spec:
    """From a TOML or JSON file, or from the same keys in a dict, where numpy arrays may stand for lists."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise InputError(f"A spec is a path or a dict, not a {type(source).__name__}.")
    document = _without_numpy(source) if isinstance(source, Mapping) else read_document(source, "spec")
    try:
        return schema.parse(Spec, document, by_hand=True)
    except SchemaError as error:
        where = "the spec" if isinstance(source, Mapping) else f"the spec {source}"
        raise InputError(f"In {where}, {error}") from None


def with_policy_keys(blueprint: Blueprint, spec: Spec) -> Blueprint:
    """Takes the spec's keys that describe the policy as a whole."""
    knobs = schema.plain(spec.defaults)
    for name in knobs.keys() - blueprint.manifest().knobs.keys():
        if knobs[name]:
            raise InputError(f"The spec sets defaults.{name}, which this policy has no use for. Remove it.")
    return dataclasses.replace(blueprint, **knobs, control_period=spec.control_period, metadata=spec.metadata)


def annotate(blueprint: Blueprint, spec: Spec) -> Blueprint:
    """Adds labels, units and the like to a trained run, which already knows its own tensors."""
    if spec.state or spec.constants:
        raise InputError("A training run needs no `state` or `constants` in its spec. Remove them.")
    for name in spec.extras:
        if name not in blueprint.all_extras:
            raise InputError(f"The run has no extra named {name!r}. {suggest(name, blueprint.all_extras)}")
    observations = _annotated("observation", blueprint.observations, spec.observations)
    actions = _annotated("action", [head.action for head in blueprint.heads], spec.actions)
    heads = tuple(dataclasses.replace(h, action=a) for h, a in zip(blueprint.heads, actions, strict=True))
    return with_policy_keys(dataclasses.replace(blueprint, observations=observations, heads=heads), spec)


def _annotated(role: str, entries: Sequence[Entry], specs: Sequence[EntrySpec]) -> tuple[Any, ...]:
    by_name = {entry.name: entry for entry in entries}
    for spec in specs:
        name = entries[0].name if spec.name is None and len(entries) == 1 else spec.name
        if name not in by_name:
            raise InputError(f"The run has no {role} named {name!r}. {suggest(name, by_name)}")
        entry = by_name[name]
        given = {key: value for key, value in vars(spec).items() if value is not None} | spec.lists(entry.size)
        notes = {key: given.pop(key) for key in ("labels", "units") if key in given}
        for key, value in given.items():
            trained = getattr(entry, key, None)
            if not _same(value, trained):
                raise InputError(
                    f"The spec gives {role} {name!r} the {key} {schema.brief(schema.plain(value))}, but the run "
                    f"has {schema.brief(schema.plain(trained))}. A spec can add labels and units to a run, "
                    "but cannot change what was trained."
                )
        try:
            by_name[name] = dataclasses.replace(entry, **notes)
        except SchemaError as error:
            raise InputError(f"In the spec's {role} {name!r}, {error}") from None
    return tuple(by_name.values())


def _same(given: Any, trained: Any) -> bool:
    if isinstance(given, tuple) and isinstance(trained, tuple):
        return len(given) == len(trained) and all(map(_same, given, trained))
    if isinstance(given, float) and isinstance(trained, float):
        return math.isclose(given, trained, rel_tol=1e-6)  # Bounds have been through float32.
    return bool(given == trained)


def _without_numpy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_numpy(item) for item in value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return (array.ravel() if array.ndim else array).tolist()
    return value
