"""The deploy YAML of unitree_rl_gym, which builds on legged_gym. It has the numbers, and the code has the layout."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from rlserve_exporters.adoption.configs.config import Config
from rlserve_exporters.adoption.configs.terms import Numbers, Term, config_of, joint_action, require_length
from rlserve_exporters.adoption.robot import Robot
from rlserve_runtime.support import schema
from rlserve_runtime.support.schema import Count, Natural, NonNegative, Positive, SchemaError

TITLE = "legged_gym's deploy YAML"

_PERIOD, _CLIP = 0.8, 100.0


@dataclass(frozen=True)
class _File:
    kps: tuple[NonNegative, ...]
    kds: tuple[NonNegative, ...]
    default_angles: tuple[float, ...]
    ang_vel_scale: float
    dof_pos_scale: float
    dof_vel_scale: float
    action_scale: Numbers
    cmd_scale: Numbers
    num_actions: Count
    num_obs: Count
    # A file for MuJoCo has the first two, and a file for the real robot has the others.
    simulation_dt: Positive | None = None
    control_decimation: Count | None = None
    control_dt: Positive | None = None
    leg_joint2motor_idx: tuple[Natural, ...] | None = None


def recognises(document: dict[str, Any]) -> bool:
    return "default_angles" in document or "kps" in document


def read(document: dict[str, Any], robot: Robot | None) -> Config:
    file = schema.parse(_File, document, by_hand=False)
    count, period = file.num_actions, file.control_dt or (file.simulation_dt or 0) * (file.control_decimation or 0)
    if not period:
        raise SchemaError("the rate is missing. Add control_dt, or simulation_dt and control_decimation.")
    for key in ("kps", "kds", "default_angles", "action_scale", "leg_joint2motor_idx"):
        require_length(key, getattr(file, key), count)
    notes = [f"The config does not give training's clips. They are taken to be legged_gym's {_CLIP:g}."]
    joints, motors = None, file.leg_joint2motor_idx or range(count)
    if not robot and list(motors) != sorted(motors):
        notes.append("Joints go in and out in the network's order. With --robot, leg_joint2motor_idx reorders them.")
    if robot:
        if max(motors) >= len(robot.driven):
            raise SchemaError(
                f"there are {max(motors) + 1} motors, but {robot.name} drives {len(robot.driven)} joints."
            )
        joints = tuple(robot.driven[motor] for motor in motors)
        notes.append(f"The config does not name its joints. They are taken to be {joints[0]} to {joints[-1]}.")

    pose = file.default_angles
    terms = [
        Term(name="ang_vel", kind="base_ang_vel", scale=file.ang_vel_scale),
        Term(name="gravity", kind="projected_gravity"),
        Term(name="cmd", kind="command", scale=file.cmd_scale),
        Term(name="dof_pos", kind="joint_pos", size=count, joints=joints, offset=pose, scale=file.dof_pos_scale),
        Term(name="dof_vel", kind="joint_vel", size=count, joints=joints, scale=file.dof_vel_scale),
        Term(name="action", kind="last_action"),
    ]
    terms = [dataclasses.replace(term, more={"clip": _CLIP}) for term in terms]
    if file.num_obs == 11 + 3 * count:
        terms.append(Term(name="phase", kind="clock", more={"period": _PERIOD}))
        notes.append(
            f"The config does not give the gait's period. It is taken to be {_PERIOD} s, as in unitree_rl_gym. "
            "For another, give 'gait_clock' a period in a spec."
        )
    elif file.num_obs != 9 + 3 * count:
        raise SchemaError(
            f"num_obs is {file.num_obs}, but this format's terms add up to {9 + 3 * count} for {count} joints, "
            f"or {11 + 3 * count} with a gait clock. Describe the others in a spec."
        )
    action = joint_action("JointPositionAction", joints, file.action_scale, pose, (file.kps, file.kds))
    action = dataclasses.replace(action, shape=(count,), clip=_CLIP)
    return config_of(TITLE, "legged_gym", terms, [action], period, notes)
