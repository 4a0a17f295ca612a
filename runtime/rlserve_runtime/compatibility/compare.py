"""Compares a policy with what its caller expects: a contract, or the policy that it replaces."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlserve_runtime.compatibility import processing
from rlserve_runtime.compatibility.entries import compare_entries, same_number
from rlserve_runtime.compatibility.report import Finding, Report, checked_waivers, found, judged
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.errors import IncompatibleModelError, InputError
from rlserve_runtime.format.manifest import Entry, Manifest, NetworkRecord, unprocessed
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec, Spec, SpecSource, read_spec
from rlserve_runtime.support import schema


def is_contract(source: object) -> bool:
    """Returns whether the source is a contract. Anything else goes to the policy reader, which reports bad files."""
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
    """Reads a contract. An export spec is also accepted."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".onnx":
        raise InputError(f"{source} is a policy, not a contract. Make one with `rlserve inspect --contract`.")
    spec = read_spec(source, "contract")
    contract = dataclasses.replace(spec, waivers=checked_waivers(spec.waivers))
    if dataclasses.replace(contract, waivers={}) == Spec():
        raise InputError("The contract asks for nothing. Write one with `rlserve inspect --contract`.")
    _version_range(contract)
    return contract


def contract_of(manifest: Manifest) -> Spec:
    """Returns a contract with everything that a caller of this policy may rely on."""
    interface, network = _interface_of(_with_mjlab_facts(manifest)), manifest.network or NetworkRecord()
    sent = {
        entry.name: dataclasses.replace(stated, **processing.relied_on(entry))
        for stated, entry in zip(interface.observations, manifest.observations, strict=True)
    }
    fed_back = {
        entry.name: ObservationSpec(name=entry.name, shape=entry.shape, **processing.relied_on(entry))
        for entry in network.feedback
    }
    observations = sent | fed_back
    in_order = sorted(network.inputs) == sorted(observations)
    return dataclasses.replace(
        interface,
        observations=tuple(observations[name] for name in (network.inputs if in_order else observations)),
        actions=tuple(
            dataclasses.replace(stated, **processing.relied_on(action))
            for stated, action in zip(interface.actions, manifest.actions, strict=True)
        ),
        history=network.history,
    )


def against_contract(contract: Spec, new: Manifest) -> Iterator[Finding]:
    """Yields the differences between a policy and a contract. A key that the contract omits is not checked."""
    contract, new = contract.in_callers_order(), _with_mjlab_facts(new)
    sent = [each for each in contract.observations if not each.is_internal]
    yield from compare_entries("observations", sent, new.observations)
    yield from compare_entries("actions", contract.actions, new.actions)
    yield from processing.against_contract(contract, new)
    for key, rule in (("terms", Rule.TERMS_CHANGED), ("wrappers", Rule.WRAPPERS_CHANGED)):
        stated, actual = getattr(contract, key), getattr(new, key)
        if stated is not None and stated != (actual or ()):
            yield found(Rule.KEY_MISSING if actual is None else rule, key, stated, actual)
    for key, value in contract.metadata.items():
        if value != new.metadata.get(key):
            yield found(Rule.METADATA_CHANGED, f"metadata.{key}", value, new.metadata.get(key))
    period = contract.control_period
    if period and not (new.control_period and same_number(period, new.control_period)):
        rule = Rule.CONTROL_PERIOD_CHANGED if new.control_period else Rule.KEY_MISSING
        yield found(rule, "control_period", period, new.control_period)
    yield from (found(Rule.EXTRA_REMOVED, "extras", name) for name in contract.extras if name not in new.extras)
    for setting, default in schema.plain(contract.defaults).items():
        if setting not in new.sampling:
            yield found(Rule.KNOB_REMOVED, f"defaults.{setting}", default)
        elif not same_number(default, new.sampling[setting]):
            yield found(Rule.DEFAULT_CHANGED, f"defaults.{setting}", default, new.sampling[setting])
    if contract.recurrent is False and new.state:
        yield found(Rule.STATE_NOT_ACCEPTED, "state", None, new.state_shapes)
    if contract.formats is not None and new.model_format_version not in contract.formats:
        yield found(Rule.FORMAT_NOT_ACCEPTED, "model_format_version", contract.formats, new.model_format_version)
    if contract.trainer not in (None, new.source.get("trainer")):
        yield found(Rule.TRAINER_NOT_ACCEPTED, "source.trainer", contract.trainer, new.source.get("trainer"))
    elif contract.trainer_version and new.trainer_version not in _version_range(contract):
        yield found(Rule.TRAINER_VERSION_OUT_OF_RANGE, "trainer_version", contract.trainer_version, new.trainer_version)


