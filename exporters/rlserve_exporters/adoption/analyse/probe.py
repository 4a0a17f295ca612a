"""A graph together with one run of it. Declarations can be wrong, so shapes and constants are read from the run."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rlserve_exporters.onnx_graph.builder import VIEW_OPS
from rlserve_exporters.onnx_graph.large_weights import Weights, as_inputs
from rlserve_runtime.engines.onnxruntime.engine import cpu_session, session_options
from rlserve_runtime.format.onnx_proto import readers
from rlserve_runtime.support.arrays import Array

_RAGGED_OPS = frozenset({"NonZero", "Compress", "Unique", "NonMaxSuppression", "Loop", "If", "Range"})


class RunError(Exception):
    """onnxruntime could not load or run a graph. Its own errors share no base class."""


class Probe:
    """Answers questions about a graph's tensors. The graph may be extended, and is then run again.

    Attributes:
        examples: A value for every input.
        rows: How many rows the examples hold: 1, unless the graph runs at no other batch size.
        batched: Whether the graph has a batch axis.
        weights: Those that the model names, but does not hold.
        fixed: The inputs that always keep their example value.
        draws: The tensors that were random, each with its kind: "normal", "uniform" or "choice".
        lifted: The inputs that the original draws itself.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        examples: Mapping[str, Array],
        rows: int = 1,
        batched: bool = True,
        weights: Weights | None = None,
    ):
        self.model, self.examples, self.rows, self.batched = model, dict(examples), rows, batched
        self.weights = weights or {}
        self.fixed: set[str] = set()
        self.draws: dict[str, str] = {}
        self.lifted: set[str] = set()

    @property
    def inputs(self) -> list[str]:
        """The inputs that are neither fixed nor random draws."""
        return [name for name in self.examples if name not in self.fixed and name not in self.draws]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.model.graph.output]

    @functools.cached_property
    def producers(self) -> dict[str, onnx.NodeProto]:
        return {name: node for node in self.model.graph.node for name in node.output if name}

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """The value of every tensor for the example inputs."""
        weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.model.graph.initializer}
        return {**weights, **self.weights, **self.examples, **self.runner(self.producers)(self.examples)}

    @property
    def weight_names(self) -> list[str]:
        return [*(tensor.name for tensor in self.model.graph.initializer), *self.weights]

    def runner(self, tensors: Iterable[str]) -> Callable[[Mapping[str, Array]], dict[str, Any]]:
        return runner(self.model, tensors, self.weights)

    @functools.cached_property
    def _origins(self) -> dict[str, frozenset[str]]:
        origins = {name: frozenset([name]) for name in self.inputs}
        origins |= {name: frozenset([name]) for name in self.draws if name in self.examples}
        ragged: set[str] = set()  # Tensors whose shape may depend on input values.
        for node in self.model.graph.node:
            reads = [name for reader in readers(node) for name in reader.input]
            if node.op_type in ("Shape", "Size") and ragged.isdisjoint(reads):
                reads = []
            elif node.op_type == "CastLike":
                reads = reads[:1]
            found = frozenset[str]().union(*(origins.get(name, ()) for name in reads))
            if found and (node.op_type in _RAGGED_OPS or not ragged.isdisjoint(reads)):
                ragged.update(node.output)
            origins |= {name: found | ({name} & self.draws.keys()) for name in node.output if name}
        return origins

    def origins(self, *tensors: str) -> frozenset[str]:
        """Returns the inputs and random draws that these tensors' values depend on. A constant has none."""
        return frozenset[str]().union(*(self._origins.get(name, ()) for name in tensors))

    def is_random(self, tensor: str) -> bool:
        return not self.origins(tensor).isdisjoint({*self.draws, *self.lifted})

    def upstream(self, tensors: Iterable[str]) -> list[onnx.NodeProto]:
        """Returns the nodes that these tensors depend on, in order, without those that compute only constants."""
        needed, nodes = set(tensors), []
        for node in reversed(self.model.graph.node):
            if not needed.isdisjoint(node.output) and self.origins(*node.output):
                nodes.append(node)
                needed.update(name for reader in readers(node) for name in reader.input if name)
        return nodes[::-1]

    def consumers(self, tensor: str, *ops: str) -> Iterator[onnx.NodeProto]:
        return (node for node in self.model.graph.node if tensor in node.input and (node.op_type in ops or not ops))

    def made_by(self, tensor: str, *ops: str) -> onnx.NodeProto | None:
        """The node that writes the tensor, if it is one of `ops`."""
        node = self.producers.get(tensor)
        return node if node is not None and node.op_type in ops else None

    def behind_views(self, tensor: str) -> str:
        """The earliest tensor that has the same elements in the same order."""
        while (node := self.producers.get(tensor)) is not None and tensor not in self.draws and self.is_view(node):
            tensor = node.input[0]
        return tensor

    def is_view(self, node: onnx.NodeProto) -> bool:
        if node.op_type in VIEW_OPS:
            return not self.origins(*node.input[1:])
        if node.op_type not in ("Cast", "CastLike", "Concat", "Expand", "Transpose", "Dropout", "Tile"):
            return False
        if node.op_type not in ("Concat", "CastLike") and self.origins(*node.input[1:]):
            return False
        before, after = self.values[node.input[0]], self.values[node.output[0]]
        if node.op_type == "Transpose":
            order = [axis for axis in attribute(node, "perm", range(before.ndim)[::-1]) if before.shape[axis] > 1]
            return order == sorted(order)
        keeps_values = before.dtype == after.dtype or after.dtype in (np.float32, np.float64)
        return bool(before.size == after.size and (keeps_values or before.dtype.kind == after.dtype.kind == "i"))

    def row_shape(self, tensor: str) -> tuple[int, ...]:
        """Returns the tensor's shape without the batch axis."""
        shape = list(self.values[tensor].shape)
        axis = self.batch_axis(tuple(shape))
        if axis is not None:
            del shape[axis]
        return tuple(shape)

    def row_size(self, tensor: str) -> int:
        return math.prod(self.row_shape(tensor))

    def batch_axis(self, shape: tuple[int, ...]) -> int | None:
        return batch_axis(shape, self.rows) if self.batched or len(shape) > 1 else None

    def fix(self, name: str, value: float) -> None:
        self.examples[name] = np.full_like(self.examples[name], value)
        self.fixed.add(name)
        self.changed()

    def add(self, name: str, op: str, *operands: Any, **attributes: Any) -> str:
        """Appends a node and returns its output's name. An operand that is not a tensor name becomes a constant."""
        graph = self.model.graph
        taken = {*self.producers, *self.examples, *self.weight_names}
        while name in taken:
            name += "'"
        names = [each if isinstance(each, str) else f"{name}#{i}" for i, each in enumerate(operands)]
        for operand, own in zip(operands, names, strict=True):
            if not isinstance(operand, str):
                graph.initializer.append(numpy_helper.from_array(np.asarray(operand), own))
        graph.node.append(helper.make_node(op, names, [name], **attributes))
        self.changed()
        return name

    def side_by_side(self, name: str, tensors: list[str]) -> str:
        """Flattens each tensor's rows and concatenates them along axis 1. A single tensor is returned as it is."""
        if len(tensors) == 1:
            return tensors[0]
        flat = [self.add(f"{name}{i}", "Reshape", each, [self.rows, -1]) for i, each in enumerate(tensors)]
        return self.add(name, "Concat", *flat, axis=1)

    def changed(self) -> None:
        for name in ("producers", "values", "_origins"):
            vars(self).pop(name, None)


