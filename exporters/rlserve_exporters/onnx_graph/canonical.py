"""Copies a converter's graph into a builder in canonical form.

Converters number their tensors and order their nodes differently on every run. Here both follow from the
graph's structure alone, which is what makes one checkpoint export to the same bytes every time.
"""

from collections.abc import Callable, Mapping

import onnx

from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.onnx_proto import readers, subgraphs

# tf2onnx passes these through unconverted, although ONNX can express them.
_REWRITES: dict[str, Callable[[GraphBuilder, str], str]] = {
    "Identity": lambda graph, x: x,
    "Erfc": lambda graph, x: graph("Sub", 1.0, graph("Erf", x)),
    "Expm1": lambda graph, x: graph("Sub", graph("Exp", x), 1.0),
    "Log1p": lambda graph, x: graph("Log", graph("Add", x, 1.0)),
}


def import_graph(graph: GraphBuilder, source: onnx.GraphProto, inputs: Mapping[str, str]) -> dict[str, str]:
    """Adds the nodes that `source`'s outputs need, and returns the output tensors by name. It modifies `source`.

    Args:
        inputs: The builder's tensor for each of `source`'s inputs.
    """
    _sort(source)
    _refuse_unknown_ops(source)
    names = {"": "", **inputs}
    for initializer in source.initializer:
        names[initializer.name] = initializer.name = graph.new_name()  # Left to right: keyed by the old name.
        graph.initializers.append(initializer)
    for node in source.node:
        if node.op_type in _REWRITES:
            names[node.output[0]] = _REWRITES[node.op_type](graph, names[node.input[0]])
        else:
            _rename(graph, node, names)
            graph.nodes.append(node)
    return {output.name: names[output.name] for output in source.output}


def _sort(graph: onnx.GraphProto) -> None:
    """Orders nodes and initializers depth first from the outputs, and drops those not reached."""
    for node in graph.node:
        for body in subgraphs(node):
            _sort(body)
    producers = {name: node for node in graph.node for name in node.output if name}
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    ordered = onnx.GraphProto()
    seen: set[str] = set()
    stack: list[str | onnx.NodeProto] = [output.name for output in reversed(graph.output)]
    while stack:
        item = stack.pop()
        if not isinstance(item, str):
            ordered.node.append(item)
        elif item in initializers and item not in seen:
            seen.add(item)
            ordered.initializer.append(initializers[item])
        elif item in producers and item not in seen:
            node = producers[item]
            seen.update(node.output)
            stack += [node, *reversed([name for reader in readers(node) for name in reader.input])]
    del graph.node[:], graph.initializer[:]
    graph.MergeFrom(ordered)


def _rename(graph: GraphBuilder, node: onnx.NodeProto, names: dict[str, str]) -> None:
    node.input[:] = [names[name] for name in node.input]
    for body in subgraphs(node):
        _rename_body(graph, body, dict(names))
    names.update({name: graph.new_name() for name in node.output if name})
    node.output[:] = [names[name] for name in node.output]
    node.attribute.sort(key=lambda attribute: attribute.name)
    for attribute in node.attribute:
        if attribute.HasField("t"):
            attribute.t.ClearField("name")
    # Converters sometimes write an empty domain and sometimes omit it.
    for field in ("name", "doc_string", "metadata_props", "domain"):
        node.ClearField(field)


def _rename_body(graph: GraphBuilder, body: onnx.GraphProto, names: dict[str, str]) -> None:
    """Renames a subgraph's tensors. It keeps an Identity only where an output needs its own node in the subgraph."""
    given: list[onnx.ValueInfoProto | onnx.TensorProto] = [*body.input, *body.initializer]
    for each in given:
        names[each.name] = each.name = graph.new_name()
    kept = []
    for node in body.node:
        if node.op_type == "Identity":
            names[node.output[0]] = names[node.input[0]]
        else:
            _rename(graph, node, names)
            kept.append(node)
    unclaimed = {name for node in kept for name in node.output}
    for output in body.output:
        tensor = names[output.name]
        if tensor in unclaimed:
            unclaimed.remove(tensor)
            output.name = tensor
        else:
            output.name = graph.new_name()
            kept.append(onnx.helper.make_node("Identity", [tensor], [output.name]))
    del body.node[:]
    body.node.extend(kept)
    for value in (*body.input, *body.output):
        for dimension in value.type.tensor_type.shape.dim:
            dimension.ClearField("dim_param")
    body.name = "body"
    body.ClearField("doc_string")
    body.ClearField("value_info")


def _refuse_unknown_ops(source: onnx.GraphProto) -> None:
    nodes = [reader for node in source.node if node.op_type not in _REWRITES for reader in readers(node)]
    if unknown := sorted({node.op_type for node in nodes if node.domain or not onnx.defs.has(node.op_type)}):
        raise InvalidModelError(
            f"The model uses ops that standard ONNX lacks: {', '.join(unknown)}. "
            "Write them with other ops, or export a SavedModel."
        )
