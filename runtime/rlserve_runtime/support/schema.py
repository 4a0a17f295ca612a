"""Turns parsed JSON or TOML into frozen dataclasses, guided by their type hints, and back.

Manifests, specs and configs all come through here, so their errors read alike.
"""

import dataclasses
import functools
import keyword
import math
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from rlserve_runtime.support.messages import brief, suggest

T = TypeVar("T")


class SchemaError(ValueError):
    """A value does not fit. A dataclass's `__post_init__` raises it too; `parse` adds the place."""


@dataclass(frozen=True)
class Range:
    """Limits for a number, as in `Annotated[float, Range(0, 1)]`."""

    low: float
    high: float = math.inf
    open_below: bool = False

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and not (self.open_below and value == self.low)

    def __str__(self) -> str:
        lower = f"above {self.low}" if self.open_below else f"at least {self.low}"
        return lower if self.high == math.inf else f"{lower} and at most {self.high}"


@dataclass(frozen=True)
class Aliases:
    """Other words that people type for a Literal's values, as in `Annotated[DType, Aliases(...)]`."""

    pairs: tuple[tuple[str, str], ...]


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, open_below=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Bound = Annotated[float, "may be infinite"]

_NAMES = {int: "a whole number", float: "a finite number", str: "text", bool: "true or false"}


def parse(kind: type[T], data: object, *, by_hand: bool) -> T:
    """Builds the dataclass `kind` from plain data.

    Args:
        by_hand: A person typed the data. Then an unknown key is an error, as it is likely a typo,
            while `4` for `[4]`, `1e5` for `100000` and `Discrete` for `discrete` are understood.
            Otherwise a program wrote it: unknown keys are ignored and spelling is exact.
    """
    return typing.cast(T, _parse(kind, data, "", by_hand))


def plain(value: Any) -> Any:
    """The reverse of `parse`: JSON-ready data, without the fields that are None."""
    if dataclasses.is_dataclass(value):
        items = ((key_of(field.name), getattr(value, field.name)) for field in dataclasses.fields(value))
        return {name: plain(item) for name, item in items if item is not None}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value


def key_of(attribute: str) -> str:
    """Returns an attribute's key in a file. A Python keyword, such as `from`, ends in an underscore as an attribute."""
    return attribute.removesuffix("_")


def _parse(kind: Any, data: Any, place: str, by_hand: bool) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return data
    if kind == Bound and isinstance(data, float) and math.isinf(data):
        return data
    if origin is Annotated:
        if isinstance(arguments[1], Aliases) and isinstance(data, str):
            data = dict(arguments[1].pairs).get(_word(data), data)
        value = _parse(arguments[0], data, place, by_hand)
        if isinstance(arguments[1], Range) and value not in arguments[1]:
            raise _mismatch(place, data, str(arguments[1]))
        return value
    if origin in (typing.Union, types.UnionType):
        return _parse_union(arguments, data, place, by_hand)
    if origin is Literal:
        word = _word(data) if by_hand and isinstance(data, str) else data
        if word not in arguments:
            raise SchemaError(f"{place} cannot be {brief(data)}. {suggest(data, arguments)}")
        return word
    if origin is tuple:
        if not isinstance(data, list | tuple):
            if not by_hand:
                raise _mismatch(place, data, "a list")
            return (_parse(arguments[0], data, place, by_hand),)
        return tuple(_parse(arguments[0], item, f"{place}[{i}]", by_hand) for i, item in enumerate(data))
    if origin is dict or dataclasses.is_dataclass(kind):
        if not isinstance(data, Mapping) or not all(isinstance(key, str) for key in data):
            raise _mismatch(place, data, "a table of keys and values")
        if origin is dict:
            return {key: _parse(arguments[1], item, f"{place}.{key}", by_hand) for key, item in data.items()}
        return _parse_dataclass(kind, data, place, by_hand)
    return _parse_scalar(kind, data, place, by_hand)


def _parse_scalar(kind: type, data: Any, place: str, by_hand: bool) -> Any:
    is_number = isinstance(data, int | float) and not isinstance(data, bool) and abs(data) < 1e308
    if kind is float and is_number:
        return float(data)
    if kind is int and is_number and (isinstance(data, int) or (by_hand and data.is_integer())):
        return int(data)
    if kind in (str, bool) and isinstance(data, kind):
        return data
    raise _mismatch(place, data, _NAMES[kind] + ", with no quotes" * isinstance(data, str))


def _parse_union(options: tuple[Any, ...], data: Any, place: str, by_hand: bool) -> Any:
    if data is None and types.NoneType in options:
        return None
    errors = []
    for option in options:
        if option is not types.NoneType:
            try:
                return _parse(option, data, place, by_hand)
            except SchemaError as error:
                errors.append(error)
    raise errors[0]


def _parse_dataclass(kind: Any, data: Mapping[str, Any], place: str, by_hand: bool) -> Any:
    hints = _hints(kind)
    prefix = f"{place}." if place else ""
    if by_hand and (unknown := [key for key in data if key not in hints]):
        raise SchemaError(f"{brief(prefix + unknown[0])} is not a known key. {suggest(unknown[0], hints)}")
    for field in dataclasses.fields(kind):
        if field.name not in data and field.default is field.default_factory is dataclasses.MISSING:
            raise SchemaError(f"{prefix}{field.name} is missing. Add it.")
    values = {
        key + "_" * keyword.iskeyword(key): _parse(hints[key], data[key], prefix + key, by_hand)
        for key in data
        if key in hints
    }
    try:
        return kind(**values)
    except SchemaError as error:
        raise SchemaError(f"{place}: {error}" if place else str(error)) from None


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {key_of(field.name): hints[field.name] for field in dataclasses.fields(kind)}


def _word(text: str) -> str:
    return re.sub("[ -]", "_", text.strip().lower())


def _mismatch(place: str, data: object, expected: str) -> SchemaError:
    return SchemaError(f"{place or 'the top level'} is {brief(data)}, but must be {expected}.")
