"""Judging and learning a policy from a log."""

import json

import numpy as np
import pytest
from scipy import special, stats

import rlserve
from rlserve_runtime.acting.policy import file_of
from tests.support.bandit_logs import value_and_regret, write_log
from tests.support.policies import POLICIES, random_inputs
from tests.support.training import stored


@pytest.fixture
def novice():
    return POLICIES / "others/novice.onnx"


def log_apart(policy, log, requests):
    """As separate processes would, none of which sees that an id is reused."""
    parts = [log.with_suffix(f".{number}") for number in range(len(requests))]
    for part, request in zip(parts, requests, strict=True):
        policy.decide(**request, log=part)
    log.write_bytes(b"".join(part.read_bytes() for part in parts))


def report(cli, *arguments):
    result = cli("eval", *arguments, "--json")
    found = json.loads(result.out)
    assert result.status == (not found["supported"])
    return found


def interval_of(terms):
    """Hall's quantiles of the t statistic, from scipy's moments."""
    n, skew, kurtosis, z = len(terms), stats.skew(terms), stats.kurtosis(terms), stats.norm.ppf([0.975, 0.025])
    second = z * (5 / 72 * skew**2 * (4 * z**2 - 1) - kurtosis * (z**2 - 3) / 12 + (z**2 + 1) / 4)
    return terms.mean() - stats.sem(terms) * (z - skew * (2 * z**2 + 1) / 6 / np.sqrt(n) + second / n)


def test_the_estimates_are_those_of_their_formulas(exported, loaded, cli, tmp_path):
    rng, count, sizes = np.random.default_rng(0), 3000, [2, 3, 3, 4]
    obs, mask = rng.normal(size=(count, 12)), np.tile([1] * 11 + [0], (count, 1))
    decision = loaded("branches").group(count, 1, log=tmp_path / "log").act(obs, mask)
    rewards, new = rng.normal(decision.action[:, 0], 1), np.ones(count)
    rows = (json.dumps({"id": id, "reward": reward}) for id, reward in zip(decision.id, rewards, strict=True))
    (tmp_path / "rewards").write_text("\n".join(rows))
    chosen = (decision.action - [0, -1, 5, 0]).T
    for logits, taken in zip(np.split(obs[:, :11], np.cumsum(sizes)[:-1], axis=1), chosen, strict=True):
        new *= (0.9 * special.softmax(logits / 0.8, axis=1) + 0.1 / logits.shape[1])[np.arange(count), taken]
    w = new / np.exp(decision.log_prob)
    snips = np.average(rewards, weights=w)

    flags = ["--logs", tmp_path / "log", "--rewards", tmp_path / "rewards", "--temperature", 0.8, "--epsilon", 0.1]
    found = report(cli, exported("branches"), *flags)
    influence = w * (rewards - snips) / w.mean()
    expected = {"ips": w * rewards, "snips": snips + influence, "logged": rewards, "gain": snips + influence - rewards}
    for key, terms in expected.items():
        np.testing.assert_allclose(list(found[key].values()), [terms.mean(), *interval_of(terms)], atol=1e-5)
    assert found["dr_gain"]["value"] == pytest.approx(found["dr"]["value"] - rewards.mean())
    assert found["effective_sample_size"] == pytest.approx(w.sum() ** 2 / (w @ w), 1e-5)
    assert found["supported"]


@pytest.mark.parametrize("name", ["c51", "linucb", "noisy", "stacked_frames", "thompson"])
def test_any_kind_of_observation_can_be_modelled(exported, loaded, cli, tmp_path, name):
    rng, log, rewards = np.random.default_rng(0), tmp_path / "log", tmp_path / "rewards"
    loaded(name).group(120, 0, epsilon=1, log=log).act(*random_inputs(file_of(loaded(name)).manifest, rng, 120))
    rewards.write_text("id,reward\n" + "".join(f"{id},{rng.normal(5)}\n" for id in range(120)))
    found = report(cli, exported(name), "--logs", log, "--rewards", rewards, "--epsilon", 1)
    assert found["dr"] == pytest.approx(found["logged"], abs=0.1)


