"""How each op is written for a batch. Axes of size 1 are left out, so a `[1, n]` row becomes `[B, n]`."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from rlserve_exporters.adoption.analyse.probe import attribute
from rlserve_exporters.adoption.rebatch.quantised import QUANTISED
from rlserve_exporters.adoption.rebatch.recurrent import recurrent
from rlserve_exporters.adoption.rebatch.tensors import BatchedTensors, NoRule, Shape

Node = onnx.NodeProto

_ELEMENTWISE = """Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor
Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Min Mish Mod Mul Neg Not Or
PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh
ThresholdedRelu Where Xor"""
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_PER_IMAGE = """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool
InstanceNormalization LRN MaxPool SpaceToDepth"""


class _Axes:
    """The axes of a shape that are kept: those longer than 1, and those that the op works along."""

    def __init__(self, shape: Shape, along: Iterable[int] = ()) -> None:
        self._rank = len(shape)
        wanted = [int(axis) % self._rank for axis in along]
        self._kept = [axis for axis, size in enumerate(shape) if size != 1 or axis in wanted]
        self.along = [1 + self._kept.index(axis) for axis in wanted]

    def of(self, shape: Shape) -> Shape:
        """Returns the kept axes of `shape`, which must broadcast with the original shape."""
        padded = (1,) * (self._rank - len(shape)) + shape
        return tuple(padded[axis] for axis in self._kept) or (1,)


def _attributes(node: Node, *without: str) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute if each.name not in without}


def _along(rows: BatchedTensors, node: Node, *axes: int) -> tuple[str, _Axes]:
    kept = _Axes(rows.shape(node.input[0]), axes)
    return rows.view(node.input[0], kept.of(rows.shape(node.input[0]))), kept


def _elementwise(rows: BatchedTensors, node: Node) -> None:
    shape = rows.shape(node.output[0])
    kept = _Axes(shape)
    if node.op_type == "Clip":
        rows.known(node, 1), rows.known(node, 2)
    operands = [name and rows.operand(name, kept.of(rows.shape(name))) for name in node.input]
    if node.op_type == "Sum":
        result = functools.reduce(functools.partial(rows.graph, "Add"), operands)
    else:
        result = rows.graph(node.op_type, *operands, **_attributes(node))
    rows.put(node.output[0], result, kept.of(shape))


def _cast(rows: BatchedTensors, node: Node) -> None:
    tensor, kept = _along(rows, node)
    rows.put(node.output[0], rows.cast(tensor, rows.dtype(node.output[0])), kept.of(rows.shape(node.output[0])))


def _expand(rows: BatchedTensors, node: Node) -> None:
    rows.known(node, 1)
    kept = _Axes(rows.shape(node.output[0]))
    shape = kept.of(rows.shape(node.output[0]))
    tensor = rows.view(node.input[0], kept.of(rows.shape(node.input[0])))
    rows.put(node.output[0], rows.graph("Expand", tensor, [1, *shape]), shape)


def _gemm(rows: BatchedTensors, node: Node) -> None:
    weights, bias = rows.known(node, 1), rows.known(node, 2)
    if attribute(node, "transA") or (bias is not None and bias.ndim == 2 and len(bias) > 1):
        raise NoRule
    operands = [weights] if bias is None else [weights, bias.ravel()]
    tensor = rows.view(node.input[0], rows.shape(node.input[0])[1:])
    result = rows.graph("Gemm", tensor, *operands, **_attributes(node, "transA"))
    rows.put(node.output[0], result, rows.shape(node.output[0])[1:])


def _matmul(rows: BatchedTensors, node: Node) -> None:
    (left, right), graph = node.input, rows.graph
    first, second = rows.shape(left), rows.shape(right)
    if not rows.varies(right) and len(second) <= 2:
        weights = rows.known(node, 1).reshape(second[0], -1)
        rows.put(node.output[0], graph("MatMul", rows.view(left, first[-1:]), weights), weights.shape[1:])
        return
    first, second = (1, *first)[-max(2, len(first)) :], second if len(second) > 1 else (*second, 1)
    shape = (*np.broadcast_shapes(first[:-2], second[:-2]), first[-2], second[-1])
    kept = _Axes(shape, [-2, -1])
    operands = [
        rows.view(name, kept.of(own)) if rows.varies(name) else rows.probe.values[name].reshape(kept.of(own))
        for name, own in ((left, first), (right, second))
    ]
    rows.put(node.output[0], graph("MatMul", *operands), kept.of(shape))


def _per_image(rows: BatchedTensors, node: Node) -> None:
    """Rewrites an op that has its own batch axis, by merging the new batch axis into it."""
    if len(node.output) > 1 or attribute(node, "training_mode"):
        raise NoRule
    operands = [rows.known(node, position, "") for position in range(1, len(node.input))]
    tensor = rows.view(node.input[0], rows.shape(node.input[0])[1:])
    result = rows.graph(node.op_type, tensor, *operands, **_attributes(node))
    rows.put(node.output[0], result, rows.shape(node.output[0])[1:])


def _softmax(rows: BatchedTensors, node: Node) -> None:
    tensor, kept = _along(rows, node, attribute(node, "axis", -1))
    graph, (axis,) = rows.graph, kept.along
    if node.op_type == "LogSoftmax":  # WebGPU has no kernel for it.
        below = graph("Sub", tensor, graph("ReduceMax", tensor, [axis]))
        result = graph("Sub", below, graph("Log", graph("ReduceSum", graph("Exp", below), [axis])))
    else:
        result = graph(node.op_type, tensor, axis=axis)
    rows.put(node.output[0], result, kept.of(rows.shape(node.output[0])))


def _layer_normalization(rows: BatchedTensors, node: Node) -> None:
    """Rewrites it as basic ops, since WebGPU's kernel loses precision when the mean is large."""
    if any(node.output[1:]):
        raise NoRule
    graph, features = rows.graph, rows.shape(node.input[0])[attribute(node, "axis", -1) :]
    tensor = rows.view(node.input[0], [math.prod(features)])
    centred = graph("Sub", tensor, graph("ReduceMean", tensor, [1]))
    variance = graph("ReduceMean", graph("Mul", centred, centred), [1])
    epsilon = np.array(attribute(node, "epsilon", 1e-5), rows.dtype(node.input[0]))
    result = graph("Div", centred, graph("Sqrt", graph("Add", variance, epsilon)))
    for op, value in (("Mul", rows.known(node, 1)), ("Add", rows.known(node, 2))):
        result = result if value is None else graph(op, result, np.broadcast_to(value, features).ravel())
    rows.put(node.output[0], result, [math.prod(features)])


