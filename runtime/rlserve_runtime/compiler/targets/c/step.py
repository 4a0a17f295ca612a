"""Renders one agent's step as C functions. Elementwise loops use vectors, and the other ops take a float at a time."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.graph import Graph, Node, Tensor
from rlserve_runtime.compiler.ops import OPS, Flag, Kind
from rlserve_runtime.compiler.passes.schedule import Schedule, is_elementwise
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.c.interface import Interface
from rlserve_runtime.compiler.targets.c.text import indented, numbers, wrapped
from rlserve_runtime.compiler.targets.c_source import call, in_panels, index_of, literal, loop_body, sum_of
from rlserve_runtime.format.manifest import QUEUED, STATE
from rlserve_runtime.support.arrays import Array

PANEL = 64
MOST_LANES = 8

_MOST_NODES = 20_000  # With more, a C compiler would take many minutes.
_MOST_NODES_TO_REPEAT = 500
_MOST_SLOTS = 2**17  # Half of the stack that a thread has on Windows.


class Step:
    """The function `step`, and all that it calls.

    Attributes:
        code: The constants and functions.
        layers: Each layer's function, with its weights. They are `layer_0`, `layer_1` and so on.
        slots: The most floats that a call keeps on the stack.
        nodes: The number of ops in each variant.
        constant_bytes: The size of the weights and constants.
    """

    def __init__(self, compiler: Compiler, interface: Interface) -> None:
        self._fields = {field.tensor: field for field in (*interface.observations, *interface.results)}
        self._interface, self._constants, self._layers = interface, dict[bytes, tuple[str, Array]](), dict[bytes, str]()
        self.layers, self.nodes, self.slots, self.constant_bytes = list[str](), list[int](), 0, 0
        outputs = [*interface.manifest.outputs, *(field.tensor for field in interface.extras)]
        functions, choices = [self._function("step_in_general", compiler.graph({}, outputs))], []
        for name, fixed in _variants(interface).items() if self.nodes[0] <= _MOST_NODES_TO_REPEAT else ():
            functions.append(self._function(name, compiler.graph(fixed, outputs)))
            choices.append(f"if ({_condition(fixed, interface)}) return {name}(in, out);")
        if (queued := interface.state_starts.get(STATE + QUEUED)) is not None:  # This one leaves the network out.
            functions.append(self._function("step_from_queue", compiler.graph({STATE + QUEUED: 1.0}, outputs)))
            choices.append(f"if (in->state[{queued}] == 1) return step_from_queue(in, out);")
        choices.append("return step_in_general(in, out);")
        self.code = "\n\n".join(
            [
                *(_array(name, flat) for name, flat in self._constants.values()),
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
            self.constant_bytes += flat.nbytes + 4 * MOST_LANES
        return f"{_floats_of(*self._constants[key])}[{index}]"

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
        if self._schedule.size > _MOST_SLOTS:
            raise UnsupportedError(
                f"a step would need {4 * self._schedule.size:,} bytes of stack, over {4 * _MOST_SLOTS:,}"
            )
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

    def _layer(self, node: Node) -> list[str]:
        (n, width), x, slots = node.data.shape, node.inputs[0], self._schedule.slots
        key = hashlib.sha256(repr((n, node.activation)).encode() + node.bias.tobytes() + node.data.tobytes()).digest()
        if key not in self._layers:
            self._layers[key] = f"layer_{len(self._layers)}"
            self.layers.append(_layer_function(self._layers[key], node))
            self.constant_bytes += 4 * ((1 + n) * width + MOST_LANES)
        parts = node.size // width
        out = sum_of(slots[node], [f"i * {width}"] * (parts > 1))
        source = sum_of(slots[x.node] + x.offset, index_of(x.axes(0, x.ndim - 1), "i"))
        return [f"FOR_EACH({parts}) " * (parts > 1) + f"{self._layers[key]}(s + {out}, s + {source});"]

    def _irregular(self, node: Node, length: int) -> Iterator[str]:
        if (
            node.op == "concat"
            and math.prod(node.shape[: node.axis]) == 1
            and all(x.is_contiguous for x in node.inputs)
        ):
            start = self._schedule.slots[node]
            for x in node.inputs:
                yield f"copy(s + {start}, &{self._element(x, [])}, {x.size});"
                start += x.size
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
            values = x.node.data.ravel()[x.indices()].astype(np.float32).ravel()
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


def _layer_function(name: str, node: Node) -> str:
    (n, width), weights = node.data.shape, in_panels(np.vstack([node.bias, node.data]), PANEL)
    lines = [_array("weights", weights), f"dense(out, x, {_floats_of('weights', weights)}, {n}, {width});"]
    if node.activation:
        lines.append(f"FOR_VECTORS({width}) store(out + i, v_{node.activation}(load(out + i)));")
    return f"RARE void {name}(float *out, const float *x) {{\n{indented(lines)}\n}}"


def _floats_of(name: str, flat: Array) -> str:
    """C has no constant expression for infinity, so an array that has one is a union with its bits."""
    return name if np.isfinite(flat).all() else f"{name}.numbers"


def _array(name: str, flat: Array) -> str:
    """Renders an array that is longer than its values, since a vector may read past their end."""
    size = len(flat) + MOST_LANES
    if _floats_of(name, flat) != name:
        bits = wrapped(f"{each:#x}" for each in flat.view(np.uint32).tolist())
        return f"static const union {{ uint32_t bits[{size}]; float numbers[{size}]; }} {name} = {{{{\n{bits}\n}}}};"
    return f"static const ALIGNED float {name}[{size}] = {{\n{wrapped(numbers(flat))}\n}};"
