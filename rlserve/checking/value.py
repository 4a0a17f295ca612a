"""Compares the mean reward of two policies, as a decision log estimates it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rlserve.logs.estimators import LEAST_EFFECTIVE, compare
from rlserve.logs.joining import Counts, joined
from rlserve.logs.meaning import changed_meaning
from rlserve.logs.rewards import Rewards
from rlserve.logs.targets import Target, batches, unsuitable
from rlserve_runtime.compatibility.report import Finding, found
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.engines.options import requested_options
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.format.snapshot import RequestedOptions
from rlserve_runtime.support import schema
from rlserve_runtime.support.messages import brief
from rlserve_runtime.support.schema import SchemaError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True, kw_only=True)
class _Flags:
    """The keys of `log_settings`, which are the command's flags."""

    id_column: str | None = None
    reward_column: str = "reward"
    decimal: Literal[".", ","] | None = None
    duplicates: Literal["last", "first", "sum"] | None = None
    missing_reward: float | Literal["unknown"] | None = None
    deterministic: bool = False
    temperature: float | None = None
    epsilon: float | None = None


@dataclass(frozen=True)
class ValueSettings:
    """The log that judges both policies, and the sampling settings that override the defaults of both."""

    logs: tuple[Path, ...]
    rewards: Rewards
    requested: RequestedOptions


def value_settings(logs: Paths | None, rewards: Paths | None, flags: Mapping[str, Any] | None) -> ValueSettings | None:
    if logs is None and rewards is None and not flags:
        return None
    if not (logs and rewards):
        raise InputError("Comparing on a log needs both logs and rewards. Pass at least one file for each.")
    try:
        given = schema.parse(_Flags, flags or {}, by_hand=True)
    except SchemaError as error:
        raise InputError(f"In the log settings, {error}") from None
    source = Rewards(
        paths=_paths("rewards", rewards),
        id_column=given.id_column,
        reward_column=given.reward_column,
        decimal=given.decimal,
        duplicates=given.duplicates,
        missing=given.missing_reward,
    )
    requested = requested_options(given.deterministic, given.temperature, given.epsilon, ())
    return ValueSettings(_paths("logs", logs), source, requested)


def compare_values(
    old: VerifiedPolicy, new: VerifiedPolicy, settings: ValueSettings
) -> tuple[dict[str, float], list[Finding]]:
    """Returns the measurements and the findings."""
    reason = unsuitable(new.file) or unsuitable(old.file) or changed_meaning(old.manifest, new.manifest)
    if reason or _spaces(old.manifest) != _spaces(new.manifest):
        detail = reason or "The policies have different observations or actions, so no log fits both."
        return {}, [found(Rule.VALUE_NOT_JUDGED, "value", detail=detail)]
    before, after, counts = Target(old, settings.requested), Target(new, settings.requested), Counts()
    chunks = joined(settings.logs, settings.rewards, counts, old.manifest, new.manifest)
    result = compare(batches([before, after], chunks))

    doubts = [*counts.doubts, *_by_policy(before.doubts + result.old.doubts, after.doubts + result.new.doubts)]
    if result.same and (counts.used >= LEAST_EFFECTIVE or before.manifest.id == after.manifest.id):
        doubts = []  # Whatever the rewards are, the gain is 0.
    gain, old_value, new_value = result.gain, result.old.dr.value, result.new.dr.value
    if doubts:
        verdict = found(Rule.VALUE_NOT_JUDGED, "value", detail=" ".join(doubts))
    else:
        sentences = [
            f"The gain is {gain.value:.4g} a decision, with a 95% interval of {gain.low:.4g} to {gain.high:.4g}.",
            f"The older policy is at {before.settings}, and the new one at {after.settings}.",
            *counts.lines(settings.rewards),
        ]
        rule = Rule.VALUE_DROPPED if result.worse else Rule.VALUE_ESTIMATED
        verdict = found(rule, "value", float(f"{old_value:.5g}"), float(f"{new_value:.5g}"), " ".join(sentences))
    results = {"old_value": old_value, "new_value": new_value}
    results |= {"gain": gain.value, "gain_low": gain.low, "gain_high": gain.high}
    return results, [verdict, *_served_otherwise(before, settings.requested)]


def _by_policy(old: Sequence[str], new: Sequence[str]) -> list[str]:
    subjects = dict.fromkeys(old, "the older policy")
    subjects |= {doubt: "both policies" if doubt in old else "the new policy" for doubt in new}
    return [f"For {subject}: {doubt}" for doubt, subject in subjects.items()]


def _served_otherwise(old: Target, requested: RequestedOptions) -> Iterator[Finding]:
    """Warns if the application overrides a default at which the policies were compared.

    The logged value is not used instead: a log may be made with extra exploration, and at epsilon 1 any policy passes.
    """
    if (line := old.last_made) is None:
        return
    for name, default in old.sampling.items():
        logged = line.record.get(name)
        if getattr(requested, name) is None and isinstance(logged, int | float) and not np.isclose(logged, default):
            yield found(Rule.SERVED_OTHERWISE, f"value.{name}", logged, default, f"See {line.place}.")


def _spaces(manifest: Manifest) -> list[Any]:
    return [
        [(each.path, each.tensor_type) for each in manifest.observations],
        [(each.path, each.sizes, each.start) for each in manifest.actions],
    ]


def _paths(name: str, given: Paths) -> tuple[Path, ...]:
    try:
        return (Path(given),) if isinstance(given, str | os.PathLike) else tuple(map(Path, given))
    except TypeError:
        raise InputError(f"{name} is {brief(given)}, but must be a path or a list of paths.") from None
