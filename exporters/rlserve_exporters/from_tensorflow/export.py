"""Turns a TensorFlow network and its blueprint into a verified policy file."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from rlserve_exporters import atomic
from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.destination import Format
from rlserve_exporters.from_tensorflow import tracing
from rlserve_exporters.from_tensorflow.saved_model import write_saved_model
from rlserve_exporters.verification import trajectory
from rlserve_exporters.verification.verify import verify_export
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format import reference
from rlserve_runtime.support.arrays import Array


def export_network(step: tracing.NetworkStep, blueprint: Blueprint, out: Path, format: Format) -> None:
    """Writes `out` only if the file acts as the TensorFlow policy does."""
    network = tracing.trace(step, tracing.batched_specs(blueprint.network_inputs))
    tracing.require_pure(network)
    blueprint = blueprint.with_weights(tracing.weights_of(network))
    policy = tracing.trace_policy(step, blueprint)

    def source(inputs: Mapping[str, Array]) -> dict[str, Array]:
        try:
            with tf.device("/CPU:0"):  # A GPU would round to TF32, and differently from run to run.
                return {name: value.numpy() for name, value in policy(dict(inputs)).items()}
        except tf.errors.OpError as error:
            raise InvalidModelError(
                f"The model failed on a batch of made-up observations: {error.message.strip()} "
                "It must take any batch size, and any observation within the spec's bounds."
            ) from error

    manifest = blueprint.manifest(tracing.policy_id(network, blueprint))
    steps = trajectory.record_reference(source, blueprint)
    manifest = dataclasses.replace(manifest, reference=reference.encode(steps))
    with atomic.staging(out) as folder:
        staged = folder / "partial"
        if format == "onnx":
            from rlserve_exporters.from_tensorflow.to_onnx import convert
            from rlserve_exporters.onnx_graph.write import policy_model, seal

            staged.write_bytes(seal(policy_model(*convert(network), blueprint), manifest))
        else:
            write_saved_model(policy, manifest, staged)
        verify_export(staged, source, blueprint)
        atomic.commit(staged, out)
