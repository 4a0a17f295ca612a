"""The few operations that an ONNX builder, TensorFlow and numpy all have. Processing is written once, against them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

Tensor: TypeAlias = Any


class Ops(Protocol):
    """The interface of `GraphBuilder`. Ops have their ONNX names, and axis 0 is always the batch."""

    def __call__(self, op: str, *operands: Any) -> Tensor: ...
    def constant(self, value: Any) -> Tensor: ...
    def reshape(self, tensor: Tensor, *shape: int) -> Tensor: ...
    def columns(self, tensor: Tensor, start: int, count: int, total: int) -> Tensor: ...
    def take(self, tensor: Tensor, columns: Sequence[int]) -> Tensor: ...
    def concat(self, tensors: list[Tensor], axis: int = 1) -> Tensor: ...
    def sum(self, tensor: Tensor) -> Tensor: ...
    def to_float(self, tensor: Tensor) -> Tensor: ...
    def shortcut(self, tensor: Tensor, use: Tensor, when: Mapping[str, float]) -> Tensor: ...


@dataclass(frozen=True)
class ArrayOps:
    """Implements `Ops` for an array library, given that library's function for each op."""

    functions: Mapping[str, Callable[..., Tensor]]

    def __call__(self, op: str, *operands: Any) -> Tensor:
        return self.functions[op](*operands)

    def constant(self, value: Any) -> Tensor:
        return self("Constant", np.asarray(value, np.float32))

    def reshape(self, tensor: Tensor, *shape: int) -> Tensor:
        return self("Reshape", tensor, [-1, *shape])

    def columns(self, tensor: Tensor, start: int, count: int, total: int) -> Tensor:
        return tensor if count == total else tensor[:, start : start + count]

    def take(self, tensor: Tensor, columns: Sequence[int]) -> Tensor:
        return self("Gather", tensor, list(columns))

    def concat(self, tensors: list[Tensor], axis: int = 1) -> Tensor:
        return tensors[0] if len(tensors) == 1 else self("Concat", tensors, axis)

    def sum(self, tensor: Tensor) -> Tensor:
        return self("ReduceSum", tensor, 1)

    def to_float(self, tensor: Tensor) -> Tensor:
        return self("Cast", tensor, np.float32)

    def shortcut(self, tensor: Tensor, use: Tensor, when: Mapping[str, float]) -> Tensor:
        return tensor


NUMPY = ArrayOps(
    {
        "Add": np.add,
        "Sub": np.subtract,
        "Mul": np.multiply,
        "Div": np.divide,
        "Max": np.maximum,
        "Min": np.minimum,
        "Clip": np.clip,
        "Log": np.log,
        "Exp": np.exp,
        "Sqrt": np.sqrt,
        "Sin": np.sin,
        "Cos": np.cos,
        "Greater": np.greater,
        "Where": np.where,
        "ReduceSum": np.sum,
        "Gather": lambda tensor, columns: np.take(tensor, columns, axis=-1),
        "Reshape": np.reshape,
        "Concat": np.concatenate,
        "Cast": np.asarray,
        "Constant": np.asarray,
    }
)


def per_element(values: Sequence[float], shape: tuple[int, ...]) -> Any:
    """Returns a key's values as an operand. A single value applies to every element."""
    return np.array(values, np.float32).reshape(shape if len(values) > 1 else ())


def float_bounds(bounds: Sequence[float | None], open_end: float, shape: tuple[int, ...]) -> Any:
    """Returns `low` or `high` as an operand. `open_end` is -1 or 1, the sign of a missing bound."""
    largest = open_end * float(np.finfo(np.float32).max)
    return per_element([largest if each is None else each for each in bounds], shape)


def zero_column(ops: Ops, tensor: Tensor, size: int) -> Tensor:
    """Returns zeros `[B, 1]`, for a tensor with `size` values in a row. Unlike `Shape`, these ops stay on a GPU."""
    return ops("Clip", ops.columns(ops.reshape(ops.to_float(tensor), size), 0, 1, size), 0.0, 0.0)
