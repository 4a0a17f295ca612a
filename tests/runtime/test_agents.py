import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlserve
from rlserve_runtime.engines.host.stepper import padded
from tests.support.cli import python
from tests.support.inputs import assert_same, batch, pick, single
from tests.support.plain_host import PlainHost

SAMPLING_KEYS = [{}, {"temperature": 0.0}, {"temperature": 0.0, "epsilon": 0.3}, {"temperature": 2.5}, {"epsilon": 0.2}]


@pytest.mark.parametrize("format", ["onnx", "savedmodel"])
def test_a_host_that_follows_only_the_format_gives_the_runtimes_actions(exported, loaded, format):
    rng = np.random.default_rng(0)
    host = PlainHost(exported("recurrent"), seed=7, id="player-1")
    agent = loaded("recurrent", format).agent(7, id="player-1", extras=["value", "probs__move"])
    for t in range(200):
        if t % 37 == 0:
            host.reset(), agent.reset()
        (obs, mask), sampling = single(rng), SAMPLING_KEYS[t % len(SAMPLING_KEYS)]
        expected, decision = host.act(obs, {"move": mask}, **sampling), agent.act(obs, mask, **sampling)

        assert decision.action["move"] == expected["action__move"][0]
        np.testing.assert_allclose(decision.action["aim"], expected["action__aim"][0], atol=1e-5)
        np.testing.assert_allclose(decision.log_prob, expected["log_prob"][0], atol=1e-5)
        for name, value in decision.extras.items():
            np.testing.assert_allclose(value, expected[name][0], atol=1e-5)


@given(st.integers(0, 2**32), st.lists(st.sampled_from(["all", "some", "add", "remove", "reset", "bad"]), max_size=25))
def test_an_agent_acts_the_same_alone_in_a_group_and_in_a_shuffled_subset(loaded, seed, moves):
    policy, rng = loaded("recurrent"), np.random.default_rng(seed)
    group = policy.group([0, "b", 2], seed)
    alone = {id: policy.agent(seed, id=id) for id in group.ids}
    for number, move in enumerate([*moves, "all"]):
        some = [group.ids[i] for i in rng.permutation(len(group))[: rng.integers(len(group) + 1)]]
        if move == "add":
            new = [f"{number}-{i}" for i in range(rng.integers(40))]
            group.add(new)
            alone |= {id: policy.agent(seed, id=id) for id in new}
        elif move == "remove":
            group.remove(some)
            alone = {id: agent for id, agent in alone.items() if id not in some}
        elif move == "reset":
            group.reset(some)
            for id in some:
                alone[id].reset()
        elif move == "bad" and len(group):
            obs, mask = batch(rng, len(group))
            obs["joints"][-1] = np.nan
            with pytest.raises(rlserve.InputError):
                group.act(obs, mask, reset=True, ids=group.ids if number % 2 else None)
        else:
            ids = some if move == "some" else group.ids
            (obs, mask), resets, heat = batch(rng, len(ids)), rng.random(len(ids)) < 0.2, rng.integers(3, size=len(ids))
            decision = group.act(obs, mask, ids=some if move == "some" else None, reset=resets, temperature=heat)
            assert decision.id == tuple(ids)
            for row, id in enumerate(ids):
                if resets[row]:
                    alone[id].reset()
                assert_same(alone[id].act(pick(obs, row), mask[row], temperature=heat[row]), decision, row)
        assert group.ids == tuple(alone)


def test_state_matters_and_a_reset_clears_it_but_does_not_rewind_the_noise(loaded):
    obs, mask = single(np.random.default_rng(0))
    agent = loaded("recurrent").agent(1, extras="params__aim")
    first, second = agent.act(obs, mask), agent.act(obs, mask)
    agent.reset()
    third = agent.act(obs, mask)

    assert not np.allclose(first.extras["params__aim"], second.extras["params__aim"])
    np.testing.assert_array_equal(first.extras["params__aim"], third.extras["params__aim"])
    assert (third.t, agent.t) == (2, 3)
    assert_same(third, loaded("recurrent").agent(1, t=2).act(obs, mask))


def test_results_belong_to_the_caller(loaded):
    rng = np.random.default_rng(0)
    group, twin = (loaded("recurrent").group(3, 0, extras=["value"]) for _ in range(2))
    for _ in range(30):
        obs, mask = batch(rng, 3)
        decision, kept = group.act(obs, mask), twin.act(obs, mask)
        assert_same(decision, kept)
        for array in (*decision.action.values(), decision.log_prob, decision.t, decision.extras["value"]):
            array[...] = 99
    before = kept.action["aim"].copy()
    twin.act(*batch(rng, 3))
    np.testing.assert_array_equal(kept.action["aim"], before)


