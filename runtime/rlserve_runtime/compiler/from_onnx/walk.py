"""Walks an ONNX graph for a batch of one row, and unrolls its control flow."""

import itertools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler import builder as v
from rlserve_runtime.compiler.builder import Value, as_constant
from rlserve_runtime.compiler.from_onnx import image_ops, layout_ops, math_ops, matrix_ops, recurrent_ops
from rlserve_runtime.compiler.from_onnx.node import OnnxNode, array_of
from rlserve_runtime.compiler.graph import INT64
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.support import limits

OPS = image_ops.OPS | layout_ops.OPS | math_ops.OPS | matrix_ops.OPS | recurrent_ops.OPS
CONTROL_OPS = frozenset({"If", "Loop", "Scan"})

_STANDARD = ("", "ai.onnx")
_OPSETS = range(7, 25)  # Older ones broadcast differently, and newer ones are not known.
# The most work that a file may cause in the compiler, in elements. Each node counts as 1024 more.
_BUDGET, _NODE = 2**27, 2**10


def evaluate(model: Any, inputs: Mapping[str, Value]) -> dict[str, Value]:
    """Returns the model's outputs, as constants or as tensors computed from `inputs`."""
    opset = next((each.version for each in model.opset_import if each.domain in _STANDARD), 0)
    if opset not in _OPSETS:
        raise UnsupportedError(f"it is in opset {opset}")
    nodes = [inner for node in model.graph.node for inner in onnx_proto.readers(node)]
    names = {node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}" for node in nodes}
    if missing := sorted(map(str, names - OPS.keys() - CONTROL_OPS)):
        raise UnsupportedError(f"it uses {', '.join(missing)}")
    with np.errstate(all="ignore"):
        outputs = _Walk(opset).graph(model.graph, {}, inputs)
    return {output.name: value for output, value in zip(model.graph.output, outputs, strict=True)}


class _Walk:
    def __init__(self, opset: int) -> None:
        self._opset, self._budget, self._rounds = opset, _BUDGET, 0

    def graph(self, graph: Any, outer: MutableMapping[str, Value], inputs: Mapping[str, Value]) -> list[Value]:
        own = {tensor.name: array_of(tensor) for tensor in graph.initializer} | dict(inputs)
        scope = ChainMap(own, outer) if outer else own
        self._spend(list(own.values()))
        for proto in graph.node:
            node = OnnxNode(proto, [scope[name] if name else None for name in proto.input], self._opset)
            result = self._control(node, scope) if node.op in CONTROL_OPS else OPS[node.op](node)
            results = result if isinstance(result, list) else [result]
            if any(proto.output[len(results) :]):
                raise UnsupportedError(f"it uses an optional output of {node.op}")
            own.update(zip(proto.output, results, strict=False))
            self._spend(results)
        return [scope[output.name] for output in graph.output]

    def _spend(self, made: Sequence[Value]) -> None:
        self._budget -= _NODE + sum(value.size for value in made)
        if self._budget < 0:
            raise UnsupportedError("it is too large")

    def _control(self, node: OnnxNode, scope: MutableMapping[str, Value]) -> list[Value]:
        if node.op == "If":
            return self.graph(
                node.get("then_branch" if as_constant(node.inputs[0]).item() else "else_branch"), scope, {}
            )
        return self._loop(node, scope) if node.op == "Loop" else self._scan(node, scope)

    def _body(self, node: OnnxNode, scope: MutableMapping[str, Value], inputs: Sequence[Value]) -> list[Value]:
        body, self._rounds = node.get("body"), self._rounds + 1
        limits.ROUNDS.check(self._rounds, "it", UnsupportedError)
        return self.graph(body, scope, dict(zip((each.name for each in body.input), inputs, strict=True)))

    def _loop(self, node: OnnxNode, scope: MutableMapping[str, Value]) -> list[Value]:
        trips, going, *carried = node.inputs
        going, count, rounds = np.array(True) if going is None else going, len(carried), []
        for index in itertools.count() if trips is None else range(as_constant(trips).item()):
            if not as_constant(going).item():
                break
            going, *results = self._body(node, scope, [np.array(index, INT64), going, *carried])
            carried = results[:count]
            rounds.append(results[count:])
        return [*carried, *(v.stack(each, 0) for each in zip(*rounds, strict=True))]

    def _scan(self, node: OnnxNode, scope: MutableMapping[str, Value]) -> list[Value]:
        if self._opset < 9 or any(any(value) for name, value in node.attributes.items() if name.startswith("scan_")):
            raise UnsupportedError("a Scan goes backwards, or along another axis than the first")
        count = len(node.inputs) - node.get("num_scan_inputs")
        carried, scanned, rounds = node.inputs[:count], node.inputs[count:], []
        for index in range(scanned[0].shape[0]):
            results = self._body(node, scope, [*carried, *(v.part(each, index) for each in scanned)])
            carried = results[:count]
            rounds.append(results[count:])
        return [*carried, *(v.stack(each, 0) for each in zip(*rounds, strict=True))]
