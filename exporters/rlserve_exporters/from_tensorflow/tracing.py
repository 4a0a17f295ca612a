"""Traces a network's step into a graph, checks that it is a pure function, and computes the policy's id."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from rlserve_exporters.description import after_sampling
from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.from_tensorflow.tf_ops import TENSORFLOW
from rlserve_exporters.sampling.tensorflow.distributions import Tensor
from rlserve_exporters.sampling.tensorflow.sampler import sample
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.manifest import TensorType
from rlserve_runtime.support.arrays import Array

NetworkStep = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
"""One batched step of a network, with the names that `Blueprint` describes."""

Traced: TypeAlias = Any
"""A `tf.function` with an input signature. It takes one dict of tensors, and returns another."""

MODEL_SCOPE = "model"
"""The name scope around a user's own ops, which separates them from rlserve's processing."""

_RANDOM_OPS = ("Random", "StatelessRandom", "Multinomial", "StatelessMultinomial", "TruncatedNormal", "Rng")
_WRITING_OPS = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")


def batched_specs(types: Mapping[str, TensorType]) -> dict[str, Any]:
    return {name: tf.TensorSpec([None, *kind.shape], kind.dtype, name) for name, kind in types.items()}


def trace(step: NetworkStep, specs: Mapping[str, Any]) -> Traced:
    return tf.function(lambda inputs: step(inputs), input_signature=[dict(specs)], autograph=False)


def trace_policy(step: NetworkStep, blueprint: Blueprint) -> Traced:
    """Traces the network with the sampler. It has a policy file's inputs and outputs, except the version outputs."""
    manifest = blueprint.manifest()

    def policy(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        network = step({name: inputs[name] for name in blueprint.network_inputs})
        tensors = network | after_sampling.finish(
            TENSORFLOW, blueprint, inputs, sample(blueprint.heads, network, inputs)
        )
        types = manifest.outputs | blueprint.all_extras
        return {name: tf.ensure_shape(tensors[name], [None, *kind.shape]) for name, kind in types.items()}

    return trace(policy, batched_specs(manifest.inputs))


def require_pure(network: Traced) -> None:
    ops = sorted({node.op for node in _nodes(network)})
    if random := [op for op in ops if op.startswith(_RANDOM_OPS)]:
        raise InvalidModelError(
            f"The model draws random numbers ({', '.join(random)}), so its decisions could not be replayed. "
            "Turn dropout off, and return the distribution's parameters: rlserve adds the sampler."
        )
    if writing := [op for op in ops if op.startswith(_WRITING_OPS)]:
        raise InvalidModelError(
            f"The model changes its own variables as it runs ({', '.join(writing)}). "
            "Pass that state in and out, and list it under [[state]] in the spec."
        )


def policy_id(network: Traced, blueprint: Blueprint) -> str:
    """A digest of the ops, weights and description, which is the same for both file formats."""
    function = network.get_concrete_function()
    graph = function.graph.as_graph_def()
    library = {each.signature.name: each for each in graph.library.function}
    outputs = [*sorted(function.structured_outputs), *(tensor.name for tensor in function.outputs)]
    structure = _structure(graph.node, [], outputs, library)
    constants = [tensor for tensor in function.captured_inputs if tensor.dtype != tf.resource]
    weights = (tf.io.serialize_tensor(each).numpy() for each in (*variables_of(network), *constants))
    description = blueprint.manifest().to_json() + repr(blueprint.heads)
    digest = hashlib.sha256(description.encode())
    for part in (structure, *weights):
        digest.update(part)
    return digest.hexdigest()[:16]


def weights_of(network: Traced) -> list[Array]:
    """Returns the network's float variables, and the constants of a user's model, whose weights may be in numpy."""
    function = network.get_concrete_function()
    graph = function.graph.as_graph_def()
    nodes = [node for node in graph.node if node.name.startswith(f"{MODEL_SCOPE}/")]
    nodes += [node for each in graph.library.function for node in each.node_def]
    constants = [tf.make_ndarray(node.attr["value"].tensor) for node in nodes if node.op == "Const"]
    captured = [tensor for tensor in function.captured_inputs if tensor.dtype != tf.resource]
    arrays = [np.asarray(each) for each in (*function.variables, *captured)]
    return [each for each in (*arrays, *(x for x in constants if x.size > 1)) if each.dtype.kind == "f"]


def variables_of(network: Traced) -> list[Tensor]:
    """Returns the variables in order of first use. TensorFlow's own list is ordered by memory address."""
    function = network.get_concrete_function()
    order = {id(handle): position for position, handle in enumerate(function.captured_inputs)}
    return sorted(function.variables, key=lambda variable: order.get(id(variable.handle), len(order)))


def _structure(nodes: Sequence[Any], arguments: list[str], outputs: list[str], library: Mapping[str, Any]) -> bytes:
    """Hashes ops, attributes and edges. Node names contain counters that vary, so positions are hashed instead."""
    positions = {name: str(i) for i, name in enumerate([*arguments, *(node.name for node in nodes)])}

    def edge(reference: str) -> bytes:
        name, _, port = reference.partition(":")
        return f"{positions.get(name, name)}:{port},".encode()

    def body(name: str) -> bytes:
        function = library[name]
        results = [function.ret[each.name] for each in function.signature.output_arg]
        return _structure(function.node_def, [each.name for each in function.signature.input_arg], results, library)

    digest = hashlib.sha256(b"".join(map(edge, outputs)))
    for node in nodes:
        digest.update(b"".join([node.op.encode(), *(edge(each) for each in node.input if not each.startswith("^"))]))
        for key, value in sorted(node.attr.items()):
            if functions := [each.name for each in (value.func, *value.list.func) if each.name]:
                digest.update(b"".join(map(body, functions)))
            elif not key.startswith("_") and key != "config_proto":  # Those say how to run it, not what it is.
                digest.update(key.encode() + value.SerializeToString(deterministic=True))
    return digest.digest()


def _nodes(network: Traced) -> Iterator[Any]:
    graph = network.get_concrete_function().graph.as_graph_def()
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def
