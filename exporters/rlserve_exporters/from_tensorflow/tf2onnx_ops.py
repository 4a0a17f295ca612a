"""Converts the TensorFlow ops that tf2onnx lacks or converts incorrectly."""

from typing import Any

import numpy as np
import onnx
from tf2onnx import utils
from tf2onnx.onnx_opset import math, tensor


def _broadcast_shapes(context: Any, node: Any, name: str, arguments: Any) -> Any:
    """TensorFlow Probability's samplers use this op, which tf2onnx lacks."""
    first, second = (_add(context, "Cast", each, to=onnx.TensorProto.INT64) for each in node.input)
    shape = _add(context, "Shape", _add(context, "Expand", _add(context, "ConstantOfShape", first), second))
    node.type, node.domain = "Cast", ""
    node.set_attr("to", context.get_dtype(node.output[0]))
    context.replace_inputs(node, [shape])
    return node


def _keep_where(context: Any, node: Any, name: str, arguments: Any) -> Any:
    """Converts Select to Where. tf2onnx would multiply and add, which leaks NaN from the branch not taken."""
    by_row = node.type == "Select" and context.get_rank(node.input[0]) == 1  # The older op takes a flag for each row.
    if by_row and (rank := context.get_rank(node.output[0])) > 1:
        flags = _add(context, "Unsqueeze", node.input[0], _constant(context, np.arange(1, rank, dtype=np.int64)))
        context.replace_input(node, node.input[0], flags, 0)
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
    """Keeps Log as it is. tf2onnx would compute a float64 logarithm in float32."""
    node.domain = ""
    return node


def _floor_mod(context: Any, node: Any, name: str, arguments: Any) -> Any:
    """Converts FloorMod. For integers tf2onnx would round towards zero, and so give -1 for `-1 % 2`."""
    if _dtype(context, node).kind == "i":
        node.type, node.domain = "Mod", ""
    else:
        math.FloorMod.version_7(context, node)
    return node


def _floor_div(context: Any, node: Any, name: str, arguments: Any) -> Any:
    """Converts FloorDiv. For integers tf2onnx would round towards zero, and so give 0 for `-1 // 2`."""
    if _dtype(context, node).kind == "i":
        multiple = _add(context, "Sub", node.input[0], _add(context, "Mod", *node.input))
        context.replace_input(node, node.input[0], multiple, 0)
        node.type, node.domain = "Div", ""
    else:
        math.FloorDiv.version_6(context, node)
    return node


def _one_hot(context: Any, node: Any, name: str, arguments: Any) -> Any:
    """Converts OneHot so that a negative index gives all zeros, as in TensorFlow. ONNX would count from the end."""
    indices, depth = node.input[:2]
    if (dtype := _dtype(context, node)).kind == "i":
        negative = _add(context, "Less", indices, _constant(context, np.zeros((), dtype)))
        beyond = _add(context, "Cast", depth, to=context.get_dtype(indices))
        context.replace_input(node, indices, _add(context, "Where", negative, beyond, indices), 0)
    tensor.OneHot.version_13(context, node)
    return node


def _dtype(context: Any, node: Any) -> np.dtype[Any]:
    """Returns the dtype of the node's first input."""
    return onnx.helper.tensor_dtype_to_np_dtype(context.get_dtype(node.input[0]))


def _add(context: Any, op: str, *inputs: str, **attributes: Any) -> Any:
    return context.make_node(op, list(inputs), attr=attributes).output[0]


def _constant(context: Any, value: Any) -> Any:
    return context.make_const(utils.make_name("constant"), value).output[0]


HANDLERS = {
    "BroadcastArgs": _broadcast_shapes,
    "FloorDiv": _floor_div,
    "FloorMod": _floor_mod,
    "Log": _keep_log,
    "OneHot": _one_hot,
    "Select": _keep_where,
    "SelectV2": _keep_where,
}
