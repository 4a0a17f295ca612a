"""Each trainer's config, in a small sample of its format, against the observation that the trainer would build."""

import tomllib

import numpy as np
import onnx
import pytest

import rlserve
from tests.support import rover
from tests.support.originals import graph

RNG = np.random.default_rng(0)
UPRIGHT, DOWN = [1, 0, 0, 0], [0, 0, -1]

ENV = """
sim:
  dt: 5e-3
  gravity: !!python/tuple [0.0, 0.0, -9.81]
decimation: 4
scene:
  robot:
    init_state:
      joint_pos: {leg_f.: -0.4, leg_b.: 0.4}
    actuators:
      legs: {joint_names_expr: [leg_.*], stiffness: {.*l: 30.0, .*r: 40.0}, damping: 0.5}
      wheels: {joint_names_expr: [wheel_.*], stiffness: 0.0, damping: 0.1}
observations:
  policy:
    concatenate_terms: true
    history_length: null
    base_lin_vel: null
    gyro: {func: "isaaclab.envs.mdp.observations:base_ang_vel", params: {}, scale: 0.25, history_length: 2}
    velocity_commands:
      func: isaaclab.envs.mdp.observations:generated_commands
      params: {command_name: base_velocity}
    joint_pos:
      func: isaaclab.envs.mdp.observations:joint_pos_rel
      params: {asset_cfg: {joint_names: [leg_fr, leg_b.], preserve_order: true}}
      clip: !!python/tuple [-0.5, 0.5]
      scale: 2.0
    joint_vel: {func: "isaaclab.envs.mdp.observations:joint_vel_rel", params: {}}
    height_scan: {func: "isaaclab.envs.mdp.observations:height_scan", params: {offset: 0.5}, clip: [-1.0, 1.0]}
    actions: {func: "isaaclab.envs.mdp.observations:last_action", params: {}}
actions:
  legs:
    class_type: isaaclab.envs.mdp.actions.joint_actions:JointPositionAction
    joint_names: [leg_.*]
    scale: {leg_f.: 0.25}
    clip: {leg_bl: !!python/tuple [0.35, 0.45]}
    use_default_offset: true
commands:
  base_velocity: {class_type: "isaaclab.envs.mdp.commands.velocity_command:UniformVelocityCommand"}
"""

DESCRIPTORS = """
actions:
- full_path: isaaclab.envs.mdp.actions.joint_actions.JointPositionAction
  joint_names: [leg_br, leg_fl]
  offset: [0.4, -0.4]
  scale: 0.5
  clip: null
articulations:
  robot:
    joint_names: [leg_fl, leg_fr, leg_br]
    default_joint_stiffness: [10.0, 20.0, 30.0]
    default_joint_damping: [1.0, 2.0, 3.0]
observations:
  policy:
  - {name: projected_gravity, shape: [3], overloads: {clip: null, scale: null, history_length: 0}}
  - {name: joint_pos_rel, shape: [2], joint_names: [leg_br, leg_fl], joint_pos_offsets: [0.4, -0.4]}
  - {name: joint_pos, shape: [2], joint_names: [leg_br, leg_fl], overloads: {scale: [2.0, 3.0]}}
  - {name: last_action, shape: [2]}
scene: {decimation: 4, dt: 0.02, physics_dt: 0.005}
"""

GYM = """
control_dt: 0.01
leg_joint2motor_idx: [3, 0]
kps: [10, 20]
kds: [1, 2]
default_angles: [0.4, -0.4]
ang_vel_scale: 0.25
dof_pos_scale: 1.0
dof_vel_scale: 0.05
action_scale: 0.25
cmd_scale: [2.0, 2.0, 0.25]
num_actions: 2
num_obs: 15
"""


def run_folder(folder, name, text, inputs, outputs):
    """Writes a config beside a linear network, and returns its weights."""
    weights = RNG.normal(0, 0.05, (inputs, outputs)).astype("f")
    model = graph(f"g (float[1,{inputs}] obs) => (float[1,{outputs}] y) {{ y = Gemm(obs, w) }}", w=weights)
    onnx.save(model, folder / "policy.onnx")
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    return weights


