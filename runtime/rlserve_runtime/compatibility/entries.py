"""Compares the observations or actions that a caller expects with those that a policy has."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rlserve_runtime.compatibility.report import Finding, found
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.format.manifest import Action, Entry
from rlserve_runtime.format.spec import ActionSpec, EntrySpec

_POSITIONS_NAMED = 6


def compare_entries(role: str, expected: Sequence[EntrySpec], actual: Sequence[Entry]) -> Iterator[Finding]:
    """Pairs the entries up, and then compares each pair.

    Args:
        role: "observations" or "actions".
        expected: All of the caller's entries. If it is empty, nothing is checked.
    """
    if not expected:
        return
    one, many = role[:-1].upper(), role.upper()
    matches = match_entries(expected, actual)
    for index, old in enumerate(expected):
        if index not in matches:
            yield found(Rule[f"{one}_REMOVED"], f"{role}[{index if old.name is None else old.name!r}]", old.name)
    for position, new in enumerate(actual):
        if position not in matches.values():
            yield found(Rule[f"{one}_ADDED"], f"{role}[{new.name!r}]", None, new.name)
    order = [matches[index] for index in sorted(matches)]
    if order != sorted(order):
        old_order, new_order = ([actual[position].name for position in each] for each in (order, sorted(order)))
        yield found(Rule[f"{many}_REORDERED"], role, old_order, new_order)
    for index, position in sorted(matches.items()):
        old, new = expected[index], actual[position]
        place = f"{role}[{new.name!r}]"
        if old.name not in (None, new.name):
            yield found(Rule[f"{one}_RENAMED"], place, old.name, new.name)
        elif old.path not in (None, new.path):
            yield found(Rule.PATH_CHANGED, f"{place}.path", old.path, new.path)
        elif old.tensor not in (None, new.tensor):
            yield found(Rule.TENSOR_RENAMED, f"{place}.tensor", old.tensor, new.tensor)
        yield from _compare(place, old, new)


def same_number(old: float, new: float) -> bool:
    """Returns whether two numbers are equal, apart from rounding to float32 or to six digits."""
    return math.isclose(old, new, rel_tol=1e-5)


def same_value(old: Any, new: Any) -> bool:
    """Returns whether two values of a key are equal. A list of one number matches any number of repeats."""
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        if old and new and isinstance(old[0], float):
            old, new = (each * max(len(old), len(new)) if len(each) == 1 else each for each in (old, new))
        return len(old) == len(new) and all(map(same_value, old, new))
    is_numeric = isinstance(old, float) and isinstance(new, float)
    return same_number(old, new) if is_numeric else bool(old == new)


def match_entries(expected: Sequence[EntrySpec | Entry], actual: Sequence[Entry]) -> dict[int, int]:
    """Maps expected entries to actual ones by index.

    Entries are matched by name first. A remaining entry, renamed or unnamed, matches the next free entry of the same
    shape.
    """
    positions = {entry.name: position for position, entry in enumerate(actual)}
    matches = {index: positions[old.name] for index, old in enumerate(expected) if old.name in positions}
    free = [position for position in range(len(actual)) if position not in matches.values()]
    for index, old in enumerate(expected):
        fitting = [p for p in free if old.name is None or old.shape in (None, actual[p].shape)]
        if index not in matches and fitting:
            matches[index] = fitting[0]
            free.remove(fitting[0])
    return matches


def _compare(place: str, old: EntrySpec, new: Entry) -> Iterator[Finding]:
    new_kind = "discrete" if new.sizes else "continuous"
    old_kind = "discrete" if old.sizes else "continuous" if old.low or old.high else None
    old_kind = (old.kind if isinstance(old, ActionSpec) else None) or old_kind
    if old_kind not in (None, new_kind):
        yield found(Rule.KIND_CHANGED, place, old_kind, new_kind)
        return
    if old.dtype not in (None, new.dtype):
        yield found(Rule.DTYPE_CHANGED, f"{place}.dtype", old.dtype, new.dtype)
    if old.signal not in (None, new.signal):
        yield found(Rule.SIGNAL_CHANGED if new.signal else Rule.KEY_MISSING, f"{place}.signal", old.signal, new.signal)
    if isinstance(old, ActionSpec) and isinstance(new, Action):
        if old.masked not in (None, new.masked):
            yield found(
                Rule.MASK_REQUIRED if new.masked else Rule.MASK_OPTIONAL, f"{place}.masked", old.masked, new.masked
            )
        if old.distribution not in (None, new.distribution):
            rule = Rule.DISTRIBUTION_CHANGED if new.distribution else Rule.KIND_CHANGED
            yield found(rule, f"{place}.distribution", old.distribution, new.distribution)
    if old.shape not in (None, new.shape):
        yield found(Rule.SHAPE_CHANGED, f"{place}.shape", old.shape, new.shape)
        return  # The elements can no longer be compared one by one.

    for key in ("stiffness", "damping"):
        stated, gains = getattr(old, key, None), getattr(new, key, None)
        if stated is not None and not same_value(stated, gains):
            yield found(Rule.GAINS_CHANGED if gains else Rule.KEY_MISSING, f"{place}.{key}", stated, gains)
    lists = old.lists(new.size)
    if old.shape is None and old.sizes:  # `sizes = 2` means one branch, unless the shape says how many.
        lists["sizes"] = old.sizes
    yield from _compare_bounds(place, lists, new)
    for key in ("sizes", "start", "labels", "units"):
        before, after = lists.get(key), getattr(new, key)
        if before is None or before == after:
            continue
        if after is None:
            yield found(Rule.KEY_MISSING, f"{place}.{key}", before)
        else:
            named = _positions(before, after) if key in ("labels", "units") else ""
            yield found(_rule_for(key, before, after, new), f"{place}.{key}", before, after, named)


def _rule_for(key: str, before: Sequence[Any], after: Sequence[Any], new: Entry) -> Rule:
    if key == "labels":
        return Rule.LABELS_REORDERED if sorted(before) == sorted(after) else Rule.LABELS_CHANGED
    if key == "sizes":
        grew = len(before) == len(after) and all(old <= size for old, size in zip(before, after, strict=True))
        return Rule.OBSERVATION_CHOICES_ADDED if grew and not isinstance(new, Action) else Rule.SIZES_CHANGED
    return Rule.START_CHANGED if key == "start" else Rule.UNITS_CHANGED


def _compare_bounds(place: str, lists: dict[str, Any], new: Entry) -> Iterator[Finding]:
    role = "ACTION" if isinstance(new, Action) else "OBSERVATION"
    for key, outward in (("low", -1), ("high", 1)):
        before, after = lists.get(key), getattr(new, key)
        if before is None:
            continue
        if len(before) != new.size:
            yield found(Rule.SHAPE_CHANGED, f"{place}.{key}", [len(before)], new.shape)
        elif after is None and role == "OBSERVATION":  # An action with no bounds is unbounded, which is wider.
            if any(bound is not None for bound in before):
                yield found(Rule.KEY_MISSING, f"{place}.{key}", before)
        else:
            reach = [
                [math.inf if b is None else outward * b for b in each] for each in (before, after or [None] * new.size)
            ]
            moves = [now > then for then, now in zip(*reach, strict=True) if not same_number(then, now)]
            if moves:  # An action counts as wider if any element is wider, an observation only if all changes are.
                wider = any(moves) if role == "ACTION" else all(moves)
                yield found(
                    Rule[f"{role}_BOUNDS_{'WIDENED' if wider else 'NARROWED'}"], f"{place}.{key}", before, after
                )


def _positions(before: Sequence[str], after: Sequence[str]) -> str:
    if len(before) != len(after):
        return f"There were {len(before)}, and are {len(after)}."
    moved = [
        f"[{i}] was {old!r}, is {new!r}" for i, (old, new) in enumerate(zip(before, after, strict=True)) if old != new
    ]
    more = f"; and {len(moved) - _POSITIONS_NAMED} more" if len(moved) > _POSITIONS_NAMED else ""
    return f"{'; '.join(moved[:_POSITIONS_NAMED])}{more}."
