"""The nodes that go around a policy's graph, so that a step is one upload, one run and one download.

Small inputs travel as the columns of one float32 matrix, `SENT`, and results as those of another, `RECEIVED`.
The state of all agents is one matrix, `TABLE`, that a step reads, and writes anew as `NEXT_TABLE`. Resets and
subsets are nodes too, and use no Scatter, for which a captured WebGPU graph returns stale data.
"""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve_runtime.engines.gpu.providers.nodes import Nodes
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.format.manifest import (
    ACTION,
    MASK,
    NEXT_STATE,
    OBSERVATION,
    PARAMS,
    STATE,
    Entry,
    Manifest,
    TensorType,
)
from rlserve_runtime.support.arrays import Array

SENT, RECEIVED, TABLE, NEXT_TABLE = "frame/sent", "frame/received", "frame/table", "frame/next_table"
SOURCES = "frame/sources"
"""For each row of the next table, the row that it comes from. In a subset's step, an acting row's place, or -1."""

APART = "frame/apart/"
"""Before the name of a tensor that has a buffer of its own."""

FRESH, RESET, ROW, ALARM = "frame/fresh", "frame/reset", "frame/row", "frame/alarm"
"""Columns: start from zeros; the same, in a caller's array; the table's row; not finite if anything is amiss."""

EXACT = 2**24
"""float32 holds every whole number up to this."""

_NUMBER, _INDEX = TensorType("float32", ()), TensorType("int32", ())
_COPYING_OPS = frozenset({"Scatter", "ScatterElements", "ScatterND", "If", "Loop", "Scan"})


@dataclass(frozen=True)
class Route:
    """How a kind of call reaches the graph.

    Attributes:
        subset: Only some of the table's rows act.
        resident: The inputs that are on the device already, with their dtypes.
        results_stay: The results stay on the device.
    """

    subset: bool = False
    resident: tuple[tuple[str, str], ...] = ()
    results_stay: bool = False


@dataclass(frozen=True)
class Layout:
    """Where the tensors that go one way are: in columns of the matrix, or apart from it."""

    columns: Mapping[str, TensorType]
    apart: Mapping[str, TensorType]


@dataclass(frozen=True)
class Frame:
    route: Route
    sent: Layout
    received: Layout
    capturable: bool


def _spans(types: Mapping[str, TensorType]) -> dict[str, slice]:
    spans, end = {}, 0
    for name, kind in types.items():
        spans[name] = slice(end, end := end + math.prod(kind.shape))
    return spans


def width_of(types: Mapping[str, TensorType]) -> int:
    return sum(math.prod(kind.shape) for kind in types.values())


def views_of(matrix: Array, types: Mapping[str, TensorType]) -> dict[str, Array]:
    """Each tensor's columns of a matrix on the host, in the tensor's shape."""
    return {name: matrix[:, span].reshape(len(matrix), *types[name].shape) for name, span in _spans(types).items()}


def state_types(manifest: Manifest) -> dict[str, TensorType]:
    """The table's columns."""
    return {STATE + entry.tensor: TensorType("float32", entry.shape) for entry in manifest.state}


def score_types(manifest: Manifest) -> dict[str, TensorType]:
    """The discrete actions' scores, which the pruned model must keep: WebGPU's Softmax turns NaN into 0."""
    types = {PARAMS + each.tensor: TensorType("float32", (each.choices,)) for each in manifest.discrete_actions}
    return {name: kind for name, kind in types.items() if name in manifest.extras}


def put_around(
    model: Any,
    manifest: Manifest,
    fixed: Mapping[str, float],
    outputs: Mapping[str, TensorType],
    route: Route,
    *,
    exact: bool,
) -> Frame:
    """Rewrites a pruned model in place.

    Args:
        fixed, outputs: What it was pruned for.
        exact: Leave float16 actions in float32.
    """
    graph, state = model.graph, state_types(manifest)
    body = [copy.copy(node) for node in graph.node]
    inputs = _input_types(manifest, {value.name for value in graph.input}, fixed, route)
    results = {name: kind for name, kind in outputs.items() if not name.startswith(NEXT_STATE)}
    sent, received = _sent(manifest, inputs, route), _received(manifest, results, route, exact)

    nodes = Nodes(graph)
    _unpack(nodes, nodes.input(SENT, TensorType("float32", (width_of(sent.columns),))), sent.columns)
    for name, kind in sent.apart.items():
        nodes.cast(nodes.input(APART + name, kind), inputs[name].dtype, name)
    if state:
        _read_table(nodes, state, route)
    graph.node.extend(body)

    # The alarm is the sum of all that must be finite and that the host will not see.
    watched = [each for name, _ in route.resident for each in _tripwires(nodes, manifest, name, inputs[name])]
    watched += [nodes.flat(name, results[name]) for name in received.apart if results[name].dtype == "float32"]
    # A score of -inf rules a choice out, and is sound.
    watched += [nodes("Exp", nodes("Mul", name, np.float32(1e-37))) for name in score_types(manifest)]
    if state:
        watched.append(_write_table(nodes, state, route))
    sums = [nodes.row_sums(each) for each in watched] or [nodes.flat(FRESH, _NUMBER)]
    alarm = sums[0] if len(sums) == 1 else nodes.row_sums(nodes.side_by_side(sums))

    columns = [nodes.flat(name, kind) for name, kind in received.columns.items() if name != ALARM]
    nodes.output(nodes.side_by_side([*columns, alarm], RECEIVED), "float32")
    for name, kind in received.apart.items():
        nodes.output(nodes.cast(name, kind.dtype, APART + name), kind.dtype)
    return Frame(route, sent, received, capturable=_COPYING_OPS.isdisjoint(node.op_type for node in body))