def adopted(folder, spec=None, robot=rover.MODEL):
    adoption = rlserve.adopt(folder, folder / "out.onnx", spec, robot=robot)
    return rlserve.load(adoption), " ".join(adoption.changes)


def test_isaac_labs_env_yaml(tmp_path):
    weights = run_folder(tmp_path, "params/env.yaml", ENV, 29, 4)
    policy, notes = adopted(tmp_path)
    (action,), agent = policy.manifest["actions"], policy.agent()
    assert (action["labels"], action["stiffness"], action["damping"]) == (rover.LEGS, [30, 40, 30, 40], [0.5])
    assert policy.manifest["control_period"] == 0.02
    assert "breadth first: leg_bl, leg_br, leg_fl, leg_fr" in notes
    assert "Pass these terms yourself, before their clip and scale, in the network's order: height_scan." in notes

    last, gyros = np.zeros(4), []
    for _ in range(3):
        sizes = {"base_ang_vel": 3, "command": 3, "joint_pos": 3, "joint_vel": 8, "height_scan": 5}
        x = {name: RNG.normal(0, 1, size) for name, size in sizes.items()}
        gyros = [*(gyros or [x["base_ang_vel"]])[-1:], x["base_ang_vel"]]
        legs = 2 * (x["joint_pos"] - [-0.4, 0.4, 0.4]).clip(-0.5, 0.5)
        speeds = x["joint_vel"][[2, 3, 0, 1, 6, 7, 4, 5]]
        last = (
            np.hstack([0.25 * np.hstack(gyros), x["command"], legs, speeds, x["height_scan"].clip(-1, 1), last])
            @ weights
        )
        bl, br, fl, fr = last * [1, 1, 0.25, 0.25] + [0.4, 0.4, -0.4, -0.4]
        np.testing.assert_allclose(agent.act(x).action, [fl, fr, np.clip(bl, 0.35, 0.45), br], atol=1e-6)


def test_isaac_labs_io_descriptors_and_a_reading_that_feeds_two_terms(tmp_path):
    weights = run_folder(tmp_path, "io_descriptors/IO_descriptors.yaml", DESCRIPTORS, 9, 2)
    policy, _ = adopted(tmp_path)
    (action,) = policy.manifest["actions"]
    assert (action["labels"], action["stiffness"]) == (["leg_fl", "leg_br"], [10, 30])
    br, fl = np.hstack([DOWN, [0.2 - 0.4, 0.1 + 0.4], [0.4, 0.3], [0, 0]]) @ weights * 0.5 + [0.4, -0.4]
    np.testing.assert_allclose(
        policy.agent().act({"base_quat": UPRIGHT, "joint_pos": [0.1, 0.2]}).action, [fl, br], atol=1e-6
    )


def test_legged_gyms_yaml_for_the_real_robot(tmp_path):
    weights = run_folder(tmp_path, "g1.yaml", GYM, 15, 2)
    policy, _ = adopted(tmp_path)
    x = {
        "base_quat": UPRIGHT,
        "base_ang_vel": [4, 0, 1e9],
        "command": [1, 0, 4],
        "joint_pos": [0, 1],
        "joint_vel": [20, 0],
    }
    br, fl = np.hstack([[1, 0, 100], DOWN, [2, 0, 1], [0.6, 0.4], [0, 1], [0, 0]]) @ weights * 0.25 + [0.4, -0.4]
    reach = np.radians(100) + 1
    np.testing.assert_allclose(policy.agent().act(x).action, np.clip([fl, br], -reach, reach), atol=1e-5)
    assert (policy.manifest["control_period"], policy.manifest["actions"][0]["damping"]) == (0.01, [2, 1])


def test_unitrees_config_without_a_robot_is_in_the_motors_order(tmp_path):
    policy, _ = adopted(rover.trained(tmp_path), robot=None)
    legs, _ = policy.manifest["actions"]
    assert (legs["labels"], legs["offset"]) == ([f"motor_{i}" for i in range(4)], [-0.4, -0.4, 0.4, 0.4])


