"""Published policies, from their trainers' files to a robot that walks in MuJoCo."""

import json
import shutil

import numpy as np
import onnx
import pytest
import yaml
from scipy.spatial.transform import Rotation

import rlserve
from rlserve.robots.simulation import Simulation
from rlserve.robots.trials import run_trials, walk
from rlserve_runtime.format.policy_file import read_policy_file
from tests.hosts.compiled.in_c import InC
from tests.support import robots
from tests.support.needs import need_programs
from tests.support.originals import shared

pytestmark = pytest.mark.slow
FORWARD = (0.5, 0.0, 0.0)


def simulation_of(name):
    return Simulation(robots.model_of(name), read_policy_file(robots.adopted(name).path).manifest)


def recorded_walk(name, seconds=10):
    """Returns the readings and the targets of each step."""
    policy, steps = rlserve.load(robots.adopted(name)), []
    agent, names = policy.agent(), [entry["name"] for entry in policy.manifest["observations"]]

    def act(values):
        readings = dict(zip(names, values, strict=True))
        steps.append((readings, agent.act(readings).action))
        return [steps[-1][1]]

    assert walk(simulation_of(name), act, FORWARD, seconds).fell_at is None
    return steps


@pytest.mark.parametrize("name", robots.MODELS)
def test_it_walks_as_far_as_under_its_own_script(cli, name):
    result = cli("eval", robots.adopted(name).path, "--robot", robots.model_of(name), "--command", "0.5,0,0", "--json")
    found = json.loads(result.out)
    assert (found["fell_at"], found["falls"]) == (None, 0)
    assert found["distance"] == pytest.approx(robots.DISTANCES[name], rel=0.05)


def test_a_policy_for_the_legs_alone_walks_on_the_whole_robot(cli):
    flags = ("--robot", robots.model_of("lab"), "--command", "0.5,0,0", "--push", 0, "--json")
    found = json.loads(cli("eval", robots.adopted("gym").path, *flags).out)
    assert (found["fell_at"], found["tracking_error"] < 0.15) == (None, True)


@pytest.mark.parametrize("name", robots.MODELS)
def test_its_targets_are_those_of_a_plain_port(name):
    port, steps = robots.PORTS[name](), recorded_walk(name)
    gap = max(np.abs(port(readings) - targets).max() for readings, targets in steps)
    assert gap < 1e-5


def test_a_spec_changes_a_term_for_limxs_encoder_too(tmp_path):
    spec = {"observations": [{"name": "joint_vel", "scale": 0.25}]}
    manifest = rlserve.load(rlserve.adopt(robots.published("limx_tron1"), tmp_path / "p.onnx", spec)).manifest
    terms = [*manifest["observations"], *manifest["network"]["feedback"]]
    assert [term["scale"] for term in terms if "joint_vel" in term["name"]] == [[0.25]] * 2


def test_limxs_two_files_act_as_one_policy():
    policy, port, rng = rlserve.load(robots.adopted("limx")), robots.limx_port(), np.random.default_rng(0)
    assert policy.engine == "native"
    agent, gaps = policy.agent(), []
    for _ in range(60):
        readings = {name: rng.normal(0, 0.1, 3) for name in ("base_ang_vel", "command")}
        readings |= {name: rng.normal(0, 0.1, 6) for name in ("joint_pos", "joint_vel")}
        readings["base_quat"] = np.roll(Rotation.from_rotvec(rng.normal(0, 0.05, 3)).as_quat(), 1)
        gaps.append(np.abs(agent.act(readings).action - port(readings)).max())
    assert max(gaps) < 1e-5


def test_the_g1_with_history_walks_through_the_compiled_c(tmp_path):
    need_programs("gcc")
    compiled = InC(robots.adopted("lab").path, tmp_path)
    agent, obs, decision = compiled.agents(0, [0]), np.zeros(1, compiled.Obs), np.zeros(1, compiled.Decision)

    def act(readings):
        obs[0] = tuple(readings)
        assert compiled.act(agent, obs, None, decision) == 0
        return [decision["joint_pos_target"][0]]

    trial = walk(simulation_of("lab"), act, FORWARD, 10)
    assert (compiled.self_test(), trial.fell_at) == (0, None)
    assert trial.distance == pytest.approx(robots.DISTANCES["lab"], rel=0.05)


@pytest.mark.parametrize("name", robots.MODELS)
def test_the_margin_is_never_reached_in_any_trial(name):
    """The last action's bounds are the same margin, so neither clip changes how it walks."""
    policy, simulation = rlserve.load(robots.adopted(name)), simulation_of(name)
    (action,), advance, sent = policy.manifest["actions"], simulation.advance, []
    simulation.advance = lambda targets: (sent.append(targets[0]), advance(targets))
    assert [trial.fell_at for trial in run_trials(simulation, policy)] == [None] * 10
    ranges = np.array([simulation.model.joint(label).range for label in action["labels"]]).T
    assert np.all((sent > ranges[0] - 0.99) & (sent < ranges[1] + 0.99))
    assert np.all((action["low"] >= ranges[0] - 1.00001) & (action["high"] <= ranges[1] + 1.00001))


@pytest.mark.parametrize("name", robots.MODELS)
@pytest.mark.parametrize("spike", [np.inf, -3e38])
def test_a_saturated_sensor_does_not_latch_the_agent(name, spike):
    steps, policy = recorded_walk(name, 6), rlserve.load(robots.adopted(name))
    for sensor in steps[0][0].keys() - {"base_quat"}:
        agent = policy.agent()
        for number, (readings, _) in enumerate(steps):
            bad = {sensor: np.full_like(readings[sensor], spike)} if 50 <= number < 55 else {}
            targets = agent.act(readings | bad).action
        np.testing.assert_allclose(targets, steps[-1][1], atol=1e-3)


