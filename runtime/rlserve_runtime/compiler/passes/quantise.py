"""Stores the layers' weights as float16 or int8. A layer still computes in float32, and then scales each output."""

import numpy as np

from rlserve_runtime.compiler.builder import as_tensor
from rlserve_runtime.compiler.graph import FLOAT, Graph, Node
from rlserve_runtime.support.arrays import Array

WEIGHT_TYPES = ("float32", "float16", "int8")

_FEWEST_WEIGHTS = 1024  # A smaller layer would save almost nothing.
_LARGEST = 1e38  # A layer with such a number, as for a forbidden choice, could overflow when it is scaled.


def quantise(graph: Graph, dtype: str) -> Graph:
    """Returns the graph with smaller weights. It edits the nodes in place."""
    known: dict[tuple[int, bytes], tuple[Array, Array, Array]] = {}
    for node in graph.layers if dtype != "float32" else ():
        if node.data.size < _FEWEST_WEIGHTS or not max(abs(node.data).max(), abs(node.bias).max()) < _LARGEST:
            continue
        if (key := (id(node.data), node.bias.tobytes())) not in known:
            known[key] = *_rounded(node, dtype), node.data
        (weights, scales, _), (x, *residual) = known[key], node.inputs
        layer = Node(node.op, (x,), node.shape, weights, node.bias / scales, axis=node.axis)
        last = Node("mul", (layer.result(), as_tensor(scales, node.shape)), node.shape)
        for op, more in [("add", residual)] * bool(residual) + [(node.activation, [])] * bool(node.activation):
            last = Node(str(op), (last.result(), *more), node.shape)
        node.op, node.inputs, node.data, node.bias, node.activation = last.op, last.inputs, None, None, None
    return Graph.reaching(graph.nodes)


def _rounded(layer: Node, dtype: str) -> tuple[Array, Array]:
    """Returns the small weights, and the scale of each column. The bias over that scale must stay finite."""
    largest = np.maximum(np.abs(layer.data).max(axis=0), np.maximum(np.abs(layer.bias), 1) * 2.0**-80)
    if dtype == "int8":
        scales = (largest / 127).astype(FLOAT)
        return np.round(layer.data / scales).astype(np.int8), scales
    scales = np.ldexp(np.float32(1), np.frexp(largest)[1] - 14)
    halves = (layer.data / scales).astype(np.float16)
    halves[np.abs(halves) < np.finfo(np.float16).tiny] = 0  # kernels/weights.h relies on having no denormals.
    return halves, scales
