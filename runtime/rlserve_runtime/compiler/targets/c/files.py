"""Renders a policy as NAME.h and NAME.c. templates/policy.c shows how the parts fit together."""

import dataclasses
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.c.header import render_header
from rlserve_runtime.compiler.targets.c.interface import NAME_BYTES, STATUSES, Interface
from rlserve_runtime.compiler.targets.c.layers import PANEL
from rlserve_runtime.compiler.targets.c.step import Step
from rlserve_runtime.compiler.targets.c.text import indented, numbers, string_literal, template, wrapped
from rlserve_runtime.compiler.targets.c_source import FLAGS, literal
from rlserve_runtime.format.manifest import NEXT_STATE, STATE, Manifest
from rlserve_runtime.format.reference import ReferenceStep
from rlserve_runtime.format.snapshot import SAMPLING_LIMITS
from rlserve_runtime.format.versions import RELEASE
from rlserve_runtime.support.arrays import Array

_REFERENCE_NUMBERS = 4096

# Measured on a Cortex-M4F with gcc -O2, and on x86-64 for the stack. Tests hold the results to be upper bounds.
_FIXED_CODE_BYTES, _LAYER_CODE_BYTES, _NODE_CODE_BYTES = 7000, 1000, 50
_FRAME_BYTES, _NODE_FRAME_BYTES = 1024, 8
_UNOPTIMISED_FRAME_BYTES, _UNOPTIMISED_NODE_FRAME_BYTES = 4096, 64


@dataclass(frozen=True)
class Footprint:
    """The memory that a compiled policy needs, in bytes.

    Attributes:
        flash: Its constants, and an estimate of its code on a Cortex-M4F.
        stack: The most that a call uses, in an optimised build.
        agent: The size of one agent.
    """

    flash: int
    stack: int
    agent: int


@dataclass(frozen=True)
class CFiles:
    """`manifest` is the policy's own, without the reference trajectory or the extras that are not compiled."""

    header: str
    source: str
    interface: Interface
    manifest: Manifest
    footprint: Footprint


def render(
    data: bytes,
    manifest: Manifest,
    steps: Sequence[ReferenceStep],
    name: str,
    extras: Sequence[str],
    fma: bool,
    weights: str,
) -> CFiles:
    """`steps` are for the self-test. Raises UnsupportedError for a graph that the compiler does not support."""
    compiler = Compiler(data, manifest, weights)
    interface = Interface(name, manifest, {each: compiler.outputs[each] for each in extras})
    step, rows = Step(compiler, interface), _reference_rows(interface, steps)
    build = f"{zlib.crc32(ascii((manifest.sha256, extras, fma, weights, RELEASE)).encode()):#x}"
    carried = dataclasses.replace(manifest, extras=tuple(extras), reference={})
    manifest_bytes = [*carried.to_json().encode(), 0]
    source = template("policy.c").substitute(
        name=name,
        NAME=name.upper(),
        fma=int(fma),
        build=build,
        constants="\n".join(_constants(interface)),
        layer_declarations="".join(f"\nstatic void {key}({each.parameters});" for key, each in step.layers.items()),
        step=step.code,
        state_of="(agent)->state" if interface.state_size else "(&(agent)->temperature) /* There is none. */",
        copy_decision=indented(_copies(interface)),
        state_shapes=string_literal(json.dumps(manifest.state_shapes, separators=(",", ":"))),
        result_count=len(manifest.outputs) + len(extras),
        references="\n".join(f"    {{\n{wrapped(row, 8)}\n    }}," for row in rows),
        expectations=indented(_expectations(interface), 8),
        messages=indented(
            f"case {name.upper()}_{key}: return {string_literal(text)};" for key, text in STATUSES.items()
        ),
        manifest=wrapped(map(str, manifest_bytes), 8),
        gains="".join(_gains(interface)),
        weights="\n\n".join(each.definition(key) for key, each in step.layers.items()),
    )
    floats = step.slots + interface.state_size + sum(field.size for field in interface.results)
    stack = 4 * floats + _FRAME_BYTES + _NODE_FRAME_BYTES * max(step.nodes)
    unoptimised = 4 * floats + _UNOPTIMISED_FRAME_BYTES + _UNOPTIMISED_NODE_FRAME_BYTES * max(step.nodes)
    code = _FIXED_CODE_BYTES + _LAYER_CODE_BYTES * len(step.layers) + _NODE_CODE_BYTES * sum(step.nodes)
    flash = code + step.constant_bytes + len(manifest_bytes) + 4 * sum(map(len, rows))
    header = render_header(interface, build, fma, stack, unoptimised)
    return CFiles(header, source, interface, carried, Footprint(flash, stack, interface.agent_bytes))


