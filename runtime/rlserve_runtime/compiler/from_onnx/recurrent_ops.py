"""ONNX's LSTM, GRU and RNN, unrolled over their sequence, which for a policy is nearly always one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rlserve_runtime.compiler import UnsupportedError, layers
from rlserve_runtime.compiler import builder as v
from rlserve_runtime.compiler.builder import Value, add, as_constant, mul, sub, unary
from rlserve_runtime.compiler.from_onnx.node import OnnxNode, Op
from rlserve_runtime.compiler.graph import FLOAT
from rlserve_runtime.support.arrays import Array

_Cell = Callable[[Value, Sequence[Value]], list[Value]]
"""Maps one step's input and the state to the next state. The first part of a state is also the output."""


@dataclass(frozen=True)
class _Direction:
    """The weights of one direction. They are `[inputs, gates * size]`, with the gates in ONNX's order."""

    size: int
    w: Array
    r: Array
    w_bias: Array
    r_bias: Array
    activations: Sequence[str]

    def gates(self, first: int, count: int) -> Callable[[Value, Value], Value]:
        """Returns one dense layer that computes these gates from the input and the state together."""
        columns = slice(first * self.size, (first + count) * self.size)
        weights, bias = np.concatenate([self.w[:, columns], self.r[:, columns]]), (self.w_bias + self.r_bias)[columns]
        return lambda x, h: add(layers.dense(v.concat([x, h], 1), weights), bias)

    def each_gate(self, gates: Value) -> list[Value]:
        return [v.part(gates, np.s_[:, start : start + self.size]) for start in range(0, gates.shape[1], self.size)]


def _lstm(d: _Direction, node: OnnxNode) -> _Cell:
    switches, candidate, (f, g, squash) = d.gates(0, 3), d.gates(3, 1), d.activations

    def cell(x: Value, state: Sequence[Value]) -> list[Value]:
        h, c = state
        write, show, keep = d.each_gate(unary(f, switches(x, h)))
        c = add(mul(keep, c), mul(write, unary(g, candidate(x, h))))
        return [mul(show, unary(squash, c)), c]

    return cell


def _gru(d: _Direction, node: OnnxNode) -> _Cell:
    switches, candidate, (f, g) = d.gates(0, 2), d.gates(2, 1), d.activations
    w, r, w_bias, r_bias = (each[..., 2 * d.size :] for each in (d.w, d.r, d.w_bias, d.r_bias))

    def cell(x: Value, state: Sequence[Value]) -> list[Value]:
        (h,) = state
        keep, reset = d.each_gate(unary(f, switches(x, h)))
        if node.get("linear_before_reset"):
            new = unary(g, add(add(layers.dense(x, w), w_bias), mul(reset, add(layers.dense(h, r), r_bias))))
        else:
            new = unary(g, candidate(x, mul(reset, h)))
        return [add(new, mul(keep, sub(h, new)))]

    return cell


def _rnn(d: _Direction, node: OnnxNode) -> _Cell:
    layer = d.gates(0, 1)
    return lambda x, state: [unary(d.activations[0], layer(x, state[0]))]


def _recurrent(make_cell: Callable[[_Direction, OnnxNode], _Cell], states: int, *usual: str) -> Op:
    def op(node: OnnxNode) -> list[Value]:
        x, w, r = node.inputs[0], as_constant(node.inputs[1]), as_constant(node.inputs[2])
        directions, width, size = r.shape
        activations = [name.decode().lower() for name in node.get("activations", ())] or usual * directions
        _refuse_variants(node, activations)
        bias = np.zeros((directions, 2 * width), FLOAT) if node.optional(3) is None else as_constant(node.inputs[3])
        zeros = np.zeros((directions, x.shape[1], size), FLOAT)
        initial = [zeros if each is None else each for each in map(node.optional, range(5, 5 + states))]
        sequences, finals = [], []
        for index in range(directions):
            own = activations[index * len(usual) :][: len(usual)]
            cell = make_cell(
                _Direction(size, w[index].T, r[index].T, bias[index, :width], bias[index, width:], own), node
            )
            order = -1 if index or node.get("direction") == b"reverse" else 1
            state, outputs = [v.part(each, index) for each in initial], []
            for t in range(x.shape[0])[::order]:
                state = cell(v.part(x, t), state)
                outputs.append(state[0])
            sequences.append(v.stack(outputs[::order], 0))
            finals.append(state)
        return [v.stack(sequences, 1), *(v.stack(parts, 0) for parts in zip(*finals, strict=True))]

    return op


def _refuse_variants(node: OnnxNode, activations: Sequence[str]) -> None:
    lengths, peepholes = node.optional(4), node.optional(7)
    variants = {
        **{f"the attribute {name}": node.get(name) for name in ("input_forget", "layout")},
        "the attribute clip": "clip" in node.attributes,
        "sequences of their own lengths": lengths is not None
        and (as_constant(lengths) != node.inputs[0].shape[0]).any(),
        "peepholes": peepholes is not None and as_constant(peepholes).any(),
        "an unusual activation": not {"sigmoid", "tanh", "relu"}.issuperset(activations),
    }
    for variant, present in variants.items():
        if present:
            raise UnsupportedError(f"its {node.op} has {variant}")


OPS: dict[str, Op] = {
    "GRU": _recurrent(_gru, 1, "sigmoid", "tanh"),
    "LSTM": _recurrent(_lstm, 2, "sigmoid", "tanh", "tanh"),
    "RNN": _recurrent(_rnn, 1, "tanh"),
}
