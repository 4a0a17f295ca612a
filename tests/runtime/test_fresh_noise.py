"""Nothing repeats an agent's noise by accident."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlserve
from rlserve_runtime.acting import recent, roster
from tests.support.cli import python
from tests.support.inputs import batch, pick

OBS = np.array([0, 0, 1, 1], np.float32)
SOME_IDS = st.lists(st.integers(0, 5), unique=True, max_size=6)

FORKING = """
import os, sys, rlserve
policy = rlserve.load(sys.argv[1])
agent, group, seeded = policy.agent(), policy.group(1), policy.agent(7)
agent.act([0, 0, 1, 1]), group.act([[0, 0, 1, 1]])
predictor = rlserve.Predictor(policy)
child = os.fork()
decisions = agent.act([0, 0, 1, 1]), group.act([[0, 0, 1, 1]]), seeded.act([0, 0, 1, 1])
for actor, each in zip((agent, group), decisions):  # The seed that it shows still replays it.
    assert (policy.agent(actor.seed, t=1).act([0, 0, 1, 1]).action == each.action).all()
os.write(1, b"%f %f %f %f\\n" % (*(each.action.sum() for each in decisions), predictor.predict([0, 0, 1, 1])[0].sum()))
assert not child or os.wait()[1] == 0
"""


@given(st.lists(st.tuples(st.sampled_from(["add", "remove", "act", "all", "all", "restore"]), SOME_IDS), max_size=40))
def test_a_group_that_ids_leave_and_join_acts_as_their_own_agents_would(loaded, moves):
    policy, rng = loaded("recurrent"), np.random.default_rng(0)
    group, agents, present = policy.group(0, 7), [policy.agent(7, id=id) for id in range(6)], []
    for move, ids in moves:
        inside = [id for id in ids if id in present]
        if move == "add":
            group.add(new := [id for id in ids if id not in inside])
            present += new
        elif move == "remove":
            group.remove(inside)
            present = [id for id in present if id not in inside]
            for id in inside:
                agents[id].reset()
        elif move == "restore":
            group = policy.restore(group.snapshot())
        else:
            acting = present if move == "all" else inside
            obs, mask = batch(rng, len(acting))
            decision = group.act(obs, mask, ids=None if move == "all" else acting)
            for row, id in enumerate(acting):
                alone = agents[id].act(pick(obs, row), mask[row])
                assert decision.t[row] == alone.t
                np.testing.assert_allclose(decision.action["aim"][row], alone.action["aim"], atol=1e-5)
        assert list(group.ids) == present


def test_rows_stay_with_their_agents_when_the_gaps_are_closed(loaded):
    policy, rng = loaded("recurrent"), np.random.default_rng(0)
    group, kept = policy.group(10, 7), policy.group([0, 1, 2, *range(4, 10)], 7)
    group.remove([3])
    for _ in range(20):
        given = batch(rng, 9)
        np.testing.assert_allclose(group.act(*given).action["aim"], kept.act(*given).action["aim"], atol=1e-5)


def test_an_id_that_the_group_has_forgotten_does_not_repeat_its_noise_either(loaded, monkeypatch):
    monkeypatch.setattr(roster, "MOST_DEPARTED", 2)
    group, seen = loaded("gaussian").group(0, 7), []
    for id in [*range(5)] * 4:
        group.add([id])
        seen += [group.act([OBS]).action.tobytes() for _ in range(id + 1)]
        group.remove([id])
    assert len(set(seen)) == len(seen)
    group.add([0], t=0)
    assert group.act([OBS]).action.tobytes() in seen


@pytest.mark.parametrize("seed", [None, 7])
def test_a_copy_shares_the_noise_only_of_a_seed_that_was_given(loaded, seed):
    for actor, obs in ((loaded("gaussian").agent(seed), OBS), (loaded("gaussian").group(2, seed), [OBS] * 2)):
        actions = {each.act(obs).action.tobytes() for each in (copy.copy(actor), copy.deepcopy(actor), actor)}
        assert len(actions) == (3 if seed is None else 1)


def test_so_does_a_forked_child(exported):
    one, other = (line.split() for line in python(FORKING, exported("gaussian")).splitlines())
    assert [a == b for a, b in zip(one, other, strict=True)] == [False, False, True, False]


def test_a_retried_decide_is_the_same_decision_with_no_seed(loaded):
    first, retry, other = (loaded("gaussian").decide(OBS, id=id) for id in "aab")
    assert first.decision_id == retry.decision_id == "s0-t0-a"
    assert first.action.tolist() == retry.action.tolist() != other.action.tolist()


@pytest.mark.parametrize("change", [{"obs": [1] * 12}, {"mask": [0, *[1] * 11]}, {"epsilon": 0.5}, {"temperature": 0}])
def test_a_log_takes_a_retry_but_no_other_use_of_an_id(loaded, tmp_path, change):
    policy, request = loaded("branches"), {"obs": [0] * 12, "id": "user-1", "log": tmp_path / "log"}
    policy.decide(**request), policy.decide(**request)
    with pytest.raises(rlserve.InputError, match="already made decision t=0") as caught:
        policy.decide(**request | change)
    assert caught.value.ids == ("user-1",)
    policy.decide(**request | change, t=1)
    assert len((tmp_path / "log").read_text().splitlines()) == 3


def test_a_refused_group_changes_nothing_and_old_ids_are_forgotten(loaded, tmp_path, monkeypatch):
    monkeypatch.setattr(recent, "REMEMBERED", 4)
    first, second = (loaded("gaussian").group(ids, 7, log=tmp_path / "log") for ids in ([0, 1], [1, 2]))
    first.act([OBS] * 2)
    before = second.snapshot()
    with pytest.raises(rlserve.InputError, match="already made") as caught:
        second.act([OBS * 2] * 2)
    assert (caught.value.ids, second.snapshot()) == ((1,), before)
    for _ in range(4):
        first.act([OBS] * 2)
    assert second.act([OBS * 2] * 2).t.tolist() == [0, 0]
