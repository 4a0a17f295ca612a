"""Reads an MJCF or a URDF. Joints are read without compiling the model, so its meshes need not be there."""

import math
from pathlib import Path
from typing import Any

import mujoco

from rlserve_exporters.adoption.robot import Joint, Robot
from rlserve_runtime.errors import InputError
from rlserve_runtime.support import limits

_UNITS = {mujoco.mjtJoint.mjJNT_HINGE: "rad", mujoco.mjtJoint.mjJNT_SLIDE: "m"}


def read_model(path: Path) -> Any:
    """Returns the `mujoco.MjSpec`."""
    limits.read_file(path, limits.DOCUMENT, role="the robot's model ")
    try:
        return mujoco.MjSpec.from_file(str(path))
    except ValueError as error:
        raise InputError(f"MuJoCo cannot read {path} as an MJCF (.xml) or a URDF (.urdf): {one_line(error)}") from None


def read_robot(path: Path) -> Robot:
    return robot_of(read_model(path), str(path))


def robot_of(model: Any, name: str) -> Robot:
    """Lists the joints in the order of the model's actuators. If it has none, all its joints are driven."""
    joints = {each.name: each for each in model.joints if each.type in _UNITS and each.name}
    targets = (each.target for each in model.actuators if each.trntype == mujoco.mjtTrn.mjTRN_JOINT)
    driven = [target for target in targets if target in joints] or list(joints)
    if not driven:
        raise InputError(f"{name} has no named hinge or slide joint. Check that it is the robot's model.")
    order = dict.fromkeys([*driven, *joints])
    return Robot(name, tuple(_joint(joints[key], model.compiler.degree, key in driven) for key in order))


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _joint(joint: Any, in_degrees: bool, is_driven: bool) -> Joint:
    unit, (low, high) = _UNITS[joint.type], map(float, joint.range)
    if joint.limited == mujoco.mjtLimited.mjLIMITED_FALSE or low >= high:
        low, high = -math.inf, math.inf
    elif in_degrees and unit == "rad":
        low, high = math.radians(low), math.radians(high)
    links, body = [], joint.parent
    while body.name != "world":
        links += [body.name] * bool(body.joints)
        body = body.parent
    return Joint(joint.name, low, high, unit, tuple(reversed(links)), is_driven)
