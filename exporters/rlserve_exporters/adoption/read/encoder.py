"""Joins an encoder and the network that takes its output into one graph."""

import dataclasses
import math

import onnx
import onnx.compose
import onnx.version_converter
from onnx import helper

from rlserve_exporters.adoption.original import Original
from rlserve_exporters.description import io_map
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format.columns import columns_of
from rlserve_runtime.format.onnx_proto import readers
from rlserve_runtime.format.processing import ENCODER
from rlserve_runtime.format.spec import Spec

_OLDEST_OPSET = 11  # Where Slice takes its bounds as inputs, and a negative axis.


def with_encoder(network: Original, encoder: Original, spec: Spec) -> Original:
    """Adds the input `encoder`. The encoder's output replaces the columns of the entry that is `from` it."""
    if len(encoder.model.graph.input) != 1 or len(encoder.model.graph.output) != 1:
        raise InputError(f"{encoder.name} must have one input and one output, to be an encoder.")
    version = max(_OLDEST_OPSET, *(each.model.opset_import[0].version for each in (network, encoder)))
    model, first = _at_opset(network, version), onnx.compose.add_prefix(_at_opset(encoder, version), "encoder/")
    graph, (given,), (latent,) = model.graph, first.graph.input, first.graph.output
    target, start, size = _place(spec, [*graph.input], given, latent, encoder.name)

    join, width = GraphBuilder(), _width(target)
    before, after = (
        [join("Slice", target.name, [a], [b], [-1])] * (a < b) for a, b in ((0, start), (start + size, width))
    )
    middle = join("Reshape", latent.name, [-1, size] if len(target.type.tensor_type.shape.dim) > 1 else [size])
    joined = join.concat([*before, middle, *after], axis=-1)
    for reader in (reader for node in graph.node for reader in readers(node)):
        reader.input[:] = [joined if name == target.name else name for name in reader.input]
    rest = onnx.GraphProto(node=graph.node).node
    del graph.node[:]
    graph.node.extend([helper.make_node("Identity", [ENCODER], [given.name]), *first.graph.node, *join.nodes, *rest])
    graph.initializer.extend([*first.graph.initializer, *join.initializers])
    graph.input.add(name=ENCODER, type=given.type)
    changes = (*network.changes, *encoder.changes, f"Joined {encoder.name} to the network.")
    return dataclasses.replace(network, model=model, files=network.files + encoder.files, changes=changes)


def _place(
    spec: Spec, inputs: list[onnx.ValueInfoProto], given: onnx.ValueInfoProto, latent: onnx.ValueInfoProto, name: str
) -> tuple[onnx.ValueInfoProto, int, int]:
    """Returns the network's input that takes the encoder's output, and the first column and the count."""
    declared = {value.name: (_width(value),) for value in inputs} | {ENCODER: (_width(given),)}
    plan = io_map.plan_inputs(spec, declared)
    term, *others = (each for each in plan.fed if each.spec.from_ == ENCODER)
    if others or term.earlier or term.source == ENCODER or term.spec.scale or term.spec.offset or term.spec.clip:
        raise InputError("Only one entry can be from = 'encoder'. It feeds the network, and takes no processing.")
    if _width(latent) not in (1, term.entry.size):
        raise InputError(f"{name} gives {_width(latent)} values, but {term.entry.name!r} has {term.entry.size}.")
    terms = [each for each in plan.fed if each.source == io_map.require_key("input", term.source, declared)]
    (start,) = (x.start for x in columns_of([each.entry for each in terms], plan.history) if x.entry is term.entry)
    return next(value for value in inputs if value.name == term.source), start, term.entry.size


def _width(value: onnx.ValueInfoProto) -> int:
    return math.prod(size.dim_value or 1 for size in value.type.tensor_type.shape.dim)


def _at_opset(original: Original, version: int) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(original.model, version)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InvalidModelError(f"{original.name} cannot be raised to opset {version}: {error}") from error
