"""Says in JSON's own words where a value departs from a schema. It knows the keywords that `schemas.py` uses."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rlserve_runtime.support.messages import suggest

Schema = dict[str, Any]

_TYPES: dict[type, tuple[str, ...]] = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
_LARGEST_FLOAT = 3.4028235e38
_LONGEST_SHOWN = 60

_pieces = json.JSONEncoder(ensure_ascii=False).iterencode


def shown(value: Any) -> str:
    """Returns a value as JSON, shortened to fit in a message."""
    text = ""
    for piece in _pieces(value):
        if len(text := text + piece) > _LONGEST_SHOWN:
            return text[: _LONGEST_SHOWN - 3] + "..."
    return text


def suggestion(word: Any, choices: Iterable[str]) -> str:
    return suggest(word, choices, shown)


def mismatch(schema: Schema, value: Any, name: str) -> str | None:
    """Describes the first fault in the value of the field `name`, or returns None."""
    for place, fault in _faults(schema, value, name):
        return f"{'It' if place == name else place.lstrip('.')} {fault}"
    return None


def _faults(schema: Schema, value: Any, place: str) -> Iterator[tuple[str, str]]:
    options = list(_options(schema))
    fitting = next((option for option in options if _has_type(option, value)), None)
    if fitting is None:
        point = ", with no decimal point" * (type(value) is float and value.is_integer() and _takes(options, "integer"))
        yield place, f"is {shown(value)}, but must be {' or '.join(map(_described, options))}{point}."
    elif "enum" in fitting:
        if value not in fitting["enum"]:
            advice = suggestion(value, fitting["enum"]) if fitting.get("type") else f"Send {_described(fitting)}."
            yield place, f"cannot be {shown(value)}. {advice}"
    elif isinstance(value, dict):
        yield from _faults_in_object(fitting, value, place)
    elif isinstance(value, list):
        yield from _faults_in_array(fitting, value, place)
    elif not _is_in_range(fitting, value):
        yield place, f"is {shown(value)}, but must be {_described(fitting)}."
    elif fitting.get("format") == "float" and abs(value) > _LARGEST_FLOAT:
        yield place, f"is {shown(value)}, but must be a number from -3.4e38 to 3.4e38."


def _faults_in_object(schema: Schema, value: Mapping[str, Any], place: str) -> Iterator[tuple[str, str]]:
    for key in value:
        if key not in schema["properties"]:
            yield place, f"has the unknown key {shown(key)}. {suggestion(key, schema['properties'])}"
    for key in schema["required"]:
        if key not in value:
            yield place, f"lacks the key {shown(key)}, which must be {_described(schema['properties'][key])}."
    for key, part in schema["properties"].items():
        if key in value and (value[key] is not None or key in schema["required"]):
            yield from _faults(part, value[key], f"{place}.{key}")


def _faults_in_array(schema: Schema, value: list[Any], place: str) -> Iterator[tuple[str, str]]:
    if not schema.get("minItems", 0) <= len(value) <= schema.get("maxItems", math.inf):
        yield place, f"has {_counted(len(value))}, but must be {_described(schema)}."
        return
    for index, item in enumerate(value):
        part = schema["prefixItems"][index] if "prefixItems" in schema else schema["items"]
        title = f" ({shown(part['title'])})" if "title" in part and not isinstance(item, list) else ""
        yield from _faults(part, item, f"{place}[{index}]{title}")


def _options(schema: Schema) -> Iterator[Schema]:
    if "oneOf" not in schema:
        yield schema
    for option in schema.get("oneOf", ()):
        yield from _options(option)


def _takes(options: Iterable[Schema], kind: str) -> bool:
    return any(option.get("type") == kind for option in options)


def _has_type(schema: Schema, value: Any) -> bool:
    return "type" not in schema or (schema["type"] in _TYPES.get(type(value), ()) and value == value)  # Not NaN.


def _is_in_range(schema: Schema, value: Any) -> bool:
    if isinstance(value, str):
        return bool(schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", math.inf))
    return bool(schema.get("minimum", -math.inf) <= value <= schema.get("maximum", math.inf))


def _described(schema: Schema) -> str:
    match schema:
        case {"oneOf": options}:
            return " or ".join(map(_described, options))
        case {"enum": choices}:
            return f"one of {shown(choices)}"
        case {"type": "object", "properties": keys}:
            return f"an object with the keys {shown(list(keys))}"
        case {"type": "array", "minItems": least, "maxItems": most} if least == most:
            return f"an array of {_counted(most)}"
        case {"type": "string", "maxLength": most}:
            return f"a string of {'1' if schema.get('minLength') else 'up'} to {most} characters"
        case {"type": "boolean"}:
            return "true or false"
    kind = f"{'an' if schema['type'] in ('array', 'integer') else 'a'} {schema['type']}"
    return f"{kind} from {schema['minimum']} to {schema['maximum']}" if "maximum" in schema else kind


def _counted(items: int) -> str:
    return f"{items:,} item{'s' * (items != 1)}"
