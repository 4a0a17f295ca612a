"""Renders NAME.h."""

from collections.abc import Iterator, Sequence

from rlserve_runtime.compiler.targets.c.interface import NAME_BYTES, STATUSES, Field, Interface, labels_choices
from rlserve_runtime.compiler.targets.c.text import (
    distinct,
    identifier,
    indented,
    label_name,
    quoted,
    string_literal,
    template,
)
from rlserve_runtime.format.manifest import MASK, Action, Entry

_MACROS = "POLICY_H API POLICY_ID BUILD FINGERPRINT CONTROL_PERIOD CHOICES SNAPSHOT_BYTES STACK_BYTES"


def render_header(interface: Interface, build: str, fma: bool, stack: int, unoptimised_stack: int) -> str:
    name, manifest = interface.name, interface.manifest
    state = f"    float state[{interface.state_size}]; /* Zeros at the start of an episode. */\n"
    notes = {
        f"{key}_note": f"It starts as {manifest.sampling[key]:g}." if key in manifest.sampling else "Here it must be 0."
        for key in ("temperature", "epsilon")
    }
    mask_note = "NULL allows all." if interface.choices else "Pass NULL."
    return template("policy.h").substitute(
        notes,
        name=name,
        build=build,
        NAME=name.upper(),
        promise="It uses fused multiply-adds, so its last bits differ between processors."
        if fma
        else "It gives the same bits on every processor.",
        macros="\n".join(_macros(interface)),
        stack=stack,
        unoptimised_stack=unoptimised_stack,
        obs=indented(map(_member, interface.observations)),
        decision=indented([*map(_member, interface.results), "float log_prob;"]),
        name_bytes=NAME_BYTES,
        longest_name=NAME_BYTES - 1,
        agent_state=state * bool(interface.state_size),
        statuses=indented(f"{name.upper()}_{status} = {code}," for code, status in enumerate(STATUSES)),
        labels="".join(f"\n{block}\n" for block in _constants(interface)),
        mask_note="This policy needs one." if interface.needs_mask else mask_note,
    )


def described(field: Field) -> str:
    """Says what a field holds, for a comment."""
    entry = field.entry
    parts = [quoted(entry.name if entry else field.tensor), *[f"shape {list(field.shape)}"] * (len(field.shape) > 1)]
    if entry and entry.sizes and entry.start:
        ranges = [f"{start} to {start + size - 1}" for start, size in zip(entry.start, entry.sizes, strict=True)]
        parts.append(ranges[0] if len(set(ranges)) == 1 else ", ".join(ranges))
    if entry and entry.units and len(set(entry.units)) == 1:
        parts.append(f"in {quoted(entry.units[0])}")
    return ", ".join(parts)


def _member(field: Field) -> str:
    return f"{field.c_type} {field.name}[{field.size}]; /* {described(field)} */"


def _macros(interface: Interface) -> Iterator[str]:
    prefix, manifest = interface.name.upper(), interface.manifest
    yield f"#define {prefix}_POLICY_ID {string_literal(manifest.id)}"
    if manifest.control_period:
        yield f"#define {prefix}_CONTROL_PERIOD {manifest.control_period!r} /* The seconds between decisions. */"
    yield f"#define {prefix}_FINGERPRINT {interface.fingerprint:#x}u /* A hash of this interface. */"
    yield f"#define {prefix}_CHOICES {interface.choices}"
    yield f"#define {prefix}_SNAPSHOT_BYTES {interface.snapshot_bytes} /* The most that a snapshot takes. */"


def _constants(interface: Interface) -> Iterator[str]:
    """Yields the declarations of the labels' constants, the masks' offsets and the gains."""
    prefix, taken = interface.name.upper(), {*_MACROS.split(), *STATUSES}
    for field in (*interface.observations, *interface.actions):
        entry, stem, start = field.entry, identifier(field.name).upper(), None
        assert entry
        if isinstance(entry, Action) and entry.sizes:
            start = interface.mask_starts[MASK + entry.tensor]
            if len(interface.mask_starts) > 1:
                constant = f"{prefix}_{distinct(f'{stem}_MASK', taken)}"
                yield f"enum {{ {constant} = {start} }}; /* Where the choices of {field.name} begin in a mask. */"
        names = [label_name(label).upper() or str(index) for index, label in enumerate(entry.labels or ())]
        if not names:
            continue
        if not labels_choices(entry):
            yield _enum(f"The indices of {field.name}", prefix, stem, names, range(len(names)), entry, taken)
            continue
        pairs = zip(entry.start or (), entry.sizes or (), strict=True)
        values = [first + index for first, size in pairs for index in range(size)]
        yield _enum(f"The values of {field.name}", prefix, stem, names, values, entry, taken)
        if start is not None and (places := list(range(start, start + len(values)))) != values:
            yield _enum("Their places in a mask", prefix, f"{stem}_MASK", names, places, entry, taken)
    for field, key, gains in interface.gains:
        declaration = f"{prefix}_API extern const float {interface.name}_{field.name}_{key}[{len(gains)}];"
        yield f"/* The PD {key} that the application must use. */\n{declaration}"


def _enum(
    title: str, prefix: str, stem: str, names: Sequence[str], values: Sequence[int], entry: Entry, taken: set[str]
) -> str:
    lines, has_units = [], entry.units and len(set(entry.units)) > 1 and not labels_choices(entry)
    for index, (name, label, value) in enumerate(zip(names, entry.labels or (), values, strict=True)):
        constant = distinct(f"{stem}_{name}", taken)
        notes = [quoted(label)] * (constant != f"{stem}_{label.upper()}")
        notes += [f"in {quoted(entry.units[index])}"] if entry.units and has_units else []
        lines.append(f"{prefix}_{constant} = {value}," + f" /* {' '.join(notes)} */" * bool(notes))
    return f"/* {title}. */\nenum {{\n{indented(lines)}\n}};"
