"""`eval --robot` and `check --robot`, on a rover whose speed follows from its wheels."""

import json
import re

import mujoco
import numpy as np
import pytest
from PIL import Image

import rlserve
from rlserve.robots.simulation import Simulation
from rlserve_runtime.format.policy_file import read_policy_file
from tests.support import rover
from tests.support.originals import graph


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return rover.adopted(tmp_path_factory.mktemp("rover"))


def evaluated(cli, policy, *flags, robot=rover.MODEL):
    result = cli("eval", policy, "--robot", robot, "--json", *flags)
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_the_rover_covers_the_commanded_distance_and_pushes_are_seeded(cli, policy):
    flags = ("--command", "0.5,0,0", "--command", "[-0.25, 0, 0]", "--seconds", 4)
    found = evaluated(cli, policy, *flags)
    assert [(x["command"][0], x["push"]) for x in found["trials"]] == [(0.5, 0), (-0.25, 0), (0.5, 0.5), (-0.25, 0.5)]
    assert [x["distance"] for x in found["trials"][:2]] == pytest.approx([2, 1], rel=0.05)
    assert (found["distance"], found["fell_at"], found["falls"]) == (found["trials"][0]["distance"], None, 0)
    assert found["tracking_error"] < 0.02
    assert (0 < found["saturation"] < 0.1, found["most_saturated"][:5]) == (True, "wheel")

    other = evaluated(cli, policy, *flags, "--seed", 1)["trials"]
    assert evaluated(cli, policy, *flags) == found
    assert [a == b for a, b in zip(other, found["trials"], strict=True)] == [True, True, False, False]


def test_soft_legs_fall_and_fail_the_check(cli, policy, tmp_path):
    soft = rover.adopted(tmp_path, stiffness=0.1)
    assert 0 < evaluated(cli, soft, "--push", 0)["fell_at"] < 10
    result = cli("check", soft, "--against", policy, "--robot", rover.MODEL, "--waive", "GAINS_CHANGED=Meant.")
    assert result.status == 1
    assert "It fell in 10 of 10 trials" in result.out


@pytest.mark.slow
def test_only_the_robot_shows_that_new_weights_track_worse(policy, tmp_path):
    lazy, alike = (rover.adopted(tmp_path / str(share), eagerness=share) for share in (0.5, 0.98))
    assert rlserve.check(lazy, policy)
    assert [each.rule for each in rlserve.check(lazy, policy, robot=rover.MODEL).failures] == ["TRACKING_WORSE"]
    assert rlserve.check(alike, policy, robot=rover.MODEL)


def test_readings_and_torques_are_those_of_mujocos_own_sensors_and_a_plain_pd_loop(tmp_path):
    signals = ("base_lin_vel", "base_ang_vel", "projected_gravity", "joint_pos")
    action = {"signal": "joint_pos_target", "labels": rover.LEGS, "stiffness": [9, 20, 30, 400], "damping": 0.5}
    spec = {"control_period": 0.012, "observations": [{"signal": each} for each in signals], "actions": [action]}
    model = graph("g (float[1,17] x) => (float[1,4] y) { y = MatMul(x, w) }", w=(17, 4)).SerializeToString()
    path = rlserve.adopt(model, tmp_path / "p.onnx", spec, robot=rover.MODEL).path
    simulation, targets = Simulation(rover.MODEL, read_policy_file(path).manifest), np.array([0.5, -0.5, 0.2, 1.0])
    model, data = simulation.model, simulation.data
    assert (model.opt.timestep, simulation.standing_height) == pytest.approx((0.004, 0.3))

    for _ in range(5):
        simulation.advance([targets])
    mujoco.mj_forward(model, data)

    q, dq = np.array([(*data.joint(name).qpos, *data.joint(name).qvel) for name in rover.LEGS + rover.WHEELS]).T
    sensed = [data.sensor("velocity").data, data.sensor("gyro").data, -data.body("base").xmat[6:], q]
    np.testing.assert_allclose(np.hstack(simulation.readings()), np.hstack(sensed), atol=1e-5)
    assert abs(q[4:]).max() < 1e-4  # The policy does not drive the wheels.
    torques = (action["stiffness"] * (targets - q[:4]) - 0.5 * dq[:4]).clip(-10, 10)
    np.testing.assert_allclose([data.joint(name).qfrc_actuator[0] for name in rover.LEGS], torques)
    assert abs(torques).max() == 10


def test_a_bare_description_gets_a_floating_base_and_motors(cli, policy, tmp_path):
    (tmp_path / "bare.xml").write_text(re.sub("(?s)<actuator>.*</actuator>|<freejoint/>", "", rover.MODEL.read_text()))
    found = evaluated(cli, policy, "--seconds", 2, "--push", 0, "--command", "0.5,0,0", robot=tmp_path / "bare.xml")
    assert (found["distance"], found["saturation"]) == (pytest.approx(1, rel=0.05), 0)


@pytest.mark.parametrize(
    ("edit", "flags", "message"),
    [
        (("wheel_bl", "wheel_lb"), (), "the joint 'wheel_bl', which .* lacks. Did you mean"),
        (("<freejoint/>", ""), (), "has a fixed base"),
        (('<motor joint="leg_fl" gear="10" ctrlrange="-1 1"/>', ""), (), "no actuator for the joint 'leg_fl'"),
        (('<site name="imu"', '<geom type="mesh" mesh="absent"/><site name="imu"'), (), "cannot simulate"),
        (("", ""), ("--command", "0,5;0;0"), "must be three numbers"),
        (("", ""), ("--seconds", "nan"), "must be above 0"),
        (("", ""), ("--episodes", "3"), "--episodes has no effect with --robot"),
        (("", ""), ("--video", "walk.mp4"), "writes a GIF"),
    ],
)
def test_what_cannot_be_simulated_is_named(cli, policy, tmp_path, edit, flags, message):
    (tmp_path / "robot.xml").write_text(rover.MODEL.read_text().replace(*edit))
    result = cli("eval", policy, "--robot", tmp_path / "robot.xml", *flags)
    assert result.status == 2
    assert re.search(message, result.err), result.err


def test_a_policy_without_signals_is_told_how_to_get_them(cli, recurrent_cartpole):
    assert "does not know what 'obs', 'action' is" in cli("eval", recurrent_cartpole, "--robot", rover.MODEL).err
    assert "--command needs --robot" in cli("eval", recurrent_cartpole, "--command", "1,0,0").err


def test_inspect_follows_each_reading_and_each_output(cli, policy):
    shown = re.sub(" +", " ", cli("inspect", policy).out)
    for line in (
        "obs 3-5 projected_gravity base_quat",
        "obs 6-13 joint_vel the caller clip to -200..200, * 0.05, reorder",
        "actions 0-3 joint_pos_target the network reorder, * 0.25, + offset, clip to -2.74533..2.74533",
        "actions 4-7 joint_vel_target the network * 10",
        " leg_bl 0 2 0.25 0.4 -2.74533 2.74533 40 1",
    ):
        assert line in shown.splitlines()


@pytest.mark.slow
def test_the_video_shows_the_first_trial_moving(cli, policy, tmp_path):
    evaluated(cli, policy, "--seconds", 0.4, "--video", tmp_path / "walk.gif")
    with Image.open(tmp_path / "walk.gif") as gif:
        first = np.array(gif.convert("L"), int)
        gif.seek(gif.n_frames - 1)
        assert (gif.n_frames, gif.info["duration"], gif.size) == (10, 40, (480, 360))
        assert np.abs(first - np.array(gif.convert("L"))).mean() > 1
