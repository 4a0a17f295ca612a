"""Turns a builder's nodes into an ONNX model, and a model into a policy file's bytes."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rlserve_exporters.description import after_sampling
from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.onnx_graph.builder import VIEW_OPS, GraphBuilder
from rlserve_exporters.onnx_graph.large_weights import Weights, as_inputs, serialized
from rlserve_exporters.sampling.onnx.sampler import add_sampler
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.manifest import Manifest, TensorType
from rlserve_runtime.format.onnx_proto import IR_VERSION, drop_dead_nodes, readers
from rlserve_runtime.format.policy_file import MANIFEST_KEY, PRODUCER
from rlserve_runtime.format.shortcuts import SHORTCUTS_KEY, encode_shortcuts
from rlserve_runtime.format.versions import version_values

OPSET = 18


def policy_model(
    graph: GraphBuilder,
    network: Mapping[str, str],
    blueprint: Blueprint,
    more_inputs: Sequence[onnx.ValueInfoProto] = (),
    more_outputs: Mapping[str, TensorType] | None = None,
) -> onnx.ModelProto:
    """Attaches the sampler to a network that is already in `graph`. The weights in `graph.large` become inputs.

    Args:
        network: The tensor for each of the network's outputs.
        more_inputs, more_outputs: Additional tensors for the trainer, which passes in weights and reads the draws.
    """
    manifest = blueprint.manifest()
    sampled = add_sampler(graph, blueprint.heads, network)
    tensors = {**network, **after_sampling.finish(graph, blueprint, {name: name for name in manifest.inputs}, sampled)}
    types = manifest.outputs | blueprint.all_extras | dict(more_outputs or {})
    _publish(graph, {name: tensors[name] for name in types})
    needed = drop_dead_nodes(graph.nodes, set(types))
    graph.large = {name: each for name, each in graph.large.items() if name in needed}
    # The versions stand apart from the network, so that no optimiser can merge them with its constants.
    versions = version_values(manifest.trainer_version)
    model = helper.make_model(
        helper.make_graph(
            graph.nodes,
            "policy",
            [*(_batched(name, kind) for name, kind in manifest.inputs.items()), *more_inputs, *as_inputs(graph.large)],
            [_batched(name, kind) for name, kind in types.items()]
            + [helper.make_tensor_value_info(name, onnx.TensorProto.INT32, []) for name in versions],
            [tensor for tensor in graph.initializers if tensor.name in needed]
            + [numpy_helper.from_array(np.array(value, np.int32), name) for name, value in versions.items()],
        ),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
    )
    shortcuts = [shortcut for shortcut in graph.shortcuts if shortcut.tensor in needed]
    model.metadata_props.add(key=SHORTCUTS_KEY, value=encode_shortcuts(shortcuts))
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise InvalidModelError(
            f"The model did not convert to valid ONNX: {error} Write that op another way, or export a SavedModel."
        ) from error
    return model


def seal(model: onnx.ModelProto, manifest: Manifest, weights: Weights | None = None) -> bytes:
    """Returns the file's bytes: the model with any weights that were set aside, its manifest last, and the checksum."""
    entry, sha256 = model.metadata_props.add(key=MANIFEST_KEY, value=manifest.to_json()), hashlib.sha256()
    for part in serialized(model, weights or {}):
        sha256.update(part)
    entry.value = dataclasses.replace(manifest, sha256=sha256.hexdigest()).to_json()
    return b"".join(serialized(model, weights or {}))


def _publish(graph: GraphBuilder, outputs: Mapping[str, str]) -> None:
    """Gives each output tensor its public name, adding a computing op where it has none of its own."""
    # A view op only relabels a buffer, so a captured GPU graph returns stale data for an output written by one.
    own = {name for node in graph.nodes if node.op_type not in VIEW_OPS for name in node.output}
    own -= {shortcut.tensor for shortcut in graph.shortcuts}  # Pruning would take the output's node away.
    names: dict[str, str] = {}
    for name, tensor in outputs.items():
        names[tensor if tensor in own and tensor not in names else graph("Max", tensor, tensor)] = name
    for node in graph.nodes:
        node.output[:] = [names.get(name, name) for name in node.output]
        for reader in readers(node):
            reader.input[:] = [names.get(name, name) for name in reader.input]
    graph.shortcuts = [dataclasses.replace(each, use=names.get(each.use, each.use)) for each in graph.shortcuts]


def _batched(name: str, kind: TensorType) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(kind.dtype))
    return helper.make_tensor_value_info(name, element, ["batch", *kind.shape])
