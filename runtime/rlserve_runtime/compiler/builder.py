"""Operations on values. numpy computes operations on constants at once. The others become tensor graph nodes."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.graph import BOOL, FLOAT, INT64, UNBOUNDED, Node, Tensor
from rlserve_runtime.compiler.ops import OPS
from rlserve_runtime.support.arrays import Array

EXACT = 2**24  # float32 holds every integer up to this exactly.
_MOST_ELEMENTS = 2**25
_CHAINS = 8

Value: TypeAlias = Array | Tensor
Operand: TypeAlias = Value | float


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape as a tuple. Refuses a huge shape, which even a small file can ask for."""
    lengths = tuple(map(int, shape))
    if math.prod(lengths) > _MOST_ELEMENTS:
        raise UnsupportedError(f"it makes a tensor of shape {list(lengths)}, which is too large")
    return lengths


def as_constant(value: Value) -> Array:
    if isinstance(value, Tensor):
        raise UnsupportedError("a shape, axis, weight or condition depends on the observation")
    return value


def as_tensor(value: Value, shape: tuple[int, ...] | None = None) -> Tensor:
    """Returns the value as a tensor that a node can read, broadcast to `shape`."""
    if not value.size:
        raise UnsupportedError("it computes with an empty tensor")
    if not isinstance(value, Tensor):
        value = Node("constant", (), value.shape, _floats(value)).result(value.dtype, bounds_of(value))
    if shape is None or shape == value.shape:
        return value
    if np.broadcast_shapes(value.shape, shape) != shape:
        raise UnsupportedError(f"it broadcasts shape {list(value.shape)} to {list(shape)}")
    own = [stride * (length > 1) for length, stride in zip(value.shape, value.strides, strict=True)]
    return dataclasses.replace(value, shape=shape, strides=(*[0] * (len(shape) - value.ndim), *own))


def bounds_of(value: Value) -> tuple[float, float]:
    if isinstance(value, Tensor):
        return (0, 1) if value.dtype == BOOL else value.bounds
    return (float(value.min()), float(value.max())) if value.size and value.dtype.kind != "f" else UNBOUNDED


def rearrange(move: Callable[..., Any], *values: Value) -> Value:
    """Applies a numpy function that only selects and arranges elements."""
    if not _vary(values):
        return np.asarray(move(*values))
    if len(values) == 1:
        source = as_tensor(values[0])
        return _select(source, np.asarray(move(source.indices())))
    source = as_tensor(concat([reshape(value, [-1]) for value in values], 0))
    parts = np.split(source.indices(), list(itertools.accumulate(value.size for value in values[:-1])))
    return _select(source, np.asarray(move(*map(np.reshape, parts, [value.shape for value in values]))))


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return rearrange(lambda array: array.reshape(shape), x)


def transpose(x: Value, order: Sequence[int]) -> Value:
    if not isinstance(x, Tensor):
        return x.transpose(order)
    return dataclasses.replace(x, shape=tuple(x.shape[a] for a in order), strides=tuple(x.strides[a] for a in order))


def storage_order(*values: Value) -> list[int]:
    """Returns the axes from outermost to innermost in memory, for the first value that is not constant or broadcast.

    Ops store their results in this order. So images stay channels-last between convolutions, with no copies.
    """
    order = list(range(values[0].ndim))
    for x in values:
        long = [axis for axis, length in enumerate(x.shape) if length > 1]
        if isinstance(x, Tensor) and x.node.op != "constant" and all(x.strides[axis] > 0 for axis in long):
            for place, axis in zip(long, sorted(long, key=x.strides.__getitem__, reverse=True), strict=True):
                order[place] = axis
            break
    return order


def restored(x: Value, order: Sequence[int]) -> Value:
    """Undoes `transpose(x, order)`."""
    return transpose(x, sorted(range(len(order)), key=order.__getitem__))


def copy(x: Value) -> Tensor:
    """Returns the value, stored in C order."""
    x = as_tensor(x)
    return x if x.is_contiguous else Node("concat", (x,), x.shape).result(x.dtype, x.bounds)