def test_the_printed_spec_adopts_the_same_policy_without_the_config(cli, tmp_path):
    folder, robot = robots.published("unitree_rl_lab_g1"), robots.model_of("lab")
    (tmp_path / "spec.toml").write_text(cli("adopt", folder, "--robot", robot, "--print-spec").out)
    again = rlserve.adopt(folder / "exported/policy.onnx", tmp_path / "again.onnx", tmp_path / "spec.toml")
    report = rlserve.check(again, robots.adopted("lab"), strict=True)
    assert {each.rule for each in report.findings} == {"TRAINER_CHANGED", "STATE_FITS"}
    assert rlserve.check(robots.adopted("lab"), tmp_path / "spec.toml", strict=True).findings == ()


def test_an_mjlab_file_is_its_own_config(tmp_path):
    model = onnx.load(shared("mjlab/humanoid_walk.onnx"))
    facts = {each.key: each.value.split(",") for each in model.metadata_props}
    joints, pose = facts["joint_names"], np.array(facts["default_joint_pos"], float)
    bodies = "".join(f'<body><joint name="{name}" range="-170 170"/></body>' for name in reversed(joints))
    (tmp_path / "robot.xml").write_text(f"<mujoco><worldbody>{bodies}</worldbody></mujoco>")
    adoption = rlserve.adopt(shared("mjlab/humanoid_walk.onnx"), tmp_path / "p.onnx", robot=tmp_path / "robot.xml")
    assert "does not give its rate. It is taken to be mjlab's 0.02 s" in " ".join(adoption.changes)

    agent, run, last = rlserve.load(adoption).agent(), robots.plain_session(model), np.zeros(20)
    for values in np.random.default_rng(0).normal(0, 0.1, (5, 46)):
        gyro, command, *by_joint = np.split(values, [3, 6, 26])
        obs = np.hstack([gyro, [0, 0, -1], by_joint[0], by_joint[1], last, command])
        last = run({"obs": obs[None].astype("f")})["actions"][0]
        readings = {"joint_pos": (pose + by_joint[0])[::-1], "joint_vel": by_joint[1][::-1], "base_quat": [1, 0, 0, 0]}
        targets = agent.act(readings | {"base_ang_vel": gyro, "command": command}).action
        np.testing.assert_allclose(targets[::-1], pose + 0.5 * last, atol=1e-5)


def scaled(values, factor):
    values[:] = [factor * each for each in values]


def other_pose(config):
    for values in (config["default_joint_pos"], config["actions"]["JointPositionAction"]["offset"]):
        values[:] = [0.0] * 29


def other_lengths(config):
    """One length alone cannot change, since the sizes would not add up."""
    config["observations"]["base_ang_vel"]["history_length"] = 4
    config["observations"]["projected_gravity"]["history_length"] = 6


def other_term_order(config):
    first, second, *rest = config["observations"].items()
    config["observations"] = dict([second, first, *rest])


MISTAKES = {
    "gains": (lambda config: scaled(config["stiffness"], 0.4), "GAINS_CHANGED"),
    "action scale": (lambda config: scaled(config["actions"]["JointPositionAction"]["scale"], 2), "PROCESSING_CHANGED"),
    "default pose": (other_pose, "PROCESSING_CHANGED"),
    "velocity scale": (
        lambda config: scaled(config["observations"]["joint_vel_rel"]["scale"], 20),
        "PROCESSING_CHANGED",
    ),
    "history order": ({"history": {"order": "newest_first"}}, "PROCESSING_CHANGED"),
    "history layout": (lambda config: config["observations"].update(use_gym_history=True), "PROCESSING_CHANGED"),
    "history length": (other_lengths, "PROCESSING_CHANGED"),
    "joint order": (lambda config: config["joint_ids_map"].sort(), "PROCESSING_CHANGED"),
    "term order": (other_term_order, "PROCESSING_CHANGED"),
    "rate": (lambda config: config.update(step_dt=0.04), "CONTROL_PERIOD_CHANGED"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_caught_by_a_plain_check_and_a_fall_by_the_robot(tmp_path, mistake):
    (change, rule), config = MISTAKES[mistake], robots.config_of("unitree_rl_lab_g1/params/deploy.yaml")
    spec = change if isinstance(change, dict) else change(config)
    (tmp_path / "deploy.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    shutil.copy(robots.published("unitree_rl_lab_g1/exported/policy.onnx"), tmp_path)
    old, robot = robots.adopted("lab"), robots.model_of("lab")
    new = rlserve.adopt(tmp_path, tmp_path / "new.onnx", spec, robot=robot)

    assert rule in {each.rule for each in rlserve.check(new, old).failures}
    on_robot = "TRACKING_WORSE" if mistake == "rate" else "ROBOT_FELL"  # At half the rate, it stays up.
    assert on_robot in {each.rule for each in rlserve.check(new, old, robot=robot).failures}


def test_other_weights_with_the_same_config_pass(tmp_path):
    """Noise of 2% on every weight stands in for more training, which needs Isaac Lab."""
    folder = shutil.copytree(robots.published("unitree_rl_lab_g1"), tmp_path / "run", copy_function=shutil.copyfile)
    model, rng = onnx.load(folder / "exported/policy.onnx"), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        weights = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(np.float32(weights * rng.normal(1, 0.02, weights.shape)), tensor.name)
        )
    onnx.save(model, folder / "exported/policy.onnx")
    new = rlserve.adopt(folder, tmp_path / "new.onnx", robot=robots.model_of("lab"))

    report = rlserve.check(new, robots.adopted("lab"), robot=robots.model_of("lab"), strict=True)

    assert [each.rule for each in report.findings] == ["STATE_FITS"]
