"""Fits a spec to a robot: its joint order, its joints' ranges, and bounds that keep a bad reading from lasting."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from rlserve_exporters.adoption.robot import Robot
from rlserve_exporters.description.signals import completed_by_signals, is_per_joint
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.spec import ActionSpec, EntrySpec, ObservationSpec, Spec
from rlserve_runtime.support.arrays import Array

E = TypeVar("E", bound=EntrySpec)

MARGINS = {"rad": 1.0, "m": 0.1}
"""How far a target may lie beyond its joint's range. A PD controller makes torque by aiming past where it can go."""

# Beyond what a working robot reports. The angular velocity is a common gyroscope's full scale, 2000 degrees a second.
_FULL_SCALE = {
    "base_lin_vel": 20.0,
    "base_ang_vel": 35.0,
    "projected_gravity": 10.0,
    "joint_vel": 200.0,
    "command": 20.0,
}
_ANY_READING = 1e6  # Small enough that no network overflows on it.
_ANY_OUTPUT = 100.0
_POSE_SLACK = 0.1


def fit(spec: Spec, robot: Robot | None) -> tuple[Spec, list[str]]:
    """Returns the fitted spec, and notes for the user. Without a robot, it only bounds the readings."""
    notes = []
    if robot:
        if not any(map(is_per_joint, spec.actions)):
            raise InputError(
                "--robot needs to know which of the policy's entries are joints. Pass the trainer's config with "
                "--config, or a spec in which the action has a signal, such as 'joint_pos_target'."
            )
        actions = tuple(_in_robots_order(each, robot, robot.driven) for each in spec.actions)
        targets = tuple(label for each in actions if is_per_joint(each) for label in each.labels or ())
        # A network that orders all of its targets in its own way takes its readings in that order too.
        usual = targets if sorted(targets) == sorted(robot.driven) else robot.driven
        observations = tuple(x if x.is_internal else _in_robots_order(x, robot, usual) for x in spec.observations)
        spec = dataclasses.replace(spec, observations=observations, actions=actions)
        notes.append(f"Joints go in and out in the order of {robot.name}.")
    spec = completed_by_signals(spec)
    observations = tuple(_bounded(each, spec.actions, robot) for each in spec.observations)
    actions = tuple(_within_reach(each, robot) for each in spec.actions)
    if units := {unit for each in actions if robot and each.signal == "joint_pos_target" for unit in each.units or ()}:
        margins = " or ".join(f"{margin:g} {unit}" for unit, margin in MARGINS.items() if unit in units)
        notes.append(f"A target stays within {margins or 'a margin'} of its joint's range.")
    notes.append(
        "Readings and the last action are clipped to wide bounds, so a saturated sensor cannot latch the agent."
    )
    return dataclasses.replace(spec, observations=observations, actions=actions), notes


def _in_robots_order(entry: E, robot: Robot, usual: tuple[str, ...]) -> E:
    """`usual` is the network's order, for an entry without labels."""
    if not is_per_joint(entry):
        return entry
    entry = entry.in_models_order()
    labels = entry.labels or usual
    if entry.shape and math.prod(entry.shape) != len(labels) and not entry.labels:
        raise InputError(
            f"The policy's {entry.name or entry.signal} has {math.prod(entry.shape)} joints, but {robot.name} drives "
            f"{len(labels)}. Check that it is the right robot, or name the joints with labels in a spec."
        )
    units = {"joint_vel": "{}/s", "joint_vel_target": "{}/s"}.get(entry.signal or "", "{}")
    each_unit = tuple(units.format(joint.unit) for joint in robot.named(labels))
    order = tuple(joint.name for joint in robot.joints if joint.name in labels)
    return dataclasses.replace(
        entry,
        labels=labels,
        order=None if order == labels else order,
        units=entry.units or (None if entry.signal == "joint_torque" else _short(each_unit)),
    )


def _reach(entry: EntrySpec, robot: Robot | None) -> Array:
    """Returns `[2, n]`: the lowest and highest position of each joint, with the margin. It may be infinite."""
    if not (robot and entry.labels and entry.signal in ("joint_pos", "joint_pos_target")):
        return np.array([[-np.inf], [np.inf]])
    joints = robot.named(entry.labels)
    return np.array([(joint.low - MARGINS[joint.unit], joint.high + MARGINS[joint.unit]) for joint in joints]).T


def _within_reach(action: ActionSpec, robot: Robot | None) -> ActionSpec:
    low, high = _reach(action, robot)
    if np.isinf([low, high]).all():
        return action
    assert robot
    _require_possible_pose(action, robot)
    stated_low, stated_high = (_values(action, key, np.nan) for key in ("low", "high"))
    return dataclasses.replace(action, low=_listed(np.fmax(low, stated_low)), high=_listed(np.fmin(high, stated_high)))


def _require_possible_pose(action: ActionSpec, robot: Robot) -> None:
    joints = robot.named(action.labels or ()) if action.offset and not action.relative_to else []
    for joint, angle in zip(joints, np.resize(_values(action, "offset", 0), len(joints)), strict=True):
        if not joint.low - _POSE_SLACK <= angle <= joint.high + _POSE_SLACK:
            raise InputError(
                f"The policy's default pose has {joint.name} at {angle:g}, but in {robot.name} it moves from "
                f"{joint.low:g} to {joint.high:g}. Check that it is the right robot, with its actuators in order."
            )


def _bounded(entry: ObservationSpec, actions: Sequence[ActionSpec], robot: Robot | None) -> ObservationSpec:
    """Adds a clip to a reading or a fed-back action, unless it has its own `outside`.

    A huge value would otherwise stay in the history, or circle through the last action, long after the sensor recovers.
    """
    is_float = not entry.sizes and (entry.dtype or "float").startswith("float")
    if entry.outside or entry.from_ or entry.value or entry.signal == "base_quat" or not is_float:
        return entry
    if entry.feedback:
        fed_back = [each for each in actions if (each.name or "action") == entry.feedback and each.shape]
        if not fed_back:
            return entry
        entry, bounds = dataclasses.replace(entry, shape=entry.shape or fed_back[0].shape), _outputs(fed_back[0], robot)
    elif entry.low and entry.high:
        return dataclasses.replace(entry, outside="clip")
    elif entry.clip:  # The trainer's own.
        return entry
    else:
        most = _FULL_SCALE.get(entry.signal or "", _ANY_READING)
        bounds = _reach(entry, robot).clip(-most, most)
    low, high = entry.low or _listed(bounds[0]), entry.high or _listed(bounds[1])
    return dataclasses.replace(entry, outside="clip", low=low, high=high)


def _outputs(action: ActionSpec, robot: Robot | None) -> Array:
    """Returns `[2, n]`: the range of the network's outputs that give a target within reach."""
    reach = _reach(action, None if action.relative_to else robot)
    with np.errstate(divide="ignore", invalid="ignore"):  # A scale of 0 is reported later.
        ends = np.sort((reach - _values(action, "offset", 0)) / _values(action, "scale", 1), axis=0)
    return np.where(np.isfinite(ends), ends, [[-_ANY_OUTPUT], [_ANY_OUTPUT]])


def _values(action: ActionSpec, key: str, default: float) -> Array:
    values = getattr(action, key) or (default,)
    if action.labels and len(values) not in (1, len(action.labels)):
        raise InputError(
            f"In the action {action.name!r}, {key} has {len(values)} values, but there are {len(action.labels)} joints."
        )
    return np.array(values, float)


def _listed(values: Array) -> tuple[float, ...]:
    return _short([float(f"{each:.7g}") for each in values])


def _short(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(values[:1] if len(set(values)) == 1 else values)
