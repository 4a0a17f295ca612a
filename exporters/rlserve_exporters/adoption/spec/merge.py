"""Merges a user's spec into the recognised or traced one, so that the user writes only what differs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from rlserve_exporters.description.signals import named_by_signals
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.processing import ENCODER, HistorySpec
from rlserve_runtime.format.spec import ActionSpec, EntrySpec, ObservationSpec, Spec
from rlserve_runtime.support.messages import suggest

E = TypeVar("E", bound=EntrySpec)
T = TypeVar("T")

_SPLITTABLE = {"name", "source", "distribution"}


def overlay(base: Spec, theirs: Spec) -> Spec:
    theirs = named_by_signals(theirs)
    observations = [_placed(each, base.observations) for each in theirs.observations]
    observations += _for_the_encoder(base.observations, observations)
    claimed = {*theirs.constants, *theirs.noise, *(key for each in theirs.state for key in each.source)}
    claimed |= {each.mask for each in theirs.actions if each.mask}
    read = claimed | {each.source for each in observations}
    return dataclasses.replace(
        _over(base, theirs, Spec()),
        observations=_observations([each for each in base.observations if each.source not in claimed], observations),
        actions=_actions(base.actions, [_placed(each, base.actions) for each in theirs.actions]),
        state=(*(each for each in base.state if read.isdisjoint(each.source)), *theirs.state),
        constants={key: value for key, value in base.constants.items() if key not in read} | theirs.constants,
        noise=(*(key for key in base.noise if key not in read), *theirs.noise),
        defaults=_over(base.defaults, theirs.defaults, Spec().defaults),
        history=_over(base.history, theirs.history, HistorySpec())
        if base.history and theirs.history
        else theirs.history or base.history,
        metadata=base.metadata | theirs.metadata,
    )


def _for_the_encoder(known: Sequence[ObservationSpec], theirs: Sequence[ObservationSpec]) -> list[ObservationSpec]:
    """A config's encoder takes the same terms as its policy, so a change to a term's processing applies to both."""
    by_name = {each.name: each.in_models_order() if each.labels else each for each in theirs}
    return [
        ObservationSpec(name=each.name, source=ENCODER, offset=own.offset, scale=own.scale, clip=own.clip)
        for each in known
        if each.source == ENCODER and each.name not in by_name and (own := by_name.get(each.from_))
    ]


def _given(value: Any, blank: Any) -> dict[str, Any]:
    return {key: each for key, each in vars(value).items() if each != getattr(blank, key)}


def _over(under: Any, over: T, blank: T) -> T:
    if getattr(over, "model_order", None):  # Its lists are in the caller's order, and so must the others be.
        under = under.in_callers_order()
    result: T = dataclasses.replace(under, **_given(over, blank))
    return result


def _placed(entry: E, known: Sequence[E]) -> E:
    """Fills in a missing `source` from the known entry with the same name, or else from the only source."""
    sources = {each.source for each in [each for each in known if each.name == entry.name] or known}
    return dataclasses.replace(entry, source=sources.pop()) if entry.source is None and len(sources) == 1 else entry


def _observations(base: list[ObservationSpec], theirs: list[ObservationSpec]) -> tuple[ObservationSpec, ...]:
    """Merges the user's entries into each input's known ones. Entries that split an input differently replace them."""
    merged, sources = [], dict.fromkeys(each.source for each in base)
    for source in sources:
        known, own = ([each for each in entries if each.source == source] for entries in (base, theirs))
        by_name = {each.name: each for each in own}
        if len(known) > 1 and by_name.keys() <= {each.name for each in known}:
            own = [_over(each, by_name.get(each.name, ObservationSpec()), ObservationSpec()) for each in known]
        elif any(each.signal for each in known) and not any(each.signal or each.shape for each in own):
            stray = next(each.name for each in own if each.name not in {each.name for each in known})
            names = [each.name or "obs" for each in known]
            raise InputError(f"The spec has the observation {stray!r}, which the config lacks. {suggest(stray, names)}")
        elif len(known) == len(own) == 1 and not own[0].history:
            own = [_over(known[0], own[0], ObservationSpec())]
        merged += own or known
    return (*merged, *(each for each in theirs if each.source not in sources))


def _actions(base: Sequence[ActionSpec], theirs: list[ActionSpec]) -> tuple[ActionSpec, ...]:
    if any(each.source not in {known.source for known in base} for each in theirs):
        return tuple(theirs)  # The user reads other outputs, so the known actions do not apply.
    if len(base) > 1 and len({each.source for each in base}) == 1:  # A config's terms, which share one output.
        by_name = {each.name: each for each in theirs}
        if by_name.keys() <= {each.name for each in base}:
            return tuple(_over(each, by_name.get(each.name, ActionSpec()), ActionSpec()) for each in base)
        return tuple(theirs)
    merged = []
    for known in base:
        own = [each for each in theirs if each.source == known.source]
        if len(own) > 1 and (lost := _given(known, ActionSpec()).keys() - _SPLITTABLE):
            raise InputError(
                f"The spec splits the output {known.source!r} into several actions, but the file gives its "
                f"{min(lost)} as a whole. Describe it with one [[actions]] entry."
            )
        merged += [_over(_yielding(known, each), each, ActionSpec()) for each in own] or [known]
    return tuple(merged)


def _yielding(known: ActionSpec, theirs: ActionSpec) -> ActionSpec:
    """Returns the known action without the fields that the user's entry contradicts."""
    if theirs.sizes:
        return dataclasses.replace(known, distribution=None, stddev=None)
    if theirs.stddev or theirs.log_stddev or theirs.distribution not in (None, known.distribution):
        return dataclasses.replace(known, stddev=None)
    return known
