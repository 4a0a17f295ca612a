"""Adds nodes to a graph, without the `onnx` package."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlserve_runtime.format.manifest import TensorType
from rlserve_runtime.format.onnx_proto import CODES, add_initializer
from rlserve_runtime.support.arrays import Array

_INT_ATTRIBUTE = 2


class Nodes:
    """Removes everything but the weights from a graph, and then adds new nodes. Tensors are named by strings."""

    def __init__(self, graph: Any) -> None:
        self._graph, self._numbers = graph, itertools.count()
        for field in ("node", "input", "output", "value_info"):
            graph.ClearField(field)

    def __call__(self, op: str, *inputs: str | Array | np.generic, name: str | None = None, **attributes: int) -> str:
        reads = [each if isinstance(each, str) else self._constant(np.asarray(each)) for each in inputs]
        node = self._graph.node.add(op_type=op, input=reads, output=[name or self._fresh()])
        for key, value in attributes.items():
            node.attribute.add(name=key, i=value, type=_INT_ATTRIBUTE)
        return str(node.output[0])

    def input(self, name: str, kind: TensorType) -> str:
        """Adds an input. The batch axis is dynamic, and so is any axis given with size 0."""
        tensor = self._graph.input.add(name=name).type.tensor_type
        tensor.elem_type = CODES[kind.dtype]
        for size in (0, *kind.shape):
            tensor.shape.dim.add(dim_value=size or None)
        return name

    def output(self, name: str, dtype: str) -> None:
        self._graph.output.add(name=name).type.tensor_type.elem_type = CODES[dtype]

    def cast(self, tensor: str, dtype: str, name: str | None = None) -> str:
        """Adds a Cast. onnxruntime removes a Cast that changes nothing."""
        return self("Cast", tensor, to=CODES[dtype], name=name)

    def reshape(self, tensor: str, row: Sequence[int], name: str | None = None) -> str:
        return self("Reshape", tensor, np.array([-1, *row], np.int64), name=name)

    def flat(self, tensor: str, kind: TensorType) -> str:
        """Returns the tensor as a float32 matrix."""
        return self.reshape(self.cast(tensor, "float32"), [math.prod(kind.shape)])

    def row_sums(self, matrix: str) -> str:
        return self("ReduceSum", matrix, np.array([1], np.int64))

    def _constant(self, value: Array) -> str:
        add_initializer(self._graph, name := self._fresh(), value)
        return name

    def _fresh(self) -> str:
        return f"io/{next(self._numbers)}"