def test_the_estimates_do_not_depend_on_how_a_short_log_is_split_into_files(novice, cli, tmp_path):
    _, log, *rewards = write_log(rlserve.load(novice), tmp_path, 0, 300, epsilon=1)
    lines, parts = log.read_text().splitlines(keepends=True), []
    for start in range(0, 300, 7):
        parts += ["--logs", tmp_path / f"part{start}"]
        parts[-1].write_text("".join(lines[start : start + 7]))
    assert report(cli, novice, *parts, *rewards)["dr"] == pytest.approx(
        report(cli, novice, "--logs", log, *rewards)["dr"]
    )


@pytest.mark.parametrize(
    ("sampling", "count", "doubt"),
    [
        ({}, 1000, "without exploration"),
        ({"epsilon": 1e-6}, 1000, "weights average"),
        ({"epsilon": 1}, 50, "sample size"),
    ],
)
def test_a_log_that_cannot_support_an_answer_says_so(novice, cli, tmp_path, sampling, count, doubt):
    result = cli("eval", novice, *write_log(rlserve.load(novice), tmp_path, 0, count, **sampling), "--epsilon", 0.5)
    assert (result.status, doubt in result.out) == (1, True), result.out


def test_a_second_run_that_reuses_the_ids_leaves_the_rewards_in_doubt(novice, cli, tmp_path):
    flags = write_log(rlserve.load(novice), tmp_path, 0, 2000, epsilon=0.5)
    write_log(rlserve.load(novice), tmp_path, 0, 2000, epsilon=0.5)  # Retries alone.
    assert cli("eval", novice, *flags).status == 0
    (tmp_path / "elsewhere").mkdir()
    flags += write_log(rlserve.load(novice), tmp_path / "elsewhere", 0, 2000, epsilon=1)[:2]
    result = cli("eval", novice, *flags)
    assert (result.status, "cannot support an answer. 2,000 lines reuse" in result.out) == (1, True), result.out


def test_unmatched_and_duplicate_ids_are_counted_and_shown(exported, loaded, cli, tmp_path):
    log, rewards = tmp_path / "log", tmp_path / "rewards"
    requests = (("a", 0), ("b", 0), ("b", 0), ("c", 0), ("c", 1), ("d", 0))
    log_apart(loaded("ten_classes"), log, [{"obs": [obs] * 10, "id": id} for id, obs in requests])
    rewards.write_text("decision_id,reward\ns0-t0-a,1\ns0-t0-a,4\nb,2\nb,2\nc,3\nlost,9\nd,\n")
    flags = [exported("ten_classes"), "--logs", log, "--rewards", rewards]
    found = report(cli, *flags)
    assert (found["decisions"], found["used"], found["logged"]["value"]) == (4, 3, 3)
    assert {key: x["examples"] for key, x in found.items() if isinstance(x, dict) and x.get("count")} == {
        "without_reward": ["'s0-t0-d'"],
        "unmatched_rewards": ["'lost'"],
        "empty_rewards": ["'d'"],
        "duplicate_rewards": ["'b'", "'s0-t0-a'"],
        "conflicting_rewards": ["'s0-t0-a'"],
        "duplicate_decisions": ["'s0-t0-b'"],
        "conflicting_decisions": ["'s0-t0-c'"],
    }
    assert "For example: 'lost'" in cli("eval", *flags).out
    for more, mean in ((["--duplicates", "first"], 2), (["--duplicates", "sum"], 4), (["--missing-reward", -1], 2)):
        assert report(cli, *flags, *more)["logged"]["value"] == mean
    rewards.write_text("id,reward\nother,1\n")
    assert "No reward matches" in cli("eval", *flags).err


