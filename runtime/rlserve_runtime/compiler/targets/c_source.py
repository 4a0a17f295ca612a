"""Renders the body of a fused loop as C: what each op computes for element `i`. A dialect supplies memory access."""

import functools
import importlib.resources
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from rlserve_runtime.compiler.graph import Node, Tensor
from rlserve_runtime.compiler.ops import OPS, Flag, Kind
from rlserve_runtime.compiler.passes.schedule import Schedule
from rlserve_runtime.support.arrays import Array

FLAGS = f"enum {{ {', '.join(f'{flag.name} = {flag}' for flag in Flag)} }};\n"

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


class Dialect(Protocol):
    """Each method returns C code. The `index` and `value` arguments are C expressions."""

    def slot(self, index: str) -> str: ...

    def constant(self, data: Array, index: str) -> str: ...

    def effect(self, node: Node, value: str) -> str:
        """A statement that stores or checks element `i`."""

    def before_loop(self, turns: int) -> list[str]:
        """Any pragmas for a reduction's loop."""


@functools.cache
def kernel_text(name: str) -> str:
    """Returns a file of the `kernels` folder."""
    return importlib.resources.files("rlserve_runtime.compiler").joinpath("kernels", name).read_text(encoding="utf-8")


def loop_body(nodes: Sequence[Node], schedule: Schedule, dialect: Dialect) -> list[str]:
    body = _Body(schedule, dialect)
    return [line for node in nodes for line in body.lines(node)]


def index_of(axes: Sequence[tuple[int, int]], position: str) -> list[str]:
    """Returns the terms that sum to the index of element `position`, counted in C order over `(length, stride)`."""
    terms, inner = [], math.prod(length for length, _ in axes)
    position = position if position.isidentifier() else f"({position})"
    for axis, (length, stride) in enumerate(axes):
        inner //= length
        if stride:
            terms.append(
                position + f" / {inner}" * (inner > 1) + f" % {length}" * (axis > 0) + f" * {stride}" * (stride != 1)
            )
    return terms


def sum_of(first: int, terms: Sequence[str]) -> str:
    return " + ".join([str(first), *terms] if first or not terms else terms)


def literal(value: float | np.floating[Any]) -> str:
    """Renders a float32. Nine digits identify it, even for a compiler that rounds them to a double first."""
    if not math.isfinite(value):
        return f"to_float({np.float32(value).view(np.uint32):#x}u)"
    text = f"{np.float32(value):.9g}"
    return f"{text}{'.' * text.lstrip('-').isdigit()}f"


def call(op: str, *arguments: str) -> str:
    """Renders a unary or binary op."""
    return f" {_OPERATORS[op]} ".join(arguments) if op in _OPERATORS else f"v_{op}({', '.join(arguments)})"


class _Body:
    def __init__(self, schedule: Schedule, dialect: Dialect) -> None:
        self._schedule, self._dialect = schedule, dialect
        self._variables: dict[Node, str] = {}

    def lines(self, node: Node) -> Iterator[str]:
        kind, name = OPS[node.op].kind, f"x{len(self._variables)}"
        if kind is Kind.EFFECT:
            yield self._dialect.effect(node, self._read(node.inputs[0]))
            return
        if node.op == "cumsum":
            yield from self._cumsum(node)
            return
        if kind is Kind.REDUCTION:
            yield from self._argmax(name, node.inputs[0]) if node.op == "argmax" else self._reduction(name, node)
        else:
            yield f"const float {name} = {self._expression(node)};"
        self._variables[node] = name
        if node in self._schedule.slots:
            yield f"{self._dialect.slot(sum_of(self._schedule.slots[node], ['i']))} = {name};"

    def _expression(self, node: Node) -> str:
        x = node.inputs[0]
        match node.op:
            case "where":
                return "{} != 0 ? {} : {}".format(*map(self._read, node.inputs))
            case "concat":
                return self._concat(node)
            case "gather_static":
                return self._element(x, [f"(int){self._dialect.constant(node.data, 'i')}"])
            case "gather":
                return self._along(x, f"index_below({x.shape[0]}, {self._read(node.inputs[1])})")
            case "lookup":
                width = node.data[0].size
                index = f"index_below({len(node.data)}, {self._read(x, f'i / {width}')})"
                return self._dialect.constant(node.data, f"{index} * {width} + i % {width}")
        return call(node.op, *map(self._read, node.inputs))

    def _concat(self, node: Node) -> str:
        """Renders a concat. Within every `whole` elements of the result, each part fills one consecutive range."""
        inner, start, choices = math.prod(node.shape[node.axis + 1 :]), 0, []
        whole = node.shape[node.axis] * inner
        within = "i" if whole == node.size else f"i % {whole}"
        for part in node.inputs:
            run = part.shape[node.axis] * inner
            position = f"i / {whole} * {run} + " * (whole < node.size) + within + f" - {start}" * (start > 0)
            start += run
            choices.append(f"{within} < {start} ? " * (start < whole) + self._read(part, position))
        return " : ".join(choices)

    def _reduction(self, name: str, node: Node) -> Iterator[str]:
        n, combine = node.inputs[0].shape[0], str(OPS[node.op].combine)
        first, later = (" * ".join(self._along(x, k) for x in node.inputs) for k in ("0", "k"))
        yield f"float {name} = {first};"
        yield from self._dialect.before_loop(n)
        total = f"larger({later}, {name})" if combine == "max" else call(combine, later, name)
        yield f"for (int k = 1; k < {n}; k++) {name} = {total};"

    def _argmax(self, name: str, x: Tensor) -> Iterator[str]:
        yield f"float {name} = 0, {name}_best = {self._along(x, '0')};"
        yield from self._dialect.before_loop(x.shape[0])
        yield f"for (int k = 1; k < {x.shape[0]}; k++) {{"
        yield f"    const float each = {self._along(x, 'k')};"
        yield f"    {name} = each > {name}_best ? (float)k : {name};"
        yield f"    {name}_best = each > {name}_best ? each : {name}_best;"
        yield "}"

    def _cumsum(self, node: Node) -> Iterator[str]:
        x, n = node.inputs[0], node.shape[0]
        slot = self._dialect.slot(sum_of(self._schedule.slots[node], [f"k * {node.size // n}", "i"]))
        yield "{"
        yield "    float sum = -0.f;"
        yield f"    for (int k = 0; k < {n}; k++) {slot} = sum += {self._along(x, 'k')};"
        yield "}"

    def _read(self, x: Tensor, position: str = "i") -> str:
        """Renders a read of `x`.

        A node in the same loop is a variable: the schedule allows that only for element `i`.
        """
        return self._variables.get(x.node) or self._element(x, index_of(x.axes(), position))

    def _along(self, x: Tensor, k: str) -> str:
        """Element `i` of `x[k]`."""
        return self._element(x, [*(index_of(x.axes(0, 1), k) if k != "0" else ()), *index_of(x.axes(1), "i")])

    def _element(self, x: Tensor, terms: Sequence[str]) -> str:
        if x.node.op != "constant":
            return self._dialect.slot(sum_of(self._schedule.slots[x.node] + x.offset, terms))
        bits = x.node.data.ravel().view(np.uint32)
        if not terms or (bits == bits[0]).all():
            return literal(bits[x.offset].view(np.float32))
        return self._dialect.constant(x.node.data, sum_of(x.offset, terms))
