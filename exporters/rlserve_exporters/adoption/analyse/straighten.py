"""Removes a graph's random ops and constant branches, so that it can be traced and its runs can be compared."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rlserve_exporters.adoption.analyse.probe import Probe, attribute
from rlserve_runtime.format.onnx_proto import readers, subgraphs

DRAWN = 0.7
"""The value that replaces every normal or uniform draw. It is neither 0 nor 1, so adding or scaling it is visible."""

_KINDS = {
    "RandomNormal": "normal",
    "RandomNormalLike": "normal",
    "RandomUniform": "uniform",
    "RandomUniformLike": "uniform",
    "Bernoulli": "uniform",
    "Multinomial": "choice",
}


def stand_in_for_draws(graph: onnx.GraphProto) -> dict[str, str]:
    """Replaces each random op by a fixed one of the same shape. Returns the kind of each tensor that was drawn."""
    draws: dict[str, str] = {}
    nodes = []
    for node in graph.node:
        for body in subgraphs(node):
            draws |= stand_in_for_draws(body)
        if node.op_type in _KINDS:
            draws[node.output[0]] = _KINDS[node.op_type]
        nodes += _stand_in(node) if node.op_type in _KINDS else [node]
    _replace_nodes(graph, nodes)
    return draws


def fix_noise(probe: Probe, name: str) -> None:
    """Treats an input of standard normal noise as a draw."""
    probe.examples[name] = np.full_like(probe.examples[name], DRAWN)
    probe.draws[name] = "normal"
    probe.changed()


def take_fixed_branches(probe: Probe) -> None:
    """Replaces each `If` whose condition is constant by the branch that it takes."""
    graph = probe.model.graph
    while fixed := [n for n in graph.node if n.op_type == "If" and not probe.origins(n.input[0])]:
        node = fixed[0]
        branch = attribute(node, "then_branch" if probe.values[node.input[0]].all() else "else_branch")
        results = [
            helper.make_node("Identity", [inner.name], [outer])
            for inner, outer in zip(branch.output, node.output, strict=True)
        ]
        graph.initializer.extend(branch.initializer)
        position = list(graph.node).index(node)
        _replace_nodes(graph, [*graph.node[:position], *branch.node, *results, *graph.node[position + 1 :]])
        probe.changed()


def hidden_draws(probe: Probe, tensors: list[str]) -> list[str]:
    """Returns the random draws that these tensors depend on, including those inside loops and branches."""
    nodes = probe.upstream(tensors)
    inner = {name for node in nodes for reader in readers(node) for name in reader.output}
    modes = [name for node in nodes if node.op_type == "Dropout" for name in node.input[2:] if name]
    dropout = ["Dropout"] if any(probe.values[name].any() for name in modes) else []
    return [*sorted((inner | probe.origins(*tensors)) & probe.draws.keys()), *dropout]


def _stand_in(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    result, like = node.output[0], node.input[:1]
    between = f"{result}#stand-in"
    if node.op_type == "Multinomial":
        return [
            helper.make_node("ArgMax", like, [between], axis=1),
            helper.make_node("Cast", [between], [result], to=attribute(node, "dtype", onnx.TensorProto.INT32)),
        ]
    low, high = attribute(node, "low", 0.0), attribute(node, "high", 1.0)
    value = attribute(node, "mean", low) + attribute(node, "scale", high - low) * DRAWN
    dtype = helper.tensor_dtype_to_np_dtype(attribute(node, "dtype", onnx.TensorProto.FLOAT))
    if not like:
        drawn = numpy_helper.from_array(np.full(attribute(node, "shape"), value, dtype))
        return [helper.make_node("Constant", [], [result], value=drawn)]
    return [
        helper.make_node("Shape", like, [between]),
        helper.make_node(
            "ConstantOfShape", [between], [result], value=numpy_helper.from_array(np.full(1, value, dtype))
        ),
    ]


def _replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)
