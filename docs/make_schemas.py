"""Writes the JSON Schemas of the manifest and the contract from the code: python docs/make_schemas.py"""

import dataclasses
import json
import math
import types
import typing
from pathlib import Path

from rlserve_runtime.format import reference
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.format.spec import Spec
from rlserve_runtime.support.schema import Range, key_of

SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", types.NoneType: "null"}

# What the types alone do not say.
RULES = {
    "Manifest.model_format_version": {"const": 1},
    "Manifest.requires": {"maxItems": 0},
    "Manifest.trainer_version": {"pattern": r"^[0-9]{1,10}(\.[0-9]{1,10}){2}$"},
    "Manifest.sha256": {"pattern": "^[0-9a-f]{64}$"},
    "Manifest.observations": {"minItems": 1},
    "Manifest.actions": {"minItems": 1},
    **{f"{kind}.tensor": {"pattern": "^[a-z0-9_]+$"} for kind in ("Observation", "Action", "State")},
}


def describe(kind, by_hand):
    """As `schema.parse` reads it: by hand, one value stands for a list, and an unknown key is an error."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        limits, result = arguments[1], describe(arguments[0], by_hand)
        if isinstance(limits, Range):
            result["exclusiveMinimum" if limits.open_below else "minimum"] = limits.low
            result |= {"maximum": limits.high} if limits.high < math.inf else {}
        return result
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [describe(each, by_hand) for each in arguments]}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin is tuple:
        item = describe(arguments[0], by_hand)
        if by_hand and not dataclasses.is_dataclass(arguments[0]):
            return {"anyOf": [{"type": "array", "items": item}, item]}
        return {"type": "array", "items": item}
    if origin is dict:
        return {"type": "object", "additionalProperties": describe(arguments[1], by_hand)}
    if not dataclasses.is_dataclass(kind):
        return {} if kind is typing.Any else {"type": SCALARS[kind]}
    hints, fields = typing.get_type_hints(kind, include_extras=True), dataclasses.fields(kind)
    return {
        "type": "object",
        "properties": {
            key_of(f.name): describe(hints[f.name], by_hand) | RULES.get(f"{kind.__name__}.{f.name}", {})
            for f in fields
        },
        "required": [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING],
        "additionalProperties": not by_hand,
    }


def schemas():
    manifest, contract = describe(Manifest, by_hand=False), describe(Spec, by_hand=True)
    manifest["properties"]["reference"] = describe(reference._Stored, by_hand=False)
    manifest["properties"]["actions"]["items"] |= {
        "if": {"properties": {"kind": {"const": "discrete"}}},
        "then": {"required": ["sizes", "start"]},
        "else": {"properties": {"masked": {"const": False}, "dtype": {"pattern": "^float"}}},
    }
    manifest["required"] += ["model_format_version", "reference"]
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        "manifest.schema.json": json.dumps(head | {"title": "rlserve manifest, format 1"} | manifest, indent=1) + "\n",
        "contract.schema.json": json.dumps(head | {"title": "rlserve contract or spec"} | contract, indent=1) + "\n",
    }


if __name__ == "__main__":
    for name, text in schemas().items():
        Path(__file__).with_name(name).write_text(text)
