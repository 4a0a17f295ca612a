"""Operations on a graph's tensors. On constants numpy does them now; on what varies they add steps to the plan.

Every cell is a float32. It holds a boolean as 0 or 1, and an integer exactly: bounds are tracked to prove it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.targets.bytecode import ALARM_INDEX, Plan, Step
from rlserve_runtime.support.arrays import Array

FLOAT, BOOL, INT64 = np.dtype(np.float32), np.dtype(np.bool_), np.dtype(np.int64)
EXACT = 2**24  # Every integer up to this is a float32.
UNBOUNDED = (-math.inf, math.inf)
_MOST_ELEMENTS = 2**25
_MANY_PRODUCTS = 2**18


@dataclass(slots=True, eq=False)
class Varying:
    """A tensor that depends on the row.

    Attributes:
        cells: In the tensor's shape, the cell that holds each element.
        bounds: The least and the greatest that an integer can be.
    """

    plan: Plan
    cells: Array
    dtype: np.dtype[Any] = FLOAT
    bounds: tuple[float, float] = UNBOUNDED

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.cells.shape)

    @property
    def ndim(self) -> int:
        return self.cells.ndim

    @property
    def size(self) -> int:
        return self.cells.size


Value: TypeAlias = Array | Varying
Operand: TypeAlias = Value | float

_NUMPY: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "pow": np.power,
    "product": np.prod,
    "largest": np.max,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}


def _numpy(op: str) -> Callable[..., Any]:
    return _NUMPY.get(op) or getattr(np, op)


def affordable(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape, unless a small file is asking for a huge tensor."""
    lengths = tuple(map(int, shape))
    if math.prod(lengths) > _MOST_ELEMENTS:
        raise UnsupportedError(f"it makes a tensor of shape {list(lengths)}, which is too large")
    return lengths


def known(value: Value) -> Array:
    if isinstance(value, Varying):
        raise UnsupportedError("a shape, axis, weight or condition depends on the observation")
    return value


def cells_from(first: int, shape: tuple[int, ...]) -> Array:
    return np.arange(first, first + math.prod(shape), dtype=np.int64).reshape(shape)


def bounds_of(value: Value) -> tuple[float, float]:
    if isinstance(value, Varying):
        return (0, 1) if value.dtype == BOOL else value.bounds
    return (float(value.min()), float(value.max())) if value.size and value.dtype.kind != "f" else UNBOUNDED


def moved(move: Callable[..., Any], *values: Value) -> Value:
    """Applies a numpy function that only selects and arranges elements."""
    first = _varying(values)
    if first is None:
        return np.asarray(move(*values))
    cells = np.asarray(move(*(cells_of(first.plan, value) for value in values)))
    return Varying(first.plan, cells, first.dtype, first.bounds if len(values) == 1 else _hull(values))


def reshaped(x: Value, shape: Sequence[int]) -> Value:
    return moved(lambda array: array.reshape(shape), x)


