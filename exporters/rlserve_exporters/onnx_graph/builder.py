"""A small way to write ONNX graphs as expressions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rlserve_exporters.onnx_graph import large_weights
from rlserve_runtime.format.shortcuts import Shortcut
from rlserve_runtime.support.arrays import Array

VIEW_OPS = frozenset({"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"})
"""The ops that keep their first input's elements, in the same order."""

_WORTH_SHARING = 128


class GraphBuilder:
    """Collects nodes in order: `y = graph("Mul", x, 2.0)`.

    A tensor is its name. Any other operand becomes a constant: floats as float32, integers as int64.

    Attributes:
        large: With `sets_aside`, the large constants, which are then not among the initializers.
    """

    def __init__(self, sets_aside: bool = False) -> None:
        self.large: dict[str, Array] = {}
        self._sets_aside = sets_aside
        self._weights: dict[tuple[Any, ...], list[tuple[str, Array]]] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.shortcuts: list[Shortcut] = []
        self._count = 0

    def __call__(self, op: str, *operands: Any, **attributes: Any) -> str:
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        output = self.new_name()
        self.nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def new_name(self) -> str:
        self._count += 1
        return f"t/{self._count}"  # No input or output can have a slash in its name.

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        if array.size >= _WORTH_SHARING:  # A diffusion policy uses each layer many times.
            alike = self._weights.setdefault((array.shape, array.dtype, array.flat[:_WORTH_SHARING].tobytes()), [])
            if known := next((name for name, each in alike if np.array_equal(each, array)), None):
                return known
            alike.append((name := self.new_name(), array))
        else:
            name = self.new_name()
        if self._sets_aside and array.size >= large_weights.LARGE_TENSOR:
            self.large[name] = np.ascontiguousarray(array)
        else:
            self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def shortcut(self, tensor: str, use: str, when: Mapping[str, float]) -> str:
        """Records that `use` can replace `tensor` when the inputs in `when` have those values."""
        self.shortcuts.append(Shortcut(dict(when), tensor, use))
        return tensor

    def reshape(self, tensor: str, *shape: int) -> str:
        """Reshapes to `[B, *shape]`."""
        return self("Reshape", tensor, [-1, *shape])

    def columns(self, tensor: str, start: int, count: int, total: int) -> str:
        """Slices `count` columns from `start` along axis 1, whose length is `total`."""
        return tensor if count == total else self("Slice", tensor, [start], [start + count], [1])

    def take(self, tensor: str, columns: Sequence[int]) -> str:
        """Picks these positions of the last axis."""
        return self("Gather", tensor, list(columns), axis=-1)

    def sum(self, tensor: str) -> str:
        """Adds up each row of a matrix."""
        return self("ReduceSum", tensor, [1], keepdims=0)

    def concat(self, tensors: list[str], axis: int = 1) -> str:
        return tensors[0] if len(tensors) == 1 else self("Concat", *tensors, axis=axis)

    def to_float(self, tensor: str) -> str:
        return self("Cast", tensor, to=onnx.TensorProto.FLOAT)
