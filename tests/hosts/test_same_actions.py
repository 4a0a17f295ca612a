import hashlib
import json

import numpy as np
import pytest

import rlserve
from tests.hosts import build
from tests.support import vectors as judge
from tests.support.policies import every_kind, stored

FOUR = ["masked_lstm", "recurrent", "beta_lstm", "ml-agents"]


@pytest.mark.parametrize("name", FOUR)
def test_python_over_1000_steps(policy_at, vectors_of, name, record_property):
    policy, vectors = rlserve.load(policy_at(name)), vectors_of(name, 1000)
    results = judge.play(policy, judge.group_for(policy, vectors), vectors["steps"])
    record_property("share of the tolerance", judge.worst_gap(vectors, results))


@pytest.mark.parametrize("host", ["node", "chromium", "c++"], indirect=True)
def test_another_host_over_1000_steps(host, policy_at, vectors_of, record_property):
    jobs = [(policy_at(name), vectors_of(name, 1000)) for name in FOUR]
    for name, (_, vectors), results in zip(FOUR, jobs, host(*jobs), strict=True):
        record_property(name, judge.worst_gap(vectors, results))


@pytest.mark.parametrize("host", ["node", "c++"], indirect=True)
def test_every_kind_of_policy_in_every_way_of_sampling(host, vectors_of):
    cases = [
        (name, case) for name in every_kind() for case in ("deterministic", "exploring") if name != "deterministic"
    ]
    jobs = [(stored(name), vectors_of(name, 8, case)) for name, case in [*cases, ("deterministic", "default")]]
    for (_, vectors), results in zip(jobs, host(*jobs), strict=True):
        judge.worst_gap(vectors, results)


@pytest.mark.parametrize("host", ["node", "c++"], indirect=True)
def test_extras(host, vectors_of):
    (results,) = host((stored("branches"), (vectors := vectors_of("branches", 8)) | {"extras": ["params__action"]}))
    assert [each["extras"]["params__action"] for each in results] == [s["obs"]["obs"] for s in vectors["steps"]]


@pytest.mark.parametrize("name", ["masked_lstm", "recurrent"])
def test_a_groups_episode_goes_from_python_to_node_and_back(node, vectors_of, name):
    policy, vectors = rlserve.load(stored(name)), vectors_of(name, 90, "exploring")
    steps, group = vectors["steps"], judge.group_for(policy, vectors)
    results = judge.play(policy, group, steps[:30])
    (middle,) = node({"policy": stored(name), "vectors": {"steps": steps[30:60]}, "snapshot": list(group.snapshot())})
    results += middle["results"] + judge.play(policy, policy.restore(bytes(middle["snapshot"])), steps[60:])
    judge.worst_gap(vectors, results)


def test_an_agents_episode_is_finished_in_node_with_pythons_actions(node, vectors_of):
    policy, steps = rlserve.load(stored("masked_lstm")), vectors_of("masked_lstm", 90)["steps"]
    agent = policy.agent(7, id="player-é", epsilon=0.2, extras=["probs__action"])

    def act(agent, step):
        return agent.act(step["obs"]["obs"][0], step["mask"]["action"][0]).action

    for step in steps[:40]:
        act(agent, step)
    rest = [step | {"reset": [False]} for step in steps[40:]]
    (played,) = node({"policy": stored("masked_lstm"), "vectors": {"steps": rest}, "snapshot": list(agent.snapshot())})
    assert [each["action"]["action"][0][0] for each in played["results"]] == [act(agent, step) for step in rest]
    returned = policy.restore(bytes(played["snapshot"]))
    assert (returned.id, returned.seed, returned.t) == ("player-é", 7, 90)
    probs = (each.act([0, 0, 0], [1, 1, 1, 0]).extras["probs__action"] for each in (returned, agent))
    np.testing.assert_allclose(*probs, atol=1e-6)


def test_a_cpp_step_allocates_nothing_of_its_own(driver, vectors_of):
    for name in ("recurrent", "beta_lstm"):
        cost = build.in_cpp(driver, "cost", stored(name), vectors_of(name, 8))
        assert cost["rlserve"]["allocations"]["own"] == 0 < cost["rlserve"]["allocations"]["onnxruntime"]


def test_the_cpp_sha256_is_hashlibs(driver):
    texts = ["é" * (length // 2) + "a" * (length % 2) for length in range(200)]
    digests = json.loads(build.run(driver, "sha256", *texts))
    assert digests == [hashlib.sha256(text.encode()).hexdigest() for text in texts]
