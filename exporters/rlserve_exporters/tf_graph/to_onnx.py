"""Converts a traced network with tf2onnx, and steers round the converter's traps."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx

from rlserve_exporters.onnx_graph.assembly import OPSET
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_exporters.onnx_graph.importing import import_graph
from rlserve_exporters.tf_graph.tracing import Traced
from rlserve_runtime.errors import InvalidModelError


def convert(network: Traced) -> tuple[GraphBuilder, dict[str, str]]:
    """The network as ONNX nodes that read its inputs by name, and the tensor for each output."""
    handlers: dict[str, Any] = {"SelectV2": (_keep_where, []), "Log": (_keep_log, [])}
    try:
        with _quiet():
            model, _ = tf2onnx.convert.from_function(
                network, network.input_signature, opset=OPSET, custom_op_handlers=handlers
            )
    except Exception as error:  # tf2onnx raises whatever its handlers happen to hit.
        raise InvalidModelError(
            f"tf2onnx could not convert the model: {error}. Simplify that op, or export a SavedModel."
        ) from error
    graph = GraphBuilder()
    inputs = {name: name for name in network.input_signature[0]}
    # A tensor made outside the function comes out as one more input, rather than as the constant it is.
    for outside, inside in network.get_concrete_function().graph.captures:
        if outside.dtype != tf.resource:
            inputs[inside.name] = graph.new_name()
            graph.initializers.append(onnx.numpy_helper.from_array(np.asarray(outside), inputs[inside.name]))
    return graph, import_graph(graph, model.graph, inputs)


def _keep_where(context: Any, node: Any, name: str, arguments: Any) -> Any:
    """tf2onnx would multiply and add, which lets NaN in the branch not taken leak into the result."""
    node.type, node.domain = "Where", ""
    if context.get_dtype(node.input[1]) == onnx.TensorProto.BOOL:  # onnxruntime has no Where on bools.
        for index in (1, 2):
            context.insert_new_node_on_input(
                node, "Cast", node.input[index], input_index=index, to=onnx.TensorProto.INT32
            )
        context.insert_new_node_on_output("Cast", node.output[0], f"{name}_bool", to=onnx.TensorProto.BOOL)
        context.set_dtype(node.output[0], onnx.TensorProto.INT32)
    return node


def _keep_log(context: Any, node: Any, name: str, arguments: Any) -> Any:
    """tf2onnx would compute a float64 logarithm in float32."""
    node.domain = ""
    return node


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """tf2onnx logs what it cannot convert and goes on. `import_graph` reports that as an error."""
    loggers = [logging.getLogger("tf2onnx"), tf.get_logger()]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
