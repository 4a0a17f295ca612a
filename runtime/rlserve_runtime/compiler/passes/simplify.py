"""Removes dead code and common subexpressions, and fuses what it can into the layers."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable

import numpy as np

from rlserve_runtime.compiler.builder import as_tensor, concat
from rlserve_runtime.compiler.graph import Graph, Node, Tensor
from rlserve_runtime.compiler.ops import OPS, Kind
from rlserve_runtime.support.arrays import Array

_FEW_VALUES = 1024  # Data up to this size is compared by value.


def simplify(graph: Graph) -> Graph:
    """Returns the simplified graph. It edits the nodes in place, so do not use `graph` afterwards."""
    known: dict[Hashable, Node] = {}
    graph = _replaced(graph, lambda node: known.setdefault(_identity(node), node))
    return _replaced(graph, _Fusion(graph).fused)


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


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self._readers = Counter(each.node for node in graph.nodes for each in node.inputs)
        self._derived: dict[Hashable, tuple[Array, object]] = {}  # So the steps of a sequence still share weights.
        before_layer, after_layers = set[Node](), set[Node]()
        for node in reversed(graph.nodes):
            if node.is_layer or node in before_layer:
                before_layer.update(each.node for each in node.inputs)
            if not node.is_layer and (node in after_layers or node.op == "output"):
                after_layers.update(each.node for each in node.inputs)
        self._hidden = before_layer - after_layers  # The nodes that reach an output only through another layer.

    def fused(self, node: Node) -> Node:
        """Returns the layer that `node` reads, with `node` fused into it, if that is the layer's only reader."""
        if node.op == "conv":
            self._take_input_scale(node)
        layers = [x.node for x in node.inputs if x.node.is_layer and not x.node.activation and x.is_whole]
        layers = [layer for layer in layers if self._readers[layer] == 1]
        result = self._into(layers, node) if layers else None
        if result:
            self._readers[result] = self._readers[node]
        return result or node

    def _into(self, layers: list[Node], node: Node) -> Node | None:
        layer = layers[0]
        if OPS[node.op].kind is Kind.UNARY:
            layer.activation = node.op
            return layer
        if node.op not in ("add", "sub", "mul", "div"):
            return None
        is_first = node.inputs[0].node is layer
        other = node.inputs[is_first]
        if other.node.op == "constant":
            # An output layer keeps its own weights, so that every kind of call can share them.
            is_normalisation = node in self._hidden and len(layer.inputs) == 1 and (is_first or node.op == "mul")
            return self._with_constant(layer, node.op, other) if node.op == "add" or is_normalisation else None
        if node.op == "add" and [each.op for each in layers] == ["dense"] * 2 and layer.shape == layers[1].shape:
            inputs = as_tensor(concat([each.inputs[0] for each in layers], -1))  # As PyTorch exports a recurrent cell.
            weights = self._shared(layer.data, id(layers[1].data), lambda: np.vstack([each.data for each in layers]))
            return Node("dense", (inputs,), layer.shape, weights, layer.bias + layers[1].bias, axis=layer.axis)
        if node.op == "add" and layer.op != "dense" and len(layer.inputs) == 1 and other.is_contiguous:  # A residual.
            layer.inputs += (other,)
            return layer
        return None

    def _with_constant(self, layer: Node, op: str, constant: Tensor) -> Node | None:
        rows, function = constant.values().reshape(-1, len(layer.bias)), OPS[op].on_constants
        assert function
        if (rows != rows[0]).any():
            return None
        if op in ("mul", "div"):
            if not _is_ordinary(rows[0]):
                return None
            layer.data = self._shared(layer.data, (op, rows[0].tobytes()), lambda: function(layer.data, rows[0]))
        layer.bias = function(layer.bias, rows[0])
        return layer

    def _take_input_scale(self, layer: Node) -> None:
        """Moves a scale, such as an image's 1 / 255, into the weights."""
        x = layer.inputs[0]
        if x.node.op not in ("mul", "div") or x.node.inputs[1].node.op != "constant":
            return
        (source, constant), function = x.node.inputs, OPS[x.node.op].on_constants
        assert function
        scale = constant.values().ravel()
        if source.is_contiguous and (scale == scale[0]).all() and _is_ordinary(scale[:1]):
            layer.data = self._shared(layer.data, (x.node.op, float(scale[0])), lambda: function(layer.data, scale[0]))
            unscaled = dataclasses.replace(x, node=source.node, offset=x.offset + source.offset)
            layer.inputs = (unscaled, *layer.inputs[1:])
            self._readers[source.node] += 1

    def _shared(self, weights: Array, change: Hashable, make: Callable[[], Array]) -> Array:
        if (key := (id(weights), change)) not in self._derived:
            self._derived[key] = make(), weights  # While `weights` lives, no other array has its id.
        return self._derived[key][0]


def _is_ordinary(scale: Array) -> bool:
    """Whether weights can take this scale with no risk of leaving float32's range."""
    return bool(((abs(scale) > 1e-12) & (abs(scale) < 1e12)).all())
