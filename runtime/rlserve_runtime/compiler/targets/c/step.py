"""Renders one agent's step as C functions. Elementwise loops use vectors, and the other ops take a float at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.graph import Graph, Node, Tensor, dense_strides
from rlserve_runtime.compiler.ops import OPS, Flag, Kind
from rlserve_runtime.compiler.passes.schedule import Schedule, is_elementwise
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.c.interface import Interface
from rlserve_runtime.compiler.targets.c.layers import MOST_LANES, Layer, declared, elements_of
from rlserve_runtime.compiler.targets.c.text import indented
from rlserve_runtime.compiler.targets.c_source import call, index_of, literal, loop_body, sum_of
from rlserve_runtime.format.manifest import QUEUED, STATE
from rlserve_runtime.support.arrays import Array

_MOST_NODES = 20_000  # With more, a C compiler would take many minutes.
_MOST_NODES_TO_REPEAT = 500


class Step:
    """The function `step`, and all that it calls.

    Attributes:
        code: The constants and functions.
        layers: The functions that hold the weights, by name.
        slots: The most floats that a call keeps on the stack.
        nodes: The number of ops in each variant.
        constant_bytes: The size of the weights and constants.
    """

    def __init__(self, compiler: Compiler, interface: Interface) -> None:
        self._fields = {field.tensor: field for field in (*interface.observations, *interface.results)}
        self._interface, self.nodes, self.slots = interface, list[int](), 0
        self._constants: dict[bytes, tuple[str, Array]] = {}
        self._layers: dict[Hashable, tuple[str, Layer]] = {}
        outputs = [*interface.manifest.outputs, *(field.tensor for field in interface.extras)]
        functions, choices = [self._function("step_in_general", compiler.graph({}, outputs))], []
        for name, fixed in _variants(interface).items() if self.nodes[0] <= _MOST_NODES_TO_REPEAT else ():
            functions.append(self._function(name, compiler.graph(fixed, outputs)))
            choices.append(f"if ({_condition(fixed, interface)}) return {name}(in, out);")
        if (queued := interface.state_starts.get(STATE + QUEUED)) is not None:  # This one leaves the network out.
            functions.append(self._function("step_from_queue", compiler.graph({STATE + QUEUED: 1.0}, outputs)))
            choices.append(f"if (in->state[{queued}] == 1) return step_from_queue(in, out);")
        choices.append("return step_in_general(in, out);")
        self.layers = dict(self._layers.values())
        self.constant_bytes = sum(each.constant_bytes for each in self.layers.values())
        self.constant_bytes += sum(flat.nbytes + 4 * MOST_LANES for _, flat in self._constants.values())
        self.code = "\n\n".join(
            [
                *(declared(name, flat) for name, flat in self._constants.values()),
                *functions,
                f"/* Returns the flags of the checks that failed. */\n"
                f"INLINE int step(const Inputs *in, Results *out) {{\n{indented(choices)}\n}}",
            ]
        )

    def slot(self, index: str) -> str:
        return f"s[{index}]"

    def constant(self, data: Array, index: str) -> str:
        flat = data.astype(np.float32).ravel()
        if (key := flat.tobytes()) not in self._constants:
            self._constants[key] = f"constant_{len(self._constants)}", flat
        return f"{elements_of(*self._constants[key])}[{index}]"

    def effect(self, node: Node, value: str) -> str:
        count = f"{node.size} - i"
        if not node.port:
            fails = f"not_finite({value})" if node.op == "check_finite" else f"{value} == 0"
            return f"if (any({fails}, {count})) flags |= {Flag(node.flag).name};"
        if node.port.role == "log_prob":
            return f"store_some(&out->decision.log_prob, {value}, 1);"
        if node.port.role == "next_state":
            start = self._interface.state_starts[node.port.name]
            return f"store_some(out->state + {sum_of(start, ['i'])}, {value}, {count});"
        field = self._fields[node.port.name]
        function = "store_some" if field.dtype == "float32" else "store_ints"
        return f"{function}(out->decision.{field.name} + i, {value}, {count});"

    def before_loop(self, turns: int) -> list[str]:
        return []

    def _function(self, name: str, graph: Graph) -> str:
        self.nodes.append(
            sum(len(node.inputs) if node.op == "concat" else node.op != "constant" for node in graph.nodes)
        )
        if self.nodes[-1] > _MOST_NODES:
            raise UnsupportedError("it has too many ops for one function, once its loops are unrolled")
        self._schedule = Schedule(graph, MOST_LANES)
        self.slots, size = max(self.slots, self._schedule.size), max(self._schedule.size, MOST_LANES)
        lines = [f"ALIGNED float s[{size}];", "int flags = 0;", f"clear_slots(s, {size});"]
        for phase in self._schedule.phases:
            lines += self._layer(phase.layer) if phase.layer else map(self._input, phase.inputs)
            for length, nodes in phase.loops.items():
                for node in nodes:
                    lines += () if is_elementwise(node) else self._irregular(node, length)
                if together := list(filter(is_elementwise, nodes)):
                    lines += [f"FOR_VECTORS({length}) {{", indented(self._vector_loop(together)), "}"]
        return f"RARE int {name}(const Inputs *in, Results *out) {{\n{indented([*lines, 'return flags;'])}\n}}"

    def _input(self, node: Node) -> str:
        assert node.port
        name, start, interface = node.port.name, self._schedule.slots[node], self._interface
        match node.port.role:
            case "observation" if node.port.dtype == "float32":
                return f"copy(s + {start}, in->obs->{self._fields[name].name}, {node.size});"
            case "state":
                return f"copy(s + {start}, in->state + {interface.state_starts[name]}, {node.size});"
            case "observation":
                value = f"(float)in->obs->{self._fields[name].name}[i]"
            case "mask":
                value = f"in->mask ? (float)in->mask[{sum_of(interface.mask_starts[name], ['i'])}] : 1"
            case "noise":
                value = "in->noise ? in->noise[i] : uniform(in->noise_key, (uint64_t)i)"
            case _:
                return f"s[{start}] = in->{name};"
        return f"FOR_EACH({node.size}) s[{sum_of(start, ['i'])}] = {value};"

    def _layer(self, node: Node) -> Iterator[str]:
        layer, x, slots = Layer(node), node.inputs[0], self._schedule.slots
        name = self._layers.setdefault(layer.key, (f"layer_{len(self._layers)}", layer))[0]
        if node.op == "dense":
            size, sources = len(node.bias), [self._element(x, index_of(x.axes(0, x.ndim - 1), "i"))]
        elif node.op == "matmul":
            size, inputs = math.prod(node.shape[-2:]), (dataclasses.replace(x, offset=layer.first), node.inputs[1])
            sources = [self._element(each, index_of(each.axes(1, -2), "i")) for each in inputs]
        else:
            size, sources = node.size, [self._element(dataclasses.replace(x, offset=layer.first), [])]
        repeats = node.size // size
        out = sum_of(slots[node], [f"i * {size}"] * (repeats > 1))
        yield f"FOR_EACH({repeats}) " * (repeats > 1) + f"{name}(s + {out}, &{', &'.join(sources)});"
        if node.is_layer and len(node.inputs) > 1:
            total = f"load(s + {out} + i) + {self._vector(node.inputs[1])}"
            value = call(node.activation, total) if node.activation else total
            yield f"FOR_VECTORS({size}) store(s + {out} + i, {value});"

    def _irregular(self, node: Node, length: int) -> Iterator[str]:
        if node.op == "matmul":
            yield from self._layer(node)
        elif node.op == "concat":
            start, strides = self._schedule.slots[node], dense_strides(node.shape)
            for x in node.inputs:
                yield from _nested_copy(str(start), strides, functools.partial(self._element, x), x)
                start += x.shape[node.axis] * strides[node.axis]
        else:
            yield from (f"FOR_EACH({length}) {{", indented(loop_body([node], self._schedule, self)), "}")

    def _vector_loop(self, nodes: Sequence[Node]) -> Iterator[str]:
        variables: dict[Node, str] = {}
        for node in nodes:
            values = [variables.get(x.node) or self._vector(x) for x in node.inputs]
            if OPS[node.op].kind is Kind.EFFECT:
                yield self.effect(node, values[0])
                continue
            name = variables[node] = f"x{len(variables)}"
            value = "choose({} != 0, {}, {})".format(*values) if node.op == "where" else call(node.op, *values)
            yield f"const Floats {name} = {value};"
            if node in self._schedule.slots:
                yield f"store(s + {sum_of(self._schedule.slots[node], ['i'])}, {name});"

    def _vector(self, x: Tensor) -> str:
        """The schedule leaves only inputs that are consecutive, or that repeat one element."""
        if x.node.op == "constant":
            values = x.values().astype(np.float32).ravel()
            is_uniform = (values.view(np.uint32) == values.view(np.uint32)[0]).all()
            return f"all({literal(values[0])})" if is_uniform else f"load(&{self.constant(values, 'i')})"
        return f"load(&{self._element(x, ['i'])})" if index_of(x.axes(), "i") else f"all({self._element(x, [])})"

    def _element(self, x: Tensor, terms: Sequence[str]) -> str:
        if x.node.op == "constant":
            return self.constant(x.node.data, sum_of(x.offset, terms))
        return self.slot(sum_of(self._schedule.slots[x.node] + x.offset, terms))


def _variants(interface: Interface) -> dict[str, dict[str, float]]:
    """Returns the fixed inputs of the common kinds of call, which skip the work that they do not need."""
    defaults, no_mask = (
        interface.manifest.sampling,
        {} if interface.needs_mask else dict.fromkeys(interface.mask_starts, 1.0),
    )
    usual = no_mask | {name: x for name, x in defaults.items() if x == 0 or (name, x) == ("temperature", 1)}
    greedy = no_mask | dict.fromkeys(defaults, 0.0)
    return ({"step_greedily": greedy} if greedy else {}) | (
        {"step_as_usual": usual} if usual not in ({}, greedy) else {}
    )


def _condition(fixed: Mapping[str, float], interface: Interface) -> str:
    tests = ("!in->mask" if name in interface.mask_starts else f"in->{name} == {x:g}" for name, x in fixed.items())
    return " && ".join(dict.fromkeys(tests))


def _nested_copy(to: str, strides: Sequence[int], source: Callable[[Sequence[str]], str], x: Tensor) -> Iterator[str]:
    """Copies `x` to the slot `to`, with `strides` there. `source` renders an element from the terms of its index."""
    axes: list[tuple[int, int, int]] = []
    for length, *steps in zip(x.shape, strides, x.strides, strict=True):
        if length > 1:
            outer = axes.pop()[0] if axes and axes[-1][1:] == (length * steps[0], length * steps[1]) else 1
            axes.append((outer * length, steps[0], steps[1]))
    run = axes.pop()[0] if axes and axes[-1][1:] == (1, 1) else 0
    ours, theirs = ([f"i{n} * {axis[side]}" for n, axis in enumerate(axes) if axis[side]] for side in (1, 2))
    for n, (length, *_) in enumerate(axes):
        yield "    " * n + f"for (int i{n} = 0; i{n} < {length}; i{n}++)"
    target = " + ".join([to, *ours])
    yield "    " * len(axes) + (
        f"copy(s + {target}, &{source(theirs)}, {run});" if run else f"s[{target}] = {source(theirs)};"
    )
