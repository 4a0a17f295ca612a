"""Findings, waivers and the verdict."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlserve_runtime.compatibility.rules import Level, Rule
from rlserve_runtime.errors import InputError
from rlserve_runtime.support import schema
from rlserve_runtime.support.messages import suggest

_LEVELS = ("breaking", "warning", "note")
_LONGEST_VALUE = 200


@dataclass(frozen=True)
class Finding:
    """One difference or fault.

    Attributes:
        rule: Its stable id, such as "LABELS_REORDERED".
        place: Where in the policy, such as "observations['obs'].labels".
        old, new: What the caller expects and what the policy has, as JSON data. None where there is nothing.
        fix: What to do.
        waived: The reason given in its waiver, or None.
    """

    rule: str
    level: Level
    place: str
    old: Any
    new: Any
    message: str
    fix: str
    waived: str | None = None

    @property
    def change(self) -> str:
        """The old and new value on one line, or "" if both are None."""
        return "" if self.old is None and self.new is None else f"{_shown(self.old)} -> {_shown(self.new)}"

    def __str__(self) -> str:
        change = f" ({self.change})" if self.change else ""
        advice = f"Waived: {self.waived}" if self.waived else f"To do: {self.fix}"
        return f"{self.rule} at {self.place}{change}. {self.message} {advice}"


@dataclass(frozen=True)
class Report:
    """The result of a check. It is truthy if the check passed.

    Attributes:
        findings: Sorted with the most severe first.
        checked: What was looked at, in a few words each.
        drift: The measurements, when behaviour or value was compared.
    """

    file: str
    findings: tuple[Finding, ...]
    strict: bool = False
    checked: tuple[str, ...] = ()
    drift: Mapping[str, float] = field(default_factory=dict)

    @property
    def failures(self) -> tuple[Finding, ...]:
        """The findings that fail the check: breaking ones, and warnings if `strict`. Waived ones are excluded."""
        levels = _LEVELS[: 1 + self.strict]
        return tuple(each for each in self.findings if each.level in levels and not each.waived)

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"{self.file}: {'ok' if self.ok else 'failed'}", *(f"{f.level}: {f}" for f in self.findings)]
        return "\n  ".join(lines)


def found(rule: Rule, place: str, old: Any = None, new: Any = None, detail: str = "") -> Finding:
    message = f"{rule.purpose} {detail}".strip()
    return Finding(rule.name, rule.level, place, schema.plain(old), schema.plain(new), message, rule.fix)


def checked_waivers(waivers: Mapping[str, str] | None) -> dict[str, str]:
    """Validates the waivers, and returns their reasons by canonical rule id."""
    if waivers is not None and not isinstance(waivers, Mapping):
        raise InputError('waivers must be a dict of reasons by rule id, as in {"EXTRA_REMOVED": "unused"}.')
    result = {}
    for given, reason in (waivers or {}).items():
        name = str(given).strip().upper().replace("-", "_")
        if name not in Rule.__members__:
            raise InputError(f"There is no rule {given!r} to waive. {suggest(name, Rule.__members__)}")
        if not Rule[name].waivable:
            raise InputError(f"{name} cannot be waived: such a file cannot be used at all. {Rule[name].fix}")
        if not isinstance(reason, str) or not reason.strip():
            raise InputError(f"The waiver of {name} has no reason. Say why this change is safe.")
        result[name] = reason
    return result


def judged(findings: Iterable[Finding], waivers: Mapping[str, str]) -> tuple[Finding, ...]:
    """Returns the findings with their waivers applied, the most severe first."""
    result = [dataclasses.replace(each, waived=waivers.get(each.rule)) for each in findings]
    used = {each.rule for each in result}
    result += [found(Rule.WAIVER_UNUSED, f"waivers.{name}") for name in waivers if name not in used]
    return tuple(sorted(result, key=lambda each: (bool(each.waived), _LEVELS.index(each.level))))


def _shown(value: Any) -> str:
    text = "nothing" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."
