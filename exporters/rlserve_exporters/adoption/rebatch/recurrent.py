"""Rewrites ONNX's LSTM and GRU as plain arithmetic with the batch axis first, which every device can run."""

from collections.abc import Callable

import numpy as np
import onnx

from rlserve_exporters.adoption.analyse.probe import attribute
from rlserve_exporters.adoption.rebatch.tensors import BatchedTensors, NoRule
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_runtime.support.arrays import Array

_Cell = Callable[[str, list[str]], list[str]]

_LONGEST_UNROLLED = 64
_USUAL_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"]}


def recurrent(rows: BatchedTensors, node: onnx.NodeProto) -> None:
    graph, usual = rows.graph, _USUAL_ACTIVATIONS[node.op_type]
    steps, inner_batch, width = rows.shape(node.input[0])
    if (
        attribute(node, "direction", b"forward") != b"forward"
        or attribute(node, "activations", usual) != usual
        or any(attribute(node, name) for name in ("clip", "input_forget", "layout"))
        or np.any(rows.known(node, 7, 0))  # Peepholes.
        or np.any(rows.known(node, 4, steps) != steps)
        or steps > _LONGEST_UNROLLED
    ):
        raise NoRule
    (weights,), (recurrence,) = rows.known(node, 1), rows.known(node, 2)
    size = recurrence.shape[1]
    biases = rows.known(node, 3, np.zeros(2 * len(weights), weights.dtype)).reshape(2, -1)
    if node.op_type == "LSTM":
        cell, count = _lstm(graph, weights, recurrence, biases), 2
    else:
        cell, count = _gru(graph, weights, recurrence, biases, attribute(node, "linear_before_reset", 0)), 1

    sequence = rows.view(node.input[0], [steps, inner_batch * width]) if steps > 1 else ""
    frames = [graph.reshape(graph.columns(sequence, t, 1, steps), width) for t in range(steps) if sequence]
    frames = frames or [rows.view(node.input[0], [width])]
    initial = [*node.input[5 : 5 + count], "", ""][:count]
    zeros = graph("MatMul", frames[0], np.zeros((width, size), weights.dtype))
    state = [rows.view(name, [size]) if name else zeros for name in initial]
    hidden = []
    for frame in frames:
        state = cell(frame, state)
        hidden.append(state[0])
    for name, tensor in zip(node.output, [hidden[0], *state], strict=False):
        if name:
            rows.put(name, tensor, [size])
    if steps > 1 and node.output[0]:
        joined = graph.concat([graph.reshape(each, inner_batch * size) for each in hidden])
        rows.put(node.output[0], joined, [steps * inner_batch * size])


def _product(graph: GraphBuilder, weights: Array) -> Callable[[str], str]:
    constant = graph.constant(weights)
    return lambda tensor: graph("Gemm", tensor, constant, transB=1)


def _gate_sums(graph: GraphBuilder, weights: Array, recurrence: Array, biases: Array) -> Callable[[str, str], str]:
    """Sums the gates in the same order as onnxruntime's kernels, since a recurrence can magnify rounding errors."""
    from_frame, from_state = _product(graph, weights), _product(graph, recurrence)
    bias = graph.constant(biases.sum(axis=0))
    return lambda frame, state: graph("Add", graph("Add", from_frame(frame), from_state(state)), bias)


def _lstm(graph: GraphBuilder, weights: Array, recurrence: Array, biases: Array) -> _Cell:
    size, gate_sums = recurrence.shape[1], _gate_sums(graph, weights, recurrence, biases)

    def cell(frame: str, state: list[str]) -> list[str]:
        sums = gate_sums(frame, state[0])
        gates = graph("Sigmoid", graph.columns(sums, 0, 3 * size, 4 * size))
        write, show, keep = (graph.columns(gates, i * size, size, 3 * size) for i in range(3))
        candidate = graph("Tanh", graph.columns(sums, 3 * size, size, 4 * size))
        memory = graph("Add", graph("Mul", keep, state[1]), graph("Mul", write, candidate))
        return [graph("Mul", show, graph("Tanh", memory)), memory]

    return cell


def _gru(graph: GraphBuilder, weights: Array, recurrence: Array, biases: Array, reset_last: int) -> _Cell:
    size = recurrence.shape[1]
    gated, rest = slice(2 * size), slice(2 * size, None)
    gate_sums = _gate_sums(graph, weights[gated], recurrence[gated], biases[:, gated])
    from_frame, from_state = _product(graph, weights[rest]), _product(graph, recurrence[rest])

    def cell(frame: str, state: list[str]) -> list[str]:
        gates = graph("Sigmoid", gate_sums(frame, state[0]))
        keep, reset = (graph.columns(gates, i * size, size, 2 * size) for i in range(2))
        if reset_last:
            recalled = graph("Mul", reset, graph("Add", from_state(state[0]), biases[1, rest]))
            bias = biases[0, rest]
        else:
            recalled, bias = from_state(graph("Mul", reset, state[0])), biases[:, rest].sum(axis=0)
        candidate = graph("Tanh", graph("Add", graph("Add", from_frame(frame), recalled), bias))
        return [graph("Add", graph("Mul", graph("Sub", 1.0, keep), candidate), graph("Mul", keep, state[0]))]

    return cell
