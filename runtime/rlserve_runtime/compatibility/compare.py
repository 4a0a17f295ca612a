"""Compares a policy with what its caller expects: a contract, or the policy that it replaces."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlserve_runtime.compatibility.entries import compare_entries, same_number
from rlserve_runtime.compatibility.report import Finding, Report, checked_waivers, found, judged
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.errors import IncompatibleModelError, InputError
from rlserve_runtime.format.manifest import Entry, Manifest
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec, Spec, SpecSource, read_spec
from rlserve_runtime.support import schema


def is_contract(source: object) -> bool:
    """Tells a contract from a policy. What is neither is left for the policy's reader to explain."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Mapping)
    path = Path(source)
    if path.suffix.lower() in (".json", ".toml", ".onnx") or not path.is_file():
        return path.suffix.lower() in (".json", ".toml")
    try:
        with path.open("rb") as file:
            return not file.read(16).startswith((b"\x08", b"version https:"))
    except OSError:
        return False


def read_contract(source: SpecSource) -> Spec:
    """A spec serves too: the keys that only an exporter can use are passed over."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".onnx":
        raise InputError(f"{source} is a policy, not a contract. Make one with `rlserve inspect --contract`.")
    spec = read_spec(source, "contract")
    contract = dataclasses.replace(
        spec,
        observations=tuple(each for each in spec.observations if not each.feedback),
        waivers=checked_waivers(spec.waivers),
        state=(),
        constants={},
        metadata={},
    )
    if dataclasses.replace(contract, waivers={}) == Spec():
        raise InputError("The contract asks for nothing. Write one with `rlserve inspect --contract`.")
    _version_range(contract)
    return contract


def passed_over(contract: Spec) -> list[str]:
    """Its keys that change what a policy computes, but are in the graph alone, where nothing compares them."""
    entries = (*contract.observations, *contract.actions)
    keys = ("mean", "stddev", "log_stddev", "clip", "scale", "offset", "history")
    return [key for key in keys if any(getattr(each, key, None) is not None for each in entries)]


def contract_of(manifest: Manifest) -> Spec:
    """All that a caller of this policy may rely on."""
    return Spec(
        observations=tuple(ObservationSpec(**_stated(entry)) for entry in manifest.observations),
        actions=tuple(ActionSpec(**_stated(action)) for action in manifest.actions),
        extras=manifest.extras,
        defaults=manifest.defaults,
        control_period=manifest.control_period,
        formats=(manifest.model_format_version,),
    )


def against_contract(contract: Spec, new: Manifest) -> Iterator[Finding]:
    """A key that the contract leaves out is not checked."""
    yield from compare_entries("observations", contract.observations, new.observations)
    yield from compare_entries("actions", contract.actions, new.actions)
    period = contract.control_period
    if period and not (new.control_period and same_number(period, new.control_period)):
        rule = Rule.CONTROL_PERIOD_CHANGED if new.control_period else Rule.KEY_MISSING
        yield found(rule, "control_period", period, new.control_period)
    yield from (found(Rule.EXTRA_REMOVED, "extras", name) for name in contract.extras if name not in new.extras)
    for knob, default in schema.plain(contract.defaults).items():
        if knob not in new.knobs:
            yield found(Rule.KNOB_REMOVED, f"defaults.{knob}", default)
        elif not same_number(default, new.knobs[knob]):
            yield found(Rule.DEFAULT_CHANGED, f"defaults.{knob}", default, new.knobs[knob])
    if contract.recurrent is False and new.state:
        yield found(Rule.STATE_NOT_ACCEPTED, "state", None, new.state_shapes)
    if contract.formats is not None and new.model_format_version not in contract.formats:
        yield found(Rule.FORMAT_NOT_ACCEPTED, "model_format_version", contract.formats, new.model_format_version)
    if contract.trainer not in (None, new.source.get("trainer")):
        yield found(Rule.TRAINER_NOT_ACCEPTED, "source.trainer", contract.trainer, new.source.get("trainer"))
    elif contract.trainer_version and new.trainer_version not in _version_range(contract):
        yield found(Rule.TRAINER_VERSION_OUT_OF_RANGE, "trainer_version", contract.trainer_version, new.trainer_version)


def against_policy(old: Manifest, new: Manifest, extras: tuple[str, ...] | None = None) -> Iterator[Finding]:
    """The old policy as a contract, and what only two manifests can show: state, extras and versions.

    Args:
        extras: Those that the caller is known to use. With None, it may use any of the old policy's.
    """
    used = old.extras if extras is None else extras
    yield from against_contract(dataclasses.replace(contract_of(old), extras=used), new)
    yield from (found(Rule.EXTRA_ADDED, "extras", None, name) for name in new.extras if name not in old.extras)
    for name in used:
        before, after = _recorded_shape(old, name), _recorded_shape(new, name)
        if None not in (before, after) and before != after:
            yield found(Rule.EXTRA_SHAPE_CHANGED, f"extras[{name!r}]", before, after)
    yield from _newly_stated(old, new)

    if new.state and not old.state:
        yield found(Rule.STATE_ADDED, "state", None, new.state_shapes)
    elif old.state_shapes != new.state_shapes:
        yield found(Rule.STATE_CHANGED, "state", old.state_shapes, new.state_shapes)
    elif old.state and old.id != new.id:
        yield found(Rule.STATE_FITS, "state", old.state_shapes, new.state_shapes)

    if old.source.get("trainer") != new.source.get("trainer"):
        yield found(Rule.TRAINER_CHANGED, "source.trainer", old.source.get("trainer"), new.source.get("trainer"))
    elif old.trainer_version != new.trainer_version:
        before, after = ([int(part) for part in each.trainer_version.split(".")] for each in (old, new))
        rule = Rule.TRAINER_VERSION_NEWER if after > before else Rule.TRAINER_VERSION_OLDER
        yield found(rule, "trainer_version", old.trainer_version, new.trainer_version)


def require_fit(name: str, expected: str, findings: Iterable[Finding], waivers: Mapping[str, str]) -> Report:
    """The report, or an error that lists every breaking finding."""
    report = Report(name, judged(findings, waivers), checked=(f"against {expected}",))
    if not report.ok:
        raise IncompatibleModelError(f"{name} does not fit {expected}. " + " ".join(map(str, report.failures)))
    return report


def _stated(entry: Entry) -> dict[str, Any]:
    keys = dict(vars(entry))
    if keys.get("kind") == "continuous":  # For an action, no bounds means unbounded.
        keys |= {key: keys[key] or (None,) * entry.size for key in ("low", "high")}
    return keys


def _newly_stated(old: Manifest, new: Manifest) -> Iterator[Finding]:
    if new.control_period and not old.control_period:
        yield found(Rule.KEY_ADDED, "control_period", None, new.control_period)
    for role in ("observations", "actions"):
        before = {entry.name: entry for entry in getattr(old, role)}
        for entry in getattr(new, role):
            for key in ("labels", "units"):
                if entry.name in before and getattr(entry, key) and not getattr(before[entry.name], key):
                    yield found(Rule.KEY_ADDED, f"{role}[{entry.name!r}].{key}", None, getattr(entry, key))


def _recorded_shape(manifest: Manifest, extra: str) -> Any:
    """An extra's shape, which the manifest has only in its reference trajectory."""
    try:
        return manifest.reference["steps"][0]["outputs"][extra]["shape"][1:]
    except (LookupError, TypeError):
        return None


def _version_range(contract: Spec) -> Any:
    if contract.trainer_version is None:
        return None
    from packaging.specifiers import InvalidSpecifier, SpecifierSet  # Most contracts have no range.

    text = contract.trainer_version.strip()
    try:
        return SpecifierSet(text if text.startswith(tuple("<>=!~")) else f"=={text}")
    except InvalidSpecifier:
        raise InputError(f"The contract's trainer_version, {text!r}, is not a range such as '>=1.2,<2'.") from None
