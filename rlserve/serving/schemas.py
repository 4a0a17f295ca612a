"""JSON Schemas and examples of a policy's observations and actions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlserve.serving.mismatch import Schema
from rlserve_runtime.format.labels import has_choice_labels, labels_of
from rlserve_runtime.format.manifest import Entry
from rlserve_runtime.format.nesting import Layout, layout_of


def table(fields: Schema, required: Sequence[str]) -> Schema:
    return {"type": "object", "properties": fields, "required": required, "additionalProperties": False}


def array(item: Schema, length: int) -> Schema:
    return {"type": "array", "items": item, "minItems": length, "maxItems": length}


def structured(entries: Sequence[Entry], leaf: Callable[[Entry], Schema]) -> Schema:
    """Arranges each entry's schema in the environment's structure."""

    def part(layout: Layout) -> Schema:
        if isinstance(layout, dict):
            return table({key: part(child) for key, child in layout.items()}, list(layout))
        if isinstance(layout, tuple):
            return array({}, len(layout)) | {"prefixItems": [part(child) for child in layout]}
        return leaf(entries[layout])

    return part(layout_of(entries))


def observation(entry: Entry) -> Schema:
    """Numbers, or labels in their place. A single value needs no array around it."""
    elements = _numbers(entry)
    if has_choice_labels(entry):
        elements = [{"oneOf": [*pair]} for pair in zip(_labels(entry), elements, strict=True)]
    whole = _shaped(entry, elements)
    return {"oneOf": [elements[0], whole]} if entry.shape and entry.size == 1 else whole


def action(entry: Entry) -> Schema:
    return _shaped(entry, _numbers(entry))


def label(entry: Entry) -> Schema:
    return _shaped(entry, _labels(entry)) if has_choice_labels(entry) else {"type": "null"}


def first_values(entry: Entry) -> Any:
    """Returns an array of each element's first choice, or of zeros within the bounds."""
    if entry.start:
        return np.reshape(entry.start, entry.shape)
    if entry.dtype == "uint8":
        return np.zeros(entry.shape, int)
    low, high = (np.array(each or [None] * entry.size, float) for each in (entry.low, entry.high))
    return np.fmin(np.fmax(0, low), high).reshape(entry.shape)


def example(entry: Entry) -> Any:
    """Returns an observation in its most readable form."""
    values = first_values(entry)
    given = np.array(labels_of(entry, values), object) if has_choice_labels(entry) else values
    return given.item() if entry.size == 1 else given.tolist()


def _numbers(entry: Entry) -> list[Schema]:
    """Returns a schema for each element."""
    if entry.sizes and entry.start:
        ranges = [_integer(first, first + size - 1) for first, size in zip(entry.start, entry.sizes, strict=True)]
        return [{"oneOf": [{"type": "boolean"}, each]} for each in ranges] if entry.dtype == "bool" else ranges
    return [_integer(0, 255) if entry.dtype == "uint8" else {"type": "number", "format": "float"}] * entry.size


def _integer(low: int, high: int) -> Schema:
    return {"type": "integer", "minimum": low, "maximum": high}


def _labels(entry: Entry) -> list[Schema]:
    branches = zip(entry.branch_starts, entry.sizes or (), strict=True)
    names = entry.labels or ()
    return [{"type": "string", "enum": list(dict.fromkeys(names[first : first + size]))} for first, size in branches]


def _shaped(entry: Entry, elements: list[Schema]) -> Schema:
    """Nests the elements' schemas in the entry's shape, with the labels of elements as their titles."""
    if entry.labels and not has_choice_labels(entry):
        elements = [each | {"title": name} for each, name in zip(elements, entry.labels, strict=True)]
    for length in reversed(entry.shape):
        elements = [_row(elements[first : first + length]) for first in range(0, len(elements), length)]
    return elements[0]


def _row(items: list[Schema]) -> Schema:
    if all(item == items[0] for item in items):
        return array(items[0], len(items))
    shared = {key: value for key, value in items[0].items() if all(item.get(key) == value for item in items)}
    return array(shared, len(items)) | {"prefixItems": items}  # Many client generators read only `items`.
