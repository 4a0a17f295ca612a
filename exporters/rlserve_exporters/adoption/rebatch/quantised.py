"""Writes quantised ops in float32, where their whole numbers are exact.

onnxruntime would otherwise fuse them into integer kernels, which round and saturate differently on each processor.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from rlserve_exporters.adoption.analyse.probe import attribute
from rlserve_exporters.adoption.rebatch.tensors import BatchedTensors, NoRule

Node = onnx.NodeProto

_FLOAT = np.dtype(np.float32)


def _parameter(rows: BatchedTensors, node: Node, position: int, axis: int) -> Any:
    """Returns a scale or a zero point, to broadcast against the first operand as `[B, *shape]`."""
    if position >= len(node.input) or not node.input[position]:
        return 0.0
    name, rank = node.input[position], len(rows.shape(node.input[0]))
    if attribute(node, "block_size") or len(rows.shape(name)) > 1:
        raise NoRule
    if rows.varies(name):
        return rows.as_float(name, (1,) * rank)
    value = rows.probe.values[name].astype(np.float32)
    return value.reshape(()) if value.size == 1 else value.reshape(-1, *[1] * (rank - 1 - axis % rank))


def _centred(rows: BatchedTensors, node: Node, zero_point: int, axis: int) -> str:
    whole = rows.as_float(node.input[0], rows.shape(node.input[0]))
    return rows.graph("Sub", whole, _parameter(rows, node, zero_point, axis))


def _put_rounded(rows: BatchedTensors, name: str, scaled: str, zero_point: Any) -> None:
    if rows.dtype(name).kind not in "iu":
        raise NoRule
    graph, limits = rows.graph, np.iinfo(rows.dtype(name))
    rounded = graph("Clip", graph("Add", graph("Round", scaled), zero_point), float(limits.min), float(limits.max))
    rows.put(name, rounded, rows.shape(name), _FLOAT)


def _quantize(rows: BatchedTensors, node: Node) -> None:
    scale, zero_point = (_parameter(rows, node, i, attribute(node, "axis", 1)) for i in (1, 2))
    _put_rounded(rows, node.output[0], rows.graph("Div", rows.whole(node.input[0]), scale), zero_point)


def _dequantize(rows: BatchedTensors, node: Node) -> None:
    axis = attribute(node, "axis", 1)
    result = rows.graph("Mul", _centred(rows, node, 2, axis), _parameter(rows, node, 1, axis))
    rows.put(node.output[0], result, rows.shape(node.output[0]))


def _quantize_dynamically(rows: BatchedTensors, node: Node) -> None:
    """Each row gets its own range, as it does when the original runs alone."""
    graph, x, rank = rows.graph, rows.whole(node.input[0]), len(rows.shape(node.input[0]))
    low, high = (graph(op, graph(f"Reduce{op}", x, list(range(1, rank + 1))), 0.0) for op in ("Min", "Max"))
    scale = graph("Where", graph("Equal", low, high), 1.0, graph("Div", graph("Sub", high, low), 255.0))
    zero_point = graph("Round", graph("Clip", graph("Div", graph("Neg", low), scale), 0.0, 255.0))
    _put_rounded(rows, node.output[0], graph("Div", x, scale), zero_point)
    for name, tensor in zip(node.output[1:], (scale, zero_point), strict=True):
        rows.put(name, tensor, (1,) * rank, _FLOAT)


def _product(rows: BatchedTensors, node: Node, zero_point: int, weights: int, their_zero_point: int) -> str:
    matrix = rows.known(node, weights).astype(np.float32) - np.float32(rows.known(node, their_zero_point, 0))
    if matrix.ndim != 2:
        raise NoRule
    return rows.graph("MatMul", _centred(rows, node, zero_point, -2), matrix)


def _matmul_integer(rows: BatchedTensors, node: Node) -> None:
    rows.put(node.output[0], _product(rows, node, 2, 1, 3), rows.shape(node.output[0]), _FLOAT)


def _qlinear_matmul(rows: BatchedTensors, node: Node) -> None:
    scale = rows.known(node, 1) * rows.known(node, 4) / rows.known(node, 6)
    scaled = rows.graph("Mul", _product(rows, node, 2, 3, 5), scale)
    _put_rounded(rows, node.output[0], scaled, rows.known(node, 7).astype(np.float32))


QUANTISED: dict[str, Callable[[BatchedTensors, Node], None]] = {
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": _matmul_integer,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
}
