"""Runs an ONNX graph once, a node at a time, and refuses it before the node that would exceed a limit.

A hundred bytes of ONNX can ask for a terabyte, or loop for ever, and onnxruntime would try. It can infer a
node's shapes without running it, so each node runs alone, and control flow is followed here. Everything is counted
and nothing is timed, so a file gets the same verdict on every machine.

Only limits are checked. A node that cannot run here gives None, and the engine reports the error later.
"""

import graphlib
import itertools
import math
import weakref
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from rlserve_runtime.engines.onnxruntime.single_node import Sessions, Value
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief

_Values = Sequence[Value | None]
_Scope = MutableMapping[str, Value | None]

_VALUE_COST = 256  # Writing a value to new memory takes about as long as this many multiplications in a dense layer.
_BROKEN_RULE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def dry_run(model: Any, inputs: Mapping[str, Array], name: str, weights: Mapping[str, Array] | None = None) -> _Values:
    """Returns the model's outputs. Raises InvalidModelError if one run on these inputs exceeds a limit.

    Args:
        weights: Those that the model names, but does not hold.
    """
    try:
        schedule = _Schedule(model.graph)
    except graphlib.CycleError:
        raise InvalidModelError(f"{name} is damaged: its nodes form a cycle. Export it again.") from None
    schedule.stored |= weights or {}
    stored = sum(each.size for each in schedule.stored.values() if each is not None)
    return _DryRun(name, Sessions(model.opset_import), stored).run(schedule, {}, inputs)


class _Schedule:
    """A graph's nodes in topological order, each with the tensors that nothing needs after it."""

    def __init__(self, graph: Any) -> None:
        self.graph, self.outputs = graph, [each.name for each in graph.output]
        self.stored = {tensor.name: _stored(tensor) for tensor in graph.initializer}
        nodes = list(graph.node)
        reads = [[name for reader in onnx_proto.readers(node) for name in reader.input] for node in nodes]
        makers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
        needs = {i: {makers[name] for name in names if name in makers} for i, names in enumerate(reads)}
        in_order = all(earlier < i for i in needs for earlier in needs[i])  # onnxruntime does not insist on it.
        order = list(needs if in_order else graphlib.TopologicalSorter(needs).static_order())
        last = {name: i for i in order for name in (*nodes[i].output, *reads[i])} | dict.fromkeys(self.outputs, -1)
        self.steps = [(nodes[i], [name for name in (*nodes[i].output, *reads[i]) if last[name] == i]) for i in order]


