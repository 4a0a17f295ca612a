"""Adds the checks on a step's inputs and results. A check only sets a flag: engines/inputs.py writes the message."""

from collections.abc import Iterator

import numpy as np

from rlserve_runtime.compiler import builder as v
from rlserve_runtime.compiler.builder import Value
from rlserve_runtime.compiler.graph import FLOAT, Graph, Node, Tensor
from rlserve_runtime.compiler.ops import Flag
from rlserve_runtime.format.manifest import MASK, OBSERVATION, Action, Manifest, Observation


def add_checks(graph: Graph, manifest: Manifest | None) -> Graph:
    """Returns the graph with check nodes added. Without a manifest, only indices are checked."""
    observations = {OBSERVATION + entry.tensor: entry for entry in manifest.observations} if manifest else {}
    masks = {MASK + action.tensor: action for action in manifest.discrete_actions} if manifest else {}
    checks: list[Node] = []
    for node in graph.nodes:
        name = node.port.name if node.port else ""
        if node.op in ("gather", "lookup"):
            checks += _index(node.inputs[-1], node.inputs[0].shape[0] if node.op == "gather" else len(node.data))
        elif node.op == "input" and name in observations:
            checks += _observation(node.result(), observations[name])
        elif node.op == "input" and name in masks:
            checks += _mask(node.result(), masks[name])
        elif node.op == "output" and manifest and node.inputs[0].dtype == FLOAT:
            checks.append(_check("check_finite", node.inputs[0], Flag.BAD_RESULT))
    return Graph.reaching([*graph.nodes, *checks])


def _index(index: Tensor, n: int) -> Iterator[Node]:
    if index.bounds != (0, n - 1):
        yield _check("check_true", v.equal(v.clip(index, 0, n - 1), index), Flag.BAD_INDEX)


def _observation(x: Tensor, entry: Observation) -> Iterator[Node]:
    if entry.sizes and entry.start:
        low = np.reshape(entry.start, entry.shape)
        high = low + np.reshape(entry.sizes, entry.shape) - 1
        yield _check("check_true", v.equal(v.clip(x, low.astype(FLOAT), np.asarray(high, FLOAT)), x))
    elif entry.takes_infinity:
        yield _check("check_true", v.equal(x, x))  # False only for NaN.
    elif entry.tensor_type.dtype == "float32":
        yield _check("check_finite", x)


def _mask(mask: Tensor, action: Action) -> Iterator[Node]:
    yield _check("check_true", v.equal(v.mul(mask, v.sub(mask, 1)), 0), Flag.BAD_MASK)
    for size in sorted(set(action.sizes or ())):
        starts = np.array(action.branch_starts)[np.equal(action.sizes or (), size)]
        branches = v.part(mask, (0, starts + np.arange(size)[:, None]))
        yield _check("check_true", v.reduce("reduce_sum", branches, [0]), Flag.BAD_MASK)


def _check(op: str, x: Value, flag: Flag = Flag.BAD_INPUT) -> Node:
    return Node(op, (v.as_tensor(x),), x.shape, flag=flag)