def test_a_list_of_joints_values_must_say_its_order(cli, tmp_path):
    gains = {"name": "joint_pos_target", "stiffness": [10, 20, 30, 40]}
    with pytest.raises(rlserve.InputError, match="could be in the network's order of joints or in the robot's"):
        adopted(rover.trained(tmp_path), {"actions": [gains]})
    printed = tomllib.loads(cli("adopt", tmp_path, "--robot", rover.MODEL, "--print-spec").out)["actions"][0]
    legs, _ = adopted(tmp_path, {"actions": [printed | gains]})[0].manifest["actions"]
    stiffness = dict(zip(legs["labels"], legs["stiffness"], strict=True))
    assert [stiffness[label] for label in printed["labels"]] == gains["stiffness"]


def test_a_reading_is_clipped_to_the_bounds_that_a_spec_gives(tmp_path):
    policy, _ = adopted(rover.trained(tmp_path), {"observations": [{"name": "joint_vel", "high": 50}]})
    (entry,) = (each for each in policy.manifest["observations"] if each["name"] == "joint_vel")
    assert (entry["outside"], entry["low"][0], entry["high"][0]) == ("clip", -200, 50)


def test_readings_follow_the_order_of_the_actions_labels(tmp_path):
    joints = [*rover.LEGS, *rover.WHEELS]
    onnx.save(graph("g (float[B, 8] x) => (float[B, 8] y) { y = Tanh(x) }"), tmp_path / "policy.onnx")
    action = {"signal": "joint_vel_target", "labels": joints[::-1]}
    policy, _ = adopted(tmp_path, {"observations": [{"signal": "joint_vel"}], "actions": [action]})
    np.testing.assert_allclose(policy.agent().act(speeds := np.arange(8) / 8).action, np.tanh(speeds), atol=1e-6)


def test_a_spec_overlays_the_config_and_says_what_it_overrides(cli, tmp_path):
    spec = {
        "observations": [{"signal": "joint_vel", "scale": 1}],
        "actions": [{"signal": "joint_pos_target", "max_step": 1}],
    }
    policy, notes = adopted(rover.trained(tmp_path), spec)
    assert "The spec overrides the config's joint_vel.scale." in notes
    assert [(x.get("max_step"), x["damping"]) for x in policy.manifest["actions"]] == [([1], [1]), (None, [0.2])]
    with pytest.raises(rlserve.InputError, match=r"which the config lacks\. Did you mean 'joint_vel'"):
        adopted(tmp_path, {"observations": [{"name": "joint_vels", "scale": 1}]})

    printed = cli("adopt", tmp_path, "--robot", rover.MODEL, "--print-spec").out
    again, notes = adopted(tmp_path, tomllib.loads(printed))
    assert "overrides" not in notes
    assert again.manifest["id"] == adopted(tmp_path)[0].manifest["id"]


def test_a_file_without_config_or_robot_keeps_its_flat_input(tmp_path):
    path = rover.trained(tmp_path) / "exported/policy.onnx"
    adoption = rlserve.adopt(path, tmp_path / "p.onnx", {"actions": [{"distribution": "deterministic"}]})
    (entry,) = rlserve.load(adoption).manifest["observations"]
    assert (entry["name"], entry["shape"], entry.get("outside")) == ("obs", [22], None)


