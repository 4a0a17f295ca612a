"""What the functions of the header accept and refuse."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlserve
from tests.hosts.build import run
from tests.hosts.compiled.in_c import InC
from tests.support.needs import need_programs
from tests.support.policies import stored

NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=15)
COUNTERS = st.integers(0, 2**53 - 1)


@pytest.fixture(scope="module", params=["gcc -O1", "gcc -O3 -ffast-math", "clang -O2 -ffast-math"])
def policy(request, tmp_path_factory):
    need_programs(request.param.split()[0])
    return InC(stored("recurrent"), tmp_path_factory.mktemp("c"), request.param.split())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("joints", np.nan, "observation is NaN"),
        ("joints", -np.inf, "observation is NaN"),
        ("gear", 2, "out of range"),
        ("mask", 0, "allows nothing"),
        ("mask", 2, "other than 0 and 1"),
        ("temperature", np.nan, "Temperature is"),
        ("temperature", -1, "Temperature is"),
        ("epsilon", 1.5, "epsilon from 0 to 1"),
        ("state", np.nan, "computed NaN"),
    ],
)
def test_a_refused_agent_is_untouched_and_the_others_go_on(policy, vectors_of, key, value, message):
    first, second, *_ = vectors_of("recurrent", 8)["steps"]
    policy.play(agents := policy.agents(7, [0, 1, 2]), [first])
    (obs, masks), decisions, statuses = policy.inputs(second, 3), np.ones(3, policy.Decision), np.ones(3, np.int32)
    (masks if key == "mask" else obs[key] if key in policy.Obs.names else agents[key])[1] = value
    before = agents[1].tobytes(), decisions[1].tobytes()
    status = policy.act_many(agents, obs, masks, decisions, 3, statuses)
    assert message in policy.error(status).decode()
    assert (statuses.tolist(), agents["t"].tolist()) == ([0, status, 0], [2, 1, 2])
    assert (agents[1].tobytes(), decisions[1].tobytes()) == before


def test_bad_arguments(policy):
    agent, obs, decision = policy.agents(7, [0]), np.zeros(1, policy.Obs), np.zeros(1, policy.Decision)
    before = agent.tobytes()
    assert b"trained with masks" in policy.error(policy.act(agent, obs, None, decision))
    names = [None, b"", b"a" * 64, b"\xff", b"\xc0\x80", b"\xed\xa0\x80", b"\xe2\x82"]
    statuses = {policy.init_named(agent, 7, name) for name in names}
    statuses |= {policy.init(agent, 2**53, 0), policy.init(agent, 0, 2**53), policy.act(agent, None, None, decision)}
    assert [policy.error(status)[:17] for status in statuses] == [b"A pointer is NULL"]
    assert agent.tobytes() == before


@given(COUNTERS, COUNTERS | NAMES, COUNTERS, st.none() | st.floats(0, 1e30), st.none() | st.floats(0, 1))
def test_a_snapshot_keeps_any_agent(in_c, loaded, seed, id, t, temperature, epsilon):
    policy, python = in_c("masked_lstm"), loaded("masked_lstm")
    agent = policy.restored(python.agent(seed, id=id, t=t, temperature=temperature, epsilon=epsilon).snapshot())
    settings = [1 if temperature is None else temperature, epsilon or 0]
    np.testing.assert_allclose([agent["temperature"][0], agent["epsilon"][0]], settings, rtol=2e-7, atol=2e-38)
    assert agent["id"] == policy.agents(seed, [id])["id"]
    back = python.restore(policy.saved(agent))
    assert (back.seed, back.id, back.t) == (seed, id, t)
    again = policy.restored(back.snapshot())
    np.testing.assert_allclose([again["temperature"][0], again["epsilon"][0]], settings, rtol=2e-7, atol=2e-38)


def test_snapshots_that_do_not_fit(in_c, vectors_of):
    policy, retrained = in_c("recurrent"), in_c("retrained")
    policy.play(agent := policy.agents(7, [3]), vectors_of("recurrent", 8)["steps"][:2])
    whole = policy.saved(agent)
    for snapshot, message in [
        (whole, "under another policy"),
        (whole[:-1], "damaged"),
        (whole[:4] + b"\2" + whole[5:], "too new"),
        (rlserve.load(stored("retrained")).group(2).snapshot(), "several agents"),
    ]:
        with pytest.raises(ValueError, match=message):
            retrained.restored(snapshot)
    policy.reset(agent)
    assert retrained.restored(policy.saved(agent)).tobytes() == agent.tobytes()


@pytest.mark.parametrize("name", ["recurrent", "beta_lstm"])
def test_any_bytes_are_safe_as_an_observation_or_a_snapshot(tmp_path, name):
    need_programs("clang")
    rlserve.compile(stored(name), tmp_path, name="policy")
    (corpus := tmp_path / "corpus").mkdir()
    for id in (5, 'é"\n😀'):
        (corpus / str(len(str(id)))).write_bytes(rlserve.load(stored(name)).agent(id=id, epsilon=0.1).snapshot())
    shutil.copy(Path(__file__).with_name("fuzz.c"), tmp_path)
    sanitizers = "-fsanitize=fuzzer,address,undefined,float-cast-overflow"
    run("clang", "-O1", sanitizers, "-fno-sanitize-recover=all", "fuzz.c", "-o", "fuzz", cwd=tmp_path)
    run("./fuzz", corpus, "-seed=1", "-runs=20000", cwd=tmp_path)
