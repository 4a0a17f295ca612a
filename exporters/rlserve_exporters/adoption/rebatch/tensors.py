"""Keeps track of a one-row graph's tensors while they gain a batch axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.onnx_graph.builder import GraphBuilder

Shape = tuple[int, ...]

_FLOAT = np.dtype(np.float32)


class NoRule(Exception):
    """This use of an op cannot be rewritten for a batch."""


@dataclass(frozen=True)
class _Held:
    """One batched value, with the tensor that holds it in each shape requested so far."""

    dtype: np.dtype[Any]
    views: dict[Shape, str] = field(default_factory=dict)


class BatchedTensors:
    """The batched counterpart of each tensor of a probed graph.

    A counterpart is reshaped only when an op needs it, so the squeezes and reshapes that exporters leave
    cost nothing. float64 becomes float32, which is all that GPU providers have.
    """

    def __init__(self, graph: GraphBuilder, probe: Probe, inputs: Mapping[str, tuple[str, Shape]]) -> None:
        self.graph, self.probe = graph, probe
        self._held: dict[str, _Held] = {}
        self._any_input = next(iter(inputs.values()))
        for name in probe.inputs:
            tensor, shape = inputs[name.removesuffix("#row")]
            # uint8 values are already exact. Any other type is cast, so that it rounds as in the original.
            exact = self.dtype(name) in (np.float32, np.uint8)
            self.put(name, tensor if exact else self.cast(tensor, self.dtype(name)), shape, _FLOAT if exact else None)

    def shape(self, name: str) -> Shape:
        """Returns the tensor's shape in the original graph, for one row."""
        value = self.probe.values[name]
        if not isinstance(value, np.ndarray) or not value.size:
            raise NoRule
        return tuple(value.shape)

    def dtype(self, name: str) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.probe.values[name].dtype
        return _FLOAT if dtype == np.float64 else dtype

    def varies(self, name: str) -> bool:
        return bool(self.probe.origins(name))

    def known(self, node: onnx.NodeProto, position: int, default: Any = None) -> Any:
        """Returns the value of a constant operand, or `default` if it is absent. Raises `NoRule` if it varies."""
        if position >= len(node.input) or not node.input[position]:
            return default
        if self.varies(node.input[position]):
            raise NoRule
        return self.probe.values[node.input[position]]

    def put(self, name: str, tensor: str, shape: Sequence[int], dtype: np.dtype[Any] | None = None) -> None:
        """Notes that `tensor` is `[-1, *shape]`, and holds the elements of `name` in order."""
        self._held[name] = _Held(dtype or self.dtype(name), {tuple(shape): tensor})

    def relabel(self, node: onnx.NodeProto) -> None:
        self._held[node.output[0]] = self._held[node.input[0]]

    def pass_over(self, node: onnx.NodeProto) -> None:
        """Gives the node's outputs placeholders, so that the rewrite can continue and find every op with no rule."""
        self._held |= {name: _Held(_FLOAT, {(): self._any_input[0]}) for name in node.output}

    def view(self, name: str, shape: Sequence[int], dtype: np.dtype[Any] | None = None) -> str:
        """Returns the batched tensor as `[-1, *shape]`. A constant is repeated for every row."""
        shape, dtype = tuple(shape), dtype or self.dtype(name)
        if name not in self._held:
            self.put(name, self._repeated(self.probe.values[name]), (self.probe.values[name].size,), _FLOAT)
        held = self._held[name]
        if shape not in held.views:
            held.views[shape] = self.graph.reshape(next(iter(held.views.values())), *shape)
        return held.views[shape] if held.dtype == dtype else self.cast(held.views[shape], dtype)

    def whole(self, name: str) -> str:
        return self.view(name, self.shape(name))

    def as_float(self, name: str, shape: Shape) -> str:
        return self.view(name, shape, _FLOAT)

    def operand(self, name: str, shape: Sequence[int]) -> Any:
        """Returns an operand for an op that broadcasts: a batched tensor, or a constant with no batch axis."""
        if self.varies(name):
            return self.view(name, shape)
        value = self.probe.values[name]
        return value.reshape(()) if value.size == 1 else value.reshape(np.trim_zeros(np.array(shape) - 1, "f") + 1)

    def cast(self, tensor: str, dtype: np.dtype[Any]) -> str:
        return self.graph("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _repeated(self, value: Any) -> str:
        tensor, shape = self._any_input
        flat = tensor if len(shape) == 1 else self.graph.reshape(tensor, math.prod(shape))
        column = self.graph.columns(flat, 0, 1, math.prod(shape))
        return self.graph("Add", self.graph("Sub", column, column), value.astype(np.float32).ravel())
