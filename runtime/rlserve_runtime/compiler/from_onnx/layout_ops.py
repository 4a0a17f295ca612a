"""The ONNX ops that make constants, or that select and arrange elements."""

import itertools
import math

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler import builder as v
from rlserve_runtime.compiler.builder import Value, as_constant, rearrange
from rlserve_runtime.compiler.from_onnx.node import OnnxNode, Op, array_of
from rlserve_runtime.compiler.graph import FLOAT, INT64, Tensor


def _constant(node: OnnxNode) -> Value:
    ((name, value),) = node.attributes.items()
    return array_of(value) if name == "value" else np.array(value, FLOAT if "float" in name else INT64)


def _constant_of_shape(node: OnnxNode) -> Value:
    value = array_of(node.get("value")).reshape(()) if "value" in node.attributes else np.zeros((), FLOAT)
    return v.expand(value, as_constant(node.inputs[0]).tolist())


def _range(node: OnnxNode) -> Value:
    start, limit, delta = (as_constant(each).item() for each in node.inputs)
    (count,) = v.checked_shape([max(0, math.ceil((limit - start) / delta))])
    return np.asarray(start + delta * np.arange(count), node.inputs[0].dtype)


def _reshape(node: OnnxNode) -> Value:
    x, shape = node.inputs[0], node.integers("shape", 1) or []
    keeps = not node.get("allowzero")
    return v.reshape(x, [x.shape[axis] if length == 0 and keeps else length for axis, length in enumerate(shape)])


def _flatten(node: OnnxNode) -> Value:
    x, axis = node.inputs[0], node.get("axis", 1)
    return v.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(node: OnnxNode) -> Value:
    axes = node.integers("axes", 1)
    if not axes:  # It would also remove the batch axis, but only when the batch has one row.
        raise UnsupportedError("a Squeeze names no axes")
    return rearrange(lambda array: array.squeeze(tuple(axes)), node.inputs[0])


def _slice(node: OnnxNode) -> Value:
    x, starts, ends = node.inputs[0], node.integers("starts", 1) or [], node.integers("ends", 2) or []
    axes, steps = node.integers("axes", 3) or range(len(starts)), node.integers("steps", 4) or [1] * len(starts)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return v.part(x, tuple(index))


def _split(node: OnnxNode) -> list[Value]:
    x = node.inputs[0]
    axis = range(x.ndim)[node.get("axis", 0)]
    sizes = node.integers("split", 1) or [-(-x.shape[axis] // node.outputs)] * node.outputs
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [v.part(x, (*[slice(None)] * axis, slice(*edge))) for edge in edges]


def _expand(node: OnnxNode) -> Value:
    x, shape = node.inputs
    return v.expand(x, np.broadcast_shapes(x.shape, tuple(as_constant(shape).tolist())))


def _tile(node: OnnxNode) -> Value:
    x, repeats = node.inputs[0], as_constant(node.inputs[1]).tolist()
    v.checked_shape([*x.shape, *repeats])
    return rearrange(lambda array: np.tile(array, repeats), x)


def _pad(node: OnnxNode) -> Value:
    x, pads, mode = node.inputs[0], node.integers("pads", 1) or [], node.get("mode", b"constant").decode()
    axes, widths = node.integers("axes", 3) or range(x.ndim), [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = (before, after)
    v.checked_shape([length + sum(width) for length, width in zip(x.shape, widths, strict=True)])
    if mode != "constant":
        return rearrange(lambda array: np.pad(array, widths, mode), x)
    fill = np.array(node.get("value", 0), x.dtype) if node.optional(2) is None else node.inputs[2]
    return rearrange(lambda array, edge: np.pad(array, widths, constant_values=edge.item()), x, fill)


def _gather(node: OnnxNode) -> Value:
    x, index = node.inputs
    axis = range(x.ndim)[node.get("axis", 0)]
    v.checked_shape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
    if not isinstance(index, Tensor):
        return rearrange(lambda array: array.take(index, axis), x)
    table = rearrange(lambda array: np.moveaxis(array, axis, 0), x)
    if isinstance(table, Tensor):
        rest = table.shape[1:]
        wide = v.expand(v.reshape(index, index.shape + (1,) * len(rest)), index.shape + rest)
        found = v.gather(v.reshape(table, (-1, *[1] * index.ndim, *rest)), wide)
    else:
        found = v.lookup(table, index)
    return rearrange(lambda array: np.moveaxis(array, range(index.ndim), range(axis, axis + index.ndim)), found)


def _gather_elements(node: OnnxNode) -> Value:
    x, index = node.inputs
    axis = range(x.ndim)[node.get("axis", 0)]
    x = v.part(x, tuple(slice(None if each == axis else length) for each, length in enumerate(index.shape)))
    if not isinstance(index, Tensor):
        return rearrange(lambda array: np.take_along_axis(array, index, axis), x)
    return v.gather(rearrange(lambda array: array[None].swapaxes(0, axis + 1), x), index)


def _one_hot(node: OnnxNode) -> Value:
    index, depth, (off, on) = node.inputs[0], int(as_constant(node.inputs[1]).item()), as_constant(node.inputs[2])
    if index.dtype.kind == "f":
        raise UnsupportedError("a OneHot takes floats")
    places = np.arange(*v.checked_shape([depth]), dtype=index.dtype)
    index = v.part(index, (..., None))
    hot = v.equal(index, places)
    if v.bounds_of(index)[0] < 0:
        hot = v.binary("max", hot, v.equal(index, places - depth))
    return rearrange(
        lambda array: np.moveaxis(array, -1, node.get("axis", -1)), v.where(hot, np.array(on), np.array(off))
    )


def _dropout(node: OnnxNode) -> Value:
    if node.optional(2) is not None and as_constant(node.inputs[2]).any():
        raise UnsupportedError("a Dropout is in training mode")
    return _identity(node)


def _identity(node: OnnxNode) -> Value:
    value: Value = node.inputs[0]
    return value


OPS: dict[str, Op] = {
    "Concat": lambda node: v.concat(node.inputs, node.get("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Identity": _identity,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda node: np.array(node.inputs[0].shape[node.get("start") : node.get("end")], INT64),
    "Size": lambda node: np.array(node.inputs[0].size, INT64),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda node: rearrange(lambda array: array.transpose(node.get("perm")), node.inputs[0]),
    "Unsqueeze": lambda node: rearrange(
        lambda array: np.expand_dims(array, node.integers("axes", 1) or ()), node.inputs[0]
    ),
}