SAVED = {
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "tabs": lambda text: text.replace(": ", ":\t").replace("\n", "\t\n").encode(),
    "exponents": lambda text: text.replace("0.02\n", "2e-2\n").replace("0.05,", "5E-2,").encode(),
    "a document marker": lambda text: f"# Été\n---\n{text}...\n".encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_config_as_people_save_it_reads_like_a_clean_one(tmp_path, way):
    clean, path = adopted(rover.trained(tmp_path))[0].manifest["id"], tmp_path / "params/deploy.yaml"
    path.write_bytes(SAVED[way](path.read_text()))
    assert adopted(tmp_path)[0].manifest["id"] == clean


def test_no_tag_is_built(tmp_path, monkeypatch):
    monkeypatch.chdir(rover.trained(tmp_path))
    with (tmp_path / "params/deploy.yaml").open("a") as file:
        file.write("a: !!python/object/apply:os.mkdir [made]\nb: !!python/name:absent.module\n")
        file.write("c: !own {x: !!python/module:this }\n")
    adopted(tmp_path)
    assert not (tmp_path / "made").exists()


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "  last_action:\n    scale: [1, 1, 1, 1, 1, 1, 1, 1]\n",
            "",
            r"\[22\], .* \[14\]: command 3, projected_gravity 3, joint_vel 8\.",
        ),
        ("step_dt: 0.02", "step_dt: 0,02", "step_dt is '0,02', but must be a finite number"),
        ("step_dt: 0.02", "step_dt: 0.02\nstep_dt: 0.04", "the key 'step_dt' is given twice, in line 5"),
        ("step_dt: 0.02\n", "", "step_dt is missing"),
        ("  JointVelocityAction", "\tJointVelocityAction", "Indent with spaces"),
        ("JointVelocityAction", "WheelAction", "the action is a WheelAction, but rlserve knows only"),
        ("[2, 3, 0, 1,", "[2, 2, 0, 1,", "must name each motor once"),
        ("offset: [0.4, 0.4, -0.4, -0.4]", "offset: [0.4]", "offset has 1 values, but there are 4 joints"),
        ("joint_ids: [0, 1, 2, 3]", "joint_ids: [0, 1, 2, 8]", "must list joints from 0 to 7"),
        ("step_dt", ALIASES + "step_dt", "values, but the limit is"),
        ("step_dt", "a: &a [*a]\nstep_dt", "levels of nesting"),
        ("offset: [0.4, 0.4, -0.4, -0.4]", "", "offset"),
        ("joint_ids_map:", "joint_ids:", "joint_ids_map"),
        ("offset: [0.4,", "offset: [3,", "default pose has leg_bl at 3"),
    ],
)
def test_a_wrong_config_is_named_and_nothing_is_written(tmp_path, old, new, message):
    path = rover.trained(tmp_path) / "params/deploy.yaml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(rlserve.InputError, match=message):
        adopted(tmp_path)
    assert not (tmp_path / "out.onnx").exists()


def test_a_folder_that_leaves_a_choice_is_not_guessed_at(cli, tmp_path):
    def error(*more):
        return cli("adopt", tmp_path, "-o", tmp_path / "out.policy", *more).err

    assert "no ONNX or TorchScript file in it" in error()
    run_folder(tmp_path, "a.yaml", GYM, 15, 2)
    (tmp_path / "b.yml").write_text("seed: 1")
    assert "has a.yaml, b.yml. Choose one with --config" in error()
    assert "b.yml is in no format that rlserve knows" in error("--config", tmp_path / "b.yml")
    assert error("--config", tmp_path / "a.yaml") == ""


URDF = """<robot name="two">
  <link name="base"><visual><geometry><mesh filename="package://two/absent.dae"/></geometry></visual></link>
  <link name="a"/><link name="b"/>
  <joint name="leg_fl" type="prismatic"><parent link="base"/><child link="a"/><limit lower="-0.5" upper="0"/></joint>
  <joint name="leg_br" type="continuous"><parent link="base"/><child link="b"/></joint>
</robot>"""


def test_a_urdf_gives_names_and_ranges_without_its_meshes(tmp_path):
    run_folder(tmp_path, "io.yaml", DESCRIPTORS, 9, 2)
    (robot := tmp_path / "two.urdf").write_text(URDF)
    (action,) = adopted(tmp_path, robot=robot)[0].manifest["actions"]
    assert [action[key] for key in ("labels", "units", "low", "high")] == [
        ["leg_fl", "leg_br"],
        ["m", "rad"],
        [-0.6, None],
        [0.1, None],
    ]

    for text, message in ((URDF.replace("leg_br", "leg_rb"), "'leg_br', which .* lacks"), (URDF[:-9], "cannot read")):
        robot.write_text(text)
        with pytest.raises(rlserve.InputError, match=message):
            adopted(tmp_path, robot=robot)
