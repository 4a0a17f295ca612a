import copy
import hashlib
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlserve
from rlserve_runtime.format import snapshot
from tests.support.cli import python
from tests.support.inputs import assert_same, batch, pick, single
from tests.support.plain_host import PlainHost, uniform


def under_way(actor, rng, steps=3):
    for _ in range(steps):
        actor.act(*(batch(rng, len(actor)) if isinstance(actor, rlserve.Group) else single(rng)))
    return actor


@pytest.mark.parametrize("format", ["onnx", "savedmodel"])
def test_a_restored_agent_goes_on_as_the_original_on_either_engine(loaded, format):
    rng = np.random.default_rng(0)
    agent = under_way(loaded("recurrent").agent(id="é", t=5, temperature=0.5, epsilon=0.2, extras="value"), rng)
    assert len(agent.snapshot()) < 300

    restored = loaded("recurrent", format).restore(agent.snapshot())

    assert (restored.id, restored.seed, restored.t) == ("é", agent.seed, 8)
    for _ in range(20):
        obs, mask = single(rng)
        assert_same(agent.act(obs, mask), decision := restored.act(obs, mask))
    assert list(decision.extras) == ["value"]


def test_an_episode_is_finished_in_another_process(exported, loaded, engine):
    code = """
import sys, numpy, rlserve
from tests.support.inputs import batch
group = rlserve.load(sys.argv[1], engine=sys.argv[3]).restore(bytes.fromhex(sys.argv[2]))
group.act(*batch(numpy.random.default_rng(1), 3))
print(group.snapshot().hex())
"""
    group = under_way(loaded("recurrent").group([4, "b", 1], 7), np.random.default_rng(0))
    theirs = python(code, exported("recurrent"), group.snapshot().hex(), engine)
    assert under_way(group, np.random.default_rng(1), 1).snapshot().hex() == theirs.strip()


def test_agents_that_join_a_group_keep_their_own_seed_sampling_settings_and_state(loaded):
    rng, policy = np.random.default_rng(0), loaded("recurrent")
    alone = {"cold": policy.agent(1, id="cold", deterministic=True), "wild": policy.agent(2, id="wild", epsilon=0.5)}
    group, other = policy.group(["own"], 3, temperature=2), policy.group(["stays", "moves"], 4)
    for agent in alone.values():
        group.add(under_way(agent, rng).snapshot())
    alone |= {"own": policy.agent(3, id="own", temperature=2), "moves": policy.agent(4, id="moves")}
    obs, mask = batch(rng, 2)
    other.act(obs, mask), alone["moves"].act(pick(obs, 1), mask[1])
    group.add(other.snapshot(["moves"]))

    for step in range(12):
        if step == 6:
            group = policy.restore(group.snapshot())
            group.remove(["cold"])
        ids = group.ids[::-1][:3] if step % 2 else None
        obs, mask = batch(rng, len(ids or group.ids))
        decision = group.act(obs, mask, ids=ids)
        assert decision.seed.tolist() == [alone[id].seed for id in decision.id]
        for row, id in enumerate(decision.id):
            assert_same(alone[id].act(pick(obs, row), mask[row]), decision, row)
    with pytest.raises(rlserve.InputError, match="already has"):
        group.add(alone["wild"].snapshot())


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_snapshot_is_refused(loaded, data):
    policy = loaded("recurrent")
    whole = bytearray(under_way(policy.group(2, 0), np.random.default_rng(0), 1).snapshot())
    place = data.draw(st.integers(0, len(whole) - 1))
    with pytest.raises(rlserve.InputError):
        policy.restore(whole[:place])
    whole[place] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(rlserve.IncompatibleModelError if 4 <= place < 8 else rlserve.InputError):
        policy.restore(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: body[:-4], "its header describes"),
        (lambda body: body[:-4] + struct.pack("<f", np.nan), "not finite"),
        (lambda body: body.replace(b"[10,11]", b"[10,10]"), "ids are repeated"),
        (lambda body: body.replace(b'"group"', b'"agent"'), "an agent has several"),
        (lambda body: body.replace(struct.pack("<q", 77), struct.pack("<q", -1)), "is out of range"),
    ],
)
def test_a_snapshot_that_another_host_wrote_wrongly_is_refused(loaded, change, message):
    body = change(loaded("recurrent").group([10, 11], 77).snapshot()[:-32])
    with pytest.raises(rlserve.InputError, match=message):
        loaded("recurrent").restore(body + hashlib.sha256(body).digest())


