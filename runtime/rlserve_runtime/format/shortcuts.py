"""Prunes an ONNX policy to the nodes that one kind of call needs.

onnxruntime runs every node, whichever outputs are asked for. So the exporter leaves *shortcuts*: tensors
that can stand in for others when an input has a given value, such as the raw scores for the masked ones
when everything is allowed. Pruning uses the shortcuts that apply, and then removes unused nodes.
"""

import functools
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from rlserve_runtime.format import onnx_proto
from rlserve_runtime.support import schema

SHORTCUTS_KEY = "rlserve.shortcuts"


@dataclass(frozen=True)
class Shortcut:
    """Readers of `tensor` may read `use` instead, when every input in `when` is filled with its value."""

    when: dict[str, float]
    tensor: str
    use: str


@dataclass(frozen=True)
class _Shortcuts:
    shortcuts: tuple[Shortcut, ...]


def encode_shortcuts(shortcuts: Collection[Shortcut]) -> str:
    return json.dumps(schema.plain(_Shortcuts(tuple(shortcuts))), separators=(",", ":"))


def prune(data: bytes, fixed: Mapping[str, float], outputs: Collection[str]) -> Any:
    """Returns a model that computes only `outputs`, for calls in which the inputs in `fixed` have those values."""
    model = onnx_proto.Model.FromString(data)
    stand_ins = _stand_ins(model, fixed)
    for node in model.graph.node:
        for reader in onnx_proto.readers(node):
            reader.input[:] = [stand_ins.get(name, name) for name in reader.input]
    model.ClearField("metadata_props")
    _keep(model.graph.output, outputs.__contains__)
    drop_unused(model.graph)
    return model


def drop_unused(graph: Any) -> None:
    needed = onnx_proto.drop_dead_nodes(graph.node, {value.name for value in graph.output})
    for values in (graph.initializer, graph.input, graph.value_info):
        _keep(values, needed.__contains__)


def _stand_ins(model: Any, fixed: Mapping[str, float]) -> dict[str, str]:
    text = onnx_proto.metadata(model, SHORTCUTS_KEY)
    stand_ins: dict[str, str] = {}
    # Shortcuts are listed in graph order, so the stand-in of a stand-in is already known.
    for shortcut in () if text is None else _decoded(text):
        if shortcut.when.items() <= fixed.items():
            stand_ins[shortcut.tensor] = stand_ins.get(shortcut.use, shortcut.use)
    return stand_ins


@functools.lru_cache(maxsize=4)  # Each variant of a policy reads them again.
def _decoded(text: bytes) -> tuple[Shortcut, ...]:
    return schema.parse(_Shortcuts, json.loads(text), by_hand=False).shortcuts


def _keep(values: Any, wanted: Callable[[str], bool]) -> None:
    for index in reversed(range(len(values))):
        if not wanted(values[index].name):
            del values[index]