def mover() -> bytes:
    """A model that makes the next table out of this one's rows."""
    model = onnx_proto.Model()
    model.ir_version = onnx_proto.IR_VERSION
    model.opset_import.add(version=18)
    nodes = Nodes(model.graph)
    table, sources = nodes.input(TABLE, TensorType("float32", (0,))), nodes.input(SOURCES, _INDEX)
    nodes.output(nodes("Gather", table, sources, name=NEXT_TABLE), "float32")
    return bytes(model.SerializeToString())


def _input_types(manifest: Manifest, read: set[str], fixed: Mapping[str, float], route: Route) -> dict[str, TensorType]:
    """What the graph reads, and what a caller gives: that is checked whether or not it is read."""
    given = {name for name in manifest.inputs if name.startswith((OBSERVATION, MASK)) and name not in fixed}
    types = {
        name: kind for name, kind in manifest.inputs.items() if name in read | given and not name.startswith(STATE)
    }
    return types | dict.fromkeys([FRESH, *[ROW] * route.subset, *[RESET] * (RESET in dict(route.resident))], _NUMBER)


def _sent(manifest: Manifest, inputs: Mapping[str, TensorType], route: Route) -> Layout:
    entries = {OBSERVATION + entry.tensor: entry for entry in manifest.observations}
    apart = {name: kind for name, kind in inputs.items() if not _fits_a_column(kind, entries.get(name))}
    apart |= {name: TensorType(dtype, inputs[name].shape) for name, dtype in route.resident}
    return Layout({name: kind for name, kind in inputs.items() if name not in apart}, apart)


def _received(manifest: Manifest, results: Mapping[str, TensorType], route: Route, exact: bool) -> Layout:
    actions = {ACTION + action.tensor: action for action in manifest.actions}
    if route.results_stay:  # No host will convert them, so they take the environment's dtypes here.
        dtypes = {name: each.dtype for name, each in actions.items() if not (exact and each.dtype == "float16")}
        apart = {name: TensorType(dtypes.get(name, kind.dtype), kind.shape) for name, kind in results.items()}
    else:
        apart = {name: kind for name, kind in results.items() if not _fits_a_column(kind, actions.get(name))}
    return Layout({name: kind for name, kind in results.items() if name not in apart} | {ALARM: _NUMBER}, apart)


def _fits_a_column(kind: TensorType, entry: Entry | None) -> bool:
    if entry is None or entry.sizes is None or entry.start is None:
        return kind.dtype == "float32"
    return max(map(abs, entry.start)) + max(entry.sizes) <= EXACT


def _unpack(nodes: Nodes, matrix: str, types: Mapping[str, TensorType]) -> None:
    for name, span in _spans(types).items():
        # One Split would do, but a WebGPU shader can write only a few buffers.
        part = nodes("Slice", matrix, *(np.array([each], np.int64) for each in (span.start, span.stop, 1)))
        nodes.cast(nodes.reshape(part, types[name].shape), types[name].dtype, name)


def _read_table(nodes: Nodes, state: Mapping[str, TensorType], route: Route) -> None:
    rows = nodes.input(TABLE, TensorType("float32", (width_of(state),)))
    if route.subset:
        rows = nodes("Gather", rows, nodes.cast(ROW, "int32"))
    fresh = nodes("Add", FRESH, RESET) if RESET in dict(route.resident) else FRESH
    cleared = nodes("Greater", nodes.reshape(fresh, (1,)), np.float32(0.5))
    _unpack(nodes, nodes("Where", cleared, np.float32(0), rows), state)


def _write_table(nodes: Nodes, state: Mapping[str, TensorType], route: Route) -> str:
    """Returns the acting rows' next state."""
    parts = [nodes.flat(NEXT_STATE + name.removeprefix(STATE), kind) for name, kind in state.items()]
    acting = nodes.side_by_side(parts, None if route.subset else NEXT_TABLE)
    if route.subset:
        acted = nodes("Greater", nodes.flat(nodes.input(SOURCES, _INDEX), _NUMBER), np.float32(-0.5))
        nodes("Where", acted, nodes("Gather", acting, SOURCES), TABLE, name=NEXT_TABLE)
    nodes.output(NEXT_TABLE, "float32")
    return acting


def _tripwires(nodes: Nodes, manifest: Manifest, name: str, kind: TensorType) -> Iterable[str]:
    """Matrices that are finite only in the rows where a caller's device array passes the host's checks."""
    for entry in manifest.observations:
        if name == OBSERVATION + entry.tensor and entry.sizes and entry.start:
            wide = nodes.reshape(nodes.cast(APART + name, "int64"), (entry.size,))
            index = nodes.cast(nodes("Sub", wide, np.array(entry.start, np.int64)), "float32")
            yield nodes("Sqrt", index)  # The root of a negative number is NaN.
            yield nodes("Sqrt", nodes("Sub", np.array(entry.sizes, np.float32) - 1, index))
        elif name == OBSERVATION + entry.tensor and kind.dtype == "float32":
            values = nodes.flat(name, kind)
            yield nodes("Sub", values, values)  # Zeros, whose sum cannot overflow, or NaN.
    if name == RESET or name.startswith(MASK):
        flags = nodes.flat(name, kind)  # Only for 0 and 1 is -|x (1 - x)| not negative.
        yield nodes("Sqrt", nodes("Neg", nodes("Abs", nodes("Mul", flags, nodes("Sub", np.float32(1), flags)))))
    for action in manifest.actions:
        if name == MASK + action.tensor and action.sizes:
            branch_of_choice = np.eye(action.size, dtype=np.float32).repeat(action.sizes, axis=0)
            yield nodes("Log", nodes("MatMul", name, branch_of_choice))  # -inf for a branch that allows nothing.
