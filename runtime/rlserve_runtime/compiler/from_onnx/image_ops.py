"""The ONNX ops that slide a window over an image or a sequence: convolution and pooling."""

import numpy as np

from rlserve_runtime.compiler import UnsupportedError, layers
from rlserve_runtime.compiler import builder as v
from rlserve_runtime.compiler.builder import Value, as_constant
from rlserve_runtime.compiler.from_onnx.node import OnnxNode, Op
from rlserve_runtime.compiler.graph import FLOAT


class _Sliding:
    """How a node's window moves. Each list has an item for each axis after the channels."""

    def __init__(self, node: OnnxNode, kernel: list[int]) -> None:
        rank, mode = len(kernel), node.get("auto_pad", b"NOTSET")
        self.kernel, self._lengths = kernel, node.inputs[0].shape[2:]
        self.strides, self.dilations = (list(node.get(key, [1] * rank)) for key in ("strides", "dilations"))
        self._spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, self.dilations, strict=True)]
        pads = list(node.get("pads", [0] * 2 * rank))
        self.pads = list(zip(pads[:rank], pads[rank:], strict=True))
        if mode.startswith(b"SAME"):
            axes = zip(self._lengths, self.strides, self._spans, strict=True)
            totals = [(length - 1) // stride * stride + span - length for length, stride, span in axes]
            if min(totals) < -1:  # onnxruntime then shifts the windows, and the standard does not.
                raise UnsupportedError(f"a {node.op} has SAME padding, and strides much longer than its window")
            totals = [max(0, each) for each in totals]
            self.pads = [(each // 2, each - each // 2)[:: 1 if mode == b"SAME_UPPER" else -1] for each in totals]

    def overhang(self) -> list[tuple[int, int]]:
        """Returns the further padding for `ceil_mode`. It adds a last window, if that starts within the image."""
        more = []
        for length, stride, span, (before, after) in zip(
            self._lengths, self.strides, self._spans, self.pads, strict=True
        ):
            short = -(before + length + after - span) % stride
            more.append((0, short * (after + short < span)))
        return more

    def reduce(self, op: str, x: Value) -> Value:
        """Reduces each window of a padded image, along one axis at a time."""
        for axis, window in enumerate(zip(self.kernel, self.strides, self.dilations, strict=True)):
            x = v.part(v.reduce(op, layers.windows(x, 2 + axis, *window), [-1]), (..., 0))
        return x


def _padded(x: Value, pads: list[tuple[int, int]], fill: float) -> Value:
    for axis, sizes in reversed(list(enumerate(pads, 2))):
        shapes = [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]
        before, after = (np.full(v.checked_shape(shape), fill, x.dtype) for shape in shapes)
        x = v.concat([before, x, after], axis)
    return x


def _conv(node: OnnxNode) -> Value:
    weights, bias = as_constant(node.inputs[1]), node.optional(2)
    sliding = _Sliding(node, list(weights.shape[2:]))
    x = _padded(node.inputs[0], sliding.pads, 0)
    y = layers.convolve(x, weights, node.get("group", 1), sliding.strides, sliding.dilations)
    return y if bias is None else v.add(y, v.reshape(bias, (-1, *[1] * (y.ndim - 2))))


def _pool(node: OnnxNode) -> Value:
    x, sliding = node.inputs[0], _Sliding(node, list(node.get("kernel_shape")))
    more = sliding.overhang() if node.get("ceil_mode") else []
    if any(max(pads) >= size for pads, size in zip(sliding.pads, sliding.kernel, strict=True)):
        raise UnsupportedError(f"a {node.op}'s padding is as wide as its window")
    if node.op == "MaxPool":
        lowest = -np.inf if x.dtype == FLOAT else np.iinfo(x.dtype).min
        return sliding.reduce("reduce_max", _padded(_padded(x, sliding.pads, lowest), more, lowest))
    counted = _padded(np.ones((1, 1, *x.shape[2:]), FLOAT), sliding.pads, node.get("count_include_pad", 0))
    total, count = (sliding.reduce("reduce_sum", _padded(y, more, 0)) for y in (_padded(x, sliding.pads, 0), counted))
    return v.div(total, count)


def _global_pool(node: OnnxNode) -> Value:
    x = node.inputs[0]
    if node.op == "GlobalMaxPool":
        return v.reduce("reduce_max", x, range(2, x.ndim))
    total = v.reduce("reduce_sum", x, range(2, x.ndim))
    return v.div(total, x.size // total.size)


OPS: dict[str, Op] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "MaxPool": _pool,
}