def test_actions_have_the_environments_dtype_shape_and_start(loaded):
    logits = np.zeros(12)
    logits[[1, 2, 7, 11]] = 1
    action = loaded("branches").agent(deterministic=True).act(logits).action
    assert (action.tolist(), action.dtype) == ([1, -1, 7, 3], np.int16)
    assert type(loaded("ten_classes").agent().act(np.zeros(10)).action) is np.int64


def test_a_float64_action_is_within_bounds_that_float32_cannot_hold(loaded):
    action = loaded("deterministic").agent().act([5, -5]).action
    assert action.dtype == np.float64
    assert 0.1 - 1e-8 < action[0] <= 0.1
    assert -0.1 <= action[1] < -0.1 + 1e-8


def test_a_seed_replays_in_another_process_and_another_seed_differs(exported, loaded):
    code = """
import rlserve, sys
agent = rlserve.load(sys.argv[1]).agent(7)
print([int(agent.act([0] * 10).action) for _ in range(30)])
"""

    def actions(seed):
        agent = loaded("ten_classes").agent(seed)
        return [int(agent.act([0] * 10).action) for _ in range(30)]

    assert python(code, exported("ten_classes")).strip() == str(actions(7))
    assert actions(8) != actions(7)


def test_a_seed_that_was_picked_is_shown_and_replays(loaded):
    policy, obs = loaded("ten_classes"), np.zeros((40, 10))
    group = policy.group(40)
    assert group.seed != policy.group(40).seed
    np.testing.assert_array_equal(group.act(obs).action, policy.group(40, group.seed).act(obs).action)


def test_decide_equals_a_new_agent_from_many_threads(loaded):
    policy, observations = loaded("gaussian"), np.random.default_rng(0).uniform(0.1, 1, (600, 4))

    def options(i):
        return {"id": f"request-{i}", "seed": 7, "temperature": i % 3}

    with ThreadPoolExecutor(4) as pool:
        decisions = list(pool.map(lambda i: policy.decide(observations[i], **options(i)), range(600)))
    for i, decision in enumerate(decisions):
        np.testing.assert_array_equal(decision.action, policy.agent(**options(i)).act(observations[i]).action)


def test_decide_refuses_a_recurrent_policy(loaded):
    with pytest.raises(rlserve.InputError, match=r"recurrent.*policy\.agent"):
        loaded("recurrent").decide({}, id=1)


def test_empty_groups_and_calls_are_legal(loaded):
    policy = loaded("gaussian")
    for decision in (policy.group(0).act([]), policy.group(3).act(np.zeros((0, 4)), ids=[], reset=[])):
        assert (decision.action.shape, decision.log_prob.shape, decision.id) == ((0, 2), (0,), ())


def test_only_a_few_batch_sizes_ever_run_and_none_wastes_much():
    sizes = range(1, 65_537)
    assert len({padded(rows) for rows in sizes}) < 400
    assert all(rows <= padded(rows) <= rows * 33 / 32 for rows in sizes)


def test_the_manifest_that_a_policy_shows_is_a_copy(loaded):
    loaded("ten_classes").manifest["actions"].clear()
    assert loaded("ten_classes").manifest["actions"][0]["sizes"] == [10]


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_acting_imports_nothing_heavy_and_starts_no_thread(exported):
    code = """
import os, sys, numpy
threads = len(os.listdir("/proc/self/task"))
import rlserve
rlserve.load(sys.argv[1]).agent().act([1] * 4)
heavy = {"tensorflow", "onnx", "gymnasium", "typer", "filelock"} & set(sys.modules)
print(sorted(heavy), len(os.listdir("/proc/self/task")) - threads)
"""
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert python(code, exported("gaussian"), env=environment).strip() == "[] 0"


def test_threads_that_share_a_group_each_get_their_own_agents_decisions(exported, loaded):
    policy, rng, ids = loaded("recurrent"), np.random.default_rng(0), [range(40), range(40, 80)]
    steps = [[batch(rng, 40) for _ in range(100)] for _ in ids]

    def play(group, half):
        return [group.act(obs, mask, ids=ids[half]).log_prob for obs, mask in steps[half]]

    shared = policy.group(80, 7)
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(play, [shared] * 2, range(2)))
    np.testing.assert_array_equal(together, [play(policy.group(80, 7), half) for half in range(2)])


def test_a_call_that_overlaps_another_on_one_agent_is_refused_and_changes_nothing(exported, loaded):
    agent, entered, may_go_on = loaded("ten_classes").agent(7), threading.Event(), threading.Event()

    class Slow:
        def __array__(self, *_, **__):
            entered.set()
            may_go_on.wait(30)
            return np.ones(10)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(agent.act, Slow())
        assert entered.wait(30)
        for call in (lambda: agent.act(np.zeros(10, np.float32)), agent.reset, agent.snapshot):
            with pytest.raises(rlserve.InputError, match="Another thread is using this agent"):
                call()
        may_go_on.set()
    assert first.result().log_prob == loaded("ten_classes").agent(7).act(np.ones(10)).log_prob
    assert agent.act(np.zeros(10)).t == 1