def batch_axis(shape: tuple[int | None, ...], rows: int) -> int | None:
    """Returns the batch axis: 0, or 1 for recurrent state laid out `[layers, batch, size]`, or None."""
    if shape[:1] == (rows,):
        return 0
    return 1 if len(shape) == 3 and shape[1] == rows else None


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def runner(
    model: onnx.ModelProto, tensors: Iterable[str], weights: Weights | None = None
) -> Callable[[Mapping[str, Array]], dict[str, Any]]:
    """Returns a function that runs the graph with no optimisation, ignoring the shapes that it declares."""
    import onnxruntime as ort  # After rlserve_runtime, which turns its telemetry off.

    names, unshaped = list(dict.fromkeys(tensors)), onnx.ModelProto()
    unshaped.CopyFrom(model)
    del unshaped.graph.output[:], unshaped.graph.value_info[:]
    unshaped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for value in unshaped.graph.input:
        value.type.tensor_type.ClearField("shape")
    unshaped.graph.input.extend(as_inputs(weights or {}))
    options = session_options(1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = cpu_session(unshaped, options)
    except Exception as error:
        raise RunError(str(error).strip()) from error

    def run(inputs: Mapping[str, Array]) -> dict[str, Any]:
        try:
            return dict(zip(names, session.run(names, {**inputs, **(weights or {})}), strict=True))
        except Exception as error:
            raise RunError(str(error).strip()) from error

    return run
