"""Compiled policies act as onnxruntime does, and share snapshots with Python."""

import numpy as np
import pytest

import rlserve
from rlserve_runtime.format.policy_file import read_policy_file
from tests.hosts.compiled.in_c import InC
from tests.support import vectors as judge
from tests.support.corpus import CORPUS
from tests.support.policies import stored


@pytest.mark.parametrize("name", CORPUS)
def test_every_policy_passes_the_vectors_as_c_and_as_webassembly(name, policy_at, vectors_of, in_c, as_wasm, node):
    samples = read_policy_file(policy_at(name)).manifest.sampling
    cases = [vectors_of(name, 20, case) for case in ["default", *["deterministic", "exploring"] * bool(samples)]]
    policy, played = in_c(name), node(*({"policy": as_wasm(name), "vectors": each} for each in cases))
    assert policy.self_test() == 0
    for vectors, in_wasm in zip(cases, played, strict=True):
        results = policy.play(policy.agents_for(vectors), vectors["steps"])
        judge.worst_gap(vectors, results)
        judge.worst_gap(vectors, in_wasm["results"])
        assert [each["log_prob"].tolist() for each in results] == [each["log_prob"] for each in in_wasm["results"]]


@pytest.mark.parametrize("flags", [["-O2", "-march=native"], ["-O2", "-DRLSERVE_NO_VECTORS"]])
def test_fused_multiply_adds_pass_the_vectors(vectors_of, tmp_path, flags):
    policy, vectors = InC(stored("beta_lstm"), tmp_path, ["gcc", *flags], fma=True), vectors_of("beta_lstm", 20)
    judge.worst_gap(vectors, policy.play(policy.agents_for(vectors), vectors["steps"]))


@pytest.mark.parametrize("weights", ["float16", "int8"])
@pytest.mark.parametrize("name", ["48-256-LSTM128-12", "stacked_frames"])
def test_smaller_weights_act_as_on_the_native_engine(name, weights, vectors_of, node, tmp_path):
    vectors, native = vectors_of(name, 20, "exploring"), rlserve.load(stored(name), weights=weights)
    expected = judge.play(native, judge.group_for(native, vectors), vectors["steps"])
    vectors["steps"] = [step | each for step, each in zip(vectors["steps"], expected, strict=True)]
    (module,) = rlserve.compile(stored(name), tmp_path, target="wasm", weights=weights).files
    assert module.stat().st_size < {"float16": 0.65, "int8": 0.4}[weights] * stored(name).stat().st_size
    (played,) = node({"policy": module, "vectors": vectors})
    judge.worst_gap(vectors, played["results"])
    for flag in ("-march=native", "-DRLSERVE_NO_VECTORS", "-O2"):
        policy = InC(stored(name), tmp_path / flag, ["gcc", "-O1", flag], weights=weights)
        results = policy.play(policy.agents_for(vectors), vectors["steps"])
        assert [each["log_prob"].tolist() for each in results] == [each["log_prob"] for each in played["results"]]
        assert policy.self_test() == 0


def test_extras(vectors_of, node, tmp_path):
    path, vectors = stored("branches"), vectors_of("branches", 8) | {"extras": ["params__action"]}
    expected = [step["obs"]["obs"] for step in vectors["steps"]]
    policy = InC(path, tmp_path, extras={"params__action": len(expected[0][0])})
    results = policy.play(policy.agents_for(vectors), vectors["steps"])
    assert [each["all"]["params__action"].tolist() for each in results] == expected
    (module,) = rlserve.compile(path, tmp_path, target="wasm", extras=vectors["extras"]).files
    (played,) = node({"policy": module, "vectors": vectors})
    assert [each["extras"]["params__action"] for each in played["results"]] == expected


@pytest.mark.parametrize("name", ["masked_lstm", "recurrent"])
def test_an_episode_goes_from_python_to_c_to_javascript_and_back(name, vectors_of, in_c, as_wasm, node):
    policy, compiled, vectors = rlserve.load(stored(name)), in_c(name), vectors_of(name, 100, "exploring")
    steps, group = vectors["steps"], judge.group_for(policy, vectors)
    results = judge.play(policy, group, steps[:20])

    agents = np.concatenate([compiled.restored(group.snapshot([id])) for id in group.ids])
    assert agents["state"].any(axis=1).sum() >= 2
    results += compiled.play(agents, steps[20:40])

    def joined(agents):
        group = policy.group([], vectors["seed"])
        for row in range(len(agents)):
            group.add(compiled.saved(agents[row:]))
        return group

    job = {"policy": as_wasm(name), "vectors": {"steps": steps[40:60]}}
    together, alone = node(
        *(job | {"snapshot": list(each)} for each in (joined(agents).snapshot(), compiled.saved(agents)))
    )
    results += together["results"]
    assert [each["log_prob"] for each in alone["results"]] == [each["log_prob"][:1] for each in together["results"]]

    group = policy.restore(bytes(together["snapshot"]))
    agents = np.concatenate([compiled.restored(group.snapshot([id])) for id in group.ids])
    assert compiled.restored(bytes(alone["snapshot"])).tobytes() == agents[:1].tobytes()
    results += compiled.play(agents, steps[60:80])
    judge.worst_gap(vectors, results + judge.play(policy, joined(agents), steps[80:]))
