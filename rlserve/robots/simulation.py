"""A robot in MuJoCo, wired to a policy's entries by their signals and joint names."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import mujoco
import numpy as np

from rlserve.robots import scene
from rlserve.robots.model import read_model, robot_of
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Action, Manifest, Observation
from rlserve_runtime.support.arrays import Array

_MOST_TILT = math.radians(60)
_LEAST_HEIGHT = 0.4  # As a share of the base's height when it stands.
_FAR = 10.0


class Simulation:
    """It starts standing on the floor, in the policy's rest pose.

    Attributes:
        command: The forward, leftward and turning speed that the policy is told to follow.
        joints, locked: The joints that the policy drives, and the robot's others.
        saturated: For each driven joint, the physics steps so far in which its torque was at a limit.
        any_saturated, steps: The physics steps so far in which any was, and all of them.
    """

    def __init__(self, path: Path, manifest: Manifest) -> None:
        if unknown := [entry.name for entry in (*manifest.observations, *manifest.actions) if not entry.signal]:
            raise InputError(
                f"The simulator does not know what {', '.join(map(repr, unknown))} is. Adopt the policy with its "
                "trainer's config and --robot, or give each entry a signal or a value in a spec."
            )
        if not manifest.control_period:
            raise InputError("The policy does not state its rate. Adopt it with a control_period in its spec.")
        spec = read_model(path)
        self._robot, self._manifest, self.period = robot_of(spec, str(path)), manifest, manifest.control_period
        self.model = model = scene.compile_scene(spec, self._robot, self.period)
        self.data, self.command = mujoco.MjData(model), np.zeros(3)
        self._actuators = scene.install_servos(model, self._robot, manifest.actions)
        driven = np.concatenate(self._actuators)
        self.joints = [model.joint(joint).name for joint in model.actuator_trnid[driven, 0]]
        self.locked = [joint for joint in self._robot.driven if joint not in self.joints]
        self._dofs = model.jnt_dofadr[model.actuator_trnid[driven, 0]]
        self._limits = scene.torque_limits(model, driven) * (1 - 1e-6)

        self.base = model.body_rootid[model.joint(self.joints[0]).bodyid[0]]
        free = model.body_jntadr[self.base]
        if free < 0 or model.jnt_type[free] != mujoco.mjtJoint.mjJNT_FREE:
            raise InputError(f"{path} has a fixed base, but this is a test of walking. Give its base a free joint.")
        self._pose = self.data.qpos[model.jnt_qposadr[free] :][:7]
        self._twist = self.data.qvel[model.jnt_dofadr[free] :][:6]
        self._sensor = self._velocimeter()
        self._readers = [self._reader(entry) for entry in manifest.observations]
        self.reset()

    def reset(self) -> None:
        model, data = self.model, self.data
        mujoco.mj_resetData(model, data)
        if (home := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, "home")) >= 0:
            data.qpos[:] = model.key_qpos[home]
        poses: list[Observation | Action] = [x for x in self._manifest.observations if x.signal == "joint_pos"]
        poses += [x for x in self._manifest.actions if x.signal == "joint_pos_target" and not x.relative_to]
        for entry in poses:
            if entry.offset:
                data.qpos[model.jnt_qposadr[self._joint_ids(scene.joints_of(entry, self._robot))]] = entry.offset
        for joint, actuator in scene.actuators_by_joint(model).items():
            data.ctrl[actuator] = data.joint(joint).qpos[0]
        self._stand_on_floor()
        self.saturated, self.any_saturated, self.steps = np.zeros(len(self.joints), int), 0, 0

    def readings(self) -> list[Array]:
        """Returns each of the manifest's observations."""
        return [np.array(read(), np.float32) for read in self._readers]

    def advance(self, actions: Sequence[Array]) -> None:
        """Applies each of the manifest's actions for one control period."""
        for actuators, targets in zip(self._actuators, actions, strict=True):
            self.data.ctrl[actuators] = np.ravel(targets)
        torques = np.empty((round(self.period / self.model.opt.timestep), len(self._dofs)))
        mujoco.set_mju_user_warning(lambda _: None)  # `has_fallen` reads warnings, which would go to a file.
        try:
            for row in torques:
                mujoco.mj_step(self.model, self.data)
                self.data.qfrc_actuator.take(self._dofs, out=row)
        finally:
            mujoco.set_mju_user_warning(None)
        at_limit = (torques <= self._limits[0]) | (torques >= self._limits[1])
        self.saturated += at_limit.sum(axis=0)
        self.any_saturated += int(at_limit.any(axis=1).sum())
        self.steps += len(torques)

    def push(self, velocity: Array) -> None:
        """Adds a horizontal velocity to the base."""
        self._twist[:2] += velocity

    @property
    def position(self) -> Array:
        return np.array(self._pose[:2])

    @property
    def velocity(self) -> Array:
        """The base's forward, leftward and turning speed over the ground, to compare with the command."""
        rotation = self._rotation()
        heading = math.atan2(rotation[1, 0], rotation[0, 0])
        cos, sin, (x, y) = math.cos(heading), math.sin(heading), self._twist[:2]
        return np.array([cos * x + sin * y, cos * y - sin * x, rotation[2] @ self._twist[3:]])

    @property
    def has_fallen(self) -> bool:
        """Whether the base has tipped over or sunk, or the physics has blown up."""
        is_low = self._pose[2] - self._floor_height < _LEAST_HEIGHT * self.standing_height
        blew_up = self.data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number > 0
        return bool(self._rotation()[2, 2] < math.cos(_MOST_TILT) or is_low or blew_up)

    def _rotation(self) -> Array:
        """From the base's frame to the world's."""
        rotation = np.empty(9)
        mujoco.mju_quat2Mat(rotation, self._pose[3:])
        return rotation.reshape(3, 3)

    def _reader(self, entry: Observation) -> Callable[[], Array]:
        if entry.signal in ("joint_pos", "joint_vel"):
            joints = self._joint_ids(scene.joints_of(entry, self._robot))
            if entry.signal == "joint_pos":
                return functools.partial(self.data.qpos.take, self.model.jnt_qposadr[joints])
            return functools.partial(self.data.qvel.take, self.model.jnt_dofadr[joints])
        readers: dict[str | None, Callable[[], Array]] = {
            "base_lin_vel": lambda: self._twist[:3] @ self._rotation() + np.cross(self._twist[3:], self._sensor),
            "base_ang_vel": lambda: self._twist[3:],
            "base_quat": lambda: self._pose[3:],
            "projected_gravity": lambda: -self._rotation()[2],
            "command": lambda: self.command,
        }
        if entry.signal not in readers:
            raise InputError(f"The simulator does not know the signal {entry.signal!r}. Upgrade rlserve.")
        return readers[entry.signal]

    def _joint_ids(self, names: Sequence[str]) -> list[int]:
        return [self.model.joint(name).id for name in names]

    def _velocimeter(self) -> Array:
        """Returns where on the base its velocity is measured: at its velocimeter, or else at its origin."""
        model = self.model
        sites = model.sensor_objid[model.sensor_type == mujoco.mjtSensor.mjSENS_VELOCIMETER]
        return next((model.site_pos[site] for site in sites if model.site_bodyid[site] == self.base), np.zeros(3))

    def _stand_on_floor(self) -> None:
        model, data = self.model, self.data
        mujoco.mj_kinematics(model, data)
        floor = int(np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE)[0])
        collides = (model.geom_contype & model.geom_conaffinity[floor]) | (
            model.geom_conaffinity & model.geom_contype[floor]
        )
        paired = {*model.pair_geom1[model.pair_geom2 == floor], *model.pair_geom2[model.pair_geom1 == floor]}
        own = np.flatnonzero(model.body_rootid[model.geom_bodyid] == self.base)
        gaps = [mujoco.mj_geomDistance(model, data, floor, x, _FAR, None) for x in own if collides[x] or x in paired]
        if not gaps:
            raise InputError(f"No part of {self._robot.name} can touch the floor. Give its feet collision geoms.")
        self._pose[2] -= min(gaps)
        self._floor_height = float(data.geom_xpos[floor, 2])
        self.standing_height = float(self._pose[2]) - self._floor_height
        mujoco.mj_kinematics(model, data)