def take_over(how, actor, new, **options):
    if how == "restore":
        return new.restore(actor.snapshot(), **options)
    actor.swap(new, **options)
    return actor


@pytest.mark.parametrize("how", ["swap", "restore"])
def test_in_mid_episode_the_caller_must_say_what_becomes_of_the_state(loaded, how):
    old, new = loaded("recurrent"), loaded("retrained")
    obs, mask = single(np.random.default_rng(9))

    def running():
        return under_way(old.agent(5), np.random.default_rng(0))

    agent = running()
    with pytest.raises(rlserve.IncompatibleModelError, match=r"mid-episode.*state='reset' or state='keep'"):
        take_over(how, agent, new)
    with pytest.raises(rlserve.IncompatibleModelError, match=r"\{'memory': \[8\]\}.* expects \{'memory': \[12\]\}"):
        take_over(how, agent, loaded("wider"), state="keep")
    with pytest.raises(rlserve.InputError, match="'reset' or 'keep'"):
        take_over(how, agent, new, state="kep")
    assert agent.snapshot() == running().snapshot()

    fresh = new.agent(5, t=3).act(obs, mask)
    assert_same(take_over(how, running(), new, state="reset").act(obs, mask), fresh)
    kept = take_over(how, running(), new, state="keep")
    assert kept.snapshot()[-64:-32] == agent.snapshot()[-64:-32]
    decision = kept.act(obs, mask)
    assert (decision.policy_id, decision.log_prob != fresh.log_prob) == (new.manifest["id"], True)
    agent.reset()  # Between episodes there is nothing to choose.
    assert_same(take_over(how, agent, loaded("wider")).act(obs, mask), loaded("wider").agent(5, t=3).act(obs, mask))


def test_a_swap_to_the_same_policy_on_another_engine_needs_no_choice(loaded):
    agent, twin = (under_way(loaded("recurrent").agent(5), np.random.default_rng(0)) for _ in range(2))
    assert agent.swap(loaded("recurrent", "savedmodel")).findings == ()
    obs, mask = single(np.random.default_rng(1))
    assert_same(agent.act(obs, mask), twin.act(obs, mask))


def test_a_swap_follows_the_new_defaults_unless_the_caller_chose(loaded, tmp_path):
    spec = {"observations": [{"shape": 10}], "actions": [{"sizes": 10}], "defaults": {"temperature": 0}}
    greedy = rlserve.load(rlserve.export(lambda x: x, tmp_path / "p.onnx", spec))
    usual, warm = loaded("ten_classes").group(1), loaded("ten_classes").group(1, temperature=1)
    assert [finding.rule for finding in usual.swap(greedy).findings] == ["DEFAULT_CHANGED"]
    warm.swap(greedy)
    assert [group.act([[0] * 10]).log_prob[0] for group in (usual, warm)] == pytest.approx([0, np.log(0.1)])


def test_a_swap_is_refused_by_the_rules_of_check_unless_waived(loaded):
    agent = loaded("gaussian").agent(0)
    with pytest.raises(rlserve.IncompatibleModelError, match=r"SHAPE_CHANGED.*KNOB_REMOVED"):
        agent.swap(loaded("deterministic"))
    with pytest.raises(rlserve.InputError, match=r"rlserve\.load"):
        agent.swap("next.onnx")
    agent = loaded("beta").agent(0)
    with pytest.raises(rlserve.IncompatibleModelError, match="ACTION_BOUNDS_WIDENED"):
        agent.swap(loaded("gaussian"))
    assert agent.swap(loaded("gaussian"), waivers={"ACTION_BOUNDS_WIDENED": "the driver clamps"}).ok
    assert agent.act([1] * 4).policy_id == loaded("gaussian").manifest["id"]


