"""Checks the keys by which one entry of a spec depends on another, and works out what they imply."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Action, Observation
from rlserve_runtime.format.processing import CLOCK, ENCODER, positions_of
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec
from rlserve_runtime.support.messages import brief, suggest

_STEEPEST_ENSEMBLE = 60  # The weights' ratio is the exponential of this, which float32 holds.


def is_gravity(spec: ObservationSpec, origin: ObservationSpec) -> bool:
    return (spec.signal, origin.signal) == ("projected_gravity", "base_quat")


def origin_of(spec: ObservationSpec, entries: Mapping[str, ObservationSpec]) -> ObservationSpec | None:
    """Returns the other observation that `from` names, if it names one."""
    return None if spec.from_ in (None, CLOCK, ENCODER) else entries[spec.from_ or ""]


def with_implied_shapes(
    entries: Mapping[str, ObservationSpec], control_period: float | None
) -> dict[str, ObservationSpec]:
    """Checks the observations that a policy fills in itself, and gives each the shape that its origin implies."""
    for name, spec in entries.items():
        _check_origin(name, spec, entries, control_period)

    def shape(spec: ObservationSpec) -> tuple[int, ...] | None:
        origin = origin_of(spec, entries)
        if origin and not is_gravity(spec, origin):
            return (len(spec.labels),) if spec.labels and origin.labels else shape(origin)
        if spec.from_ == CLOCK:
            return (2,)
        return (len(spec.value),) if spec.value and spec.shape is None else spec.shape

    shaped = {}
    for name, spec in entries.items():
        implied = shape(spec)
        if None not in (implied, spec.shape) and implied != spec.shape:
            raise InputError(
                f"Observation {name!r} has the shape {list(spec.shape or ())}, but gets {list(implied or ())} from "
                f"{spec.from_!r}. Leave its shape out, or pick elements by their labels."
            )
        shaped[name] = dataclasses.replace(spec, shape=spec.shape if implied is None else implied)
    return shaped


def picks_of(
    spec: ObservationSpec, entries: Mapping[str, ObservationSpec], actions: Mapping[str, ActionSpec]
) -> list[int] | None:
    """Returns the elements that an entry takes from its origin. The default is all, in the order that the model has."""
    origin = actions[spec.feedback] if spec.feedback else origin_of(spec, entries)
    if origin is None or not origin.labels or (isinstance(origin, ObservationSpec) and is_gravity(spec, origin)):
        return None
    wanted = (None if spec.feedback else spec.labels) or origin.model_order or origin.labels
    if missing := [label for label in wanted if label not in origin.labels]:
        raise InputError(f"{spec.from_!r} has no label {missing[0]!r} to pick. {suggest(missing[0], origin.labels)}")
    return None if wanted == origin.labels else positions_of(wanted, origin.labels)


def _check_origin(
    name: str, spec: ObservationSpec, entries: Mapping[str, ObservationSpec], control_period: float | None
) -> None:
    what = f"Observation {name!r}"
    if spec.is_internal and (spec.model_order or spec.outside == "refuse"):
        key = "order" if spec.model_order else "outside = 'refuse'"
        raise InputError(f"{what} is not passed by the caller, so it cannot have {key}. Remove that.")
    if spec.model_order and spec.sizes:
        raise InputError(f"{what} is discrete, so it cannot have an order. Remove that.")
    if spec.indirect and (spec.history or spec.delay or spec.offset or spec.scale or spec.mean or spec.stddev):
        raise InputError(f"{what} is indirect, so its processing has no effect. Move that to the entry that takes it.")
    if (spec.from_ == CLOCK) != bool(spec.period) or (spec.stand_below and not spec.period):
        raise InputError(f"{what} needs both from = 'clock' and a period in seconds, or else neither.")
    if spec.period and not control_period:
        raise InputError(f"{what} is a clock, so the spec must give its control_period.")
    if spec.stand_below and not any(each.signal == "command" and not each.is_internal for each in entries.values()):
        raise InputError(f"{what} has stand_below, so the spec needs an observation with signal = 'command'.")
    if spec.from_ not in (None, CLOCK, ENCODER, *entries):
        choices = [CLOCK, ENCODER, *(each for each in entries if each != name)]
        raise InputError(f"{what} is from {spec.from_!r}, which is not an observation. {suggest(spec.from_, choices)}")
    if (origin := origin_of(spec, entries)) and origin.from_ not in (None, CLOCK):
        further = entries.get(origin.from_ or "")
        if not (further and further.from_ is None and is_gravity(origin, further)):
            raise InputError(
                f"{what} is from {spec.from_!r}, which is itself from {origin.from_!r}. Name that instead."
            )


def check_actions(actions: Sequence[Action], observations: Sequence[Observation]) -> None:
    if len({(each.chunk, each.execute, each.ensemble) for each in actions}) > 1:
        raise InputError("One run of the model serves all actions, so each needs the same chunk, execute and ensemble.")
    for action in actions:
        _check_chunk(action)
        if action.relative_to:
            _check_relative(action, {entry.name: entry for entry in observations})


def _check_chunk(action: Action) -> None:
    what = f"Action {action.name!r}"
    if not action.chunk:
        if action.execute or action.ensemble is not None:
            raise InputError(f"{what} needs chunk, the number of steps that the model gives at once.")
    elif action.distribution not in ("deterministic", "implicit") or action.relative_to:
        raise InputError(
            f"{what} has a chunk, so it must be deterministic or implicit, and not relative_to an observation."
        )
    elif (action.execute or 0) > action.chunk:
        raise InputError(f"{what} executes {action.execute} steps of a chunk that has {action.chunk}. Lower execute.")
    elif abs(action.ensemble or 0) * action.chunk > _STEEPEST_ENSEMBLE:
        raise InputError(f"{what} has an ensemble of {action.ensemble}, too steep for its chunk. ACT uses 0.01.")


def _check_relative(action: Action, observations: Mapping[str, Observation]) -> None:
    what, origin = f"Action {action.name!r}", observations.get(action.relative_to or "")
    if origin is None:
        raise InputError(
            f"{what} is relative_to {action.relative_to!r}, which the caller does not pass. "
            + suggest(action.relative_to, observations)
        )
    if action.labels and origin.labels:
        if missing := [label for label in action.labels if label not in origin.labels]:
            raise InputError(f"{what} is relative_to {origin.name!r}, which lacks the labels {brief(missing)}.")
    elif math.prod(origin.shape) != action.size or action.model_order or origin.model_order:
        raise InputError(
            f"{what} has {action.size} elements, and is relative_to {origin.name!r}, which has {origin.size}. "
            "Give both labels, by which their elements are matched."
        )
