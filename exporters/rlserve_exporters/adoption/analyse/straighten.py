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
    "Multinomial": "choice",
}


def stand_in_for_draws(graph: onnx.GraphProto) -> dict[str, str]:
    """Replaces each random op by a fixed one of the same shape. Returns the kind of each tensor that was drawn."""
    draws: dict[str, str] = {}
    nodes = []
    for node in graph.node:
        for body in subgraphs(node):
            draws |= stand_in_for_draws(body)
        for part in _in_standard_form(node):
            if part.op_type in _KINDS:
                draws[part.output[0]] = _KINDS[part.op_type]
            nodes += _stand_in(part) if part.op_type in _KINDS else [part]
    _replace_nodes(graph, nodes)
    return draws


def fix_noise(probe: Probe, name: str) -> None:
    """Treats an input of standard normal noise as a draw."""
    probe.examples[name] = np.full_like(probe.examples[name], DRAWN)
    probe.draws[name] = "normal"
    probe.changed()


def feed_normal_draws(probe: Probe, tensors: list[str]) -> list[str]:
    """Makes an input of each normal draw that these tensors depend on, outside loops. Returns the inputs' names."""
    graph, read = probe.model.graph, probe.origins(*tensors)
    names = [name for name, kind in probe.draws.items() if kind == "normal" and name in read]
    inner = {name: probe.values[name] for name in names if name not in probe.examples}
    _replace_nodes(graph, [node for node in graph.node if inner.keys().isdisjoint(node.output)])
    for name, value in inner.items():
        graph.input.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        )
    probe.examples |= inner
    probe.lifted |= inner.keys()
    probe.draws = {name: kind for name, kind in probe.draws.items() if name not in names}
    probe.changed()
    return names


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


def _in_standard_form(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Writes a normal draw as a scaled standard one, and a Bernoulli draw as a comparison with a uniform one."""
    make, result, (mean, scale) = (
        helper.make_node,
        node.output[0],
        (attribute(node, "mean", 0), attribute(node, "scale", 1)),
    )
    drawn, step = f"{result}#draw", f"{result}#step"
    if node.op_type == "Bernoulli":  # It came with opset 15, as CastLike did.
        dtype = attribute(node, "dtype")
        cast = make("Cast", [step], [result], to=dtype) if dtype else make("CastLike", [step, *node.input], [result])
        return [make("RandomUniformLike", node.input, [drawn]), make("Less", [drawn, *node.input], [step]), cast]
    if _KINDS.get(node.op_type) != "normal" or (mean, scale) == (0, 1):
        return [node]
    standard = make(node.op_type, node.input, [drawn])
    standard.attribute.extend(each for each in node.attribute if each.name not in ("mean", "scale"))
    dtype = helper.tensor_dtype_to_np_dtype(attribute(node, "dtype", onnx.TensorProto.FLOAT))
    numbers = {f"{result}#scale": scale, f"{result}#mean": mean}
    constants = [
        make("Constant", [], [k], value=numpy_helper.from_array(np.array(x, dtype))) for k, x in numbers.items()
    ]
    times, plus = numbers
    return [standard, *constants, make("Mul", [drawn, times], [step]), make("Add", [step, plus], [result])]


def _stand_in(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    result, like = node.output[0], node.input[:1]
    between = f"{result}#stand-in"
    if node.op_type == "Multinomial":
        return [
            helper.make_node("ArgMax", like, [between], axis=1),
            helper.make_node("Cast", [between], [result], to=attribute(node, "dtype", onnx.TensorProto.INT32)),
        ]
    low, high = attribute(node, "low", 0.0), attribute(node, "high", 1.0)
    value = low + (high - low) * DRAWN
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
