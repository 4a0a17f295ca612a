"""Makes a robot's model ready for a policy: a floor, a floating base, and servos with the policy's gains."""

import math
from typing import Any

import mujoco
import numpy as np

from rlserve.robots.model import one_line
from rlserve_exporters.adoption.robot import Robot
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Action, Entry
from rlserve_runtime.support.arrays import Array

_LOCK_ARMATURE, _LOCK_STIFFNESS, _LOCK_DAMPING = 100.0, 1e5, 4e3  # Stable at time steps of up to 20 ms.

_PLANE, _FREE = mujoco.mjtGeom.mjGEOM_PLANE, mujoco.mjtJoint.mjJNT_FREE


def compile_scene(spec: Any, robot: Robot, control_period: float) -> Any:
    """Returns the `mujoco.MjModel`. Its time step is shortened, if need be, so that it divides the control period."""
    if not spec.actuators:  # A bare description, as a URDF is.
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST  # It stays stable without armature.
        for joint in robot.driven:
            spec.add_actuator(target=joint, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        if not any(joint.type == _FREE for joint in spec.joints):
            spec.worldbody.first_body().add_freejoint()
    if not any(geom.type == _PLANE for geom in spec.geoms):
        _add_floor(spec)
    spec.option.timestep = control_period / math.ceil(control_period / spec.option.timestep - 1e-6)
    try:
        return spec.compile()
    except ValueError as error:
        raise InputError(f"MuJoCo cannot simulate {robot.name}: {one_line(error)}") from None


def joints_of(entry: Entry, robot: Robot) -> list[str]:
    """Returns an entry's joints: its labels, or else all that the robot drives."""
    if entry.labels is None and entry.size != len(robot.driven):
        raise InputError(f"{entry.name!r} has {entry.size} joints, but {robot.name} drives {len(robot.driven)}.")
    try:
        return [joint.name for joint in robot.named(entry.labels or robot.driven)]
    except InputError as error:
        raise InputError(f"{error} Adopt the policy with this --robot.") from None


def actuators_by_joint(model: Any) -> dict[str, int]:
    on_joints = np.flatnonzero(model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT)
    return {model.joint(model.actuator_trnid[i, 0]).name: int(i) for i in reversed(on_joints)}


def install_servos(model: Any, robot: Robot, actions: tuple[Action, ...]) -> list[Array]:
    """Makes each joint's actuator take the policy's targets, and locks the rest. Returns each action's actuators."""
    free, taken = actuators_by_joint(model), []
    for action in actions:
        joints = joints_of(action, robot)
        if missing := [joint for joint in joints if joint not in free]:
            raise InputError(f"{robot.name} has no actuator for the joint {missing[0]!r} that {action.name!r} can use.")
        taken.append(np.array([free.pop(joint) for joint in joints]))
        stated = (np.broadcast_to(each or np.nan, action.size) for each in (action.stiffness, action.damping))
        for actuator, *gains in zip(taken[-1], *stated, strict=True):
            stiffness, damping = np.where(np.isnan(gains), _own_gains(model, actuator), gains)
            if action.signal == "joint_torque":
                _make_servo(model, actuator, 1, 0, 0)
            elif math.isnan(damping) or (action.signal == "joint_pos_target" and math.isnan(stiffness)):
                raise InputError(
                    f"The action {action.name!r} has no stiffness and damping, and {robot.name} has no servos. "
                    "Adopt the policy with its gains in a spec."
                )
            elif action.signal == "joint_pos_target":
                _make_servo(model, actuator, stiffness, stiffness, damping)
            else:
                _make_servo(model, actuator, damping, 0, damping)
    for actuator in free.values():
        _lock(model, actuator)
    return taken


def torque_limits(model: Any, actuators: Array) -> Array:
    """Returns `[2, n]`: the least and the most torque, from the actuators' and the joints' limits together."""
    joints, endless = model.actuator_trnid[actuators, 0], [-np.inf, np.inf]
    own = np.where(model.actuator_forcelimited[actuators, None], model.actuator_forcerange[actuators], endless)
    joint = np.where(model.jnt_actfrclimited[joints, None], model.jnt_actfrcrange[joints], endless)
    return np.array([np.maximum(own[:, 0], joint[:, 0]), np.minimum(own[:, 1], joint[:, 1])])


def _own_gains(model: Any, actuator: int) -> Array:
    """Returns a servo's stiffness and damping at the joint, or NaN for a plain motor."""
    if model.actuator_biastype[actuator] != mujoco.mjtBias.mjBIAS_AFFINE:
        return np.full(2, np.nan)
    return np.asarray(-model.actuator_biasprm[actuator, 1:3] * model.actuator_gear[actuator, 0] ** 2)


def _make_servo(model: Any, actuator: int, gain: float, stiffness: float, damping: float) -> None:
    """Sets the torque to `gain * control - stiffness * position - damping * velocity`, within the actuator's limits."""
    gear, limits = model.actuator_gear[actuator, 0], np.array([-np.inf, np.inf])
    if model.actuator_forcelimited[actuator]:
        limits = model.actuator_forcerange[actuator]
    is_motor = np.isnan(_own_gains(model, actuator)).all()
    if model.actuator_ctrllimited[actuator] and is_motor:  # Its control is a torque, so its range limits the torque.
        limits = limits.clip(*np.sort(model.actuator_ctrlrange[actuator] * model.actuator_gainprm[actuator, 0]))
    model.actuator_ctrllimited[actuator] &= not is_motor and gain == stiffness and gear == 1
    model.actuator_forcelimited[actuator] = np.isfinite(limits).all()
    model.actuator_forcerange[actuator] = np.nan_to_num(np.sort(limits * gear))
    model.actuator_gear[actuator, 0] = 1
    model.actuator_gaintype[actuator] = mujoco.mjtGain.mjGAIN_FIXED
    model.actuator_biastype[actuator] = mujoco.mjtBias.mjBIAS_AFFINE
    model.actuator_gainprm[actuator, 0], model.actuator_biasprm[actuator, :3] = gain, (0, -stiffness, -damping)


def _lock(model: Any, actuator: int) -> None:
    """Makes a joint nearly rigid, as it is in a model without it. A servo alone would let a torso sway."""
    joint = model.actuator_trnid[actuator, 0]
    _make_servo(model, actuator, _LOCK_STIFFNESS, _LOCK_STIFFNESS, _LOCK_DAMPING)
    model.dof_armature[model.jnt_dofadr[joint]] = _LOCK_ARMATURE
    model.actuator_forcelimited[actuator] = model.jnt_actfrclimited[joint] = False


def _add_floor(spec: Any) -> None:
    name = "rlserve_floor"
    checker = {"builtin": mujoco.mjtBuiltin.mjBUILTIN_CHECKER, "rgb1": [0.8, 0.82, 0.85], "rgb2": [0.68, 0.71, 0.76]}
    spec.add_texture(name=name, type=mujoco.mjtTexture.mjTEXTURE_2D, width=256, height=256, **checker)
    material = spec.add_material(name=name, texuniform=True, texrepeat=[2, 2])
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
    spec.worldbody.add_geom(name=name, type=_PLANE, size=[0, 0, 0.05], material=name, contype=1, conaffinity=1)
