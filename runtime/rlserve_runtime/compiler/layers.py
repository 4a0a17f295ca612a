"""Builds the tensor graph's layers and matrix products. A convolution is a layer over a view of sliding windows."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler import builder as v
from rlserve_runtime.compiler.builder import Value
from rlserve_runtime.compiler.graph import FLOAT, Node, Tensor
from rlserve_runtime.support.arrays import Array

# Below these, a vector is better filled with many rows than with one row's outputs.
FEWEST_LAYER_PRODUCTS = 2**15
_FEWEST_PARTS, _FEWEST_MATMUL_PRODUCTS = 4, 2**12


def dense(x: Value, weights: Array) -> Value:
    """`x @ weights`, for a matrix of weights."""
    n, width = weights.shape
    shape = v.checked_shape((*x.shape[:-1], width))
    if not isinstance(x, Tensor):
        v.checked_shape((*x.shape, width))
        return np.asarray(x @ weights)
    if not x.dtype == weights.dtype == FLOAT or x.shape[-1] != n or not width:
        raise UnsupportedError(f"it multiplies {x.dtype} {list(x.shape)} by {weights.dtype} {list(weights.shape)}")
    if x.size >= _FEWEST_PARTS * n and x.size * width >= FEWEST_LAYER_PRODUCTS:
        return _layer("conv", x, shape, weights)
    if x.size == n and x.node.op == "gather_static":  # A flattened image: move the weights, and not its pixels.
        places = x.node.data.ravel()[x.indices()].ravel()
        if (np.diff(np.sort(places)) == 1).all():
            x = v.as_tensor(v.part(x, (..., order := np.argsort(places))))
            weights = weights[order]
    return _layer("dense", x, shape, weights)


def matmul(a: Value, b: Value) -> Value:
    """`a @ b`, for matrices or stacks of them."""
    if not isinstance(b, Tensor) and b.ndim == 2:
        return dense(a, b)
    if not isinstance(a, Tensor) and a.ndim == 2:
        return swapped(dense(swapped(b), a.T))
    (m, k), n, stack = a.shape[-2:], b.shape[-1], np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if k != b.shape[-2]:
        raise UnsupportedError(f"it multiplies shape {list(a.shape)} by {list(b.shape)}")
    varies = isinstance(a, Tensor) or isinstance(b, Tensor)
    if not varies or a.dtype != FLOAT or math.prod((*stack, m, k, n)) < _FEWEST_MATMUL_PRODUCTS:
        return v.dot(v.part(a, (..., None)), v.part(b, (..., None, slice(None), slice(None))), -2)
    if n < min(m, 8):  # The kernel's vectors run along n.
        return swapped(matmul(swapped(b), swapped(a)))
    left, right = v.as_tensor(a), v.as_tensor(b)
    right = right if right.strides[-1] == 1 and right.strides[-2] > 0 else v.copy(right)
    left, right = v.as_tensor(left, (*stack, m, k)), v.as_tensor(right, (*stack, k, n))
    shape = v.checked_shape((*stack, m, n))
    inputs = (
        dataclasses.replace(left, shape=(k, *shape), strides=(left.strides[-1], *left.strides[:-1], 0)),
        dataclasses.replace(right, shape=(k, *shape), strides=(right.strides[-2], *right.strides[:-2], 0, 1)),
    )
    return Node("matmul", inputs, shape).result()


def swapped(x: Value) -> Value:
    """Transposes each matrix."""
    return v.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def windows(x: Value, axis: int, size: int, stride: int, dilation: int) -> Value:
    """Returns a view in which `axis` counts sliding windows, and a new last axis runs through each."""
    count = (x.shape[axis] - (size - 1) * dilation - 1) // stride + 1
    if min(count, size, stride, dilation) < 1:
        raise UnsupportedError("a window does not fit its image")
    shape, step = (*x.shape[:axis], count, *x.shape[axis + 1 :], size), x.strides[axis]
    strides = (*x.strides[:axis], step * stride, *x.strides[axis + 1 :], step * dilation)
    if isinstance(x, Tensor):
        return dataclasses.replace(x, shape=shape, strides=strides)
    return np.lib.stride_tricks.as_strided(x, v.checked_shape(shape), strides, writeable=False)


def convolve(x: Value, weights: Array, groups: int, strides: Sequence[int], dilations: Sequence[int]) -> Value:
    """ONNX's Conv, for an image that is already padded. The result is stored channels-last."""
    rank, (outputs, channels, *kernel) = x.ndim - 2, weights.shape
    if not x.dtype == weights.dtype == FLOAT or x.shape[1] != channels * groups or outputs % groups:
        raise UnsupportedError(f"it convolves {x.dtype} {list(x.shape)} with {weights.dtype} {list(weights.shape)}")
    channels_last = [0, *range(2, x.ndim), 1]
    x, weights = v.transpose(x, channels_last), np.moveaxis(weights, 0, -1)
    is_depthwise = isinstance(x, Tensor) and 1 < groups == outputs and channels == 1
    if is_depthwise and x.strides[-1] != 1:
        x = v.copy(x)
    for axis, window in enumerate(zip(kernel, strides, dilations, strict=True)):
        x = windows(x, 1 + axis, *window)
    shape = v.checked_shape((*x.shape[: 1 + rank], outputs))  # x is now [batch, *pixels, channels, *kernel].
    if is_depthwise:
        x = v.transpose(x, [*range(1 + rank), *range(2 + rank, x.ndim), 1 + rank])
        return v.restored(_layer("depthwise", v.as_tensor(x), shape, weights.reshape(-1, outputs)), channels_last)
    pairs = zip(_split(x, 1 + rank, groups), np.split(weights, groups, -1), strict=True)
    return v.restored(v.concat([_over_windows(*pair) for pair in pairs], -1), channels_last)


