"""Writes what a spec says into a blueprint."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rlserve_exporters.description.blueprint import Blueprint
from rlserve_runtime.compatibility.entries import same_value
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Entry
from rlserve_runtime.format.spec import EntrySpec, Spec
from rlserve_runtime.support import schema
from rlserve_runtime.support.messages import brief, suggest
from rlserve_runtime.support.schema import SchemaError


def with_policy_keys(blueprint: Blueprint, spec: Spec) -> Blueprint:
    """Copies the spec's policy-level keys, such as `defaults` and `control_period`, into the blueprint."""
    sampling = schema.plain(spec.defaults)
    for name in sampling.keys() - blueprint.manifest().sampling.keys():
        if sampling[name]:
            raise InputError(f"The spec sets defaults.{name}, which this policy has no use for. Remove it.")
    return dataclasses.replace(
        blueprint,
        **sampling,
        control_period=spec.control_period or blueprint.control_period,
        terms=spec.terms,
        wrappers=spec.wrappers if blueprint.wrappers is None else blueprint.wrappers,
        metadata=spec.metadata,
    )


def annotate(blueprint: Blueprint, spec: Spec) -> Blueprint:
    """Adds labels, units and gains from a spec to a training run's blueprint, which already defines its tensors."""
    if spec.state or spec.constants:
        raise InputError("A training run needs no `state` or `constants` in its spec. Remove them.")
    for key in ("history", "noise", "extra_sources"):
        if getattr(spec, key) != getattr(Spec(), key):
            raise InputError(f"A training run needs no `{key}` in its spec. Remove it.")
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
        notes = {key: given.pop(key) for key in ("labels", "units", "signal", "stiffness", "damping") if key in given}
        for key, value in given.items():
            trained = getattr(entry, key, None)
            if not same_value(value, trained):
                raise InputError(
                    f"The spec gives {role} {name!r} the {schema.key_of(key)} {brief(schema.plain(value))}, but the "
                    f"run has {brief(schema.plain(trained))}. A spec can add labels, units and gains to a run, "
                    "but cannot change what was trained."
                )
        check_lengths(role, entry, {key: notes.get(key) for key in ("stiffness", "damping")})
        try:
            by_name[name] = dataclasses.replace(entry, **notes)
        except SchemaError as error:
            raise InputError(f"In the spec's {role} {name!r}, {error}") from None
    return tuple(by_name.values())


def check_lengths(role: str, entry: Entry, lists: Mapping[str, Any]) -> None:
    for key, values in lists.items():
        if isinstance(values, tuple) and len(values) not in (1, entry.size):
            raise InputError(
                f"In the spec's {role} {entry.name!r}, {key} has {len(values)} values. "
                f"Give one, or one for each of its {entry.size} elements."
            )
