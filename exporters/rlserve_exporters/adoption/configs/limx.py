"""LimX's `params.yaml`, for the TRON1's point feet. An encoder takes ten frames, and the policy takes its estimate."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from rlserve_exporters.adoption.configs.config import Config
from rlserve_exporters.adoption.configs.terms import Term, config_of, joint_action
from rlserve_exporters.adoption.robot import Robot
from rlserve_runtime.format.processing import ENCODER, HistorySpec
from rlserve_runtime.format.spec import ObservationSpec
from rlserve_runtime.support import schema
from rlserve_runtime.support.schema import Count, NonNegative, Positive, SchemaError

TITLE = "LimX's params.yaml"

_KEY = "PointfootCfg"
_GAIT = (2.0, 0.5, 0.5, 0.1)  # The frequency, the feet's offset, the stance's share and the swing's height.


@dataclass(frozen=True)
class _Start:
    default_joint_angle: dict[str, float]


@dataclass(frozen=True)
class _Control:
    stiffness: NonNegative
    damping: NonNegative
    action_scale_pos: float
    decimation: Count


@dataclass(frozen=True)
class _Clips:
    clip_observations: Positive
    clip_actions: Positive


@dataclass(frozen=True)
class _Scales:
    ang_vel: float
    dof_pos: float
    dof_vel: float


@dataclass(frozen=True)
class _Normalization:
    clip_scales: _Clips
    obs_scales: _Scales


@dataclass(frozen=True)
class _Sizes:
    observations_size: Count
    obs_history_length: Count
    encoder_output_size: Count


@dataclass(frozen=True)
class _File:
    loop_frequency: Positive
    joint_names: tuple[str, ...]
    init_state: _Start
    control: _Control
    normalization: _Normalization
    size: _Sizes
    imu_orientation_offset: dict[str, float] = field(default_factory=dict)


def recognises(document: dict[str, Any]) -> bool:
    return _KEY in document


def read(document: dict[str, Any], robot: Robot | None) -> Config:
    file = schema.parse(_File, document[_KEY], by_hand=False)
    joints, control = file.joint_names, file.control
    scales, clips = file.normalization.obs_scales, file.normalization.clip_scales
    if file.size.observations_size != 12 + 3 * len(joints):
        raise SchemaError(
            f"observations_size is {file.size.observations_size}, but a point-foot's terms add up to "
            f"{12 + 3 * len(joints)} for {len(joints)} joints. Describe this policy in a spec."
        )
    if missing := [joint for joint in joints if joint not in file.init_state.default_joint_angle]:
        raise SchemaError(f"default_joint_angle lacks {missing[0]!r}. Add it.")
    pose = tuple(file.init_state.default_joint_angle[joint] for joint in joints)
    terms = [
        Term(name="ang_vel", kind="base_ang_vel", scale=scales.ang_vel),
        Term(name="gravity", kind="projected_gravity"),
        Term(name="dof_pos", kind="joint_pos", joints=joints, offset=pose, scale=scales.dof_pos),
        Term(name="dof_vel", kind="joint_vel", joints=joints, scale=scales.dof_vel),
        Term(name="actions", kind="last_action"),
        Term(name="clock", kind="clock", more={"period": 1 / _GAIT[0]}),
        Term(name="gait", kind=None, size=len(_GAIT), more={"value": _GAIT}),
    ]
    terms = [dataclasses.replace(term, more=term.more | {"clip": clips.clip_observations}) for term in terms]
    gains = control.stiffness, control.damping
    action = joint_action("JointPositionAction", joints, control.action_scale_pos, pose, gains)
    notes = [
        f"The config does not give the gait. It is taken to be {list(_GAIT)}, as in LimX's controller. "
        "For another, give 'gait' a value and 'gait_clock' a period in a spec.",
        "The command reaches the network as it is. user_cmd_scales, for a joystick, and user_torque_limit are left to "
        "your controller.",
        *["Apply imu_orientation_offset to the readings yourself."] * any(file.imu_orientation_offset.values()),
    ]
    config = config_of(
        TITLE,
        "limx",
        [*terms, Term(name="command", kind="command")],
        [dataclasses.replace(action, clip=clips.clip_actions)],
        control.decimation / file.loop_frequency,
        notes,
    )

    quat, *frame, command = config.spec.observations
    estimate = ObservationSpec(name="estimate", from_=ENCODER, shape=(file.size.encoder_output_size,))
    frames = [
        ObservationSpec(
            name=f"{each.name}_frames",
            source=ENCODER,
            from_=each.name,
            shape=each.shape,
            offset=each.offset,
            scale=each.scale,
            clip=each.clip,
            history=file.size.obs_history_length,
        )
        for each in frame
    ]
    observations, history = (quat, estimate, *frame, command, *frames), HistorySpec(layout="by_frame", start="repeat")
    return dataclasses.replace(
        config, spec=dataclasses.replace(config.spec, observations=observations, history=history)
    )
