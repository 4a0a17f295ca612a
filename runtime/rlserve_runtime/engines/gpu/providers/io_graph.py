"""Adds nodes around a policy's graph, so that its state and a caller's arrays can stay on the device.

The state of all agents is one matrix, `TABLE`. A step reads the acting rows, and writes a new matrix, `NEXT_TABLE`.
"""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve_runtime.engines.gpu.providers.nodes import Nodes
from rlserve_runtime.engines.gpu.stepper import RESET
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.format.manifest import ACTION, MASK, NEXT_STATE, OBSERVATION, PARAMS, STATE, Manifest, TensorType

TABLE, NEXT_TABLE, ROWS, FRESH = "io/table", "io/next_table", "io/rows", "io/fresh"
"""`ROWS` says which of the table's rows act, and `FRESH` which of those start from zeros."""

ERRORS = "io/errors"
"""For each row, the sums of the values that must be finite and that are not copied to the host."""

ON_DEVICE = "io/on_device/"
"""The name prefix of a caller's array or a result that stays on the device, in its own dtype."""

_NUMBER, _INDEX, _MATRIX = TensorType("float32", ()), TensorType("int32", ()), TensorType("float32", (0,))


@dataclass(frozen=True)
class CallVariant:
    """Which of a call's tensors are on the device, with the dtypes of those that are inputs."""

    inputs: tuple[tuple[str, str], ...] = ()
    results: bool = False


def state_columns(manifest: Manifest) -> dict[str, slice]:
    """Returns each state entry's columns of the table, by its `tensor` key."""
    columns, end = {}, 0
    for entry in manifest.state:
        columns[entry.tensor] = slice(end, end := end + math.prod(entry.shape))
    return columns


def scores(manifest: Manifest) -> list[str]:
    """Returns the discrete actions' score outputs. Pruning must keep them, as WebGPU's Softmax turns NaN into 0."""
    return [name for action in manifest.discrete_actions if (name := PARAMS + action.tensor) in manifest.extras]


def result_types(
    manifest: Manifest, outputs: Mapping[str, TensorType], on_device: bool, exact: bool
) -> dict[str, TensorType]:
    """Returns the results' types.

    Actions that stay on the device get the environment's dtypes, because the host does not convert them. `exact` keeps
    float16 actions in float32.
    """
    dtypes = {
        ACTION + a.tensor: a.dtype for a in manifest.actions if on_device and not (exact and a.dtype == "float16")
    }
    return {
        name: TensorType(dtypes.get(name, kind.dtype), kind.shape)
        for name, kind in outputs.items()
        if not name.startswith(NEXT_STATE)
    }


def put_around(model: Any, manifest: Manifest, results: Mapping[str, TensorType], call: CallVariant) -> None:
    """Rewrites a pruned model in place. `results` is from `result_types`."""
    graph, types, on_device = model.graph, manifest.inputs | {RESET: _NUMBER}, dict(call.inputs)
    body, read = [copy.copy(node) for node in graph.node], [value.name for value in graph.input]
    nodes, watched = Nodes(graph), list[str]()
    for name in read:
        if name not in on_device and not name.startswith(STATE):
            nodes.input(name, types[name])
    for name, dtype in on_device.items():
        nodes.cast(nodes.input(ON_DEVICE + name, TensorType(dtype, types[name].shape)), types[name].dtype, name)
        watched += _checks(nodes, manifest, name, types[name])
    if manifest.state:
        _read_table(nodes, manifest, RESET in on_device)
    graph.node.extend(body)

    for name, kind in results.items():
        nodes.output(nodes.cast(name, kind.dtype, ON_DEVICE + name) if call.results else name, kind.dtype)
        if call.results and kind.dtype.startswith("float"):
            watched.append(nodes.flat(name, kind))
    # A score of -inf is valid: it rules out a choice.
    watched += [nodes("Exp", nodes("Mul", name, np.float32(1e-37))) for name in scores(manifest)]
    if manifest.state:
        watched.append(_write_table(nodes, manifest))
    if watched:
        nodes.output(nodes("Concat", *map(nodes.row_sums, watched), axis=1, name=ERRORS), "float32")


def mover() -> bytes:
    """Returns a model that builds the next table from selected rows of the current one."""
    model = onnx_proto.Model()
    model.ir_version = onnx_proto.IR_VERSION
    model.opset_import.add(version=18)
    nodes = Nodes(model.graph)
    nodes.output(nodes("Gather", nodes.input(TABLE, _MATRIX), nodes.input(ROWS, _INDEX), name=NEXT_TABLE), "float32")
    return bytes(model.SerializeToString())


def _read_table(nodes: Nodes, manifest: Manifest, has_reset: bool) -> None:
    rows, fresh = nodes("Gather", nodes.input(TABLE, _MATRIX), nodes.input(ROWS, _INDEX)), nodes.input(FRESH, _NUMBER)
    cleared = nodes("Greater", nodes.reshape(nodes("Add", fresh, RESET) if has_reset else fresh, (1,)), np.float32(0.5))
    rows = nodes("Where", cleared, np.float32(0), rows)
    for entry, span in zip(manifest.state, state_columns(manifest).values(), strict=True):
        part = nodes("Slice", rows, *(np.array([each], np.int64) for each in (span.start, span.stop, 1)))
        nodes.reshape(part, entry.shape, STATE + entry.tensor)


def _write_table(nodes: Nodes, manifest: Manifest) -> str:
    """Returns the acting rows' next state."""
    parts = [nodes.flat(NEXT_STATE + entry.tensor, TensorType("float32", entry.shape)) for entry in manifest.state]
    acting, places = nodes("Concat", *parts, axis=1), nodes.cast(nodes.reshape(ROWS, (1,)), "int64")
    nodes.output(nodes("ScatterND", TABLE, places, acting, name=NEXT_TABLE), "float32")
    return acting


def _checks(nodes: Nodes, manifest: Manifest, name: str, kind: TensorType) -> Iterable[str]:
    """Yields matrices that are finite only in the rows where a caller's device array would pass the host's checks."""
    for entry in manifest.observations:
        if name == OBSERVATION + entry.tensor and entry.sizes and entry.start:
            wide = nodes.reshape(nodes.cast(ON_DEVICE + name, "int64"), (entry.size,))
            index = nodes.cast(nodes("Sub", wide, np.array(entry.start, np.int64)), "float32")
            yield nodes("Sqrt", index)  # The root of a negative number is NaN.
            yield nodes("Sqrt", nodes("Sub", np.array(entry.sizes, np.float32) - 1, index))
        elif name == OBSERVATION + entry.tensor and kind.dtype == "float32":
            values = nodes.flat(name, kind)
            if entry.takes_infinity:  # Only NaN is not equal to itself, and the log of 0 is not finite.
                values = nodes("Log", nodes.cast(nodes("Equal", values, values), "float32"))
            yield nodes("Sub", values, values)  # Zeros, whose sum cannot overflow, or NaN.
    if name == RESET or name.startswith(MASK):
        flags = nodes.flat(name, kind)  # Only for 0 and 1 is -|x (1 - x)| not negative.
        yield nodes("Sqrt", nodes("Neg", nodes("Abs", nodes("Mul", flags, nodes("Sub", np.float32(1), flags)))))
    for action in manifest.actions:
        if name == MASK + action.tensor and action.sizes:
            branch_of_choice = np.eye(action.size, dtype=np.float32).repeat(action.sizes, axis=0)
            yield nodes("Log", nodes("MatMul", name, branch_of_choice))  # -inf for a branch that allows nothing.
