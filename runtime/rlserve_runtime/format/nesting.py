"""Converts between flat lists of entries and the dicts and tuples that an environment uses."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from rlserve_runtime.errors import InputError
from rlserve_runtime.support.messages import brief
from rlserve_runtime.support.schema import SchemaError

Path = tuple[str | int, ...]
Layout = int | dict[str, "Layout"] | tuple["Layout", ...]
"""The environment's structure, with an entry's position in the manifest at each leaf."""


class _Placed(Protocol):
    @property
    def path(self) -> Path: ...


def layout_of(entries: Sequence[_Placed]) -> Layout:
    return _layout([(position, entry.path) for position, entry in enumerate(entries)])


def pack(layout: Layout, leaves: Sequence[Any]) -> Any:
    """Arranges one value for each entry in the environment's structure."""
    if isinstance(layout, int):
        return leaves[layout]
    if isinstance(layout, dict):
        return {key: pack(child, leaves) for key, child in layout.items()}
    return tuple(pack(child, leaves) for child in layout)


def pack_rows(entries: Sequence[_Placed], columns: Sequence[list[Any]]) -> list[Any]:
    """Turns a column for each entry into rows, each in the environment's structure."""
    if not entries[0].path:
        return columns[0]
    layout = layout_of(entries)
    return [pack(layout, row) for row in zip(*columns, strict=True)]


def unpack(layout: Layout, value: Any, place: str) -> Iterator[tuple[int, Any]]:
    """Yields each entry's position and value. Keys must match exactly; `place` names `value` in errors."""
    if isinstance(layout, int):
        yield layout, value
    elif isinstance(layout, dict):
        if not isinstance(value, Mapping):
            raise InputError(
                f"{place} is a {type(value).__name__}, but must be a dict with the keys {list(layout)}. "
                "For a group, pass one dict of batched arrays."
            )
        if value.keys() != layout.keys():
            faults = [f"lacks the key {key!r}" for key in layout if key not in value]
            faults += [f"has the unknown key {brief(key)}" for key in value if key not in layout]
            raise InputError(f"{place} {' and '.join(faults)}. Pass exactly the keys {list(layout)}.")
        for key, child in layout.items():
            yield from unpack(child, value[key], f"{place}[{key!r}]")
    else:
        if not isinstance(value, tuple | list) or len(value) != len(layout):
            raise InputError(f"{place} is {brief(value)}, but must be a tuple of {len(layout)} parts.")
        for index, child in enumerate(layout):
            yield from unpack(child, value[index], f"{place}[{index}]")


def _layout(entries: list[tuple[int, Path]]) -> Layout:
    if any(not path for _, path in entries):
        if len(entries) > 1:
            raise SchemaError("two entries lie at one path, or one inside another. Give each its own path.")
        return entries[0][0]
    children: dict[Any, list[tuple[int, Path]]] = {}
    for position, path in entries:
        children.setdefault(path[0], []).append((position, path[1:]))
    if all(isinstance(key, str) for key in children):
        return {key: _layout(child) for key, child in children.items()}
    if set(children) == set(range(len(children))):
        return tuple(_layout(children[index]) for index in range(len(children)))
    raise SchemaError(f"the paths {brief(list(children))} must be all keys, or all the indices from 0 up.")
