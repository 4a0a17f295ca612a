"""Converts between the values of a discrete entry and the labels of its choices."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlserve_runtime.format.manifest import Entry


def has_choice_labels(entry: Entry) -> bool:
    """Whether the entry's labels name its choices. They may instead name its elements."""
    return entry.labels is not None and len(entry.labels) == entry.choices


def values_by_label(entry: Entry) -> Sequence[Mapping[str, int]]:
    """Returns each branch's value for each label. A label that two choices share names neither, and is left out."""
    return _values_by_label(entry.labels, entry.sizes, entry.start)


def labels_of(entry: Entry, values: Any) -> Any:
    """Returns the labels of values `[..., *entry.shape]` as a string or nested lists, or None if there are none."""
    if not has_choice_labels(entry):
        return None
    positions = values + np.subtract(entry.branch_starts, entry.start or 0).reshape(entry.shape)
    return _as_array(entry.labels)[positions, ...].tolist()


@functools.lru_cache(maxsize=256)
def _values_by_label(labels: tuple[str, ...], sizes: tuple[int, ...], start: tuple[int, ...]) -> list[dict[str, int]]:
    tables, end = [], 0
    for size, first in zip(sizes, start, strict=True):
        own, end = labels[end : end + size], end + size
        counts = Counter(own)
        tables.append({label: value for value, label in enumerate(own, first) if counts[label] == 1})
    return tables


_as_array = functools.lru_cache(maxsize=256)(functools.partial(np.array, dtype=object))
