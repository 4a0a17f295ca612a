"""Refuses an ONNX model that would exceed the limits or crash onnxruntime when opened. Nothing runs here."""

from typing import Any

from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.support import limits

# For each op, the position from which every input is required. onnxruntime checks for missing inputs in other ops, but
# dereferences a null pointer in these.
_VARIADIC = dict.fromkeys(("Min", "Max", "Sum", "Mean", "Concat", "Einsum", "SequenceConstruct", "Scan"), 0) | {
    "Loop": 2
}


def check_graph(model: Any, name: str) -> None:
    """Raises InvalidModelError for a malformed or oversized graph. It also accepts the `onnx` package's classes."""
    _check_nodes(model, name)
    _check_form(model, name)
    dense = sum(limits.size_of(each.dims) for each in onnx_proto.sparse_tensors(model))
    limits.TENSOR.check(dense, f"{name}, once its sparse tensors are made dense,", InvalidModelError)


def _check_form(model: Any, name: str) -> None:
    graphs = onnx_proto.graphs(model)
    values = [value for role in ("input", "output", "initializer") for value in getattr(model.graph, role)]
    texts = [value.name for value in values]
    for node in (node for graph in graphs for node in graph.node):
        texts += [node.op_type, node.domain, *node.input, *node.output, *(each.name for each in node.attribute)]
        if node.op_type in _VARIADIC and not all(node.input[_VARIADIC[node.op_type] :]):
            raise InvalidModelError(f"{name} is damaged: a {node.op_type} node lacks an input. Export it again.")
        if any(each.name == "num_outputs" and each.i != len(node.output) for each in node.attribute):
            raise InvalidModelError(f"{name} is damaged: a Split node miscounts its outputs. Export it again.")
    if not all(isinstance(text, str) for text in texts):  # Protobuf gives bytes for what is not UTF-8.
        raise InvalidModelError(f"{name} is damaged: a name in its graph is not UTF-8. Copy or export it again.")


def _check_nodes(model: Any, name: str) -> None:
    """Checks the node count and nesting depth.

    A call of a local function counts as the function's body, because thirty small functions can expand to a billion
    nodes.
    """
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}
    count = 0

    def visit(nodes: Any, depth: int) -> None:
        nonlocal count
        count += len(nodes)
        limits.NESTING.check(depth, name, InvalidModelError)
        if count > limits.NODES.most:
            raise InvalidModelError(limits.NODES.refusal(name))
        for node in nodes:
            for body in onnx_proto.subgraphs(node):
                visit(body.node, depth + 1)
            if bodies and (called := bodies.get((node.domain, node.op_type, node.overload))):
                visit(called, depth + 1)

    visit(model.graph.node, 1)
