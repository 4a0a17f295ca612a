"""Renders NAME.cs, a class over the shared library."""

from collections.abc import Iterator, Sequence

import numpy as np

from rlserve_runtime.compiler.targets.c.header import described
from rlserve_runtime.compiler.targets.c.interface import STATUSES, Field, Interface, labels_choices
from rlserve_runtime.compiler.targets.c.text import distinct, identifier, indented, label_name, quoted, template
from rlserve_runtime.format.manifest import MASK

_TYPES = {"float32": "float", "int32": "int", "uint8": "byte"}
_OF_EVERY_OBJECT = ("Equals", "Finalize", "GetHashCode", "GetType", "MemberwiseClone", "ReferenceEquals", "ToString")


def render_csharp(interface: Interface) -> str:
    name = _pascal(interface.name).removesuffix("Policy") + "Policy"
    types, taken = list[str](), {name, "Status", "Error", "Observation", "Decision", "Agent", "Native"}
    return template("policy.cs").substitute(
        name=interface.name,
        Name=name,
        constants=indented(_constants(interface)),
        statuses=indented((f"{_pascal(status.lower())}," for status in STATUSES), 8),
        obs=indented(_members(interface.observations, "Observation", types, taken), 8),
        decision=indented([*_members(interface.results, "Decision", types, taken), "public float LogProb;"], 8),
        agent_bytes=interface.agent_bytes,
        snapshot_bytes=interface.snapshot_bytes,
        fingerprint=f"{interface.fingerprint:#x}",
        types="".join(f"\n{indented([each])}\n" for each in types),
    )


def _constants(interface: Interface) -> Iterator[str]:
    manifest, taken = interface.manifest, set[str]()
    if manifest.control_period:
        yield f"public const double ControlPeriod = {manifest.control_period!r}; // The seconds between decisions."
    yield f"public const int Choices = {interface.choices}; // The bytes in a mask."
    for field in interface.actions if len(interface.mask_starts) > 1 else ():
        if field.entry and field.entry.sizes:
            name, start = (
                distinct(f"{_pascal(field.name)}InMask", taken),
                interface.mask_starts[MASK + field.entry.tensor],
            )
            yield f"public const int {name} = {start}; // Where its choices begin."
    for field, key, values in interface.gains:
        listed = ", ".join(f"{each:.9g}f" for each in np.array(values, np.float32).tolist())
        yield f"public static readonly float[] {distinct(_pascal(f'{field.name}_{key}'), taken)} = {{ {listed} }};"


def _members(fields: Sequence[Field], owner: str, types: list[str], type_names: set[str]) -> list[str]:
    """Returns a struct's fields, and adds the types that they need to `types`."""
    lines, taken = [], {owner, "LogProb", *_OF_EVERY_OBJECT}
    for field in fields:
        name, kind, entry = distinct(_pascal(field.name), taken), _TYPES[field.dtype], field.entry
        if entry and labels_choices(entry) and field.size == 1:
            types.append(_enum(kind := distinct(f"{name}Choice", type_names), field))
        elif field.shape:
            types.append(_array(kind := distinct(f"{name}Values", type_names), field))
        lines.append(f"public {kind} {name}; // {described(field)}")
    return lines


def _enum(name: str, field: Field) -> str:
    assert field.entry
    first = (field.entry.start or [0])[0]
    lines = (f"{member} = {first + index},{note}" for index, member, note in _labels(field, set()))
    return f"public enum {name}\n{{\n{indented(lines)}\n}}"


def _array(name: str, field: Field) -> str:
    """A struct with an explicit size holds its elements in place, as a fixed buffer does."""
    kind, size = _TYPES[field.dtype], field.size * np.dtype(field.dtype).itemsize
    lines = [
        f"public const int Length = {field.size};",
        f"{kind} first;",
        "",
        "// The span is valid as long as the variable that holds this struct is.",
        f"public Span<{kind}> AsSpan() => MemoryMarshal.CreateSpan(ref first, Length);",
        f"public {kind} this[int i] {{ get {{ return AsSpan()[i]; }} set {{ var all = AsSpan(); all[i] = value; }} }}",
    ]
    if field.entry and not labels_choices(field.entry):
        for index, member, note in _labels(field, {name, "Length", "AsSpan", "Item", *_OF_EVERY_OBJECT}):
            lines.append(
                f"public {kind} {member} {{ get {{ return this[{index}]; }} set {{ this[{index}] = value; }} }}{note}"
            )
    return f"[StructLayout(LayoutKind.Sequential, Size = {size})]\npublic struct {name}\n{{\n{indented(lines)}\n}}"


def _labels(field: Field, taken: set[str]) -> Iterator[tuple[int, str, str]]:
    """Yields each label's index, its name in C#, and a comment if that name has lost some of it."""
    for index, label in enumerate(field.entry.labels or () if field.entry else ()):
        name = distinct(_pascal(label_name(label)), taken)
        yield index, name, f" // {quoted(label)}" * (name.lower() != label.replace("_", "").lower())


def _pascal(text: str) -> str:
    """No keyword of C# has a capital."""
    name = "".join(word[0].upper() + word[1:] for word in identifier(text).split("_") if word)
    return name if name[:1].isalpha() else f"X{name}"