def expand(x: Value, shape: Sequence[int]) -> Value:
    shape = checked_shape(shape)
    return (
        as_tensor(x, shape)
        if isinstance(x, Tensor) and all(shape)
        else rearrange(lambda a: np.broadcast_to(a, shape), x)
    )


def part(x: Value, index: Any) -> Value:
    return rearrange(lambda array: array[index], x)


def concat(values: Sequence[Value], axis: int) -> Value:
    checked_shape([sum(value.size for value in values)])
    if not _vary(values):
        return np.concatenate([as_constant(value) for value in values], axis)
    axis = range(values[0].ndim)[axis]
    ((before, after),) = {(value.shape[:axis], value.shape[axis + 1 :]) for value in values}
    parts = tuple(as_tensor(value) for value in values if value.size)
    if len(parts) == 1:
        return parts[0]
    shape, order = (*before, sum(each.shape[axis] for each in parts), *after), storage_order(*parts)
    return _stored("concat", parts, shape, order, parts[0].dtype, _hull(parts), order.index(axis))


def stack(values: Sequence[Value], axis: int) -> Value:
    return concat([rearrange(lambda array: np.expand_dims(array, axis), value) for value in values], axis)


def unary(op: str, x: Value) -> Value:
    if not isinstance(x, Tensor):
        return np.asarray(_fold(op, x), x.dtype)
    if x.dtype != FLOAT and op not in ("abs", "relu"):
        raise UnsupportedError(f"it takes the {op} of an integer")
    return _elementwise(op, x.shape, [x], x.dtype, UNBOUNDED if x.dtype == FLOAT else (0, max(map(abs, x.bounds))))


def binary(op: str, left: Operand, right: Operand) -> Value:
    a, b = _typed(left, right)
    shape = a.shape if a.shape == b.shape else checked_shape(np.broadcast_shapes(a.shape, b.shape))
    dtype = BOOL if op in ("less", "equal") else a.dtype
    if not _vary((a, b)):
        return np.asarray(_fold(op, a, b), dtype)
    if (a is b and op in ("min", "max")) or (not isinstance(b, Tensor) and _all(b, OPS[op].neutral)):
        return expand(a, shape)
    bounds = UNBOUNDED if dtype.kind in "fb" else _integer_bounds(op, dtype, bounds_of(a), bounds_of(b))
    return _elementwise(op, shape, [a, b], dtype, bounds)


def add(a: Operand, b: Operand) -> Value:
    return binary("add", a, b)


def sub(a: Operand, b: Operand) -> Value:
    return binary("sub", a, b)


def mul(a: Operand, b: Operand) -> Value:
    return binary("mul", a, b)


def div(a: Operand, b: Operand) -> Value:
    return binary("div", a, b)


def less(a: Operand, b: Operand) -> Value:
    return binary("less", a, b)


def equal(a: Operand, b: Operand) -> Value:
    return binary("equal", a, b)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return binary("min", binary("max", x, low), high)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    yes, no = _typed(if_true, if_false)
    shape = checked_shape(np.broadcast_shapes(condition.shape, yes.shape, no.shape))
    if isinstance(condition, Tensor):
        return _elementwise("where", shape, [condition, yes, no], yes.dtype, _hull((yes, no)))
    if condition.all() or not condition.any():
        return expand(yes if condition.all() else no, shape)
    return rearrange(lambda *arrays: np.where(condition, *arrays), yes, no)


def reinterpret(x: Value, dtype: np.dtype[Any]) -> Value:
    """Returns the value with another dtype, which must be able to hold the values unchanged."""
    if not isinstance(x, Tensor):
        return x.astype(dtype)
    return dataclasses.replace(x, dtype=dtype, bounds=UNBOUNDED if dtype == FLOAT else bounds_of(x))


