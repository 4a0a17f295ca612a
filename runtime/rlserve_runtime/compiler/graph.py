"""The tensor graph: what one row of a step computes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rlserve_runtime.support.arrays import Array

FLOAT, BOOL, INT64 = np.dtype(np.float32), np.dtype(np.bool_), np.dtype(np.int64)
UNBOUNDED = (-math.inf, math.inf)

Role = Literal["observation", "mask", "setting", "state", "noise", "action", "log_prob", "extra", "next_state"]


@dataclass(frozen=True)
class Port:
    """An input or output. The shape is that of one row."""

    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One use of an op. Its result is `size` values in C order. ops.py lists the attributes that each op uses."""

    op: str
    inputs: tuple["Tensor", ...]
    shape: tuple[int, ...]
    data: Any = None
    bias: Any = None
    activation: str | None = None
    axis: int = 0
    port: Port | None = None
    flag: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_layer(self) -> bool:
        return self.op in ("dense", "conv", "depthwise")

    def result(self, dtype: np.dtype[Any] = FLOAT, bounds: tuple[float, float] = UNBOUNDED) -> "Tensor":
        return Tensor(self, self.shape, dense_strides(self.shape), 0, dtype, bounds)


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A view of a node's result. So a reshape, slice, transpose or broadcast adds no node.

    Attributes:
        strides, offset: In elements.
        dtype: The tensor's dtype in ONNX. The values are always stored as float32.
        bounds: An integer tensor's lowest and highest possible value. They show that float32 holds it exactly.
    """

    node: Node
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: np.dtype[Any]
    bounds: tuple[float, float]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.axes() in ((), ((self.size, 1),))

    @property
    def is_whole(self) -> bool:
        """Whether the view covers all of the node's result, in order."""
        return self.size == self.node.size and self.is_contiguous

    def axes(self, start: int = 0, stop: int | None = None) -> tuple[tuple[int, int], ...]:
        """Returns the fewest `(length, stride)` pairs that visit the same elements in the same order as these axes."""
        merged: list[tuple[int, int]] = []
        for length, stride in zip(self.shape[start:stop], self.strides[start:stop], strict=True):
            if length > 1:
                outer = merged.pop()[0] if merged and merged[-1][1] == length * stride else 1
                merged.append((outer * length, stride))
        return tuple(merged)

    def indices(self) -> Array:
        """Returns each element's index in the node's result, as an array of the tensor's shape."""
        return (self.offset + self.offsets()).reshape(self.shape)

    def values(self) -> Array:
        """Returns the elements of a view of a constant."""
        return np.asarray(self.node.data.ravel()[self.indices()])

    def offsets(self, start: int = 0, stop: int | None = None) -> Array:
        """Returns how far each element of these axes is from the first, as a flat array."""
        places = np.zeros(1, np.int64)
        for length, stride in self.axes(start, stop):
            places = (places[:, None] + np.arange(length) * stride).ravel()
        return places


@dataclass(frozen=True)
class Graph:
    """A list of nodes in topological order: each node comes after the nodes that it reads."""

    nodes: list[Node]

    @classmethod
    def reaching(cls, roots: Iterable[Node]) -> "Graph":
        """Returns the graph of the roots and all nodes that they depend on, each placed as late as possible."""
        ordered: dict[Node, None] = {}
        stack = [(node, False) for node in reversed(list(roots))]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                ordered[node] = None
            elif node not in ordered:
                stack += [(node, True), *[(each.node, False) for each in reversed(node.inputs)]]
        return cls(list(ordered))

    @property
    def inputs(self) -> list[Port]:
        return [node.port for node in self.nodes if node.op == "input" and node.port]

    @property
    def outputs(self) -> list[Port]:
        return [node.port for node in self.nodes if node.op == "output" and node.port]

    @property
    def layers(self) -> list[Node]:
        return [node for node in self.nodes if node.is_layer]

    @property
    def multiply_adds(self) -> int:
        products = sum(node.inputs[0].size for node in self.nodes if node.op == "matmul")
        return products + sum(layer.size * len(layer.data) for layer in self.layers)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
