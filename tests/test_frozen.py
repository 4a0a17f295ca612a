"""What users stored with a release opens in every later one. The samples are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlserve

pytestmark = [
    pytest.mark.parametrize("release", sorted(Path(__file__).with_name("frozen").iterdir()), ids=lambda p: p.name),
    pytest.mark.filterwarnings("ignore::rlserve.VersionWarning"),
]


def expected(release, key):
    return json.loads((release / "expected.json").read_text())[key]


@pytest.mark.parametrize("file", ["policy.onnx", "saved"])
@pytest.mark.parametrize(("kind", "obs"), [("agent", [0.1] * 4), ("group", [[0.1] * 4] * 2)])
def test_a_policy_meets_its_contract_and_its_snapshots_go_on(release, file, kind, obs):
    policy = rlserve.load(release / file, expect=release / "contract.json")
    actor = policy.restore((release / f"{kind}.snapshot").read_bytes())
    decisions = [actor.act(obs) for _ in range(6)]
    np.testing.assert_array_equal([each.action for each in decisions], expected(release, kind)["actions"])
    np.testing.assert_allclose([each.log_prob for each in decisions], expected(release, kind)["log_probs"], atol=1e-5)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "bandit"])
def test_a_checkpoint_exports_and_resumes_with_its_config(release, algorithm, tmp_path):
    run = shutil.copytree(release / "models" / algorithm, tmp_path / "models" / algorithm)
    policy = rlserve.load(
        rlserve.export(run, tmp_path / "p.onnx", release / "spec.toml" if algorithm == "ppo" else None)
    )
    obs = np.full(policy.manifest["observations"][0]["shape"], 0.1)
    scores = policy.agent(extras="params__action").act(obs).extras["params__action"]
    np.testing.assert_allclose(scores, expected(release, algorithm), atol=1e-5)

    rlserve.train(algorithm, dir=tmp_path, resume=True, config=release / "config.toml", steps=96)
    assert (run / "ckpt-96.index").exists()