def reduce(op: str, x: Value, axes: Sequence[int]) -> Value:
    """Reduces over `axes`, and keeps them with length 1."""
    axes = sorted(range(x.ndim)[axis] for axis in axes)
    if not isinstance(x, Tensor):
        result = _fold(op, x, axis=axes[0] if op == "argmax" else tuple(axes), keepdims=True)
        return np.asarray(result, INT64 if op == "argmax" else x.dtype)
    n = math.prod(x.shape[axis] for axis in axes)
    if n == 1:
        return np.zeros(x.shape, INT64) if op == "argmax" else x
    if (order := storage_order(x)) != sorted(order):
        return restored(reduce(op, transpose(x, order), [order.index(axis) for axis in axes]), order)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    runs = rearrange(lambda array: array.transpose(*axes, *kept).reshape(n, *[x.shape[axis] for axis in kept]), x)
    if op in ("reduce_sum", "reduce_max") and x.dtype == FLOAT and n >= 4 * _CHAINS and runs.strides[0] == 1:
        runs = _in_chains(op, runs)
    node = Node(op, (as_tensor(runs),), tuple(1 if axis in axes else length for axis, length in enumerate(x.shape)))
    if op == "argmax":
        return node.result(INT64, (0, n - 1))
    return node.result(x.dtype, x.bounds if op == "reduce_max" else _total_bounds(op, x, n))


def dot(a: Value, b: Value, axis: int) -> Value:
    """Returns the sum of `a * b` along `axis`, and removes that axis. `a` and `b` broadcast."""
    shape = checked_shape(np.broadcast_shapes(a.shape, b.shape))
    if not _vary((a, b)) or a.dtype != FLOAT:
        return rearrange(lambda array: array.squeeze(axis), reduce("reduce_sum", mul(a, b), [axis]))
    runs = [as_tensor(rearrange(lambda array: np.moveaxis(array, axis, 0), as_tensor(x, shape))) for x in (a, b)]
    return Node("dot", tuple(runs), runs[0].shape[1:]).result()


def cumsum(x: Value, axis: int) -> Value:
    if not isinstance(x, Tensor):
        return np.cumsum(x, axis, x.dtype)
    runs = rearrange(lambda array: array.swapaxes(0, axis), x)
    sums = Node("cumsum", (as_tensor(runs),), runs.shape).result(x.dtype, _total_bounds("reduce_sum", x, runs.shape[0]))
    return rearrange(lambda array: array.swapaxes(0, axis), sums)


def gather(choices: Value, index: Value) -> Tensor:
    """`choices[index[i], i]` for each place `i` of `index`. `choices` broadcasts to `[n, *index.shape]`."""
    n = choices.shape[0]
    inputs = as_tensor(choices, checked_shape((n, *index.shape))), _from_the_front(as_tensor(index), n)
    return Node("gather", inputs, index.shape).result(choices.dtype, bounds_of(choices))


def lookup(table: Array, index: Tensor) -> Tensor:
    """`table[index]`."""
    node = Node(
        "lookup", (_from_the_front(index, len(table)),), index.shape + table.shape[1:], as_tensor(table).node.data
    )
    return node.result(table.dtype, bounds_of(table))


def _in_chains(op: str, runs: Value) -> Value:
    """Shortens long runs by reducing every eighth element together. That fills vectors, and a sum rounds less."""
    rest, whole = runs.shape[1:], runs.shape[0] // _CHAINS * _CHAINS
    chains = rearrange(lambda array: np.moveaxis(array[:whole].reshape(-1, _CHAINS, *rest), 1, -1), runs)
    totals = Node(op, (as_tensor(chains),), (*rest, _CHAINS)).result()
    return concat([transpose(totals, [len(rest), *range(len(rest))]), part(runs, slice(whole, None))], 0)


def _elementwise(
    op: str, shape: tuple[int, ...], inputs: Sequence[Value], dtype: np.dtype[Any], bounds: tuple[float, float]
) -> Value:
    tensors = [as_tensor(each, shape) for each in inputs]
    return _stored(op, tensors, shape, storage_order(*tensors), dtype, bounds)


def _stored(
    op: str,
    inputs: Sequence[Tensor],
    shape: tuple[int, ...],
    order: list[int],
    dtype: np.dtype[Any],
    bounds: tuple[float, float],
    axis: int = 0,
) -> Value:
    """Adds a node whose result is stored with its axes in `order`."""
    if order == sorted(order):
        return Node(op, tuple(inputs), shape, axis=axis).result(dtype, bounds)
    moved = tuple(as_tensor(transpose(each, order)) for each in inputs)
    return restored(Node(op, moved, tuple(shape[each] for each in order), axis=axis).result(dtype, bounds), order)