class _DryRun:
    def __init__(self, name: str, sessions: Sessions, stored: int) -> None:
        self._name, self._sessions = name, sessions
        self._nodes = self._rounds = self._operations = 0
        self._held = -stored  # Allows one transposed or scaled copy of the weights, whatever their size.

    def run(self, schedule: _Schedule, outer: _Scope, inputs: Mapping[str, Value | None]) -> _Values:
        own: dict[str, Value | None] = {**schedule.stored, **inputs}
        scope = ChainMap(own, outer)
        for node, spent in schedule.steps:
            self._nodes += 1
            self._within(limits.NODES, self._nodes)
            results = itertools.chain(self._results(node, scope), itertools.repeat(None))
            own.update(zip(node.output, results, strict=False))
            for name in spent:
                own.pop(name, None)
        return [scope.get(name) for name in schedule.outputs]

    def _results(self, node: Any, scope: _Scope) -> _Values:
        given = [scope.get(name) if name else None for name in node.input]
        if any(name and value is None for name, value in zip(node.input, given, strict=True)):
            return []
        control = {"If": self._if, "Loop": self._loop, "Scan": self._scan}.get(node.op_type)
        try:
            if control:
                return control(given, {each.name: each for each in node.attribute}, scope)
            return self._plain(node, given)
        except _BROKEN_RULE:
            return []

    def _plain(self, node: Any, given: _Values) -> _Values:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            return [_stored(node.attribute[0].t)]
        ready, operands = self._sessions.ready(node, given), [each for each in given if each is not None]
        largest = max((each.size for each in operands), default=0)
        for shape in filter(None, ready.shapes):
            if (size := limits.size_of(shape)) > largest:
                what = f"{self._name}, in the {brief(shape)} result of {node.op_type},"
                limits.TENSOR.check(size, what, InvalidModelError)
            self._spend(_multiplications(node, operands, size))
        results = iter(ready.run())
        return [self._counted(next(results)) if name else None for name in node.output]

    def _if(self, given: list[Any], attributes: Mapping[str, Any], scope: _Scope) -> _Values:
        return self.run(_Schedule(attributes["then_branch" if given[0].item() else "else_branch"].g), scope, {})

    def _loop(self, given: list[Any], attributes: Mapping[str, Any], scope: _Scope) -> _Values:
        body, (trips, going, *carried) = _Schedule(attributes["body"].g), given
        going, rounds = np.array(True) if going is None else going, []
        for index in itertools.count() if trips is None else range(trips.item()):
            if not going.item():
                break
            going, *results = self._round(body, scope, [np.array(index, np.int64), going, *carried])
            if going is None:
                return []
            carried = results[: len(carried)]
            rounds.append(results[len(carried) :])
        if not rounds:
            return [*carried, *map(_empty, body.graph.output[1 + len(carried) :])]
        return [*carried, *map(self._stacked, zip(*rounds, strict=True))]

    def _scan(self, given: list[Any], attributes: Mapping[str, Any], scope: _Scope) -> _Values:
        def axes(name: str) -> Any:
            return attributes[name].ints if name in attributes else itertools.repeat(0)

        body, count = _Schedule(attributes["body"].g), len(given) - attributes["num_scan_inputs"].i
        carried, rounds = given[:count], []
        scanned = map(np.moveaxis, given[count:], axes("scan_input_axes"), itertools.repeat(0))
        for parts in zip(*scanned, strict=True):  # A Scan's direction does not affect its size.
            results = self._round(body, scope, [*carried, *map(np.asarray, parts)])
            carried = results[:count]
            rounds.append(results[count:])
        return [*carried, *map(self._stacked, zip(*rounds, strict=True), axes("scan_output_axes"))]

    def _round(self, body: _Schedule, scope: _Scope, inputs: _Values) -> list[Any]:
        self._rounds += 1
        self._within(limits.ROUNDS, self._rounds)
        return list(self.run(body, scope, dict(zip((each.name for each in body.graph.input), inputs, strict=True))))

    def _stacked(self, parts: Sequence[Array], axis: int = 0) -> Value | None:
        self._within(limits.TENSOR, sum(each.size for each in parts))
        return self._counted(np.stack(parts, axis))

    def _counted(self, value: Value | None) -> Value | None:
        """Counts a computed value for as long as anything refers to it."""
        if value is not None:
            self._spend(_VALUE_COST * value.size)
            self._hold(value.size)
            weakref.finalize(value, self._hold, -value.size)
            self._within(limits.HELD, self._held)
        return value

    def _hold(self, values: int) -> None:
        self._held += values

    def _spend(self, operations: int) -> None:
        self._operations += operations
        self._within(limits.OPERATIONS, self._operations)

    def _within(self, limit: limits.Limit, found: int) -> None:
        if found > limit.most:
            raise InvalidModelError(limit.refusal(f"{self._name}, in one decision,"))


def _stored(tensor: Any) -> Array | None:
    try:
        return onnx_proto.array_of(tensor)
    except _BROKEN_RULE:
        return None


def _empty(output: Any) -> Array:
    """Returns the scan output of a loop that runs zero times."""
    declared = output.type.tensor_type
    shape = (0, *(length.dim_value for length in declared.shape.dim))
    return np.zeros(shape, onnx_proto.DTYPES.get(declared.elem_type, "float32"))


def _multiplications(node: Any, operands: Sequence[Any], size: int) -> int:
    """Estimates the multiplications to compute `size` values, for ops that read many inputs for each value."""
    op = node.op_type
    if op in ("MatMul", "MatMulInteger"):
        return int(size * operands[0].shape[-1])
    if op in ("Gemm", "Einsum") and len(operands) > 1:
        pairs = zip(operands[0].shape[:-2], operands[1].shape[:-2], strict=False)
        batch = max(1, math.prod(a for a, b in pairs if a == b))
        return math.isqrt(operands[0].size * operands[1].size * size // batch)  # (b m k) (b k n) (b m n) / b
    if op in ("Conv", "ConvInteger", "ConvTranspose"):
        return int(max(size, operands[0].size * (op == "ConvTranspose")) * math.prod(operands[1].shape[1:]))
    if op in ("LSTM", "GRU", "RNN"):
        return int(math.prod(operands[0].shape[:2]) * (operands[1].size + operands[2].size))
    return sum(size * limits.size_of(each.ints) for each in node.attribute if each.name == "kernel_shape")
