"""Stores the layers' weights as float16 or int8. A layer still computes in float32, and then scales each output."""

import numpy as np

from rlserve_runtime.compiler.builder import as_tensor
from rlserve_runtime.compiler.graph import FLOAT, Graph, Node
from rlserve_runtime.support.arrays import Array

WEIGHT_TYPES = ("float32", "float16", "int8")

_FEWEST_WEIGHTS = 1024  # A smaller layer would save almost nothing.
_SMALLEST_SCALE = 2.0**-60


def quantise(graph: Graph, dtype: str) -> Graph:
    """Returns the graph with smaller weights. It edits the nodes in place."""
    known: dict[int, tuple[Array, Array, Array]] = {}
    for node in graph.layers if dtype != "float32" else ():
        if node.data.size < _FEWEST_WEIGHTS or not np.isfinite(node.data).all():
            continue
        if id(node.data) not in known:
            known[id(node.data)] = *_rounded(node.data, dtype), node.data
        (weights, scales, _), (x, *residual) = known[id(node.data)], node.inputs
        if (scales == 1).all():
            node.data = weights
            continue
        layer = Node(node.op, (x,), node.shape, weights, node.bias / scales, axis=node.axis)
        last = Node("mul", (layer.result(), as_tensor(scales, node.shape)), node.shape)
        for op, more in [("add", residual)] * bool(residual) + [(node.activation, [])] * bool(node.activation):
            last = Node(str(op), (last.result(), *more), node.shape)
        node.op, node.inputs, node.data, node.bias, node.activation = last.op, last.inputs, None, None, None
    return Graph.reaching(graph.nodes)


def _rounded(weights: Array, dtype: str) -> tuple[Array, Array]:
    """Returns the small weights, and the scale of each column."""
    largest = np.abs(weights).max(axis=0)
    if dtype == "int8":
        scales = np.maximum(largest / 127, _SMALLEST_SCALE).astype(FLOAT)
        return np.round(weights / scales).astype(np.int8), scales
    scales = np.maximum(np.ldexp(1.0, np.frexp(largest)[1] - 10), _SMALLEST_SCALE).astype(FLOAT)
    if ((largest > 2**-5) & (largest < 2**15)).all():  # They are well within float16's range already.
        scales = np.ones_like(scales)
    halves = (weights / scales).astype(np.float16)
    halves[np.abs(halves) < np.finfo(np.float16).tiny] = 0  # kernels/weights.h relies on having no denormals.
    return halves, scales