def _select(source: Tensor, indices: Array) -> Value:
    """Selects the elements of `source.node` at these indices. The result is a view where strides allow it."""
    if not indices.size:
        return np.empty(indices.shape, source.dtype)
    node = source.node
    while found := _origin(node, indices):
        node, indices = found
    offset = int(indices.flat[0])
    strides = [
        int(indices.flat[math.prod(indices.shape[axis + 1 :])]) - offset if length > 1 else 0
        for axis, length in enumerate(indices.shape)
    ]
    view = Tensor(node, indices.shape, tuple(strides), offset, source.dtype, source.bounds)
    if np.array_equal(view.indices(), indices):
        return view
    return Node("gather_static", (node.result(),), indices.shape, indices).result(source.dtype, source.bounds)


def _origin(node: Node, indices: Array) -> tuple[Node, Array] | None:
    """Returns the node and indices that a copying node took these elements from, if they have a single source."""
    if node.op == "gather_static":
        return node.inputs[0].node, np.asarray(node.data.ravel()[indices])
    if node.op == "concat" and indices.size < node.size:
        places = list(np.unravel_index(indices, node.shape))
        first, last = places[node.axis].min(), places[node.axis].max()
        start = 0
        for each in node.inputs:
            if start <= first and last < start + each.shape[node.axis]:
                places[node.axis] = places[node.axis] - start
                return each.node, np.asarray(each.indices()[tuple(places)])
            start += each.shape[node.axis]
    return None


def _from_the_front(index: Tensor, n: int) -> Tensor:
    """Makes an index non-negative. Its bounds tell passes/checks.py whether it can be out of range."""
    low, high = index.bounds
    number = reinterpret(index, FLOAT)
    wrapped = as_tensor(where(less(number, 0), add(number, n), number) if low < 0 else number)
    return dataclasses.replace(wrapped, bounds=(0, n - 1) if -n <= low and high < n else UNBOUNDED)


def _fold(op: str, *arguments: Any, **keywords: Any) -> Any:
    function = OPS[op].on_constants
    assert function is not None
    return function(*arguments, **keywords)


def _vary(values: Sequence[Value]) -> bool:
    return any(isinstance(value, Tensor) for value in values)


def _typed(a: Any, b: Any) -> tuple[Value, Value]:
    """Converts a Python number to the dtype of the other operand."""
    if isinstance(a, int | float):
        return np.array(a, b.dtype), b
    return a, np.array(b, a.dtype) if isinstance(b, int | float) else b


def _all(array: Array, number: float | None) -> bool:
    return bool(array.size and array.flat[0] == number and (array == number).all())


def _floats(array: Array) -> Array:
    if array.dtype == FLOAT:
        return array
    floats = array.astype(FLOAT)
    if array.dtype.kind == "f" or not np.array_equal(floats.astype(array.dtype), array):
        raise UnsupportedError(f"it has {array.dtype} values that are not float32 values")
    return floats


def _hull(values: Sequence[Value]) -> tuple[float, float]:
    lows, highs = zip(*(bounds_of(value) for value in values if value.size), UNBOUNDED[::-1], strict=True)
    return min(lows), max(highs)


def _total_bounds(op: str, x: Tensor, n: int) -> tuple[float, float]:
    if x.dtype == FLOAT:
        return UNBOUNDED
    reach = max(map(abs, x.bounds))
    total = reach * n if op == "reduce_sum" else min(reach, EXACT + 1) ** min(n, 25)
    return _exact(x.dtype, -total if x.bounds[0] < 0 else 0, total)


def _integer_bounds(op: str, dtype: np.dtype[Any], a: Sequence[float], b: Sequence[float]) -> tuple[float, float]:
    corners = _fold(op, np.array(a, float)[:, None], np.array(b, float))
    low, high = float(corners.min()), float(corners.max())
    return (low, high) if op in ("min", "max") else _exact(dtype, low, high)


def _exact(dtype: np.dtype[Any], low: float, high: float) -> tuple[float, float]:
    if not max(-EXACT, np.iinfo(dtype).min) <= low <= high <= min(EXACT, np.iinfo(dtype).max):
        raise UnsupportedError(f"it does arithmetic on {dtype} values that may be too large for float32 to hold")
    return low, high
