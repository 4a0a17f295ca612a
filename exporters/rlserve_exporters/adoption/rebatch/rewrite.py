"""Gives a graph a free batch axis.

The graph is known to be correct for one row, with the shapes that the probe saw. Each op is rewritten with
a new first axis that it never mixes, so the rows are independent whatever the original did with them.
A graph with an op that has no such rule runs row by row in a `Scan`.
"""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.rebatch.rules import RULES
from rlserve_exporters.adoption.rebatch.tensors import BatchedTensors, NoRule
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_exporters.onnx_graph.canonical import import_graph

Shaped = Mapping[str, tuple[str, tuple[int, ...]]]


def add_batched(graph: GraphBuilder, network: Probe, inputs: Shaped) -> tuple[dict[str, str], list[str]]:
    """Adds the network to `graph`.

    Args:
        inputs: For each input of the original: a float32 tensor of `graph`, and its shape after the batch axis.

    Returns:
        A float32 tensor `[B, *row_shape]` for each output, and the ops that made a loop over rows necessary.
    """
    one_row, ends = _for_one_row(network)
    rows, unruly = BatchedTensors(graph, one_row, inputs), set()
    for node in one_row.upstream(ends.values()):
        try:
            if one_row.is_view(node):
                rows.relabel(node)
            elif node.op_type in RULES:
                RULES[node.op_type](rows, node)
            else:
                raise NoRule
        except NoRule:
            unruly.add(node.op_type)
            rows.pass_over(node)
    if unruly:  # What was added above goes unused, and is dropped with the other dead nodes.
        rows = BatchedTensors(graph, one_row, inputs)
        _scan(rows, list(ends.values()))
    return {name: rows.as_float(end, network.row_shape(name)) for name, end in ends.items()}, sorted(unruly)


def _for_one_row(network: Probe) -> tuple[Probe, dict[str, str]]:
    """Returns a one-row graph and its tensor for each output. A graph that needs several rows gets copies of one."""
    if network.rows == 1:
        return network, {name: name for name in network.outputs}
    model, examples = onnx.ModelProto(), {}
    model.CopyFrom(network.model)
    nodes = []
    for value in model.graph.input:
        example = network.examples[value.name]
        axis, full = network.batch_axis(example.shape), value.name
        value.name += "#row"
        examples[value.name] = example if axis is None else example.take([0], axis)
        shape = onnx.numpy_helper.from_array(np.array(example.shape, np.int64), f"{full}#shape")
        model.graph.initializer.append(shape)
        nodes.append(helper.make_node("Expand", [value.name, shape.name], [full]))
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    one_row, ends = Probe(model, examples, weights=network.weights), {}
    for name in network.outputs:
        axis = network.batch_axis(network.values[name].shape)
        ends[name] = name if axis is None else one_row.add(f"{name}#row", "Gather", name, [0], axis=axis)
    return one_row, ends


def _scan(rows: BatchedTensors, outputs: list[str]) -> None:
    probe, graph = rows.probe, rows.graph

    def element(name: str) -> int:
        return helper.np_dtype_to_tensor_dtype(probe.values[name].dtype)

    def described(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, element(name), probe.values[name].shape)

    varying = [name for name in outputs if probe.origins(name)]
    source = probe.model.graph
    ends = [*map(described, probe.inputs)], [*map(described, varying)]
    large = [onnx.numpy_helper.from_array(each, name) for name, each in probe.weights.items()]
    body = helper.make_graph(source.node, "row", *ends, [*source.initializer, *large])
    scanned = {f"in{i}": graph("Cast", rows.whole(name), to=element(name)) for i, name in enumerate(probe.inputs)}
    results = [f"out{i}" for i in range(len(varying))]
    loop = helper.make_node("Scan", list(scanned), results, body=body, num_scan_inputs=len(scanned))
    wrapper = helper.make_graph([loop], "rows", [], [onnx.ValueInfoProto(name=name) for name in results])
    for name, tensor in zip(varying, import_graph(graph, wrapper, scanned).values(), strict=True):
        rows.put(name, graph.to_float(tensor), probe.values[name].shape, np.dtype(np.float32))