def windows_of(node: Node) -> tuple[int, Array, Array]:
    """Returns where a conv or one matrix of a matmul starts to read, and the `parts` and `taps` of kernels/conv.h."""
    x = node.inputs[0]
    if node.op == "matmul":
        parts, taps = x.offsets(-2, -1), x.offsets(0, 1)
    else:
        parts, taps = x.offsets(0, node.axis), x.offsets(node.axis, x.ndim - (node.op == "depthwise"))
    return int(x.offset + parts.min() + taps.min()), parts - parts.min(), taps - taps.min()


def padded_panels(matrix: Array, panel: int) -> Array:
    """Returns a row for each `panel` columns of the matrix, with all of their rows. Zeros fill up the last."""
    n, width = matrix.shape
    result = np.zeros((-(-width // panel), n, panel), matrix.dtype)
    for index, left in enumerate(range(0, width, panel)):
        result[index, :, : width - left] = matrix[:, left : left + panel]
    return result.reshape(len(result), -1)


def _split(x: Value, axis: int, count: int) -> list[Value]:
    if not isinstance(x, Tensor):
        return list(np.split(x, count, axis))
    size = x.shape[axis] // count
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return [dataclasses.replace(x, shape=shape, offset=x.offset + i * size * x.strides[axis]) for i in range(count)]


def _over_windows(x: Value, weights: Array) -> Value:
    """The last axes of `x` are a window, and `weights` has those axes and then one for the outputs."""
    first = x.ndim - weights.ndim + 1
    order = sorted(range(first, x.ndim), key=x.strides.__getitem__, reverse=True)  # So that it reads memory in order.
    x = v.transpose(x, [*range(first), *order])
    matrix = weights.transpose(*(axis - first for axis in order), -1).reshape(-1, weights.shape[-1])
    if not isinstance(x, Tensor) or x.size == len(matrix):
        return dense(v.reshape(x, (*x.shape[:first], -1)), matrix)
    return _layer("conv", x, (*x.shape[:first], matrix.shape[1]), matrix)


def _layer(op: str, x: Tensor, shape: tuple[int, ...], weights: Array) -> Tensor:
    return Node(op, (x,), shape, weights, np.zeros(shape[-1], FLOAT), axis=len(shape) - 1).result()
