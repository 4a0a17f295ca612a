"""What users stored with a release opens in every later one. The samples are never regenerated."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from starlette.testclient import TestClient

import rlserve
from rlserve.serving.app import make_app
from rlserve.serving.reload import Watcher
from rlserve.serving.settings import Settings
from rlserve.training.config import build_config, config_class, read_settings
from tests.support import vectors as judge

FROZEN = Path(__file__).with_name("frozen")

pytestmark = pytest.mark.filterwarnings("ignore::rlserve.VersionWarning")


def samples(name, pattern):
    """Runs a test for each sample that matches, of any release that has one."""
    return pytest.mark.parametrize(name, sorted(FROZEN.glob(pattern)), ids=lambda path: str(path.relative_to(FROZEN)))


@pytest.fixture(params=sorted(FROZEN.iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("file", ["policy.onnx", "saved"])
@pytest.mark.parametrize(("kind", "obs"), [("agent", [0.1] * 4), ("group", [[0.1] * 4] * 2)])
def test_a_policy_meets_its_contract_and_its_snapshots_go_on(release, file, kind, obs):
    policy = rlserve.load(release / file, expect=release / "contract.json")
    actor = policy.restore((release / f"{kind}.snapshot").read_bytes())
    decisions, expected = [actor.act(obs) for _ in range(6)], read(release / "expected.json")[kind]
    np.testing.assert_array_equal([each.action for each in decisions], expected["actions"])
    np.testing.assert_allclose([each.log_prob for each in decisions], expected["log_probs"], atol=1e-5)


def test_a_toml_contract_is_met_with_its_waiver(release):
    report = rlserve.check(release / "policy.onnx", release / "contract.toml", strict=True)
    assert (report.ok, [each.rule for each in report.findings if each.waived]) == (True, ["DEFAULT_CHANGED"])


def test_a_servers_snapshot_goes_on_in_a_server_and_in_an_agent(release):
    request, expected = (read(release / "served.json")[key] for key in ("request", "reply"))
    settings = Settings(name="policy")
    reply = TestClient(make_app(Watcher(release / "policy.onnx", settings), settings)).post("/act", json=request).json()
    decision = rlserve.load(release / "policy.onnx").restore(base64.b64decode(request["snapshot"])).act(request["obs"])
    for key in expected.keys() - {"snapshot", "reset"}:
        assert [reply[key], getattr(decision, key)] == pytest.approx([expected[key]] * 2, abs=1e-5)


@samples("sample", "*/models/*")
def test_a_checkpoint_exports_and_resumes_with_its_config(sample, tmp_path):
    release, algorithm = sample.parents[1], sample.name
    run = shutil.copytree(sample, tmp_path / "models" / algorithm)
    policy = rlserve.load(
        rlserve.export(run, tmp_path / "p.onnx", release / "spec.toml" if algorithm == "ppo" else None)
    )
    obs = np.full(policy.manifest["observations"][0]["shape"], 0.1)
    scores = policy.agent(extras="params__action").act(obs).extras["params__action"]
    np.testing.assert_allclose(scores, read(release / "expected.json")[algorithm], atol=1e-5)

    rlserve.train(algorithm, dir=tmp_path, resume=True, config=release / "config.toml", steps=96)
    assert (run / "ckpt-96.index").exists()
    for replay in sample.glob("*.replay.npz"):
        with np.load(replay) as before, np.load(run / "ckpt-96.replay.npz") as after:
            np.testing.assert_array_equal(after["obs__obs"][:32], before["obs__obs"])


def test_a_beta_run_exports_what_it_did_and_resumes(release, tmp_path):
    run = shutil.copytree(release / "beta", tmp_path / "models/ppo")
    agent = rlserve.load(rlserve.export(run, tmp_path / "p.onnx")).agent(extras="params__action")
    np.testing.assert_allclose(agent.act([0.1] * 3).extras["params__action"], read(run / "expected.json"), atol=1e-5)
    assert (rlserve.train("ppo", dir=tmp_path, resume=True, steps=96) / "ckpt-96.index").exists()


@samples("run", "*/wrapped")
def test_a_run_under_wrappers_unwraps_as_it_did(run, tmp_path):
    for path in (run / "unwrapped.onnx", rlserve.export(run, tmp_path / "p.onnx", unwrap=True)):
        agent = rlserve.load(path).agent(seed=7)
        actions = [agent.act([x, 0, -x]).action for x in (0.1, 0.5, -0.3)]
        np.testing.assert_allclose(actions, read(run / "expected.json"), atol=1e-4)


@samples("folder", "*/robot")
def test_a_robots_policy_meets_its_contract_and_acts_as_it_did(folder):
    agent = rlserve.load(folder / "policy.onnx", expect=folder / "contract.json").agent(seed=7)
    expected = read(folder / "expected.json")
    actions = [np.hstack([*agent.act(obs).action.values()]) for obs in expected["observations"]]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


@samples("contract", "*/logs/contract.toml")
def test_a_contract_gives_a_first_policy_like_the_one_it_gave(contract, tmp_path):
    assert rlserve.check(rlserve.init(contract, tmp_path / "p.onnx"), contract.with_name("bandit.onnx"), strict=True).ok


@samples("folder", "*/trained_on_log")
def test_a_policy_recognises_its_training_log(folder, cli):
    flags = ["--logs", folder / "log.jsonl", "--rewards", folder / "rewards.jsonl"]
    assert "It was trained on decisions of this log" in cli("eval", folder / "policy.onnx", *flags).out


@samples("run", "*/models/*")
def test_a_runs_own_config_is_a_config(run):
    config = build_config(config_class(run.name), read_settings(run / "config.json"))
    assert (config.steps, config.hidden) == (64, (4,))


def test_a_users_own_checkpoint_restores_with_its_version(release):
    weights = tf.Variable([0.0, 0.0])
    checkpoint = rlserve.Checkpoint(trainer="mine", version="3.0.0", weights=weights)
    checkpoint.restore(tf.train.latest_checkpoint(release / "own_checkpoint"))
    assert (weights.numpy().tolist(), checkpoint.trained_by) == ([1.5, -2.0], ("mine", "2.1.0"))


def test_an_adopted_policy_acts_as_it_did_and_its_spec_adopts_it_again(release, tmp_path):
    folder = release / "adopted"
    expected = read(folder / "expected.json")
    for path in (folder / "policy.onnx", rlserve.adopt(folder / "original.onnx", tmp_path / "p", folder / "spec.toml")):
        agent = rlserve.load(path).agent(seed=7)
        actions = [agent.act(obs).action for obs in expected["observations"]]
        for name in ("gear", "wheel"):
            np.testing.assert_allclose([each[name] for each in actions], expected[name], atol=1e-5)


@pytest.mark.parametrize(("policy", "log", "count"), [("logs/bandit.onnx", "bandit", 24), ("policy.onnx", "memory", 4)])
def test_a_log_replays(release, cli, policy, log, count):
    result = cli("replay", release / policy, release / f"logs/{log}.jsonl")
    assert result.out == f"{count} decisions replayed, 0 differ.\n"


@pytest.mark.parametrize("rewards", ["rewards.csv", "rewards.jsonl"])
def test_a_log_and_its_rewards_give_their_estimate(release, cli, rewards):
    folder = release / "logs"
    flags = ["--logs", folder / "bandit.jsonl", "--rewards", folder / rewards, "--epsilon", 0.5, "--json"]
    mean = np.loadtxt(folder / "rewards.csv", delimiter=",", skiprows=1, usecols=1).mean()
    assert json.loads(cli("eval", folder / "bandit.onnx", *flags).out)["ips"]["value"] == pytest.approx(mean, 1e-5)


def test_a_run_that_learnt_from_a_log_takes_another(release, cli, tmp_path):
    folder = release / "logs"
    shutil.copytree(folder / "run", tmp_path / "models/bandit")
    flags = ["--logs", folder / "bandit.jsonl", "--rewards", folder / "rewards.csv", "--dir", tmp_path]
    assert cli("train", "bandit", "--resume", *flags).out.endswith("is at step 48.\n")


def test_a_recording_plays(release):
    drift = {"observations": str(release / "recording.npz")}
    assert rlserve.check(release / "policy.onnx", release / "saved", drift=drift).drift["agreement"] == 1


def test_vectors_pass(release):
    policy, vectors = rlserve.load(release / "policy.onnx"), read(release / "vectors/1.json")
    judge.worst_gap(vectors, judge.play(policy, judge.group_for(policy, vectors), vectors["steps"]))