@pytest.mark.slow
def test_a_thousand_agents_go_through_a_hundred_swaps_and_each_acts_as_it_would_alone(exported, loaded):
    rng, names = np.random.default_rng(0), ["recurrent", "retrained", "wider", "ten_classes"]
    hosts = {name: PlainHost(exported(name), 0, 0) for name in names[:3]}
    group, current, refused = loaded("recurrent").group(1000, 7), "recurrent", 0
    state, t = np.zeros((1000, 8), np.float32), np.zeros(1000, int)  # Kept here, apart from rlserve.
    lone = {id: loaded("recurrent").agent(7, id=id) for id in range(0, 1000, 50)}
    for number in range(100):
        ids = rng.permutation(1000)[: 1000 if number % 2 else 600]
        (obs, mask), resets = batch(rng, len(ids)), rng.random(len(ids)) < 0.05
        decision = group.act(obs, mask, ids=ids, reset=resets)

        state[ids[resets]] = 0
        noise = np.array(
            [
                [uniform(7, id, step, j) for j in range(5)]
                for id, step in zip(ids.tolist(), t[ids].tolist(), strict=True)
            ],
            "f",
        )
        feed = {"obs__joints": obs["joints"], "obs__camera": obs["Camera"], "obs__gear": obs["gear"].astype("i")}
        feed |= {"state__memory": state[ids], "mask__move": mask.astype("f"), "noise": noise}
        expected = hosts[current].run(
            feed | {"temperature": np.ones(len(ids), "f"), "epsilon": np.zeros(len(ids), "f")}
        )
        assert (decision.policy_id, decision.t.tolist()) == (hosts[current].manifest["id"], t[ids].tolist())
        np.testing.assert_array_equal(decision.action["move"], expected["action__move"])
        np.testing.assert_allclose(decision.action["aim"], expected["action__aim"], atol=1e-5)
        state[ids], t[ids] = expected["next_state__memory"], t[ids] + 1
        for row in np.flatnonzero(ids % 50 == 0):
            if resets[row]:
                lone[ids[row]].reset()
            assert_same(lone[ids[row]].act(pick(obs, row), mask[row]), decision, row)

        name, choice = rng.choice(names), [None, "keep", "keep", "reset"][rng.integers(4)]
        fits = name != "ten_classes" and (
            choice == "reset" or name == current or (choice and "wider" not in (name, current))
        )
        if not fits:
            refused += 1
            with pytest.raises(rlserve.IncompatibleModelError):
                group.swap(loaded(name), state=choice)
            continue
        for actor in (group, *lone.values()):
            actor.swap(loaded(name), state=choice)
        current = name
        if choice == "reset":
            state = np.zeros((1000, 12 if name == "wider" else 8), np.float32)
    assert 20 < refused < 80


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_goes_on_by_itself(loaded, duplicate):
    for original in (loaded("recurrent").agent(0), loaded("recurrent").group(2, 0)):
        before = under_way(original, np.random.default_rng(0)).snapshot()
        other = under_way(duplicate(original), np.random.default_rng(1))
        assert original.snapshot() == before
        assert under_way(original, np.random.default_rng(1)).snapshot() == other.snapshot()


@given(st.text(max_size=4) | st.integers(0, 2**53 - 1), st.integers(0, 2**53 - 1), st.integers(0, 255))
def test_the_quick_reader_of_one_agent_takes_nothing_that_the_full_one_reads_otherwise(loaded, id, t, byte):
    data = loaded("recurrent").agent(5, id=id, t=t).snapshot()
    header, _, _, state, _ = snapshot.decode(data)
    assert header.agent_codec.encode(id, t, state) == data
    assert header.agent_codec.decode(data) in (None, (id, t, state))
    for place in range(len(data) - 32):
        body = data[:place] + bytes([byte]) + data[place + 1 : -32]
        for each in (body + data[-32:], *(x + hashlib.sha256(x).digest() for x in (body, body[:place]))):
            if found := header.agent_codec.decode(each):
                assert header.agent_codec.encode(*found) == each
                assert snapshot.decode(each).ids == found[:1]
