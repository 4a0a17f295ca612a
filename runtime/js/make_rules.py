"""Writes src/rules.ts from the Python runtime's rules and spec: python runtime/js/make_rules.py"""

import dataclasses
import json
import types
import typing
from pathlib import Path

from rlserve_runtime.compatibility import processing
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.format.manifest import Defaults
from rlserve_runtime.format.processing import ActionProcessing, HistorySpec, ObservationProcessing
from rlserve_runtime.format.spec import PER_ELEMENT, ActionSpec, ObservationSpec, Spec
from rlserve_runtime.support.schema import key_of

TABLES = {
    "contract": Spec,
    "observations": ObservationSpec,
    "actions": ActionSpec,
    "defaults": Defaults,
    "history": HistorySpec,
}
SCALARS = {int: ["number"], float: ["number"], str: ["string"], bool: ["boolean"], types.NoneType: [], ...: []}


def typeofs(kind):
    """What JavaScript's `typeof` may give for a value of this type, or for an item of it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return ["string"]
    if origin in (tuple, typing.Union, types.UnionType):
        return sorted({name for each in arguments for name in typeofs(each)})
    return SCALARS.get(kind, ["object"])


def source():
    kinds = {
        name: {key_of(key): typeofs(kind) for key, kind in typing.get_type_hints(table).items()}
        for name, table in TABLES.items()
    }
    constants = {
        "WAIVABLE: string[]": [rule.name for rule in Rule if rule.waivable],
        "KINDS": kinds,
        "OBSERVATION_PROCESSING": list(map(key_of, vars(ObservationProcessing()))),
        "ACTION_PROCESSING": [key for key in vars(ActionProcessing()) if key not in processing._GAINS],
        "PER_ELEMENT": PER_ELEMENT,
        "NEUTRAL": processing._NEUTRAL,
        "DEFAULT_HISTORY": dataclasses.asdict(HistorySpec().with_defaults()),
    }
    breaking = " | ".join(json.dumps(rule.name) for rule in Rule if rule.level == "breaking")
    lines = [
        "// Made by make_rules.py from the Python runtime. Do not edit it.",
        f"export type BreakingRule = {breaking};",
        *(f"export const {name} = {json.dumps(value)};" for name, value in constants.items()),
        f"export const TENSOR_NAMES = /^{processing._NAMES.pattern}$/s;",
    ]
    return "\n\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("src").joinpath("rules.ts").write_text(source(), encoding="utf-8")
