"""Extracts the network from a graph, and converts it to the opset that policies use."""

import contextlib
from collections.abc import Sequence

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper, numpy_helper

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.onnx_graph import large_weights
from rlserve_exporters.onnx_graph.write import OPSET
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.onnx_proto import IR_VERSION, readers

_BOOL = onnx.TensorProto.BOOL


def opset_of(probe: Probe) -> int:
    return probe.model.opset_import[0].version


def extract(probe: Probe, tensors: Sequence[str]) -> Probe:
    """Returns the subgraph that computes `tensors`, with constants and shape arithmetic folded."""
    nodes = probe.upstream(tensors)
    read = dict.fromkeys([*(name for node in nodes for reader in readers(node) for name in reader.input), *tensors])
    constants = [name for name in read if name in probe.values and not probe.origins(name)]
    inputs = [name for name in probe.inputs if name in read]

    def described(name: str) -> onnx.ValueInfoProto:
        value = probe.values[name]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)

    large = {
        name: probe.values[name]
        for name in constants
        if probe.weights and probe.values[name].size >= large_weights.LARGE_TENSOR
    }
    weights = [numpy_helper.from_array(probe.values[name], name) for name in constants if name not in large]
    graph = helper.make_graph(
        nodes, "network", [*map(described, [*inputs, *large])], [*map(described, tensors)], weights
    )
    model = helper.make_model(graph, opset_imports=probe.model.opset_import, ir_version=IR_VERSION)
    if opset_of(probe) != OPSET:
        model = _raised(model) if opset_of(probe) < OPSET else _lowered(model)
    large_weights.drop_inputs(model.graph, large)
    return Probe(model, {name: probe.examples[name] for name in inputs}, probe.rows, probe.batched, large)


def _raised(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InvalidModelError(
            f"The graph cannot be raised from opset {model.opset_import[0].version} to {OPSET}: {error} "
            f"Export it again at opset {OPSET}."
        ) from error


def _lowered(model: onnx.ModelProto) -> onnx.ModelProto:
    """Converts down to `OPSET`. Later opsets mostly add types, and ops that ONNX defines in terms of older ones."""
    version = model.opset_import[0].version
    if newer := _ops_too_new(model):
        with contextlib.suppress(RuntimeError, TypeError):  # Any op that remains is reported below.
            typed = onnx.shape_inference.infer_shapes(model)
            model = onnx.inliner.inline_selected_functions(typed, [("", op) for op in newer], False, True)
    if newer := _ops_too_new(model):
        raise InvalidModelError(
            f"The graph uses ops of opset {version} that opset {OPSET} lacks: {', '.join(newer)}. "
            f"Export it again at opset {OPSET}."
        )
    for node in (reader for each in model.graph.node for reader in readers(each)):
        known = onnx.defs.get_schema(node.op_type, OPSET).attributes
        # Verification fails if a dropped attribute mattered.
        kept = [each for each in node.attribute if each.name in known]
        del node.attribute[:]
        node.attribute.extend(kept)
    _reduce_bools_as_floats(model)
    model.opset_import[0].version = OPSET
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        raise InvalidModelError(
            f"The graph does what opset {version} allows and opset {OPSET} does not: {error} "
            f"Export it again at opset {OPSET}."
        ) from error
    return model


def _reduce_bools_as_floats(model: onnx.ModelProto) -> None:
    """Casts bool ReduceMax and ReduceMin (`any` and `all`) to float, since they accept bool only from opset 20."""
    typed = onnx.shape_inference.infer_shapes(model).graph
    bools = {each.name for each in (*typed.value_info, *typed.output) if each.type.tensor_type.elem_type == _BOOL}
    nodes = []
    for node in model.graph.node:
        if node.op_type in ("ReduceMax", "ReduceMin") and node.output[0] in bools:
            source, result = node.input[0], node.output[0]
            node.input[0], node.output[0] = f"{result}/floats", f"{result}/reduced"
            nodes += [
                helper.make_node("Cast", [source], node.input[:1], to=onnx.TensorProto.FLOAT),
                node,
                helper.make_node("Cast", node.output, [result], to=_BOOL),
            ]
        else:
            nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def _ops_too_new(model: onnx.ModelProto) -> list[str]:
    ops = {reader.op_type for node in model.graph.node for reader in readers(node)}
    return sorted(op for op in ops if not onnx.defs.has(op, OPSET))
