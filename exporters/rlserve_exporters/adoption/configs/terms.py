"""Builds a spec from observation terms and action terms, as Isaac Lab and the trainers that follow it have them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from rlserve_exporters.adoption.configs.config import Config
from rlserve_exporters.description.signals import BASE_SIZES, completed_by_signals
from rlserve_runtime.format.processing import CLOCK, HistorySpec
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec, Reading, Spec, Target
from rlserve_runtime.support.schema import Bound, SchemaError

Numbers: TypeAlias = tuple[float, ...] | float
Range: TypeAlias = tuple[Bound, ...]
Kind: TypeAlias = Reading | Literal["last_action", "clock"]

KINDS: dict[str, Kind] = {
    "base_lin_vel": "base_lin_vel",
    "base_ang_vel": "base_ang_vel",
    "projected_gravity": "projected_gravity",
    "joint_pos": "joint_pos",
    "joint_pos_rel": "joint_pos",
    "joint_vel": "joint_vel",
    "joint_vel_rel": "joint_vel",
    "last_action": "last_action",
}
"""By the name of Isaac Lab's function."""

_TARGETS: dict[str, Target] = {
    "JointPositionAction": "joint_pos_target",
    "RelativeJointPositionAction": "joint_pos_target",
    "JointVelocityAction": "joint_vel_target",
    "JointEffortAction": "joint_torque",
}


@dataclass(frozen=True, kw_only=True)
class Term:
    """One term of an observation: `clip(value - offset) * scale`, and then its history.

    Attributes:
        kind: None if it is not known, so that the caller must pass it.
        joints: In the network's order.
        clip: One range, or one for each element.
        more: Any other keys of its entry.
    """

    name: str
    kind: Kind | None
    size: int | None = None
    joints: tuple[str, ...] | None = None
    offset: Numbers | None = None
    clip: Sequence[Range] | None = None
    scale: Numbers | None = None
    history: int | None = None
    more: dict[str, Any] = dataclasses.field(default_factory=dict)


def joint_action(
    class_name: str,
    joints: tuple[str, ...] | None,
    scale: Numbers,
    offset: Numbers,
    gains: Sequence[Numbers | None],
    clip: Sequence[Range] | None = None,
) -> ActionSpec:
    """Returns the action `clip(output * scale + offset)`. `gains` is the stiffness and the damping."""
    if class_name not in _TARGETS:
        raise SchemaError(f"the action is a {class_name}, but rlserve knows only {', '.join(_TARGETS)}. Write a spec.")
    is_relative = class_name.startswith("Relative")
    if is_relative and clip:
        raise SchemaError(f"the {class_name} has a clip, which rlserve cannot apply before the addition. Write a spec.")
    low, high = _ends(clip, (0.0,))
    stiffness, damping = (listed(each, math.nan) if _TARGETS[class_name] != "joint_torque" else None for each in gains)
    return ActionSpec(
        name=_TARGETS[class_name],
        signal=_TARGETS[class_name],
        labels=joints,
        scale=listed(scale, 1),
        offset=listed(offset, 0),
        relative_to="joint_pos" if is_relative else None,
        low=low,
        high=high,
        stiffness=stiffness,
        damping=damping,
    )


def config_of(
    title: str,
    trainer: str,
    terms: Sequence[Term],
    actions: Sequence[ActionSpec],
    period: float,
    notes: Sequence[str] = (),
    by_frame: bool = False,
) -> Config:
    """The terms' history is oldest first, and starts as copies of the first frame."""
    if not (terms and actions):
        raise SchemaError("there are no observations, or no actions.")
    actions = _distinct(actions)
    if len(actions) > 1 and not by_frame and any(x.kind == "last_action" and (x.history or 1) > 1 for x in terms):
        raise SchemaError("the last action has a history, and several action terms, which needs a spec.")
    entries = _passed_once([entry for term in terms for entry in _entries(term, actions)])
    history = HistorySpec(layout="by_frame" if by_frame else "by_entry", start="repeat")
    spec = Spec(
        observations=entries,
        actions=tuple(actions),
        history=history if any(each.history for each in entries) else None,
        control_period=period,
    )
    if unknown := [term.name for term in terms if term.kind is None and not term.more.get("value")]:
        notes = [
            *notes,
            f"Pass these terms yourself, before their clip and scale, in the network's order: {', '.join(unknown)}.",
        ]
    return Config(title, trainer, completed_by_signals(spec), tuple(notes))


