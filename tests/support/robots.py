"""The published robot policies beside the checkout, each adopted once, and a plain port of each one's own logic.

The ports use nothing of rlserve. Each is a function from a dict of raw readings to targets, in the robot's joint order.
"""

import functools
import re
import shutil
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import onnx
import yaml
from scipy.spatial.transform import Rotation

import rlserve
from tests.hosts.build import blocks
from tests.support.originals import plain_session, shared

_FOLDER = tempfile.TemporaryDirectory()

MODELS = {"lab": "g1_29dof", "gym": "g1_12dof", "go1": "go1"}
DISTANCES = {"lab": 4.76, "gym": 4.60, "go1": 4.96}
"""Metres in 10 s at 0.5 m/s, under each policy's own deploy script."""


def published(name):
    return shared(f"../robots/{name}")


def model_of(name):
    return published(f"models/{MODELS[name]}.xml")


@functools.cache
def adopted(name):
    out, robot = Path(_FOLDER.name, f"{name}.onnx"), model_of(name) if name in MODELS else None
    if name == "go1":
        spec = tomllib.loads(blocks("adopt/robots.md", "toml")[0])
        return rlserve.adopt(shared("playground/go1_joystick.onnx"), out, spec, robot=robot)
    folder = {
        "lab": lambda: published("unitree_rl_lab_g1"),
        "limx": lambda: published("limx_tron1"),
        "gym": _gym_folder,
    }
    return rlserve.adopt(folder[name](), out, robot=robot, trust=name == "gym")


@functools.cache
def _gym_folder():
    """motion.pt is code, so only its weights are kept. This writes it again."""
    import torch

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.memory = torch.nn.LSTM(47, 64)
            self.actor = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ELU(), torch.nn.Linear(32, 12))
            self.register_buffer("hidden_state", torch.zeros(1, 1, 64))
            self.register_buffer("cell_state", torch.zeros(1, 1, 64))

        def forward(self, x):
            out, (h, c) = self.memory(x.unsqueeze(0), (self.hidden_state, self.cell_state))
            self.hidden_state[:] = h
            self.cell_state[:] = c
            return self.actor(out.squeeze(0))

    (folder := Path(_FOLDER.name, "gym")).mkdir()
    module, weights = Exported(), np.load(published("unitree_rl_gym_g1/weights.npz"))
    module.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    torch.jit.script(module).save(folder / "motion.pt")
    shutil.copy(published("unitree_rl_gym_g1/g1.yaml"), folder)
    return folder


def config_of(name):
    return yaml.safe_load(re.sub(r"!!python\S* \[.*?\]", "null", published(name).read_text()))


def _network(path):
    model = onnx.load(path)
    run, (given,) = plain_session(model), model.graph.input
    shape = [size.dim_value or 1 for size in given.type.tensor_type.shape.dim]
    return lambda x: next(iter(run({given.name: np.float32(x).reshape(shape)}).values())).ravel()


def _gravity(readings):
    return Rotation.from_quat(np.roll(readings["base_quat"], -1)).inv().apply([0, 0, -1])


def _clock(seconds, period):
    return [np.sin(2 * np.pi * seconds / period), np.cos(2 * np.pi * seconds / period)]


def lab_port():
    config, network = (
        config_of("unitree_rl_lab_g1/params/deploy.yaml"),
        _network(published("unitree_rl_lab_g1/exported/policy.onnx")),
    )
    motors, action, frames, last = config["joint_ids_map"], config["actions"]["JointPositionAction"], {}, np.zeros(29)

    def act(readings):
        terms = {
            "base_ang_vel": readings["base_ang_vel"],
            "projected_gravity": _gravity(readings),
            "velocity_commands": readings["command"],
            "joint_pos_rel": readings["joint_pos"][motors] - config["default_joint_pos"],
            "joint_vel_rel": readings["joint_vel"][motors],
            "last_action": last,
        }
        for name, term in config["observations"].items():
            frame = terms[name] * term["scale"]
            frames[name] = [*frames.get(name, [frame] * term["history_length"])[1:], frame]
        last[:] = network(np.hstack([np.ravel(each) for each in frames.values()]))
        targets = np.empty(29)
        targets[motors] = last * action["scale"] + action["offset"]
        return targets

    return act


def gym_port():
    import torch

    config, module = config_of("unitree_rl_gym_g1/g1.yaml"), torch.jit.load(_gym_folder() / "motion.pt")
    last, steps = np.zeros(12), iter(range(1, 10**6))

    def act(readings):
        obs = [
            readings["base_ang_vel"] * config["ang_vel_scale"],
            _gravity(readings),
            readings["command"] * config["cmd_scale"],
            (readings["joint_pos"] - config["default_angles"]) * config["dof_pos_scale"],
            readings["joint_vel"] * config["dof_vel_scale"],
            last,
            _clock(0.02 * next(steps), 0.8),
        ]
        with torch.no_grad():
            last[:] = module(torch.tensor(np.hstack(obs), dtype=torch.float32)[None])[0].numpy()
        return last * config["action_scale"] + config["default_angles"]

    return act


def go1_port():
    import mujoco

    home = mujoco.MjModel.from_xml_path(str(model_of("go1"))).key("home").qpos[7:].copy()
    network, last = _network(shared("playground/go1_joystick.onnx")), np.zeros(12)

    def act(readings):
        body = [readings["base_lin_vel"], readings["base_ang_vel"], _gravity(readings)]
        last[:] = network(
            np.hstack([*body, readings["joint_pos"] - home, readings["joint_vel"], last, readings["command"]])
        )
        return home + 0.5 * last

    return act


def limx_port():
    encoder, network = (_network(published(f"limx_tron1/{name}.onnx")) for name in ("encoder", "policy"))
    frames, last, steps = [], np.zeros(6), iter(range(1, 10**6))

    def act(readings):
        body = [
            0.25 * readings["base_ang_vel"],
            _gravity(readings),
            readings["joint_pos"],
            0.05 * readings["joint_vel"],
        ]
        frame = np.hstack([*body, last, _clock(0.02 * next(steps), 0.5), [2, 0.5, 0.5, 0.1]])
        frames[:] = [*(frames or [frame] * 10)[1:], frame]
        last[:] = network(np.hstack([encoder(np.hstack(frames)), frame, readings["command"]]))
        return 0.25 * last

    return act


PORTS = {"lab": lab_port, "gym": gym_port, "go1": go1_port, "limx": limx_port}
