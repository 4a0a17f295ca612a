"""Isaac Lab's IO descriptors, which `--export_io_descriptors` writes. They name every joint, in the network's order."""

from dataclasses import dataclass, field
from typing import Any

from rlserve_exporters.adoption.configs.config import Config
from rlserve_exporters.adoption.configs.terms import (
    KINDS,
    Numbers,
    Range,
    Term,
    config_of,
    joint_action,
    require_length,
)
from rlserve_exporters.adoption.robot import Robot
from rlserve_runtime.format.processing import positions_of
from rlserve_runtime.support import schema
from rlserve_runtime.support.schema import Count, Natural, NonNegative, Positive, SchemaError

TITLE = "Isaac Lab's IO descriptors"


@dataclass(frozen=True)
class _Action:
    full_path: str
    joint_names: tuple[str, ...] = ()
    scale: Numbers | tuple[tuple[float, ...], ...] = 1.0
    offset: Numbers = 0.0
    clip: tuple[Range, ...] | None = None


@dataclass(frozen=True)
class _Overloads:
    clip: Range | None = None
    scale: Numbers | None = None
    history_length: Natural = 0
    flatten_history_dim: bool = True


@dataclass(frozen=True)
class _Observation:
    name: str
    shape: tuple[Count, ...]
    overloads: _Overloads = _Overloads()
    joint_names: tuple[str, ...] | None = None
    joint_pos_offsets: tuple[float, ...] | None = None
    joint_vel_offsets: tuple[float, ...] | None = None
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Articulation:
    joint_names: tuple[str, ...]
    default_joint_stiffness: tuple[NonNegative, ...]
    default_joint_damping: tuple[NonNegative, ...]


@dataclass(frozen=True)
class _Groups:
    policy: tuple[_Observation, ...]


@dataclass(frozen=True)
class _Scene:
    dt: Positive


@dataclass(frozen=True)
class _File:
    actions: tuple[_Action, ...]
    observations: _Groups
    articulations: dict[str, _Articulation]
    scene: _Scene


def recognises(document: dict[str, Any]) -> bool:
    return "articulations" in document


def read(document: dict[str, Any], robot: Robot | None) -> Config:
    file = schema.parse(_File, document, by_hand=False)
    actions, notes = [], []
    for action in file.actions:
        scale = action.scale
        if isinstance(scale, tuple) and scale and isinstance(scale[0], tuple):  # It has a row for each environment.
            scale = scale[0]
        gains = _gains(file, action.joint_names)
        class_name = action.full_path.rpartition(".")[2]
        actions.append(joint_action(class_name, action.joint_names, scale, action.offset, gains, action.clip))  # type: ignore[arg-type]
        if not any(gains):
            notes.append("The descriptors give no PD gains, as for an actuator model. Add them in a spec.")
    notes.append("Any clip_actions in agent.yaml is not in the descriptors. Give it as the action's clip in a spec.")
    observations = file.observations.policy
    by_frame = not any(each.overloads.flatten_history_dim for each in observations)
    return config_of(TITLE, "isaac_lab", list(map(_term, observations)), actions, file.scene.dt, notes, by_frame)


def _gains(file: _File, joints: tuple[str, ...]) -> list[tuple[float, ...] | None]:
    for name, each in file.articulations.items():
        if joints and set(joints) <= set(each.joint_names):
            both = each.default_joint_stiffness, each.default_joint_damping
            for values in both:
                require_length(f"a gain of {name}", values, len(each.joint_names))
            gains = [tuple(values[i] for i in positions_of(joints, each.joint_names)) for values in both]
            return [values if any(map(any, gains)) else None for values in gains]
    if joints:
        raise SchemaError("no articulation has all of the action's joints.")
    return [None, None]


def _term(stated: _Observation) -> Term:
    if len(stated.shape) != 1:
        raise SchemaError(f"{stated.name} has the shape {list(stated.shape)}, which needs a spec.")
    is_velocity = (stated.name, stated.shape) == ("generated_commands", (3,))
    kind = None if stated.extras.get("modifiers") else "command" if is_velocity else KINDS.get(stated.name)
    return Term(
        name=stated.name,
        kind=kind,
        size=stated.shape[0],
        joints=stated.joint_names if kind else None,
        offset=(stated.joint_pos_offsets or stated.joint_vel_offsets) if kind else None,
        clip=[stated.overloads.clip] if stated.overloads.clip else None,
        scale=stated.overloads.scale,
        history=stated.overloads.history_length,
    )
