"""The ONNX ops that do arithmetic, each written with the few ops of the tensor graph."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler import builder as v
from rlserve_runtime.compiler.builder import Value, add, as_constant, div, equal, less, mul, sub, unary
from rlserve_runtime.compiler.from_onnx.node import OnnxNode, Op, dtype_of
from rlserve_runtime.compiler.graph import BOOL, FLOAT, Tensor


def _not(x: Value) -> Value:
    return equal(x, 0)


def _at_most(a: Value, b: Value) -> Value:
    return v.binary("max", less(a, b), equal(a, b))


def _floor(x: Value) -> Value:
    nearest = unary("round", x)
    return sub(nearest, v.reinterpret(less(x, nearest), x.dtype))


def _ceil(x: Value) -> Value:
    nearest = unary("round", x)
    return add(nearest, v.reinterpret(less(nearest, x), x.dtype))


def _sign(x: Value) -> Value:
    return v.where(less(0, x), 1, v.where(less(x, 0), -1, x))


def _cast(x: Value, dtype: np.dtype[Any]) -> Value:
    if not isinstance(x, Tensor) or dtype == x.dtype:
        return v.reinterpret(x, dtype)
    if dtype == BOOL:
        return _not(_not(x))
    low, high = v.bounds_of(x)
    if dtype.itemsize == 1 and np.iinfo(dtype).min <= low <= high <= np.iinfo(dtype).max:
        return v.reinterpret(x, dtype)
    if dtype.name not in ("float32", "int32", "int64"):
        raise UnsupportedError(f"it computes in {dtype}")
    return v.reinterpret(v.where(less(x, 0), _ceil(x), _floor(x)) if x.dtype == FLOAT else x, dtype)


def _divide(a: Value, b: Value) -> Value:
    """Divides. Integer division rounds towards zero."""
    if a.dtype.kind == "f":
        return div(a, b)
    if not as_constant(b).all():
        raise UnsupportedError("it divides an integer by zero")
    if not isinstance(a, Tensor):
        return np.asarray((a - np.fmod(a, as_constant(b))) // b)
    reach = max(map(abs, v.bounds_of(mul(a, -1))))  # `mul` also checks that the quotient is exact.
    quotient = _cast(div(v.reinterpret(a, FLOAT), v.reinterpret(b, FLOAT)), a.dtype)
    return v.clip(quotient, -int(reach), int(reach))


def _modulo(node: OnnxNode) -> Value:
    a, b = node.inputs
    if not isinstance(a, Tensor):
        return np.asarray((np.fmod if node.get("fmod") else np.mod)(a, as_constant(b)))
    if a.dtype == FLOAT:
        raise UnsupportedError("it takes the Mod of a float")
    rest = sub(a, mul(_divide(a, b), b))
    return rest if node.get("fmod") else v.where(less(mul(rest, np.sign(b)), 0), add(rest, b), rest)


def _power(x: Value, exponent: Value) -> Value:
    if not isinstance(exponent, Tensor) and exponent.size == 1 and exponent.ndim <= x.ndim:
        if exponent.item() == 2:
            return mul(x, x)
        if exponent.item() == 3:
            return mul(mul(x, x), x)
    if isinstance(x, Tensor) or isinstance(exponent, Tensor):
        if x.dtype != FLOAT:
            raise UnsupportedError("it raises an integer to a power")
        exponent = v.reinterpret(exponent, FLOAT)
    return v.binary("pow", x, exponent)


def _clip(node: OnnxNode) -> Value:
    x: Value = node.inputs[0]
    low, high = node.get("min", node.optional(1)), node.get("max", node.optional(2))
    if x.dtype.kind == "f":  # A missing bound defaults to the dtype's largest number, so it clips infinity.
        top = float(np.finfo(x.dtype).max)
        return v.clip(x, -top if low is None else low, top if high is None else high)
    for op, limit in (("max", low), ("min", high)):
        x = x if limit is None else v.binary(op, x, limit)
    return x


def _leaky(x: Value, slope: v.Operand) -> Value:
    return v.where(less(x, 0), mul(x, slope), x)


def _elu(x: Value, alpha: float) -> Value:
    return unary("elu", x) if alpha == 1 else _leaky(unary("elu", x), alpha)


def _celu(node: OnnxNode) -> Value:
    x, alpha = node.inputs[0], node.get("alpha", 1.0)
    if alpha <= 0:
        raise UnsupportedError("a Celu's alpha is not positive")
    return v.where(less(x, 0), mul(unary("elu", div(x, alpha)), alpha), x)


def _hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return v.clip(add(mul(x, alpha), beta), 0, 1)


def _gelu(node: OnnxNode) -> Value:
    x = node.inputs[0]
    if node.get("approximate") == b"tanh":
        step = unary("tanh", mul(add(x, mul(mul(mul(x, x), x), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        step = unary("erf", mul(x, math.sqrt(0.5)))
    return mul(mul(x, 0.5), add(step, 1))


def _is_infinite(node: OnnxNode) -> Value:
    sides = {"detect_positive": math.inf, "detect_negative": -math.inf}
    above, below = (equal(node.inputs[0], end if node.get(side, 1) else math.nan) for side, end in sides.items())
    return v.binary("max", above, below)


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return v.reduce("reduce_sum", x, axes)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    return _divide(_sum(x, axes), np.array(math.prod(x.shape[axis] for axis in axes), x.dtype))


def _least(x: Value, axes: Sequence[int]) -> Value:
    opposite = _not if x.dtype == BOOL else functools.partial(mul, b=-1)
    return opposite(v.reduce("reduce_max", opposite(x), axes))


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    top = v.clip(v.reduce("reduce_max", x, axes), -3e38, 3e38)  # Kept finite, so that infinity does not become NaN.
    return add(unary("log", _sum(unary("exp", sub(x, top)), axes)), top)


def _without(x: Value, axes: Sequence[int], node: OnnxNode) -> Value:
    return x if node.get("keepdims", 1) else v.rearrange(lambda array: array.squeeze(tuple(axes)), x)


def _reduction(reduce: Callable[[Value, Sequence[int]], Value]) -> Op:
    def op(node: OnnxNode) -> Value:
        x, axes = node.inputs[0], node.integers("axes", 1)
        axes = axes or ([] if node.get("noop_with_empty_axes") else list(range(x.ndim)))
        return _without(reduce(x, axes), axes, node)

    return op


def _arg_extreme(node: OnnxNode) -> Value:
    x, axis = node.inputs[0], node.get("axis", 0)
    x = mul(x, -1) if node.op == "ArgMin" else x
    if node.get("select_last_index"):
        index = sub(x.shape[axis] - 1, v.reduce("argmax", _flipped(x, axis), [axis]))
    else:
        index = v.reduce("argmax", x, [axis])
    return _without(index, [axis], node)


def _flipped(x: Value, axis: int) -> Value:
    return v.rearrange(lambda array: np.flip(array, axis), x)


def _cumulative_sum(node: OnnxNode) -> Value:
    x, axis = node.inputs[0], int(as_constant(node.inputs[1]).item())
    x = _flipped(x, axis) if node.get("reverse") else x
    if node.get("exclusive"):
        earlier = v.rearrange(lambda array: np.delete(array, -1, axis), x)
        x = v.concat([np.zeros(x.shape, x.dtype).take([0], axis), earlier], axis)
    sums = v.cumsum(x, axis)
    return _flipped(sums, axis) if node.get("reverse") else sums


def _softmax(node: OnnxNode) -> Value:
    x = node.inputs[0]
    axes = [node.get("axis", -1)] if node.opset >= 13 else range(x.ndim)[node.get("axis", 1) :]
    shifted = sub(x, v.reduce("reduce_max", x, axes))
    weights = unary("exp", shifted)
    total = _sum(weights, axes)
    return div(weights, total) if node.op == "Softmax" else sub(shifted, unary("log", total))


def _standardised(x: Value, variance: Value, node: OnnxNode) -> Value:
    return div(x, unary("sqrt", add(variance, node.get("epsilon", 1e-5))))


def _layer_normalization(node: OnnxNode) -> Value:
    x, scale, bias = node.inputs[0], node.inputs[1], node.optional(2)
    axes = range(x.ndim)[node.get("axis", -1) :]
    centred = sub(x, _mean(x, axes)) if node.op == "LayerNormalization" else x
    scaled = mul(_standardised(centred, _mean(mul(centred, centred), axes), node), scale)
    return scaled if bias is None else add(scaled, bias)


def _instance_normalization(node: OnnxNode) -> Value:
    x, axes = node.inputs[0], range(2, node.inputs[0].ndim)
    scale, bias = (v.reshape(each, (-1, *[1] * len(axes))) for each in node.inputs[1:])
    centred = sub(x, _mean(x, axes))
    return add(mul(_standardised(centred, _mean(mul(centred, centred), axes), node), scale), bias)


def _batch_normalization(node: OnnxNode) -> Value:
    if node.get("training_mode"):
        raise UnsupportedError("a BatchNormalization is in training mode")
    x = node.inputs[0]
    scale, bias, mean, variance = (v.reshape(each, (-1, *[1] * (x.ndim - 2))) for each in node.inputs[1:])
    return add(mul(sub(x, mean), _standardised(scale, variance, node)), bias)


def _top_k(node: OnnxNode) -> list[Value]:
    x, axis, (k,) = node.inputs[0], node.get("axis", -1), node.integers("k", 1) or [node.get("k")]
    x = v.reinterpret(x, FLOAT) if node.get("largest", 1) else mul(v.reinterpret(x, FLOAT), -1)
    places = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - range(x.ndim)[axis]))
    taken: Value = np.zeros((), BOOL)
    values, indices = [], []
    for _ in range(k):  # An element may itself be -inf, so that value alone cannot mark one as taken.
        values.append(v.reduce("reduce_max", v.where(taken, -math.inf, x), [axis]))
        indices.append(v.reduce("argmax", v.where(taken, -1, v.reinterpret(equal(x, values[-1]), FLOAT)), [axis]))
        taken = v.binary("max", taken, equal(indices[-1], places))
    found = mul(v.concat(values, axis), 1 if node.get("largest", 1) else -1)
    return [_as_kind_of(node.inputs[0], found), v.concat(indices, axis)]


def _as_kind_of(model: Value, x: Value) -> Value:
    """For float values that are known to be among those of `model`."""
    x = v.reinterpret(x, model.dtype)
    return dataclasses.replace(x, bounds=v.bounds_of(model)) if isinstance(x, Tensor) else x


def _scale_and_zero(node: OnnxNode) -> Iterator[Value]:
    """Yields them as floats that broadcast against the input."""
    x, axis, block = node.inputs[0], node.get("axis", 1), node.get("block_size")
    for given in (node.inputs[1], np.zeros((), FLOAT) if node.optional(2) is None else node.inputs[2]):
        each = v.reinterpret(given, FLOAT)
        if each.size == 1:
            yield v.reshape(each, ())
        elif block:
            yield v.rearrange(lambda array: array.take(np.arange(x.shape[axis]) // block, axis), each)
        else:
            yield v.reshape(each, (-1, *[1] * (x.ndim - 1 - range(x.ndim)[axis])))


def _quantize(node: OnnxNode) -> Value:
    dtype = dtype_of(node.get("output_dtype") or 2) if node.optional(2) is None else node.inputs[2].dtype
    (scale, zero), ends = _scale_and_zero(node), np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    steps = add(unary("round", div(v.reinterpret(node.inputs[0], FLOAT), scale)), zero)
    return _as_kind_of(ends, v.clip(steps, *ends.tolist()))


def _dequantize(node: OnnxNode) -> Value:
    scale, zero = _scale_and_zero(node)
    if node.get("output_dtype", 0) > 1:
        raise UnsupportedError("it dequantises to another type than float32")
    return mul(sub(v.reinterpret(node.inputs[0], FLOAT), zero), scale)


def _plain(function: Callable[..., Value]) -> Op:
    return lambda node: function(*node.inputs)


def _chain(op: str) -> Op:
    return lambda node: functools.reduce(functools.partial(v.binary, op), node.inputs)


_KERNELS = ("Abs", "Cos", "Erf", "Exp", "Log", "Relu", "Round", "Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh")

OPS: dict[str, Op] = {
    **{name: _plain(functools.partial(unary, name.lower())) for name in _KERNELS},
    **{name: _chain(name.lower()) for name in ("Add", "Equal", "Less", "Max", "Min", "Mul", "Sub")},
    "And": _chain("min"),
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "BatchNormalization": _batch_normalization,
    "Cast": lambda node: _cast(node.inputs[0], dtype_of(node.get("to"))),
    "CastLike": _plain(lambda x, like: _cast(x, like.dtype)),
    "Ceil": _plain(_ceil),
    "Celu": _celu,
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "DequantizeLinear": _dequantize,
    "Div": _plain(_divide),
    "Elu": lambda node: _elu(node.inputs[0], node.get("alpha", 1.0)),
    "Floor": _plain(_floor),
    "Gelu": _gelu,
    "Greater": _plain(lambda a, b: less(b, a)),
    "GreaterOrEqual": _plain(lambda a, b: _at_most(b, a)),
    "HardSigmoid": lambda node: _hard_sigmoid(node.inputs[0], node.get("alpha", 0.2), node.get("beta", 0.5)),
    "HardSwish": _plain(lambda x: mul(x, _hard_sigmoid(x, 1 / 6, 0.5))),
    "InstanceNormalization": _instance_normalization,
    "IsInf": _is_infinite,
    "IsNaN": _plain(lambda x: _not(equal(x, x))),
    "LayerNormalization": _layer_normalization,
    "LeakyRelu": lambda node: _leaky(node.inputs[0], node.get("alpha", 0.01)),
    "LessOrEqual": _plain(_at_most),
    "LogSoftmax": _softmax,
    "Mean": _plain(lambda *xs: div(functools.reduce(add, xs), len(xs))),
    "Mish": _plain(lambda x: mul(x, unary("tanh", unary("softplus", x)))),
    "Mod": _modulo,
    "Neg": _plain(lambda x: mul(x, -1)),
    "Not": _plain(_not),
    "Or": _chain("max"),
    "PRelu": _plain(_leaky),
    "Pow": _plain(_power),
    "QuantizeLinear": _quantize,
    "RMSNormalization": _layer_normalization,
    "Reciprocal": _plain(lambda x: div(1, x)),
    "ReduceL1": _reduction(lambda x, axes: _sum(unary("abs", x), axes)),
    "ReduceL2": _reduction(lambda x, axes: unary("sqrt", _sum(mul(x, x), axes))),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMax": _reduction(functools.partial(v.reduce, "reduce_max")),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(_least),
    "ReduceProd": _reduction(functools.partial(v.reduce, "reduce_prod")),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(lambda x, axes: _sum(mul(x, x), axes)),
    "Selu": lambda node: mul(_elu(node.inputs[0], node.get("alpha", 1.67326319)), node.get("gamma", 1.05070102)),
    "Sign": _plain(_sign),
    "Softmax": _softmax,
    "Softsign": _plain(lambda x: div(x, add(unary("abs", x), 1))),
    "Sum": _chain("add"),
    "TopK": _top_k,
    "Where": _plain(v.where),
    "Xor": _plain(lambda a, b: _not(equal(a, b))),
}
