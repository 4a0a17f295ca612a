"""What agents and groups promise holds on a GPU. Each folder's `gpu` fixture says on which, and imports these tests."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlserve
from rlserve_runtime.format import snapshot
from tests.support.inputs import assert_same, batch, single
from tests.support.policies import stored

CPU = rlserve.load(stored("recurrent"), engine="onnxruntime")


def act_alike(ours, theirs, rng, steps=3):
    for _ in range(steps):
        given = batch(rng, len(ours)) if isinstance(ours, rlserve.Group) else single(rng)
        assert_same(ours.act(*given), theirs.act(*given))


def test_an_agent_gives_the_cpus_values_and_types(gpu):
    rng, (ours, theirs) = np.random.default_rng(0), (p.agent(1, extras=["value"]) for p in (gpu("recurrent"), CPU))
    for step in range(6):
        given = single(rng)
        one, other = ours.act(*given), theirs.act(*given)
        assert_same(one, other)
        np.testing.assert_allclose(one.extras["value"], other.extras["value"], atol=1e-5)
        assert [type(each) for each in (one.log_prob, one.action["move"])] == [float, type(other.action["move"])]
        if step == 3:
            ours.reset(), theirs.reset()


@settings(max_examples=15)
@given(moves=st.lists(st.tuples(st.sampled_from(["act", "some", "reset", "add", "remove", "move"]), st.integers(0, 5))))
def test_any_history_of_a_group_matches_the_cpus(gpu, moves):
    rng, groups, next_id = np.random.default_rng(0), [each.group(5, seed=1) for each in (gpu("recurrent"), CPU)], 5
    for move, count in [("act", 0), *moves, ("act", 0)]:
        some = rng.permutation(np.array(groups[0].ids, int))[:count]
        if move in ("act", "some"):
            ids = some if move == "some" else None
            obs, mask = batch(rng, len(groups[0] if ids is None else ids))
            reset = rng.random(len(mask)) < 0.3
            assert_same(*(group.act(obs, mask, ids=ids, reset=reset) for group in groups))
        elif move == "move":  # Each side's agents cross to the other.
            saved = [group.snapshot(some) for group in groups]
            for group, theirs in zip(groups, reversed(saved), strict=True):
                group.remove(some), group.add(theirs)
        else:
            for group in groups:
                getattr(group, move)(range(next_id, next_id + count) if move == "add" else some)
            next_id += count
    states = [snapshot.decode(group.snapshot()).state["memory"] for group in groups]
    np.testing.assert_allclose(*states, atol=1e-5)


@pytest.mark.parametrize("make", [lambda policy: policy.agent(5), lambda policy: policy.group(7, 5)])
def test_snapshots_copies_and_swaps_move_between_the_cpu_and_the_gpu(gpu, make):
    rng, ours, theirs = np.random.default_rng(0), make(gpu("recurrent")), make(CPU)
    act_alike(ours, theirs, rng)
    act_alike(gpu("recurrent").restore(theirs.snapshot()), CPU.restore(ours.snapshot()), rng)
    act_alike(copy.copy(ours), copy.copy(theirs), rng)
    ours.swap(rlserve.load(stored("retrained")), state="keep"), theirs.swap(gpu("retrained"), state="keep")
    act_alike(ours, theirs, rng)


@pytest.mark.parametrize("ids", [None, [2, 0, 1, 3]])
def test_a_refused_step_says_what_the_cpu_says_and_changes_nothing(gpu, ids):
    rng, groups = np.random.default_rng(0), [each.group(4, seed=1) for each in (gpu("recurrent"), CPU)]
    act_alike(*groups, rng)
    for name, value in [("joints", np.nan), ("gear", 2), ("mask", False)]:
        obs, mask = batch(rng, 4)
        (obs | {"mask": mask})[name][1] = value
        errors = []
        for group in groups:
            with pytest.raises(rlserve.InputError) as caught:
                group.act(obs, mask, ids=ids, reset=True)
            errors.append((str(caught.value), caught.value.ids))
        assert errors[0] == errors[1]
    act_alike(*groups, rng)


@pytest.mark.parametrize(
    ("name", "obs", "options"),
    [
        ("deterministic", [1e20, 0], {}),
        ("gaussian", [0, 0, -1, 1], {}),
        ("beta", [-0.5, 1, 1, 1], {"temperature": 0}),
        ("linucb", ([3e38, -3e38, 3e38], 0), {"temperature": 0}),
        ("linucb", ([3e38, -3e38, 3e38], 0), {"temperature": 1}),
    ],
)
def test_what_the_network_cannot_compute_is_not_an_action(gpu, name, obs, options):
    for policy in (rlserve.load(stored(name)), gpu(name)):
        with pytest.raises(rlserve.InputError, match="computed NaN or infinity in row 0"):
            policy.agent(**options).act(obs, [1, 1, 1, 0] if name == "linucb" else None)


def test_a_group_logs_and_takes_back_a_step_that_it_cannot_log(gpu, tmp_path, cli):
    rng, log = np.random.default_rng(0), tmp_path / "log.jsonl"
    ours, theirs = gpu("recurrent").group(4, 1, log=log), CPU.group(4, 1)
    act_alike(ours, theirs, rng)
    assert cli("replay", stored("recurrent"), log).status == 0
    log.unlink(), log.mkdir()
    with pytest.raises(rlserve.Error, match="Cannot write the log"):
        ours.act(*batch(rng, 4))
    log.rmdir()
    act_alike(ours, theirs, rng)


def test_results_are_the_callers(gpu):
    rng, group = np.random.default_rng(0), gpu("recurrent").group(3, extras=["value"])
    first = group.act(*batch(rng, 3))
    kept = copy.deepcopy(first)
    group.act(*batch(rng, 3))
    assert_same(first, kept)
    assert (first.t.tolist(), first.decision_id) == ([0, 0, 0], kept.decision_id)
    np.testing.assert_array_equal(first.extras["value"], kept.extras["value"])


def test_threads_load_act_and_let_go_at_once(gpu):
    def play(seed):
        rng = np.random.default_rng(seed)
        for _ in range(3):
            policy = gpu.__wrapped__("recurrent") if seed % 2 else gpu("recurrent")
            act_alike(policy.group(3 + seed, seed), CPU.group(3 + seed, seed), rng, steps=10)
            gc.collect(0)
        return gpu("branches").decide(np.arange(12), id=seed, seed=0).action.tolist()

    with ThreadPoolExecutor(4) as pool:
        others = pool.map(play, range(1, 7))
        actions = [play(0), *others]
    branches = rlserve.load(stored("branches"))
    assert actions == [branches.decide(np.arange(12), id=id, seed=0).action.tolist() for id in range(7)]
