"""Traces a network's step into a graph, checks that it is a pure function, and names it."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import tensorflow as tf

from rlserve_exporters.blueprint import Blueprint
from rlserve_exporters.tf_graph.distributions import Tensor
from rlserve_exporters.tf_graph.sampler import sample
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.manifest import TensorType

NetworkStep = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
"""One batched step of a network, with the names that `Blueprint` describes."""

Traced: TypeAlias = Any
"""A `tf.function` with an input signature. It takes one dict of tensors, and returns another."""

_RANDOM_OPS = ("Random", "StatelessRandom", "Multinomial", "StatelessMultinomial", "TruncatedNormal", "Rng")
_WRITING_OPS = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")


def batched_specs(types: Mapping[str, TensorType]) -> dict[str, Any]:
    return {name: tf.TensorSpec([None, *kind.shape], kind.dtype, name) for name, kind in types.items()}


def trace(step: NetworkStep, specs: Mapping[str, Any]) -> Traced:
    return tf.function(lambda inputs: step(inputs), input_signature=[dict(specs)], autograph=False)


def trace_policy(step: NetworkStep, blueprint: Blueprint) -> Traced:
    """The network and the sampler: a policy file's inputs and outputs, but for the versions."""
    manifest = blueprint.manifest()

    def policy(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        network = step({name: inputs[name] for name in blueprint.network_inputs})
        tensors = network | sample(blueprint.heads, network, inputs)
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
    # Only what a node computes counts. Names carry counters that differ from one trace to the next.
    ops = (
        node.op.encode() + (node.attr["value"].SerializeToString() if node.op == "Const" else b"")
        for node in _nodes(network)
    )
    constants = [tensor for tensor in function.captured_inputs if tensor.dtype != tf.resource]
    weights = (tf.io.serialize_tensor(each).numpy() for each in (*variables_of(network), *constants))
    description = blueprint.manifest().to_json() + repr(blueprint.heads)
    digest = hashlib.sha256(description.encode())
    for part in (*sorted(ops), *weights):
        digest.update(part)
    return digest.hexdigest()[:16]


def variables_of(network: Traced) -> list[Tensor]:
    """In the order in which they are first used. TensorFlow's own list follows their addresses."""
    function = network.get_concrete_function()
    order = {id(handle): position for position, handle in enumerate(function.captured_inputs)}
    return sorted(function.variables, key=lambda variable: order.get(id(variable.handle), len(order)))


def _nodes(network: Traced) -> Iterator[Any]:
    graph = network.get_concrete_function().graph.as_graph_def()
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def