def against_manifest(old: Manifest, new: Manifest, extras: tuple[str, ...] | None = None) -> Iterator[Finding]:
    """Checks `new` against the old policy's interface, and also compares state, extras and versions.

    Args:
        extras: The extras that the caller uses. None means all of the old policy's extras.
    """
    old, new = _with_mjlab_facts(old), _with_mjlab_facts(new)
    used = old.extras if extras is None else extras
    for finding in against_contract(dataclasses.replace(_interface_of(old), extras=used), new):
        # A uniform policy is there to be replaced by one that explores less.
        if not (old.is_uniform and finding.rule == Rule.DEFAULT_CHANGED.name):
            yield finding
    yield from (found(Rule.EXTRA_ADDED, "extras", None, name) for name in new.extras if name not in old.extras)
    for name in used:
        before, after = old.recorded_shape(name), new.recorded_shape(name)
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
        then, now = ([int(part) for part in each.trainer_version.split(".")] for each in (old, new))
        rule = Rule.TRAINER_VERSION_NEWER if now > then else Rule.TRAINER_VERSION_OLDER
        yield found(rule, "trainer_version", old.trainer_version, new.trainer_version)


def require_fit(name: str, expected: str, findings: Iterable[Finding], waivers: Mapping[str, str]) -> Report:
    """Returns the report, or raises an error that lists every breaking finding."""
    report = Report(name, judged(findings, waivers), checked=(f"against {expected}",))
    if not report.ok:
        raise IncompatibleModelError(f"{name} does not fit {expected}. " + " ".join(map(str, report.failures)))
    return report


def _interface_of(manifest: Manifest) -> Spec:
    """Returns a spec of what the application itself sends, receives and applies."""
    return Spec(
        observations=tuple(ObservationSpec(**_stated(entry)) for entry in manifest.observations),
        actions=tuple(
            ActionSpec(**_stated(action), stiffness=action.stiffness, damping=action.damping)
            for action in manifest.actions
        ),
        extras=manifest.extras,
        defaults=manifest.defaults,
        control_period=manifest.control_period,
        formats=(manifest.model_format_version,),
        terms=manifest.terms,
        wrappers=manifest.wrappers,
    )


def _with_mjlab_facts(manifest: Manifest) -> Manifest:
    """Fills in an mjlab file's gains and terms from `metadata`, the only place where release 0.1 stores them."""
    if manifest.network or manifest.source.get("trainer") != "mjlab":
        return manifest

    def listed(key: str, kind: type) -> Any:
        values = manifest.metadata.get(key)
        return tuple(values) if isinstance(values, list) and all(isinstance(each, kind) for each in values) else None

    gains = {key: listed(f"joint_{key}", float) for key in ("stiffness", "damping")}
    actions = (dataclasses.replace(manifest.actions[0], **gains), *manifest.actions[1:])
    return dataclasses.replace(manifest, actions=actions, terms=listed("observation_names", str))


def _stated(entry: Entry) -> dict[str, Any]:
    keys = {key: value for key, value in vars(unprocessed(entry)).items() if value is not None}
    if keys.get("kind") == "continuous":  # For an action, no bounds means unbounded.
        keys |= {key: keys.get(key) or (None,) * entry.size for key in ("low", "high")}
    return keys


def _newly_stated(old: Manifest, new: Manifest) -> Iterator[Finding]:
    for key in ("control_period", "terms", "wrappers"):
        if getattr(new, key) and getattr(old, key) is None:
            yield found(Rule.KEY_ADDED, key, None, getattr(new, key))
    for role in ("observations", "actions"):
        before = {entry.name: entry for entry in getattr(old, role)}
        for entry in getattr(new, role):
            for key in ("labels", "units", "signal", "stiffness", "damping"):
                if entry.name in before and getattr(entry, key, None) and not getattr(before[entry.name], key):
                    yield found(Rule.KEY_ADDED, f"{role}[{entry.name!r}].{key}", None, getattr(entry, key))


def _version_range(contract: Spec) -> Any:
    if contract.trainer_version is None:
        return None
    from packaging.specifiers import InvalidSpecifier, SpecifierSet  # Most contracts have no range.

    text = contract.trainer_version.strip()
    try:
        return SpecifierSet(text if text.startswith(tuple("<>=!~")) else f"=={text}")
    except InvalidSpecifier:
        raise InputError(f"The contract's trainer_version, {text!r}, is not a range such as '>=1.2,<2'.") from None
