"""Checks that a log's numbers mean to a policy what they meant to the one that logged them."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from rlserve.logs.reading import Line
from rlserve_exporters.description.spaces import Spaces
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.labels import has_choice_labels
from rlserve_runtime.format.manifest import Entry
from rlserve_runtime.support import schema
from rlserve_runtime.support.messages import brief


class HasSpaces(Protocol):
    @property
    def observations(self) -> Sequence[Entry]: ...

    @property
    def actions(self) -> Sequence[Entry]: ...


def recorded_spaces(line: Line) -> Spaces:
    try:
        return schema.parse(Spaces, line.record["spaces"], by_hand=False)
    except schema.SchemaError as error:
        raise InputError(f"The spaces in {line.place} are damaged: {error} Remove that key.") from None


def require_same_meaning(lines: Iterable[Line], readers: Sequence[HasSpaces]) -> None:
    for line in (each for each in lines if "spaces" in each.record):
        for reader in readers:
            if change := changed_meaning(recorded_spaces(line), reader):
                raise InputError(
                    f"The policy does not fit {line.place}. {change} "
                    "Keep the logged labels and units, in their order. A new choice may go at the end."
                )


def changed_meaning(old: HasSpaces, new: HasSpaces) -> str | None:
    """Describes the first entry in which a number has another label or unit, if both sides say what it is."""
    for before, after in ((old.observations, new.observations), (old.actions, new.actions)):
        by_path = {entry.path: entry for entry in after}
        for was, now in ((each, by_path[each.path]) for each in before if each.path in by_path):
            may_grow = was.size == 1 and has_choice_labels(now) and was.start == now.start
            for key in ("labels", "units", "start"):
                then, stated = getattr(was, key), getattr(now, key)
                if then and stated and then != (stated[: len(then)] if may_grow else stated):
                    return f"{now.name!r} had the {key} {brief(list(then))}, and now has {brief(list(stated))}."
    return None
