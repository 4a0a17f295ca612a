"""Isaac Lab's `params/env.yaml`. It picks joints by patterns, so their names come from the robot."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rlserve_exporters.adoption.configs.config import Config
from rlserve_exporters.adoption.configs.terms import KINDS, Numbers, Range, Term, config_of, joint_action
from rlserve_exporters.adoption.robot import Robot
from rlserve_runtime.format.spec import ActionSpec
from rlserve_runtime.support import schema
from rlserve_runtime.support.schema import Count, Natural, Positive, SchemaError

T = TypeVar("T")

TITLE = "Isaac Lab's env.yaml"

_ByPattern = dict[str, float] | float
_Patterns = tuple[str, ...] | str


@dataclass(frozen=True)
class _Joints:
    joint_names: _Patterns | None = None
    preserve_order: bool = False


@dataclass(frozen=True, kw_only=True)
class _Action(_Joints):
    class_type: str
    scale: _ByPattern = 1.0
    offset: _ByPattern = 0.0
    clip: dict[str, Range] | None = None
    use_default_offset: bool = False
    use_zero_offset: bool = False


@dataclass(frozen=True)
class _Parameters:
    asset_cfg: _Joints = _Joints()
    command_name: str | None = None
    action_name: str | None = None


@dataclass(frozen=True)
class _Observation:
    func: str
    params: _Parameters = _Parameters()
    modifiers: Any = None
    clip: Range | None = None
    scale: Numbers | None = None
    history_length: Natural = 0


@dataclass(frozen=True)
class _Actuator:
    joint_names_expr: _Patterns
    stiffness: _ByPattern | None = None
    damping: _ByPattern | None = None


@dataclass(frozen=True)
class _Start:
    joint_pos: _ByPattern = 0.0


@dataclass(frozen=True)
class _Robot:
    init_state: _Start
    actuators: dict[str, _Actuator]


@dataclass(frozen=True)
class _Scene:
    robot: _Robot


@dataclass(frozen=True)
class _Simulation:
    dt: Positive
    newton_cfg: Any = None


@dataclass(frozen=True)
class _Group:
    history_length: Natural | None = None
    flatten_history_dim: bool = True


@dataclass(frozen=True)
class _Groups:
    policy: dict[str, Any]


@dataclass(frozen=True)
class _File:
    sim: _Simulation
    decimation: Count
    scene: _Scene
    observations: _Groups
    actions: dict[str, _Action | None]
    commands: dict[str, dict[str, Any] | None] | None = field(default_factory=dict)


def recognises(document: dict[str, Any]) -> bool:
    return all(isinstance(document.get(key), dict) for key in ("sim", "scene", "actions")) and "dt" in document["sim"]


def read(document: dict[str, Any], robot: Robot | None) -> Config:
    file = schema.parse(_File, document, by_hand=False)
    if robot is None:
        raise SchemaError("joints are named by patterns. Pass the robot's model with --robot.")
    if file.sim.newton_cfg:
        raise SchemaError("the simulator is Newton, whose joint order is not known here. Pass the IO descriptors.")
    joints = [each.name for each in sorted(robot.joints, key=lambda each: (len(each.links), each.links))]
    stated = {name: each for name, each in file.observations.policy.items() if isinstance(each, dict)}
    group = schema.parse(_Group, file.observations.policy, by_hand=False)
    terms = [
        _term(file, group, name, schema.parse(_Observation, x, by_hand=False), joints) for name, x in stated.items()
    ]
    actions = [_action(file, each, joints) for each in file.actions.values() if each]
    notes = [
        f"The config does not give the joints' order. It is taken to be PhysX's, breadth first: "
        f"{', '.join(joints[:4])} and so on. The IO descriptors would state it.",
        "Any clip_actions in agent.yaml is not in this config. Give it as the action's clip in a spec.",
    ]
    by_frame = bool(group.history_length) and not group.flatten_history_dim
    return config_of(TITLE, "isaac_lab", terms, actions, file.sim.dt * file.decimation, notes, by_frame)


def _term(file: _File, group: _Group, name: str, stated: _Observation, joints: Sequence[str]) -> Term:
    function, command = stated.func.rpartition(":")[2], (file.commands or {}).get(stated.params.command_name or "")
    is_velocity = function == "generated_commands" and "Velocity" in str((command or {}).get("class_type"))
    kind = "command" if is_velocity else KINDS.get(function)
    kind = None if stated.modifiers or (stated.params.action_name and len(file.actions) > 1) else kind
    own = _selected(stated.params.asset_cfg, joints) if kind in ("joint_pos", "joint_vel") else None
    pose = file.scene.robot.init_state.joint_pos
    return Term(
        name=name,
        kind=kind,
        joints=own,
        offset=_for_each(pose, own, 0.0) if own and function == "joint_pos_rel" else None,
        clip=[stated.clip] if stated.clip else None,
        scale=stated.scale,
        history=stated.history_length if group.history_length is None else group.history_length,
    )


def _action(file: _File, stated: _Action, joints: Sequence[str]) -> ActionSpec:
    class_name, own, robot = stated.class_type.rpartition(":")[2], _selected(stated, joints), file.scene.robot
    offset = 0.0 if stated.use_zero_offset or stated.use_default_offset else stated.offset
    if stated.use_default_offset and class_name == "JointPositionAction":
        offset = robot.init_state.joint_pos
    gains = []
    for key in ("stiffness", "damping"):
        by_joint: dict[str, float] = {}
        for actuator in robot.actuators.values():
            driven = [joint for joint in own if _matches(actuator.joint_names_expr, joint)]
            if (values := getattr(actuator, key)) is not None:
                by_joint |= zip(driven, _for_each(values, driven, 0.0), strict=True)
        gains.append(tuple(by_joint[joint] for joint in own) if len(by_joint) == len(own) else None)
    endless: Range = (-math.inf, math.inf)
    clip = _for_each(stated.clip, own, endless) if stated.clip else None
    return joint_action(class_name, own, _for_each(stated.scale, own, 1.0), _for_each(offset, own, 0.0), gains, clip)


def _selected(stated: _Joints, joints: Sequence[str]) -> tuple[str, ...]:
    patterns = (stated.joint_names,) if isinstance(stated.joint_names, str) else stated.joint_names or (".*",)
    matches = [[joint for joint in joints if _matches(pattern, joint)] for pattern in patterns]
    if [] in matches:
        raise SchemaError(f"the pattern {patterns[matches.index([])]!r} matches none of the robot's joints.")
    found = dict.fromkeys(joint for each in matches for joint in each)
    return tuple(found if stated.preserve_order else (joint for joint in joints if joint in found))


def _for_each(values: Mapping[str, T] | T, joints: Sequence[str], default: T) -> tuple[T, ...]:
    if not isinstance(values, Mapping):
        return (values,) * len(joints)
    return tuple(next((x for key, x in values.items() if _matches(key, joint)), default) for joint in joints)


def _matches(patterns: _Patterns, joint: str) -> bool:
    try:
        return any(re.fullmatch(each, joint) for each in ((patterns,) if isinstance(patterns, str) else patterns))
    except re.error as error:
        raise SchemaError(f"{error.pattern!r} is not a regular expression: {error}.") from None