def expanded(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == shape else moved(lambda array: np.broadcast_to(array, affordable(shape)), x)


def part(x: Value, index: Any) -> Value:
    return moved(lambda array: array[index], x)


def joined(values: Sequence[Value], axis: int) -> Value:
    affordable([sum(value.size for value in values)])
    return moved(lambda *arrays: np.concatenate(arrays, axis), *values)


def stacked(values: Sequence[Value], axis: int) -> Value:
    return joined([moved(lambda array: np.expand_dims(array, axis), value) for value in values], axis)


def unary(op: str, x: Value) -> Value:
    if not isinstance(x, Varying):
        return np.asarray(_numpy(op)(x), x.dtype)
    if x.dtype != FLOAT and op not in ("abs", "relu"):
        raise UnsupportedError(f"it takes the {op} of an integer")
    bounds = (0, max(map(abs, x.bounds)))
    return Varying(x.plan, _step(x.plan, op, x.shape, x), x.dtype, UNBOUNDED if x.dtype == FLOAT else bounds)


def binary(op: str, left: Operand, right: Operand) -> Value:
    a, b = _typed(left, right)
    shape = a.shape if a.shape == b.shape else affordable(np.broadcast_shapes(a.shape, b.shape))
    dtype = BOOL if op in ("less", "equal") else a.dtype
    first = _varying((a, b))
    if first is None:
        return np.asarray(_numpy(op)(a, b), dtype)
    if (a is b and op in ("min", "max")) or (op in _NEUTRAL and not isinstance(b, Varying) and _all(b, _NEUTRAL[op])):
        return expanded(a, shape)
    bounds = UNBOUNDED if dtype.kind in "fb" else _integer_bounds(op, dtype, bounds_of(a), bounds_of(b))
    return Varying(first.plan, _step(first.plan, op, shape, a, b), dtype, bounds)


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


def clipped(x: Value, low: Operand, high: Operand) -> Value:
    return binary("min", binary("max", x, low), high)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    yes, no = _typed(if_true, if_false)
    shape = affordable(np.broadcast_shapes(condition.shape, yes.shape, no.shape))
    if isinstance(condition, Varying):
        cells = _step(condition.plan, "where", shape, condition, yes, no)
        return Varying(condition.plan, cells, yes.dtype, _hull((yes, no)))
    if condition.all() or not condition.any():
        return expanded(yes if condition.all() else no, shape)
    return moved(lambda *arrays: np.where(condition, *arrays), yes, no)


def relabelled(x: Value, dtype: np.dtype[Any]) -> Value:
    """As another type, which must be able to hold the values unchanged."""
    if not isinstance(x, Varying):
        return x.astype(dtype)
    return Varying(x.plan, x.cells, dtype, UNBOUNDED if dtype == FLOAT else bounds_of(x))


def folded(op: str, x: Value, axes: Sequence[int]) -> Value:
    """The sum, product, largest or argmax over `axes`, which stay, with length 1."""
    axes = sorted(range(x.ndim)[axis] for axis in axes)
    if not isinstance(x, Varying):
        result = _numpy(op)(x, axis=axes[0] if op == "argmax" else tuple(axes), keepdims=True)
        return np.asarray(result, INT64 if op == "argmax" else x.dtype)
    n = math.prod(x.shape[axis] for axis in axes)
    if n == 1:
        return np.zeros(x.shape, INT64) if op == "argmax" else x
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    runs = x.plan.run_of(x.cells.transpose(*axes, *(axis for axis in range(x.ndim) if axis not in axes)))
    cells = cells_from(x.plan.compute(op, math.prod(shape), runs, n=n), shape)
    if op == "argmax":
        return Varying(x.plan, cells, INT64, (0, n - 1))
    return Varying(x.plan, cells, x.dtype, x.bounds if op == "largest" else _total_bounds(op, x, n))


def running_sum(x: Value, axis: int) -> Value:
    if not isinstance(x, Varying):
        return np.cumsum(x, axis, x.dtype)
    runs = x.cells.swapaxes(0, axis)
    first = x.plan.compute("cumsum", runs[0].size, x.plan.run_of(runs), n=len(runs))
    bounds = _total_bounds("sum", x, len(runs))
    return Varying(x.plan, cells_from(first, runs.shape).swapaxes(0, axis), x.dtype, bounds)


def picked(choices: Value, index: Value) -> Varying:
    """`choices[index[i], i]` for each place `i` of `index`. `choices` broadcasts to `[n, *index.shape]`."""
    assert isinstance(index, Varying)
    plan, n = index.plan, choices.shape[0]
    runs = _run(plan, choices, affordable((n, *index.shape)))
    first = plan.compute("pick", index.size, runs, _run(plan, _checked(index, n), index.shape), n=n)
    return Varying(plan, cells_from(first, index.shape), choices.dtype, bounds_of(choices))


def looked_up(table: Array, index: Varying) -> Varying:
    """`table[index]`."""
    plan, n, width, data = index.plan, len(table), table[0].size, _floats(table)
    out = plan.block(index.size * width)
    for place, cell in enumerate(cells_of(plan, _checked(index, n)).ravel().tolist()):
        plan.steps.append(Step("lookup", width, out + place * width, (cell,), n, data=data))
    return Varying(plan, cells_from(out, index.shape + table.shape[1:]), table.dtype, bounds_of(table))


def dense(x: Value, weights: Array) -> Value:
    """`x @ weights`, for a matrix of weights."""
    n, width = weights.shape
    shape = affordable((*x.shape[:-1], width))
    if not isinstance(x, Varying):
        if x.size * width > _MOST_ELEMENTS:
            raise UnsupportedError("it multiplies large constants")
        return np.asarray(x @ weights)
    if not x.dtype == weights.dtype == FLOAT or x.shape[-1] != n:
        raise UnsupportedError(f"it multiplies {x.dtype} {list(x.shape)} by {weights.dtype} {list(weights.shape)}")
    out, bias = x.plan.block(math.prod(shape)), np.zeros(width, FLOAT)
    if x.size // n > 16 and x.size * width > _MANY_PRODUCTS:
        x.plan.drawback("it applies a large layer to many parts of one observation")
    runs = [x.plan.run_of(row) for row in x.cells.reshape(-1, n)]
    for place, run in enumerate(runs):  # In ascending order, as each may write past its end.
        x.plan.steps.append(Step("dense", width, out + place * width, (run,), n, data=weights, bias=bias))
    return Varying(x.plan, cells_from(out, shape))


def check(op: str, x: Value, alarm: int, plan: Plan) -> None:
    """Raises the alarm in any row where `x` is not all finite, or for "require" not all true."""
    plan.steps.append(Step(op, x.size, operands=(_run(plan, x, x.shape),), n=alarm))


def _checked(index: Varying, n: int) -> Value:
    """An index that counts from the front, with an alarm if it can be out of range."""
    low, high = index.bounds
    number = relabelled(index, FLOAT)
    if low < -n or high >= n:
        check("require", equal(clipped(number, -n, n - 1), number), ALARM_INDEX, index.plan)
    return where(less(number, 0), add(number, n), number) if low < 0 else number


def _varying(values: Sequence[Value]) -> Varying | None:
    return next((value for value in values if isinstance(value, Varying)), None)


def _typed(a: Any, b: Any) -> tuple[Value, Value]:
    """A Python number takes the type of the other operand."""
    if isinstance(a, int | float):
        return np.array(a, b.dtype), b
    return a, np.array(b, a.dtype) if isinstance(b, int | float) else b


def _all(array: Array, number: float) -> bool:
    return bool(array.size and array.flat[0] == number and (array == number).all())


def _floats(array: Array) -> Array:
    if array.dtype == FLOAT:
        return array
    floats = array.astype(FLOAT)
    if array.dtype.kind == "f" or not np.array_equal(floats.astype(array.dtype), array):
        raise UnsupportedError(f"it has {array.dtype} values that are not float32 values")
    return floats


def cells_of(plan: Plan, value: Value) -> Array:
    if isinstance(value, Varying):
        return value.cells
    return cells_from(plan.constant(_floats(value)) if value.size else 0, value.shape)


def _run(plan: Plan, value: Value, shape: tuple[int, ...]) -> int:
    array = value.cells if isinstance(value, Varying) else _floats(value)
    if array.shape != shape:
        array, narrow = np.empty(shape, array.dtype), array
        array[...] = narrow
    return plan.run_of(array) if isinstance(value, Varying) else plan.constant(array)


def _step(plan: Plan, op: str, shape: tuple[int, ...], *operands: Value) -> Array:
    return cells_from(plan.compute(op, math.prod(shape), *[_run(plan, each, shape) for each in operands]), shape)


def _hull(values: Sequence[Value]) -> tuple[float, float]:
    lows, highs = zip(*(bounds_of(value) for value in values if value.size), UNBOUNDED[::-1], strict=True)
    return min(lows), max(highs)


def _total_bounds(op: str, x: Varying, n: int) -> tuple[float, float]:
    if x.dtype == FLOAT:
        return UNBOUNDED
    reach = max(map(abs, x.bounds))
    total = reach * n if op == "sum" else min(reach, EXACT + 1) ** min(n, 25)
    return _exact(x.dtype, -total if x.bounds[0] < 0 else 0, total)


def _integer_bounds(op: str, dtype: np.dtype[Any], a: Sequence[float], b: Sequence[float]) -> tuple[float, float]:
    corners = _numpy(op)(np.array(a, float)[:, None], np.array(b, float))
    low, high = float(corners.min()), float(corners.max())
    return (low, high) if op in ("min", "max") else _exact(dtype, low, high)


def _exact(dtype: np.dtype[Any], low: float, high: float) -> tuple[float, float]:
    if not max(-EXACT, np.iinfo(dtype).min) <= low <= high <= min(EXACT, np.iinfo(dtype).max):
        raise UnsupportedError(f"it does arithmetic on {dtype} values that may be too large for float32 to hold")
    return low, high
