"""Runs the examples in docs/adopt on real files, under the names that the pages give them."""

import dataclasses
import re
import shlex
import tomllib
from pathlib import Path

import pytest

import rlserve
from rlserve_runtime.format import processing, spec
from rlserve_runtime.support.schema import key_of
from tests.support.originals import shared
from tests.test_docs import ADOPTION_PAGES, blocks, text_of

FILES = {
    "3DBall.onnx": "mlagents/v3_continuous_3dball.onnx",
    "g1_29dof.xml": "../robots/models/g1_29dof.xml",
    "go1.xml": "../robots/models/go1.xml",
    "unitree_rl_lab_g1": "../robots/unitree_rl_lab_g1",
    "go1.onnx": "playground/go1_joystick.onnx",
    "lander.onnx": "godot/lander_multidiscrete.onnx",
    "legs.onnx": "isaaclab/aliengo_mlp.onnx",
    "model_1500.pt": Path(__file__).with_name("checkpoints") / "rsl_rl_mlp.pt",
    "model.onnx": "rllib/overcooked_lstm.onnx",
    "motion.kinfer": "kinfer/kbot_sine_motion.kinfer",
    "policy.onnx": "isaaclab/b2w_lstm.onnx",
    "saved_agent": "tensorforce/ppo_cartpole",
    "saved_policy": "tfagents/cartpole",
    "starship.onnx": "sb3/starship_lander.onnx",
    "walk.onnx": "mjlab/humanoid_walk.onnx",
}


@pytest.mark.slow
@pytest.mark.parametrize("page", ADOPTION_PAGES, ids=lambda page: page.name)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FILES.keys() & set(re.findall(r"[\w.]+", "".join(code for _, code in blocks(page)))):
        Path(name).symlink_to(shared(FILES[name]))
    namespace, printed = {}, ""
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "text":
            assert re.sub(r"\(.*?\): policy \w+", "(SIZE): policy ID", printed) == code
        elif language == "toml" and (named := re.match(r"# (\S+\.toml)", code)):
            Path(named[1]).write_text(code)
        elif page.name == "spec.md":
            rlserve.export(lambda inputs: {"actions": inputs["obs"][:, 30:42]}, "robot.onnx", tomllib.loads(code))
        elif language == "toml":  # An excerpt, of a spec that the tests of real files use.
            whole = tomllib.loads((Path(__file__).with_name("specs") / "kinfer/zbot_walking.toml").read_text())
            assert all(entry in whole[key] for key, entries in tomllib.loads(code).items() for entry in entries)
        for line in code.splitlines() if language == "sh" else ():
            status, printed, errors = cli(*shlex.split(line.partition(" > ")[0])[1:])
            assert status == 0, errors


def test_every_key_of_a_spec_is_documented():
    kinds = (spec.Spec, spec.ObservationSpec, spec.ActionSpec, processing.StateSpec, processing.HistorySpec)
    keys = {key_of(field.name) for kind in kinds for field in dataclasses.fields(kind)}
    for_contracts = {"recurrent", "formats", "trainer", "trainer_version", "waivers"}
    cells = re.findall(r"^\| (`.*?) \|", text_of("docs/adopt/spec.md"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(cells))) == keys - for_contracts - {"observations", "actions", "state"}
