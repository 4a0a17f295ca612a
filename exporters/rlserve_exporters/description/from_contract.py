"""Completes a contract's entries when there is no model to take their shapes from."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

from rlserve_runtime.errors import InputError
from rlserve_runtime.format.labels import has_choice_labels, values_by_label
from rlserve_runtime.format.manifest import Action, Entry, Observation, tensor_keys
from rlserve_runtime.format.spec import ActionSpec, EntrySpec, Spec
from rlserve_runtime.support.schema import SchemaError

E = TypeVar("E", bound=Entry)


def observations_of(contract: Spec) -> tuple[Observation, ...]:
    return _entries(Observation, "observation", "obs", [each for each in contract.observations if not each.is_internal])


def actions_of(contract: Spec) -> tuple[Action, ...]:
    return _entries(Action, "action", "action", contract.actions)


def _entries(kind: type[E], role: str, default_name: str, specs: Sequence[EntrySpec]) -> tuple[E, ...]:
    if not specs:
        raise InputError(f"The contract has no {role}. Add an [[{role}s]] table with a name, and labels or a shape.")
    if len(specs) > 1 and (unnamed := [index for index, spec in enumerate(specs) if not spec.name]):
        raise InputError(f"In the contract, {role}s[{unnamed[0]}] has no name. With several, each needs a name.")
    names = [spec.name or default_name for spec in specs]
    entries = []
    for spec, name, tensor in zip(specs, names, tensor_keys(names), strict=True):
        path = (name,) * (len(specs) > 1) if spec.path is None else spec.path
        try:
            entry = kind(name=name, tensor=spec.tensor or tensor, path=path, signal=spec.signal, **_space(spec))
            _require_clear_labels(entry)
        except SchemaError as error:
            raise InputError(f"In the contract's {role} {name!r}, {error}") from None
        entries.append(entry)
    return tuple(entries)


def _space(spec: EntrySpec) -> dict[str, Any]:
    """Returns the keys that say which values an entry takes. With nothing stated, that is one number."""
    if spec.labels == ():
        raise SchemaError("labels is empty. List the choices.")
    sizes = spec.sizes or _implied_sizes(spec)
    lists = (sizes, spec.start) if sizes else (spec.labels, spec.units, spec.low, spec.high)
    length = max(len(each or ()) for each in lists)
    shape = ((length,) if length > 1 else ()) if spec.shape is None else spec.shape
    size = math.prod(shape)
    keys: dict[str, Any] = {"shape": shape, "dtype": spec.dtype or ("int64" if sizes else "float32")}
    if sizes:
        keys |= {"sizes": sizes * size if len(sizes) == 1 else sizes, "start": _start(spec, size)}
    if isinstance(spec, ActionSpec):
        if not sizes and spec.kind != "continuous" and not (spec.low or spec.high):
            raise SchemaError("there is nothing to choose from. List the choices as labels, or count them as sizes.")
        keys |= {"kind": spec.kind or ("discrete" if sizes else "continuous"), "masked": bool(spec.masked)}
    return keys | spec.lists(size)


def _start(spec: EntrySpec, size: int) -> tuple[int, ...]:
    """Labels that count up, such as "1", "2", "3", are also the choices' values."""
    first, *_ = labels = spec.labels or ("",)
    if size == 1 and _is_whole_number(first) and labels == tuple(str(int(first) + i) for i in range(len(labels))):
        return (int(first),)
    return (0,) * size


def _is_whole_number(label: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}", label))


def _implied_sizes(spec: EntrySpec) -> tuple[int, ...] | None:
    """Labels are choices, unless another key shows that they name the elements of an array of numbers."""
    if spec.dtype == "bool":
        return (2,)
    kind = spec.kind if isinstance(spec, ActionSpec) else None
    has_units = spec.units and not isinstance(spec, ActionSpec)  # An action's numbers would need bounds.
    is_numeric = kind == "continuous" or spec.low or spec.high or has_units or "float" in (spec.dtype or "")
    if not spec.labels or is_numeric:
        return None
    size = 1 if spec.shape is None else math.prod(spec.shape)
    if spec.shape is not None and len(spec.labels) == size and kind is None:
        return None
    if size > 1:
        raise SchemaError(
            f"there are {len(spec.labels)} labels, and the shape has {size} elements. "
            "Give a label for each element, or say with sizes how many choices each has."
        )
    return (len(spec.labels),)


def _require_clear_labels(entry: Entry) -> None:
    if not (entry.labels and has_choice_labels(entry)):
        return
    for first, size in zip(entry.branch_starts, entry.sizes or (), strict=True):
        ((label, count),) = Counter(entry.labels[first : first + size]).most_common(1)
        if count > 1:
            raise SchemaError(f"{count} choices have the label {label!r}. Give each its own.")
    for values in values_by_label(entry) if isinstance(entry, Observation) else ():
        for label, value in values.items():
            if _is_whole_number(label) and int(label) != value and int(label) in values.values():
                raise SchemaError(
                    f"a caller who sent the number {label} would get another choice than {label!r}. "
                    f"Make the labels words, such as '{entry.name} {label}', or list every number in their range."
                )
