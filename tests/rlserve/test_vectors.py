import json

import numpy as np
import pytest

import rlserve
from rlserve_runtime.format import noise
from tests.support import vectors as judge
from tests.support.policies import stored


@pytest.mark.parametrize("name", ["masked_lstm", "nested", "beta", "thompson"])
def test_the_runtime_passes_every_case_that_it_writes(cli, tmp_path, name):
    assert cli("vectors", stored(name), "-o", tmp_path, "--steps", 30, "--seed", 5).status == 0
    policy = rlserve.load(stored(name))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["default", "deterministic", "exploring"]
    for path in tmp_path.iterdir():
        vectors = json.loads(path.read_text())
        judge.worst_gap(vectors, judge.play(policy, judge.group_for(policy, vectors), vectors["steps"]))
        expected = noise.uniforms(noise.agent_keys(5, vectors["ids"]), np.array([2**32 - 49]), policy.manifest["noise"])
        assert vectors["steps"][1]["noise"] == expected.tolist()


@pytest.mark.parametrize("fault", ["seed", "t", "reset", "mask"])
def test_a_host_with_a_fault_fails(cli, tmp_path, fault):
    cli("vectors", stored("recurrent"), "-o", tmp_path)
    policy, vectors = rlserve.load(stored("recurrent")), json.loads((tmp_path / "default.json").read_text())
    wrong = {"reset": [False] * 3, "mask": {"move": np.ones((3, 5))}}
    steps = [step | ({fault: wrong[fault]} if fault in wrong else {}) for step in vectors["steps"]]
    group = judge.group_for(policy, vectors | ({fault: 1} if fault not in wrong else {}))
    with pytest.raises(AssertionError):
        judge.worst_gap(vectors, judge.play(policy, group, steps))


def test_a_policy_without_sampling_settings_has_one_case_and_the_same_seed_gives_the_same_bytes(cli, tmp_path):
    for folder in ("a", "b"):
        cli("vectors", stored("deterministic"), "-o", tmp_path / folder, "--steps", 3)
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["default.json"]
    assert (tmp_path / "a/default.json").read_bytes() == (tmp_path / "b/default.json").read_bytes()
    assert cli("vectors", stored("deterministic"), "-o", tmp_path / "c", "--seed", -1).status == 2
    assert not (tmp_path / "c").exists()


def test_only_earlier_vectors_are_written_over(cli, tmp_path):
    command = ["vectors", stored("gaussian"), "-o", tmp_path, "--steps", 1]
    assert [cli(*command).status for _ in range(2)] == [0, 0]
    (tmp_path / "exploring.json").write_text('{"mine": 1}')
    assert "rlserve did not write it" in cli(*command).err
    assert (tmp_path / "exploring.json").read_text() == '{"mine": 1}'
