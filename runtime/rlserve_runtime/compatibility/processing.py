"""Compares a policy's pre- and post-processing with a contract, or with an older policy."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rlserve_runtime.compatibility.entries import match_entries, same_value
from rlserve_runtime.compatibility.report import Finding, found
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.format.manifest import Action, Entry, Manifest, NetworkRecord, Observation
from rlserve_runtime.format.processing import ActionProcessing, HistorySpec, ObservationProcessing
from rlserve_runtime.format.spec import Spec
from rlserve_runtime.support import schema

_NEUTRAL: dict[str, Any] = {
    **{"scale": (1.0,), "offset": (0.0,), "mean": (0.0,), "stddev": (1.0,)},
    **{"history": 1, "delay": 0, "indirect": False, "greedy": False, "probabilities": False, "binary": False},
}
"""The value that a key has when a policy omits it."""

# The other keys name tensors or affect only exploration. A change that matters shows in the policy's outputs.
_OBSERVATION_KEYS = tuple(key for key in vars(ObservationProcessing()) if key != "source")
_ACTION_KEYS = (
    "model_order", "chunk", "execute", "ensemble", "clip", "scale", "offset", "relative_to", "smoothing", "max_step",
)  # fmt: skip
_NAMES = re.compile(r"(.*\.(source|mask)|state\[.*\.(name|next|shape)|noise|extra_sources\..*)", re.DOTALL)
_GAINS = ("stiffness", "damping")

Difference = tuple[str, Any, Any]
"""A place, with its old and new value."""


def relied_on(entry: Entry) -> dict[str, Any]:
    """Returns the processing keys that a contract states for this entry, including the steps that it does not use."""
    if not isinstance(entry, Observation | Action) or entry.source is None or entry.sizes:
        return {}
    moving = ("mean", "stddev") if isinstance(entry, Observation) and entry.learnt else ()
    keys = _ACTION_KEYS if isinstance(entry, Action) else _OBSERVATION_KEYS
    unstated = ("delay", "indirect")  # Few policies have these, so their absence goes without saying.
    return {key: getattr(entry, key) if key in unstated else _value(entry, key) for key in keys if key not in moving}


def against_contract(contract: Spec, new: Manifest) -> Iterator[Finding]:
    """Yields the processing that differs from the contract. A file of release 0.1 records none, so it cannot match."""
    for place, stated, actual in _stated_keys(contract, new):
        if new.network is None:
            yield found(Rule.NAME_NOT_RECORDED if _NAMES.fullmatch(place) else Rule.KEY_MISSING, place, stated)
        elif not same_value(stated, actual):
            yield found(Rule.PROCESSING_NOT_ACCEPTED, place, stated, actual)


def differences(old: Manifest, new: Manifest) -> Iterator[Difference]:
    """Yields the differences in processing that both policies declare. Other rules report unmatched entries."""
    if not (old.network and new.network):
        return
    pairs: list[tuple[str, Any, Any, tuple[str, ...]]] = []
    for role, before, after, keys in (
        ("observations", old.observations, new.observations, _OBSERVATION_KEYS),
        ("network.feedback", old.network.feedback, new.network.feedback, (*_OBSERVATION_KEYS, "labels")),
        ("actions", old.actions, new.actions, _ACTION_KEYS),
    ):
        pairs += [(role, before[i], after[j], keys) for i, j in match_entries(before, after).items()]
    for role, one, other, compared in pairs:
        is_learnt = getattr(one, "learnt", None) and other.learnt
        for key in (*compared, *(("low", "high") if getattr(one, "outside", None) else ())):
            if not (same_value(_value(one, key), _value(other, key)) or (is_learnt and key in ("mean", "stddev"))):
                yield f"{role}[{other.name!r}].{schema.key_of(key)}", _value(one, key), _value(other, key)
    if old.network.history and new.network.history and old.network.history != new.network.history:
        yield "history", old.network.history, new.network.history
    before_names, after_names = old.network.inputs, new.network.inputs
    is_reordered = before_names != after_names and sorted(before_names) == sorted(after_names)
    if is_reordered or len(old.network.feedback) != len(new.network.feedback):
        yield "network.inputs", before_names, after_names


def _value(entry: Entry, key: str) -> Any:
    value = getattr(entry, key)
    return _NEUTRAL.get(key) if value is None and (key, type(entry)) != ("stddev", Action) else value


def _stated_keys(contract: Spec, new: Manifest) -> Iterator[Difference]:
    network = new.network or NetworkRecord()
    sent = [each for each in contract.observations if not each.is_internal]
    fed_back = [each for each in contract.observations if each.is_internal]
    names = {}
    for role, stated, actual, kind in (
        ("observations", sent, new.observations, ObservationProcessing),
        ("network.feedback", fed_back, network.feedback, ObservationProcessing),
        ("actions", contract.actions, new.actions, ActionProcessing),
    ):
        matches = match_entries(stated, actual)
        for index, each in enumerate(stated):
            if index in matches:
                entry = actual[matches[index]]
                names[id(each)] = entry.name
                for key in vars(kind()):
                    if getattr(each, key) is not None and key not in _GAINS:
                        yield f"{role}[{entry.name!r}].{schema.key_of(key)}", getattr(each, key), _value(entry, key)
                if stated is fed_back:
                    for key, value in ({"shape": each.shape, "signal": each.signal} | each.lists(entry.size)).items():
                        if value is not None:
                            yield f"{role}[{entry.name!r}].{key}", value, getattr(entry, key)
            elif stated is fed_back:
                yield role, each.name or fed_back[index].feedback, None
    if fed_back and len(names) == len(contract.observations) + len(contract.actions):
        order = [names[id(each)] for each in contract.observations]
        yield "network.inputs", order, [name for name in network.inputs if name in order]
    if contract.history:
        recorded = (network.history or HistorySpec()).with_defaults()
        yield from _items("history", schema.plain(contract.history), schema.plain(recorded))
    states = {each.name: schema.plain(each) for each in network.state}
    for state in contract.state:
        yield from _items(f"state[{state.name!r}]", schema.plain(state), {"initial": [0], **states.get(state.name, {})})
    yield from _items("constants", contract.constants, network.constants)
    yield from _items("extra_sources", contract.extra_sources, network.extra_sources)
    if contract.noise:
        yield "noise", contract.noise, [name for name in contract.noise if name in network.noise]


def _items(place: str, stated: Mapping[str, Any], actual: Mapping[str, Any]) -> Iterator[Difference]:
    return ((f"{place}.{key}", value, actual.get(key)) for key, value in stated.items())
