"""Writing the log from agents and groups, and replaying it."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rlserve
from tests.support.inputs import assert_same, batch, single


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_agents_and_groups_log_all_that_a_replay_needs(exported, loaded, cli, tmp_path):
    policy, log, rng = loaded("recurrent"), tmp_path / "log", np.random.default_rng(0)
    agent, unlogged = policy.agent(7, id="a", log=log), policy.agent(7, id="a")
    group = policy.group(3, 8, epsilon=0.3, log=log)
    decisions = []
    for step in range(6):
        obs, mask = single(rng)
        if step == 2:
            agent.reset(), unlogged.reset(), group.reset([0])
            group.add(policy.agent(9, id="guest", temperature=3.0).snapshot())
        decisions.append(agent.act(obs, mask, temperature=step / 2))
        assert_same(decisions[-1], unlogged.act(obs, mask, temperature=step / 2))
        group.act(*batch(rng, len(group)), reset=step == 4)
        last = group.act(*batch(rng, 2), ids=iter([2, 1]), reset=[False, step == 3], temperature=[0.0, 1.5])
    copy.copy(agent).act(obs, mask)
    agent = policy.restore(agent.snapshot(), log=log)
    agent.swap(loaded("retrained"), state="keep")
    decisions.append(agent.act(obs, mask))

    lines = records(log)
    own = [line for line in lines if line["id"] == "a"]
    assert [(x["decision_id"], x["log_prob"]) for x in own] == [(x.decision_id, x.log_prob) for x in decisions]
    assert [line["decision_id"] for line in lines[-3:-1]] == last.decision_id == ["s8-t11:2", "s8-t11:1"]
    assert [line["t"] for line in lines if line["reset"] and line["id"] in ("a", 0)] == [2, 2, 4]
    assert sum("spaces" in line for line in lines) == 2
    for name, count in (("recurrent", len(lines) - 1), ("retrained", 1)):
        assert cli("replay", exported(name), log).out.startswith(f"{count} decisions replayed, 0 differ.")


@pytest.mark.parametrize("state", ["reset", "keep"])
@pytest.mark.parametrize("rows", [None, 2])
def test_a_swap_that_clears_the_state_is_logged_as_a_reset(loaded, tmp_path, rows, state):
    policy, rng, log = loaded("recurrent"), np.random.default_rng(0), tmp_path / "log"
    actor = policy.group(rows, 1, log=log) if rows else policy.agent(1, log=log)
    for step in range(3):
        if step == 1:
            actor.swap(loaded("retrained"), state=state)
        actor.act(*(batch(rng, rows) if rows else single(rng)))
    assert [line["t"] for line in records(log) if line["reset"]] == [1] * (rows or 1) * (state == "reset")


@pytest.mark.parametrize("state", ["reset", "keep"])
def test_so_is_a_snapshot_that_is_taken_in_without_its_state(loaded, tmp_path, state):
    policy, rng, log = loaded("recurrent"), np.random.default_rng(0), tmp_path / "log"
    agent, group = policy.agent(1, id="guest"), policy.group(1, 1)
    agent.act(*single(rng)), group.act(*batch(rng, 1))
    (guest := policy.restore(agent.snapshot(), state=state, log=log)).act(*single(rng))
    group = policy.restore(group.snapshot(), state=state, log=log)
    group.act(*batch(rng, 1))
    group.add(guest.snapshot(), state=state)
    group.act(*batch(rng, 2))
    assert [line["reset"] for line in records(log)] == [each and state == "reset" for each in (True, True, False, True)]


@pytest.mark.parametrize("name", ["branches", "beta", "deterministic"])
def test_threads_share_a_log(exported, loaded, cli, tmp_path, name):
    obs = np.ones(loaded(name).manifest["observations"][0]["shape"])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda id: loaded(name).decide(obs, id=id, log=tmp_path / "log"), range(100)))
    assert cli("replay", exported(name), tmp_path / "log").out == "100 decisions replayed, 0 differ.\n"


@pytest.mark.parametrize("rows", [None, 3])
def test_a_call_that_cannot_be_logged_changes_nothing(loaded, tmp_path, rows):
    policy, rng, log = loaded("recurrent"), np.random.default_rng(0), tmp_path / "logs/log"
    log.parent.mkdir()
    actor = policy.group(rows, 1, log=log) if rows else policy.agent(1, log=log)
    given = batch(rng, rows) if rows else single(rng)
    actor.act(*given)
    before = actor.snapshot()
    shutil.rmtree(log.parent)
    with pytest.raises(rlserve.Error, match="Cannot write the log"):
        actor.act(*given, **{"reset": True} if rows else {})
    assert actor.snapshot() == before
    log.parent.mkdir()
    assert_same(actor.act(*given), policy.restore(before).act(*given))
    assert "spaces" in records(log)[0]


def test_a_log_cut_at_any_byte_can_be_read_and_added_to(exported, loaded, cli, tmp_path):
    agent = loaded("gaussian").agent(1, log=tmp_path / "log")
    for _ in range(2):
        agent.act([1] * 4)
    whole = (tmp_path / "log").read_bytes()
    for end in range(whole.index(b"\n") + 2, len(whole) - 1, 23):
        (tmp_path / "log").write_bytes(whole[:end])
        agent.act([1] * 4)
        found = json.loads(cli("replay", exported("gaussian"), tmp_path / "log", "--json").out)
        assert (found["replayed"], found["differ"], found["torn_lines"]["count"]) == (2, 0, 1)


def test_a_whole_line_with_something_after_it_is_not_taken_for_torn(exported, loaded, cli, tmp_path):
    loaded("gaussian").group(2, 1, log=tmp_path / "log").act(np.ones((2, 4)))
    (tmp_path / "log").write_text((tmp_path / "log").read_text().rstrip() + ",\n")
    assert "no decision in line 2" in cli("replay", exported("gaussian"), tmp_path / "log").err


def test_a_line_that_follows_a_torn_one_with_no_newline_is_read(exported, loaded, cli, tmp_path):
    """A process that shares the file can be killed between another's look at its end and that one's write."""
    loaded("gaussian").group(2, 1, log=tmp_path / "log").act(np.ones((2, 4)))
    first, second = (tmp_path / "log").read_bytes().splitlines(keepends=True)
    cases = [(second[:end] + whole, 1, 1) for end in (1, 16, 90, -2) for whole in (first, second)]
    for data, replayed, torn in [*cases, (first[:-1] + second, 2, 0), (first[:50] + b"\0\0" + second, 1, 1)]:
        (tmp_path / "log").write_bytes(data)
        found = json.loads(cli("replay", exported("gaussian"), tmp_path / "log", "--json").out)
        assert (found["replayed"], found["differ"], found["torn_lines"]["count"]) == (replayed, 0, torn)


@pytest.mark.parametrize(
    ("change", "status", "said"),
    [
        ({"seed": 2}, 1, "1 differ"),
        ({"log_prob": -9.0}, 1, "line 4 of"),
        ({"action": [0.5, 0.5]}, 1, 'logged {"action": [0.5, 0.5]'),
        ({"obs": [1]}, 2, "does not fit line 4 of"),
        ({"temperature": None}, 2, "does not fit line 4 of"),
        ({"t": "x"}, 2, "no decision in line 4 of"),
        ({"log_prob": -(2**70)}, 1, "1 differ"),
        ({"log_prob": 10**400}, 2, "a finite log_prob"),
        ({"version": 2}, 2, "Upgrade"),
        ({"version": "1"}, 2, "no version that is a whole number"),
    ],
)
def test_replay_names_the_line_that_differs_or_is_damaged(exported, loaded, cli, tmp_path, change, status, said):
    loaded("gaussian").group(6, 1, log=tmp_path / "log").act(np.ones((6, 4)))
    lines = records(tmp_path / "log")
    lines[3] |= change
    (tmp_path / "log").write_text("\n".join(map(json.dumps, lines)))
    result = cli("replay", exported("gaussian"), tmp_path / "log")
    assert (result.status, said in result.out + result.err) == (status, True), result
    assert cli("replay", exported("beta"), tmp_path / "log").status == 2


@pytest.mark.parametrize(
    "text", [None, "\nnotes", '{\n  "formats": [1]\n}\n', "id,reward\n", '{"decision_id":"s1-t0:0","reward":1}\r\n']
)
def test_a_file_of_another_kind_is_never_appended_to(exported, loaded, tmp_path, text):
    content, other, log = (
        text.encode() if text else exported("ten_classes").read_bytes(),
        tmp_path / "a",
        tmp_path / "b",
    )
    other.write_bytes(content)
    with pytest.raises(rlserve.Error, match="is not a decision log"):
        loaded("ten_classes").agent(log=other)
    agent = loaded("ten_classes").agent(log=log)
    agent.act(np.zeros(10))
    other.replace(log)
    with pytest.raises(rlserve.Error, match="is not a decision log"):
        agent.act(np.zeros(10))
    assert (log.read_bytes(), agent.t) == (content, 1)


def test_a_log_whose_first_line_was_cut_anywhere_goes_on(loaded, tmp_path):
    policy, log = loaded("ten_classes"), tmp_path / "log"
    policy.decide(np.zeros(10), id="a", log=log)
    whole = log.read_bytes()
    for length in range(150):
        log.write_bytes(whole[:length])
        for id in "bc":
            policy.decide(np.zeros(10), id=id, log=log)
        assert [json.loads(line)["id"] for line in log.read_text().splitlines()[-2:]] == ["b", "c"]


def test_a_new_log_is_private_and_an_old_one_keeps_its_mode(loaded, tmp_path):
    (tmp_path / "old").touch()
    (tmp_path / "old").chmod(0o640)
    for name, mode in {"new": 0o600, "old": 0o640}.items():
        loaded("ten_classes").decide(np.zeros(10), id="a", log=tmp_path / name)
        assert (tmp_path / name).stat().st_mode & 0o777 == mode