def test_an_id_that_is_reused_with_other_sampling_settings_is_no_retry(exported, loaded, cli, tmp_path):
    log, rewards = tmp_path / "log", tmp_path / "rewards"
    sampling = ({}, {}, {"epsilon": 0.5}, {"temperature": 0})
    log_apart(loaded("ten_classes"), log, [{"obs": [0] * 10, "id": "a", **each} for each in sampling])
    rewards.write_text("id,reward\na,1\n")
    found = report(cli, exported("ten_classes"), "--logs", log, "--rewards", rewards)
    assert (found["duplicate_decisions"]["count"], found["conflicting_decisions"]["count"]) == (1, 2)


def test_what_a_log_cannot_do_is_refused_by_name(novice, exported, cli, tmp_path):
    flags = write_log(rlserve.load(novice), tmp_path, 0, 10)
    for arguments, cause in [
        (["eval", exported("recurrent"), *flags], "recurrent"),
        (["eval", exported("gaussian"), *flags], "continuous"),
        (["eval", exported("ten_classes"), *flags], "does not fit line 1 of"),
        (["eval", novice, *flags[:2]], "go together"),
        (["eval", novice, *flags, "--episodes", 3], "--episodes is for episodes"),
        (["eval", novice, "--logs", flags[3], "--rewards", flags[3]], "no decision in line 1 of"),
        (["train", "ppo", *flags, "--dir", tmp_path], "Only bandit"),
        (["train", "bandit", *flags, "--like", exported("ten_classes"), "--dir", tmp_path], "does not fit line 1 of"),
    ]:
        result = cli(*arguments)
        assert (result.status, cause in result.err) == (2, True), result.err
    assert not (tmp_path / "models").exists()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], ["--set", "agent=epsilon_greedy", "--set", "jit=false", "--steps", 4000]])
def test_a_round_of_log_train_and_check_lowers_regret(novice, cli, tmp_path, settings):
    old, new = rlserve.load(novice), tmp_path / "new.onnx"
    flags = write_log(old, tmp_path, 0, 3000, epsilon=0.5)
    assert "3,000 of 3,000 decisions" in cli("train", "bandit", *flags, "--dir", tmp_path, *settings).err
    rlserve.export(tmp_path / "models/bandit", new)
    assert rlserve.check(new, against=novice).ok
    value, regret = value_and_regret(rlserve.load(new), 20_000, deterministic=True)
    assert regret < value_and_regret(old, 20_000)[1] / 2
    found = report(cli, new, *write_log(old, tmp_path, 1, 10_000, epsilon=0.5), "--deterministic")
    assert abs(found["snips"]["value"] - value) < found["snips"]["high"] - found["snips"]["low"]
    assert found["gain"]["low"] > 0


def test_a_linear_agent_is_the_ridge_regression_of_all_its_logs(novice, cli, tmp_path):
    for seed, resume in enumerate([[], ["--resume"]]):
        flags = write_log(rlserve.load(novice), tmp_path, seed, (100, 4097)[seed], epsilon=1)
        assert cli("train", "bandit", *flags, "--dir", tmp_path, *resume).status == 0
    lines = [json.loads(line) for seed in "01" for line in (tmp_path / f"{seed}.jsonl").read_text().splitlines()]
    y = np.concatenate([np.loadtxt(tmp_path / f"{seed}.csv", delimiter=",", skiprows=1, usecols=1) for seed in "01"])
    x, arms = np.array([[*line["obs"], 1] for line in lines]), np.array([line["action"] for line in lines])
    theta = [np.linalg.solve(x[own].T @ x[own] + np.eye(16), x[own].T @ y[own]) for own in arms == np.c_[:5]]
    (found,) = (value for name, value in stored(tmp_path / "models/bandit").items() if name.endswith("theta"))
    np.testing.assert_allclose(found.T, theta, atol=1e-3)


