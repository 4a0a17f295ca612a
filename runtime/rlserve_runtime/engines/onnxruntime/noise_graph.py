"""Splits a pruned graph in two, so that the part that reads only noise can run for many steps at once."""

from typing import Any

from rlserve_runtime.format import onnx_proto
from rlserve_runtime.format.shortcuts import drop_unused

_FLOAT_OPS = frozenset({"Add", "Sub", "Mul", "Div", "Log", "Sqrt", "Cos", "Clip", "Slice", "Reshape"})


def split_off_noise(model: Any) -> Any | None:
    """Moves the nodes that depend only on the noise into a separate model, whose outputs become inputs of `model`.

    That part, such as turning uniforms into normals, is most of a continuous sampler's nodes, and can run
    for many steps at once. Returns None, and changes nothing, if there is too little of it.
    """
    graph = model.graph
    outputs = {value.name for value in graph.output}
    constant, noisy = {"", *(tensor.name for tensor in graph.initializer)}, {"noise"}
    read_elsewhere: dict[str, None] = {}
    for node in graph.node:
        reads = [name for reader in onnx_proto.readers(node) for name in reader.input]
        if constant.issuperset(reads):
            constant.update(node.output)
        elif (
            node.op_type in _FLOAT_OPS
            and all(name in noisy or name in constant for name in reads)
            and outputs.isdisjoint(node.output)
        ):
            noisy.update(node.output)
        else:
            read_elsewhere |= dict.fromkeys(name for name in reads if name in noisy)
    if "noise" in read_elsewhere or len(noisy) < 3 * len(read_elsewhere) or not read_elsewhere:
        return None
    early = onnx_proto.Model()
    early.CopyFrom(model)
    del early.graph.output[:]
    for name in read_elsewhere:
        for values in (early.graph.output, graph.input):
            values.add(name=name).type.tensor_type.elem_type = onnx_proto.FLOAT
    for index in reversed(range(len(graph.node))):
        if not noisy.isdisjoint(graph.node[index].output):
            del graph.node[index]
    drop_unused(early.graph)
    drop_unused(graph)
    return early
