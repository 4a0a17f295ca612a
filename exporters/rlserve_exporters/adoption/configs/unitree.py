"""The `deploy.yaml` of unitree_rl_lab and unitree_rl_mjlab.

The policy's joint `i` is the motor `joint_ids_map[i]`. The gains are in the motors' order, and all else is in the
policy's.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from rlserve_exporters.adoption.configs.config import Config
from rlserve_exporters.adoption.configs.terms import (
    KINDS,
    Kind,
    Numbers,
    Range,
    Term,
    config_of,
    joint_action,
    require_length,
)
from rlserve_exporters.adoption.robot import Robot
from rlserve_runtime.support import schema
from rlserve_runtime.support.schema import Natural, NonNegative, Positive, SchemaError

TITLE = "Unitree's deploy.yaml"

_KINDS: dict[str, Kind] = KINDS | {"velocity_commands": "command", "gait_phase": "clock"}
_AXES = ("lin_vel_x", "lin_vel_y", "ang_vel_z")
_CLOCK_NOTE = (
    "The gait clock always runs, as in unitree_rl_lab. unitree_rl_mjlab's reads 0 while the robot is told to stand, "
    "which the config does not say: for that, give 'gait_clock' stand_below = 0.1 in a spec."
)

_Ids = tuple[Natural | None, ...] | None  # All joints are null, or a slice of three nulls.


@dataclass(frozen=True)
class _Action:
    scale: Numbers
    offset: Numbers
    clip: tuple[Range, ...] | None = None
    joint_ids: _Ids = None


@dataclass(frozen=True)
class _Asset:
    joint_ids: _Ids = None


@dataclass(frozen=True)
class _Parameters:
    asset_cfg: _Asset = _Asset()
    period: Positive | None = None
    command_name: str = "base_velocity"


@dataclass(frozen=True)
class _Observation:
    scale: Numbers | None
    params: _Parameters | None = None
    clip: Range | None = None
    history_length: Natural = 1


@dataclass(frozen=True)
class _Command:
    ranges: dict[str, Range | None] = field(default_factory=dict)


@dataclass(frozen=True)
class _File:
    joint_ids_map: tuple[Natural, ...]
    step_dt: Positive
    stiffness: tuple[NonNegative, ...]
    damping: tuple[NonNegative, ...]
    default_joint_pos: tuple[float, ...]
    actions: dict[str, _Action]
    observations: dict[str, _Observation | bool]
    commands: dict[str, _Command] | None = None


def recognises(document: dict[str, Any]) -> bool:
    return "joint_ids_map" in document or {"step_dt", "default_joint_pos"} <= document.keys()


def read(document: dict[str, Any], robot: Robot | None) -> Config:
    file = schema.parse(_File, document, by_hand=False)
    motors = file.joint_ids_map
    require_length("default_joint_pos", file.default_joint_pos, len(motors))
    require_length("damping", file.damping, len(file.stiffness), "stiffnesses")
    if len(set(motors)) < len(motors) or max(motors, default=0) >= len(file.stiffness):
        raise SchemaError(f"joint_ids_map must name each motor once, and stiffness has {len(file.stiffness)} motors.")
    names, note = _motor_names(file, robot)
    joints = tuple(names[motor] for motor in motors)

    actions = []
    for class_name, action in file.actions.items():
        ids = _selected(action.joint_ids, len(joints))
        for key in ("scale", "offset", "clip"):
            require_length(f"actions.{class_name}.{key}", getattr(action, key), len(ids))
        gains = [tuple(values[motors[i]] for i in ids) for values in (file.stiffness, file.damping)]
        labels = tuple(joints[i] for i in ids)
        actions.append(joint_action(class_name, labels, action.scale, action.offset, gains, action.clip))
    terms = [_term(file, name, each, joints) for name, each in file.observations.items() if not isinstance(each, bool)]

    notes = [note, *[_CLOCK_NOTE] * any(term.kind == "clock" for term in terms)]
    by_frame = file.observations.get("use_gym_history") is True
    config = config_of(TITLE, "unitree_rl_lab", terms, actions, file.step_dt, notes, by_frame)

    def in_motor_order(entry: Any) -> Any:
        order = tuple(name for _, name in sorted(names.items()) if name in (entry.labels or ()))
        return dataclasses.replace(entry, order=order) if order and order != entry.labels else entry

    spec = config.spec
    entries = {role: tuple(map(in_motor_order, getattr(spec, role))) for role in ("observations", "actions")}
    return dataclasses.replace(config, spec=dataclasses.replace(spec, **entries))  # type: ignore[arg-type]


def _motor_names(file: _File, robot: Robot | None) -> tuple[dict[int, str], str]:
    """The config numbers the motors, and does not name them. A robot without some motors leaves gaps in the numbers."""
    used = sorted(file.joint_ids_map)
    if robot is None:
        return {motor: f"motor_{motor}" for motor in used}, "Joints go in and out in the order of the SDK's motors."
    if len(robot.driven) not in (len(file.stiffness), len(used)):
        raise SchemaError(
            f"there are {len(file.stiffness)} motors, but {robot.name} drives {len(robot.driven)} joints."
        )
    numbers = used if len(robot.driven) == len(used) else range(len(robot.driven))
    note = (
        f"The config only numbers its motors. Motor {numbers[0]} is taken to be {robot.driven[0]}, and so on in order."
    )
    return dict(zip(numbers, robot.driven, strict=True)), note


def _selected(ids: _Ids, count: int) -> list[int]:
    if ids is None or ids == (None, None, None):
        return list(range(count))
    if not all(each is not None and each < count for each in ids):
        raise SchemaError(f"joint_ids is {list(ids)}, but must list joints from 0 to {count - 1}.")
    return [each for each in ids if each is not None]


def _term(file: _File, name: str, stated: _Observation, joints: tuple[str, ...]) -> Term:
    kind, parameters = _KINDS.get(name), stated.params or _Parameters()
    term = Term(
        name=name,
        kind=kind,
        size=len(stated.scale) if isinstance(stated.scale, tuple) else None,
        clip=[stated.clip] if stated.clip else None,
        scale=stated.scale,
        history=stated.history_length,
    )
    if file.observations.get("scale_first") is True and stated.clip:
        if len(stated.clip) != 2 or stated.clip[0] != -stated.clip[1]:
            raise SchemaError(f"{name} is scaled first, and then clipped unevenly, which needs a spec.")
        term = dataclasses.replace(term, clip=None, more={"clip": stated.clip[1]})
    if kind in ("joint_pos", "joint_vel"):
        ids = _selected(parameters.asset_cfg.joint_ids, len(joints))
        pose = tuple(file.default_joint_pos[i] for i in ids) if name == "joint_pos_rel" else None
        return dataclasses.replace(term, joints=tuple(joints[i] for i in ids), offset=pose)
    if kind == "clock":
        if parameters.period is None:
            raise SchemaError(f"observations.{name}.params.period is missing. Add it.")
        return dataclasses.replace(term, more=term.more | {"period": parameters.period})
    ranges = (file.commands or {}).get(parameters.command_name, _Command()).ranges
    if kind == "command" and all(len(ranges.get(axis) or ()) == 2 for axis in _AXES):  # Unitree's controller clips it.
        low, high = term.clip[0] if term.clip else (-float("inf"), float("inf"))
        clip = [tuple(min(max(end, low), high) for end in ranges[axis] or ()) for axis in _AXES]
        return dataclasses.replace(term, clip=clip)
    return term