def test_a_file_of_clicks_alone_must_be_said_to_be_one(novice, cli, tmp_path):
    log, clicks, rng = tmp_path / "log", tmp_path / "clicks", np.random.default_rng(0)
    decision = rlserve.load(novice).group(4000, 0, epsilon=1, log=log).act(np.zeros((4000, 15)))
    clicked = rng.random(4000) < np.array([0.02, 0.04, 0.06, 0.08, 0.3])[decision.action]
    clicks.write_text("id,reward\n" + "".join(f"{id},1\n" for id in np.flatnonzero(clicked)))
    flags = ["--logs", log, "--rewards", clicks]
    for command in (["eval", novice], ["train", "bandit", "--dir", tmp_path]):
        result = cli(*command, *flags)
        assert (result.status, f"{(~clicked).sum():,} of 4,000 decisions have no reward" in result.err) == (2, True)
    assert not (tmp_path / "models").exists()
    assert report(cli, novice, *flags, "--missing-reward=unknown")["used"] == clicked.sum()
    assert report(cli, novice, *flags, "--missing-reward=0")["logged"]["value"] == pytest.approx(clicked.mean())
    assert "must be a finite number, or unknown" in cli("eval", novice, *flags, "--missing-reward=nan").err
    assert cli("train", "bandit", "--dir", tmp_path, *flags, "--missing-reward=0").status == 0
    learnt = rlserve.load(rlserve.export(tmp_path / "models/bandit", tmp_path / "learnt.onnx"))
    assert learnt.decide(np.zeros(15), id=0, deterministic=True).action == 4


def test_resuming_counts_no_decision_twice(novice, cli, tmp_path):
    first, second = (write_log(rlserve.load(novice), tmp_path, seed, 200, epsilon=0.5) for seed in (0, 1))
    cli("train", "bandit", *first, *second, "--dir", tmp_path, "--run-id", "once")
    cli("train", "bandit", *first, "--dir", tmp_path)
    assert "200 of them are in the run already" in cli("train", "bandit", *first, "--dir", tmp_path, "--resume").err
    assert cli("train", "bandit", *first, *second, "--dir", tmp_path, "--resume").out.endswith("at step 400.\n")
    once, resumed = (stored(tmp_path / "models" / name) for name in ("once", "bandit"))
    (theta,) = (name for name in once if name.endswith("theta"))
    np.testing.assert_allclose(resumed[theta], once[theta], atol=1e-4)


@pytest.mark.parametrize(
    ("logged", "flags", "expected"), [(0.3, [], 0.3), (1, [], 0.05), (0.3, ["--set", "epsilon=0"], 0)]
)
def test_a_retrained_policy_goes_on_exploring(novice, cli, tmp_path, logged, flags, expected):
    cli(
        "train", "bandit", *write_log(rlserve.load(novice), tmp_path, 0, 200, epsilon=logged), "--dir", tmp_path, *flags
    )
    policy = rlserve.load(rlserve.export(tmp_path / "models/bandit", tmp_path / "next.onnx"))
    assert policy.manifest["defaults"]["epsilon"] == expected


def test_a_retry_with_the_default_seed_leaves_the_estimate_true(exported, loaded, cli, tmp_path):
    log, rewards = tmp_path / "log", tmp_path / "rewards"
    given = [[loaded("ten_classes").decide([0] * 10, id=id, log=log) for _ in "12"][-1] for id in range(2000)]
    rewards.write_text("id,reward\n" + "".join(f"{each.id},{int(each.action == 0)}\n" for each in given))
    assert (
        report(cli, exported("ten_classes"), "--logs", log, "--rewards", rewards, "--deterministic")["snips"]["value"]
        == 1
    )


def test_many_ids_with_several_rewards_must_be_said_to_add_up_or_not(novice, cli, tmp_path):
    log, rewards = tmp_path / "log", tmp_path / "rewards"
    rlserve.load(novice).group(200, 0, epsilon=1, log=log).act(np.zeros((200, 15)))
    rewards.write_text("id,reward\n" + "".join(f"{id},{paid}\n" for id in range(200) for paid in (1, 3)))
    flags = [novice, "--logs", log, "--rewards", rewards]
    result = cli("eval", *flags)
    assert (result.status, "200 ids have several rewards that differ" in result.err) == (2, True)
    assert report(cli, *flags, "--duplicates=sum")["logged"]["value"] == 4