def _reduce(rows: BatchedTensors, node: Node) -> None:
    shape, picks = rows.shape(node.input[0]), node.op_type.startswith("Arg")
    axes = [attribute(node, "axis", 0)] if picks else list(rows.known(node, 1, []))
    if not shape or (not axes and attribute(node, "noop_with_empty_axes")):
        raise NoRule
    tensor, kept = _along(rows, node, *(axes or range(len(shape))))
    if picks:
        result = rows.graph(node.op_type, tensor, axis=kept.along[0], **_attributes(node, "axis", "keepdims"))
    else:
        result = rows.graph(node.op_type, tensor, kept.along)
    rows.put(node.output[0], result, [1 if i in kept.along else size for i, size in enumerate(kept.of(shape), 1)])


def _cumulative_sum(rows: BatchedTensors, node: Node) -> None:
    tensor, kept = _along(rows, node, rows.known(node, 1).item())
    result = rows.graph("CumSum", tensor, kept.along[0], **_attributes(node))
    rows.put(node.output[0], result, kept.of(rows.shape(node.output[0])))


def _concat(rows: BatchedTensors, node: Node) -> None:
    kept = _Axes(rows.shape(node.output[0]), [attribute(node, "axis")])
    parts = [rows.view(name, kept.of(rows.shape(name))) for name in node.input if rows.probe.values[name].size]
    rows.put(node.output[0], rows.graph.concat(parts, kept.along[0]), kept.of(rows.shape(node.output[0])))


def _split(rows: BatchedTensors, node: Node) -> None:
    rows.known(node, 1)
    axis, start = attribute(node, "axis", 0), 0
    tensor, kept = _along(rows, node, axis)
    for name in node.output:
        end = start + rows.shape(name)[axis]
        rows.put(name, rows.graph("Slice", tensor, [start], [end], kept.along), kept.of(rows.shape(name)))
        start = end


def _slice(rows: BatchedTensors, node: Node) -> None:
    starts, ends = rows.known(node, 1), rows.known(node, 2)
    axes, steps = rows.known(node, 3, range(len(starts))), rows.known(node, 4, np.ones(len(starts)))
    shape = rows.shape(node.input[0])
    cuts = [cut for cut in zip(starts, ends, axes, steps, strict=True) if shape[cut[2]] > 1]
    if not cuts:
        rows.relabel(node)
        return
    starts, ends, axes, steps = np.array([[int(number) for number in cut] for cut in cuts]).T
    tensor, kept = _along(rows, node, *axes)
    operands = [starts, ends, kept.along, *([steps] if (steps != 1).any() else [])]
    rows.put(node.output[0], rows.graph("Slice", tensor, *operands), kept.of(rows.shape(node.output[0])))