def _constants(interface: Interface) -> Iterator[str]:
    manifest = interface.manifest
    for key, most in SAMPLING_LIMITS.items():
        yield f"#define DEFAULT_{key.upper()} {literal(manifest.sampling.get(key, 0))}"
        yield f"#define MOST_{key.upper()} {literal(most * (key in manifest.sampling))}"
    sizes = {
        "STATE_FLOATS": interface.state_size,
        "NOISE_FLOATS": manifest.noise,
        "NEEDS_MASK": int(interface.needs_mask),
    }
    yield from (f"#define {key} {value}" for key, value in (sizes | {"NAME_BYTES": NAME_BYTES, "PANEL": PANEL}).items())
    yield FLAGS.rstrip()


def _gains(interface: Interface) -> Iterator[str]:
    for field, key, values in interface.gains:
        name = f"{interface.name}_{field.name}_{key}"
        yield f"\nconst float {name}[{len(values)}] = {{\n{wrapped(map(literal, values))}\n}};\n"


def _copies(interface: Interface) -> Iterator[str]:
    for field in interface.results:
        to, source = f"decision->{field.name}", f"out.decision.{field.name}"
        is_float = field.dtype == "float32"
        yield f"copy({to}, {source}, {field.size});" if is_float else f"FOR_EACH({field.size}) {to}[i] = {source}[i];"
    log_prob = "out.decision.log_prob" if interface.manifest.has_log_prob else literal(float("nan"))
    yield f"decision->log_prob = {log_prob};"


def _results(interface: Interface) -> Iterator[tuple[str, int, str]]:
    """Yields each output's name, its size, and its element `i` in `Results`."""
    yield from ((field.tensor, field.size, f"decision.{field.name}[i]") for field in interface.results)
    yield "log_prob", 1, "decision.log_prob"
    for entry in interface.manifest.state:
        name = NEXT_STATE + entry.tensor
        yield name, int(np.prod(entry.shape)), f"state[{interface.state_starts[name]} + i]"


def _expectations(interface: Interface) -> Iterator[str]:
    return (f"EXPECT({number}, {size}, {element});" for number, (_, size, element) in enumerate(_results(interface)))


def _reference_rows(interface: Interface, steps: Sequence[ReferenceStep]) -> list[list[str]]:
    """Returns rows from all over the trajectory. A row with an image is large, so then there are only two."""
    places = [(step, row) for step in steps for row in range(len(step.outputs["log_prob"].value))]
    size = len(_reference_row(interface, *places[0]))
    count = min(len(places), max(2, _REFERENCE_NUMBERS // size))
    return [_reference_row(interface, *places[i]) for i in np.linspace(0, len(places) - 1, count).round().astype(int)]


def _reference_row(interface: Interface, step: ReferenceStep, row: int) -> list[str]:
    """Returns the initialiser of one `Reference`, with an item for each number."""
    values = {name: x[row] for name, x in (step.inputs | {k: each.value for k, each in step.outputs.items()}).items()}
    state = [entry.tensor for entry in interface.manifest.state]

    def array(names: Sequence[str], dtype: str = "float32") -> list[str]:
        flat: Array = np.concatenate([np.ravel(values[name]) for name in names if name in values] or [np.zeros(1)])
        return _braced(numbers(np.nan_to_num(flat).astype(dtype)))

    def struct(*members: list[str]) -> list[str]:
        return _braced([item for member in members for item in member])

    decision = [array([field.tensor], field.dtype) for field in interface.results]
    tolerances = (step.outputs[name] for name, _, _ in _results(interface))
    return [
        *struct(*(array([field.tensor], field.dtype) for field in interface.observations)),
        *array(list(interface.mask_starts), "uint8"),
        *array([STATE + key for key in state]),
        *array(["noise"]),
        *(literal(values.get(key, 0)) for key in SAMPLING_LIMITS),
        *struct(struct(*decision, numbers(values["log_prob"])), array([NEXT_STATE + key for key in state])),
        *struct(*(_braced([literal(each.atol), literal(each.rtol)]) for each in tolerances)),
    ]


def _braced(items: list[str]) -> list[str]:
    items[0] = "{" + items[0]
    items[-1] += "}"
    return items