def listed(values: Numbers | None, neutral: float) -> tuple[float, ...] | None:
    """Returns the shortest form of a key's values: none if they change nothing, and one if they are all alike."""
    values = values if isinstance(values, tuple) else () if values is None else (values,)
    return None if set(values) <= {neutral} else values[:1] if len(set(values)) == 1 else values


def require_length(key: str, values: Any, count: int, what: str = "joints") -> None:
    if isinstance(values, tuple | list) and len(values) != count:
        raise SchemaError(f"{key} has {len(values)} values, but there are {count} {what}.")


def _entries(term: Term, actions: Sequence[ActionSpec]) -> Iterator[ObservationSpec]:
    size = (
        len(term.joints) if term.joints else BASE_SIZES.get(term.kind or "", 2 if term.kind == "clock" else term.size)
    )
    if term.kind == "last_action":
        sizes = [len(each.labels or ()) or math.prod(each.shape or ()) for each in actions]
        size = sum(sizes)
    elif size is None and isinstance(term.scale, tuple) and len(term.scale) > 1:
        size = len(term.scale)
    if size and isinstance(term.scale, tuple) and len(term.scale) > 1:
        require_length(f"the scale of {term.name}", term.scale, size, "elements")
    offset = listed(term.offset, 0)
    low, high = _ends(term.clip, offset or (0.0,))
    entry = ObservationSpec(
        name="gait_clock" if term.kind == "clock" else term.kind or term.name,
        signal=None if term.kind == "last_action" or term.kind == "clock" else term.kind,
        shape=(size,) if size else None,
        labels=term.joints,
        from_=CLOCK if term.kind == "clock" else "base_quat" if term.kind == "projected_gravity" else None,
        outside="clip" if low else None,
        low=low,
        high=high,
        offset=offset,
        scale=listed(term.scale, 1),
        history=term.history if (term.history or 1) > 1 else None,
    )
    entry = dataclasses.replace(entry, **term.more)
    if term.kind != "last_action":
        yield entry
        return
    for position, (action, count) in enumerate(zip(actions, sizes, strict=True)):
        start, scale = sum(sizes[:position]), entry.scale
        scale = scale[start : start + count] if scale and len(scale) > 1 else scale
        yield dataclasses.replace(entry, feedback=action.name, shape=(count,), scale=scale)


def _ends(clip: Sequence[Range] | None, offset: tuple[float, ...]) -> list[tuple[float, ...] | None]:
    """Returns the `low` and `high` of a raw value that is clipped after `offset` is taken from it."""
    if not clip or all(pair == (-math.inf, math.inf) for pair in clip):
        return [None, None]
    if any(len(pair) != 2 for pair in clip):
        raise SchemaError("a clip must have two numbers: its low and its high.")
    count = max(len(clip), len(offset))
    ranges = [[end + offset[i % len(offset)] for end in clip[i % len(clip)]] for i in range(count)]
    return [listed(ends, math.nan) for ends in zip(*ranges, strict=True)]


def _passed_once(entries: Sequence[ObservationSpec]) -> tuple[ObservationSpec, ...]:
    """Adds the readings that the network does not take itself: the orientation, and any that feeds several terms."""
    readings, terms = {}, []
    if any(each.from_ == "base_quat" for each in entries):
        readings["base_quat"] = ObservationSpec(name="base_quat", signal="base_quat", indirect=True)
    for entry in entries:
        alike = [each for each in entries if each.signal == entry.signal]
        if entry.signal and not entry.from_ and len(alike) > 1 and all(each.labels == entry.labels for each in alike):
            readings[entry.signal] = ObservationSpec(
                name=entry.name, signal=entry.signal, shape=entry.shape, labels=entry.labels, indirect=True
            )
            entry = dataclasses.replace(entry, from_=entry.name, signal=None, labels=None)
        terms.append(entry)
    return tuple(_distinct([*readings.values(), *terms]))


def _distinct(entries: Sequence[Any]) -> list[Any]:
    """Numbers the entries that repeat an earlier name."""
    names = [each.name for each in entries]
    counts = [names[:position].count(name) for position, name in enumerate(names)]
    return [dataclasses.replace(x, name=f"{x.name}_{n + 1}") if n else x for x, n in zip(entries, counts, strict=True)]
