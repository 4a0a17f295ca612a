"""Converts a traced network with tf2onnx, and works around the converter's known problems."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx

from rlserve_exporters.from_tensorflow.tf2onnx_ops import HANDLERS
from rlserve_exporters.from_tensorflow.tracing import Traced
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_exporters.onnx_graph.canonical import import_graph
from rlserve_exporters.onnx_graph.write import OPSET
from rlserve_runtime.errors import InvalidModelError


def convert(network: Traced) -> tuple[GraphBuilder, dict[str, str]]:
    """Returns the network as ONNX nodes that read its inputs by name, and the tensor for each output."""
    with _converting("Simplify that op, or export a SavedModel.") as options:
        model, _ = tf2onnx.convert.from_function(network, network.input_signature, **options)
    graph = GraphBuilder()
    inputs = {name: name for name in network.input_signature[0]}
    # A tensor made outside the function comes out as one more input, rather than as the constant it is.
    for outside, inside in network.get_concrete_function().graph.captures:
        if outside.dtype != tf.resource:
            inputs[inside.name] = graph.new_name()
            graph.initializers.append(onnx.numpy_helper.from_array(np.asarray(outside), inputs[inside.name]))
    return graph, import_graph(graph, model.graph, inputs)


def convert_session(session: Any, inputs: list[str], outputs: list[str]) -> onnx.ModelProto:
    """Converts the part of a session's graph between `inputs` and `outputs`, with its variables as constants."""
    tensors = map(session.graph.get_tensor_by_name, inputs)
    signature = [tf.TensorSpec(each.shape, each.dtype, f"input_{i}") for i, each in enumerate(tensors)]
    with _converting("Save the policy without that op.") as options:
        frozen = tf2onnx.tf_loader.freeze_session(session, inputs, outputs)

        # Given the bare graph, tf2onnx does not always look inside its function calls.
        @tf.function(input_signature=signature, autograph=False)  # type: ignore[untyped-decorator]
        def step(*values: Any) -> Any:
            return tf.import_graph_def(frozen, dict(zip(inputs, values, strict=True)), outputs, name="")

        model: onnx.ModelProto = tf2onnx.convert.from_function(step, signature, **options)[0]
    return model


def convert_tflite(path: Path) -> onnx.ModelProto:
    with _converting("Export the model that it was made from.") as options:
        model: onnx.ModelProto = tf2onnx.convert.from_tflite(str(path), **options)[0]
    return model


@contextlib.contextmanager
def _converting(advice: str) -> Iterator[dict[str, Any]]:
    try:
        with quiet():
            yield {"opset": OPSET, "custom_op_handlers": {op: (each, []) for op, each in HANDLERS.items()}}
    except Exception as error:  # tf2onnx raises whatever its handlers happen to hit.
        raise InvalidModelError(f"tf2onnx could not convert the model: {error}. {advice}") from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences tf2onnx, which logs unconvertible ops and continues. `import_graph` reports those as an error."""
    loggers = [logging.getLogger("tf2onnx"), tf.get_logger()]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
