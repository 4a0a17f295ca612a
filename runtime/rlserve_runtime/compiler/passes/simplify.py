"""Removes dead code and common subexpressions, and fuses biases and activations into their layers."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable

import numpy as np

from rlserve_runtime.compiler.builder import as_tensor, concat
from rlserve_runtime.compiler.graph import Graph, Node
from rlserve_runtime.compiler.ops import OPS, Kind
from rlserve_runtime.support.arrays import Array

_FEW_VALUES = 1024  # Data up to this size is compared by value.


def simplify(graph: Graph) -> Graph:
    """Returns the simplified graph. It edits the nodes in place, so do not use `graph` afterwards."""
    known: dict[Hashable, Node] = {}
    graph = _replaced(graph, lambda node: known.setdefault(_identity(node), node))
    readers = Counter(each.node for node in graph.nodes for each in node.inputs)
    joined: dict[tuple[int, ...], Array] = {}
    return _replaced(graph, lambda node: _fused(node, readers, joined))


def _replaced(graph: Graph, replace: Callable[[Node], Node]) -> Graph:
    """Replaces each node with `replace(node)`, which must have the same result. Inputs are replaced first."""
    stand_ins: dict[Node, Node] = {}
    for node in graph.nodes:
        node.inputs = tuple(
            each if stand_ins[each.node] is each.node else dataclasses.replace(each, node=stand_ins[each.node])
            for each in node.inputs
        )
        stand_ins[node] = replace(node)
    return Graph.reaching(stand_ins[node] for node in graph.nodes if OPS[node.op].kind is Kind.EFFECT)


def _identity(node: Node) -> Hashable:
    data = node.data
    if data is not None:
        data = (data.shape, data.tobytes()) if data.size <= _FEW_VALUES else id(data)
    ignores_shapes = OPS[node.op].kind in (Kind.UNARY, Kind.BINARY)
    inputs = tuple((x.node, x.offset, x.axes(), None if ignores_shapes else x.shape) for x in node.inputs)
    return node.op, inputs, data, node.axis, node.port, node.flag


def _fused(node: Node, readers: Counter[Node], joined: dict[tuple[int, ...], Array]) -> Node:
    """Fuses a bias, an activation or a sum of two layers into a layer, if this node is the layer's only reader."""
    if node.op != "add" and OPS[node.op].kind is not Kind.UNARY:
        return node
    layers = [x.node for x in node.inputs if x.node.op == "dense" and not x.node.activation and x.is_whole]
    if not layers or any(readers[layer] != 1 for layer in layers):
        return node
    layer, constants = layers[0], [x for x in node.inputs if x.node.op == "constant"]
    if node.op != "add":
        layer.activation = node.op
    elif len(layers) == 2 and layer.shape == layers[1].shape:  # PyTorch exports a recurrent cell this way.
        inputs = as_tensor(concat([each.inputs[0] for each in layers], -1))
        key = tuple(id(each.data) for each in layers)  # The steps of a sequence still share their weights.
        weights = joined.setdefault(key, np.vstack([each.data for each in layers]))
        layer = Node("dense", (inputs,), layer.shape, weights, layer.bias + layers[1].bias)
    elif constants:
        biases = constants[0].node.data.ravel()[constants[0].indices()].reshape(-1, len(layer.bias))
        if (biases != biases[0]).any():
            return node
        layer.bias = layer.bias + biases[0]
    else:
        return node
    readers[layer] = readers[node]
    return layer
