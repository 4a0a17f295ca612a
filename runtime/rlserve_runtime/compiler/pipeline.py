"""Compiles a policy's ONNX bytes to the tensor graph of one of its variants."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler import builder as v
from rlserve_runtime.compiler.from_onnx.walk import evaluate
from rlserve_runtime.compiler.graph import UNBOUNDED, Graph, Node, Port, Role
from rlserve_runtime.compiler.ops import OPS, Kind
from rlserve_runtime.compiler.passes.checks import add_checks
from rlserve_runtime.compiler.passes.quantise import quantise
from rlserve_runtime.compiler.passes.simplify import simplify
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.format.manifest import ACTION, MASK, NEXT_STATE, OBSERVATION, STATE, Manifest, TensorType
from rlserve_runtime.format.shortcuts import prune
from rlserve_runtime.support import limits

MOST_VALUES = 2**22
"""The most values that one row may compute. It limits the memory that a file can make a target use."""

# Roles by tensor name or prefix. Any other input is an observation, and any other output is an extra.
_INPUTS: dict[str, Role] = {
    "noise": "noise",
    "temperature": "setting",
    "epsilon": "setting",
    MASK: "mask",
    STATE: "state",
}
_OUTPUTS: dict[str, Role] = {"log_prob": "log_prob", ACTION: "action", NEXT_STATE: "next_state"}


class Compiler:
    """Compiles one ONNX model. With a manifest, a graph that outputs `log_prob` also gets the checks of a step.

    Attributes:
        inputs, outputs: The model's batched tensors, as it declares them.
    """

    def __init__(self, data: bytes, manifest: Manifest | None = None, weights: str = "float32") -> None:
        self._data, self._manifest, self._weights = data, manifest, weights
        declared = onnx_proto.Model.FromString(data).graph
        self.inputs: Mapping[str, TensorType] = onnx_proto.batched_types(declared.input)
        self.outputs: Mapping[str, TensorType] = onnx_proto.batched_types(declared.output)

    def graph(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> Graph:
        """Returns the graph for calls where each input in `fixed` is filled with that value. Next state is last."""
        model = prune(self._data, fixed, outputs)
        with _broken_graphs_refused():
            inputs = {name: self._input(name, fixed.get(name)) for name in self.inputs}
            results = evaluate(model, inputs)
            ordered = sorted(outputs, key=lambda name: name.startswith(NEXT_STATE))
            unread = [v.as_tensor(value).node for name, value in inputs.items() if name not in fixed]
            graph = Graph.reaching([*(self._output(name, results[name]) for name in ordered), *unread])
            graph = simplify(add_checks(graph, self._manifest if "log_prob" in outputs else None))
        graph = quantise(graph, self._weights)
        computed = [node for node in graph.nodes if node.op != "constant" and OPS[node.op].kind is not Kind.EFFECT]
        if sum(node.size for node in computed) > MOST_VALUES:
            raise UnsupportedError("it computes too many values for each row")
        limits.OPERATIONS.check(graph.multiply_adds, "it", UnsupportedError)
        return graph

    def _input(self, name: str, fixed: float | None) -> v.Value:
        kind = self.inputs[name]
        shape = v.checked_shape((1, *kind.shape))
        if fixed is not None:
            return np.full(shape, fixed, kind.dtype)
        bounds = {"float32": UNBOUNDED, "uint8": (0, 255)}.get(kind.dtype)
        for entry in self._manifest.observations if self._manifest and kind.dtype == "int32" else ():
            if name == OBSERVATION + entry.tensor and entry.sizes and entry.start:
                bounds = min(entry.start), max(map(sum, zip(entry.start, entry.sizes, strict=True))) - 1
        if bounds is None or (kind.dtype == "int32" and max(map(abs, bounds)) >= v.EXACT):
            raise UnsupportedError(f"its input {name} has values that float32 cannot hold")
        return Node("input", (), shape, port=_port(name, kind, _INPUTS, "observation")).result(
            np.dtype(kind.dtype), bounds
        )

    def _output(self, name: str, value: v.Value) -> Node:
        kind = self.outputs.get(name)  # The versions have no batch axis.
        if kind and (value.dtype.name, value.shape) != (kind.dtype, (1, *kind.shape)):
            raise UnsupportedError(f"its output {name} is not {kind}, as it declares")
        port = _port(name, kind or TensorType(value.dtype.name, value.shape), _OUTPUTS, "extra")
        return Node("output", (v.as_tensor(value),), value.shape, port=port)


def _port(name: str, kind: TensorType, roles: Mapping[str, Role], otherwise: Role) -> Port:
    role = roles.get("".join(name.partition("__")[:2]), otherwise)
    return Port(name, role, kind.dtype, kind.shape)


@contextlib.contextmanager
def _broken_graphs_refused() -> Iterator[None]:
    """Turns the numpy errors that an invalid ONNX graph causes into UnsupportedError. onnxruntime can explain them."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise UnsupportedError(f"it could not be lowered ({type(error).__name__}: {error})") from error
