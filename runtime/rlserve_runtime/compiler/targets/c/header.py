"""Renders NAME.h."""

from collections.abc import Iterator

from rlserve_runtime.compiler.targets.c.interface import NAME_BYTES, STATUSES, Field, Interface, labels_choices
from rlserve_runtime.compiler.targets.c.text import distinct, identifier, indented, quoted, string_literal, template
from rlserve_runtime.format.manifest import MASK, Action

_FIXED = (
    "POLICY_H",
    "API",
    "POLICY_ID",
    "FINGERPRINT",
    "CONTROL_PERIOD",
    "CHOICES",
    "SNAPSHOT_BYTES",
    "STACK_BYTES",
    *STATUSES,
)


def render_header(interface: Interface, fma: bool, stack: int, unoptimised_stack: int) -> str:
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
    """Yields the declarations of the labels' indices, the masks' offsets and the gains."""
    prefix, taken = interface.name.upper(), set(_FIXED)
    for field in (*interface.observations, *interface.actions):
        entry = field.entry
        assert entry
        stem, lines = identifier(field.name).upper(), []
        if isinstance(entry, Action) and entry.sizes and len(interface.mask_starts) > 1:
            constant, start = distinct(f"{stem}_MASK", taken), interface.mask_starts[MASK + entry.tensor]
            yield f"enum {{ {prefix}_{constant} = {start} }}; /* Where the choices of {field.name} begin in a mask. */"
        has_units = entry.units and len(set(entry.units)) > 1 and not labels_choices(entry)
        for index, label in enumerate(entry.labels or ()):
            constant = distinct(f"{stem}_{identifier(label).upper() or index}", taken)
            notes = [quoted(label)] * (label != identifier(label))
            notes += [f"in {quoted(entry.units[index])}"] if entry.units and has_units else []
            lines.append(f"{prefix}_{constant} = {index}," + f" /* {' '.join(notes)} */" * bool(notes))
        if lines:
            kind = "choices of {}, counted from 0 as in its mask" if labels_choices(entry) else "elements of {}"
            yield f"/* The {kind.format(field.name)}. */\nenum {{\n{indented(lines)}\n}};"
    for field, key, values in interface.gains:
        declaration = f"{prefix}_API extern const float {interface.name}_{field.name}_{key}[{len(values)}];"
        yield f"/* The PD {key} that the application must use. */\n{declaration}"