def _gather(rows: BatchedTensors, node: Node) -> None:
    (data, indices), graph = node.input, rows.graph
    shape, count = rows.shape(data), math.prod(rows.shape(indices))
    axis = attribute(node, "axis", 0) % len(shape)
    if not rows.varies(indices):
        tensor, kept = _along(rows, node, axis)
        result = graph("Gather", tensor, rows.known(node, 1).ravel().astype(np.int64), axis=kept.along[0])
        rows.put(node.output[0], result, kept.of((*shape[:axis], count, *shape[axis + 1 :])))
    elif not rows.varies(data) and math.prod(shape[:axis]) == 1:  # A table, such as an embedding.
        table = rows.known(node, 0).reshape(shape[axis], -1)
        rows.put(node.output[0], graph("Gather", table, rows.view(indices, [count])), (count, table.shape[1]))
    else:
        raise NoRule


def _gather_elements(rows: BatchedTensors, node: Node) -> None:
    tensor, kept = _along(rows, node, attribute(node, "axis", 0))
    shape = kept.of(rows.shape(node.output[0]))
    result = rows.graph("GatherElements", tensor, rows.view(node.input[1], shape), axis=kept.along[0])
    rows.put(node.output[0], result, shape)


def _scatter(rows: BatchedTensors, node: Node) -> None:
    """Handles an assignment to a fixed slice, as a choice of each element from the old ones or the new ones."""
    data, _, updates = node.input
    if attribute(node, "reduction", b"none") != b"none":
        raise NoRule
    size, count = (math.prod(rows.shape(each)) for each in (data, updates))
    origins = np.arange(size).reshape(rows.shape(data))
    origins[tuple(np.moveaxis(rows.known(node, 1), -1, 0))] = size + np.arange(count).reshape(rows.shape(updates))
    both = rows.graph.concat([rows.view(data, [size]), rows.view(updates, [count])])
    rows.put(node.output[0], rows.graph.take(both, origins.ravel().tolist()), [size])


def _one_hot(rows: BatchedTensors, node: Node) -> None:
    """Rewrites OneHot as a comparison, since WebGPU has no kernel for it."""
    graph, shape, (off, on) = rows.graph, rows.shape(node.output[0]), rows.known(node, 2).astype(np.float32)
    axis = attribute(node, "axis", -1) % len(shape)
    kept = _Axes(shape, [axis])
    index = rows.as_float(node.input[0], kept.of((*shape[:axis], 1, *shape[axis + 1 :])))
    choices = np.arange(shape[axis], dtype=np.float32).reshape(-1, *[1] * (len(kept.of(shape)) - kept.along[0]))
    index = graph("Where", graph("Less", index, 0.0), graph("Add", index, float(shape[axis])), index)
    result = graph("Where", graph("Equal", index, choices), on, off)
    rows.put(node.output[0], result, kept.of(shape), np.dtype(np.float32))


def _transpose(rows: BatchedTensors, node: Node) -> None:
    shape = rows.shape(node.input[0])
    order: Sequence[int] = attribute(node, "perm", range(len(shape))[::-1])
    tensor, kept = _along(rows, node, *(axis for axis in order if shape[axis] > 1))
    result = rows.graph("Transpose", tensor, perm=[0, *kept.along])
    rows.put(node.output[0], result, [size for size in rows.shape(node.output[0]) if size > 1])


def _pad(rows: BatchedTensors, node: Node) -> None:
    if rows.known(node, 3) is not None:
        raise NoRule
    pads = np.pad(rows.known(node, 1).reshape(2, -1), [(0, 0), (1, 0)]).ravel()
    result = rows.graph("Pad", rows.whole(node.input[0]), pads, rows.known(node, 2, ""), **_attributes(node))
    rows.put(node.output[0], result, rows.shape(node.output[0]))


RULES: dict[str, Callable[[BatchedTensors, Node], None]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_PER_IMAGE.split(), _per_image),
    **dict.fromkeys(["ArgMax", "ArgMin", *(f"Reduce{each}" for each in _REDUCTIONS.split())], _reduce),
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], _softmax),
    **dict.fromkeys(["Cast", "CastLike"], _cast),
    **dict.fromkeys(["LSTM", "GRU"], recurrent),
    **QUANTISED,
    "Concat": _concat,
    "CumSum": _cumulative_sum,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Gemm": _gemm,
    "LayerNormalization": _layer_normalization,
    "MatMul": _matmul,
    "OneHot": _one_hot,
    "Pad": _pad,
    "ScatterND": _scatter,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
