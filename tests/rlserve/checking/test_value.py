"""`check --logs`, on a bandit that pays the logit that was picked. A lower temperature earns more."""

import json

import numpy as np
import pytest
from scipy import special

import rlserve
from tests.support.bandit_logs import with_defaults, write_log, write_picks
from tests.support.editing import edited
from tests.support.policies import POLICIES


@pytest.fixture
def good(tmp_path):
    return with_defaults(tmp_path / "good.onnx", temperature=0.5)


@pytest.fixture
def poor(tmp_path):
    return with_defaults(tmp_path / "poor.onnx", temperature=1)


def true_value(temperature):
    obs = np.random.default_rng(1).normal(size=(200_000, 10))
    return (special.softmax(obs / temperature, axis=1) * obs).sum(axis=1).mean()


def flags(log):
    return ["--logs", log["logs"], "--rewards", log["rewards"]]


def verdict(report):
    (finding,) = (each for each in report.findings if each.place == "value")
    return finding


def test_a_better_policy_passes_with_its_estimate_and_a_worse_one_fails(good, poor, tmp_path):
    log = write_picks(poor, tmp_path, 3000)
    better, worse = rlserve.check(good, poor, **log), rlserve.check(poor, good, **log)
    assert (better.ok, verdict(better).rule) == (True, "VALUE_ESTIMATED")
    assert [each.rule for each in worse.failures] == ["VALUE_DROPPED"]
    assert better.drift["gain_low"] < true_value(0.5) - true_value(1) < better.drift["gain_high"]
    assert better.drift["gain_low"] == pytest.approx(-worse.drift["gain_high"])
    assert (verdict(better).old, verdict(better).new) == pytest.approx((true_value(1), true_value(0.5)), abs=0.06)


@pytest.mark.parametrize("format", ["text", "json", "junit", "github"])
def test_every_format_has_the_rule_and_the_interval(good, poor, cli, tmp_path, format):
    log = flags(write_picks(poor, tmp_path, 1000))
    for new, old, status, rule in ((good, poor, 0, "VALUE_ESTIMATED"), (poor, good, 1, "VALUE_DROPPED")):
        result = cli("check", new, "--against", old, *log, "--format", format)
        assert (result.status, rule in result.out, " interval of " in result.out) == (status, True, True), result


def test_a_log_may_mix_policies_that_are_neither_of_the_two(good, poor, tmp_path):
    loggers = with_defaults(tmp_path / "uniform.onnx", epsilon=1), with_defaults(tmp_path / "warm.onnx", temperature=2)
    parts = [write_picks(logger, tmp_path, 1500, seed) for seed, logger in enumerate(loggers)]
    log = {key: [part[key] for part in parts] for key in ("logs", "rewards")}
    report = rlserve.check(poor, good, **log)
    assert verdict(report).rule == "VALUE_DROPPED"
    assert report.drift["gain_low"] < true_value(1) - true_value(0.5) < report.drift["gain_high"]
    assert rlserve.check(poor, loggers[0], **log).drift["gain_low"] > 0.5


def test_a_loss_that_is_not_significant_passes(good, poor, tmp_path):
    log = write_picks(poor, tmp_path, 1000, pay=lambda rng, picked: rng.normal(size=len(picked)))
    assert rlserve.check(poor, good, **log).ok
    assert rlserve.check(good, poor, **log).ok


def test_a_policy_passes_against_itself_on_any_log(good, tmp_path):
    report = rlserve.check(good, good, **write_picks(good, tmp_path, 3, deterministic=True))
    assert (report.ok, report.drift["gain_low"], report.drift["gain_high"]) == (True, 0, 0)


@pytest.mark.parametrize(("count", "ok"), [(5, False), (200, True)])
def test_a_setting_overrides_both_defaults_and_agreement_needs_no_exploration(good, poor, tmp_path, count, ok):
    log = write_picks(poor, tmp_path, count, deterministic=True)
    report = rlserve.check(poor, good, **log, log_settings={"temperature": 2})
    assert (report.ok, report.drift["gain"]) == (ok, 0)


@pytest.mark.parametrize(
    ("count", "options", "cause"),
    [
        (1, {}, "effective sample size"),
        (60, {}, "effective sample size"),
        (1000, {"deterministic": True}, "without exploration"),
        (1000, {"pay": lambda _, picked: 0 * np.abs(picked)}, "Only 0 rewards are not 0"),
        (1000, {"pay": lambda _, picked: 1 * (np.arange(len(picked)) >= 4)}, "Only 4 rewards are not 1"),
    ],
)
def test_a_log_that_cannot_judge_fails_even_a_better_policy(good, poor, tmp_path, count, options, cause):
    (failure,) = rlserve.check(good, poor, **write_picks(poor, tmp_path, count, **options)).failures
    assert (failure.rule, cause in failure.message) == ("VALUE_NOT_JUDGED", True), failure


def test_the_reward_options_are_those_of_eval(good, poor, cli, tmp_path):
    log = write_picks(poor, tmp_path, 3000, pay=lambda _, picked: 1 * (picked > 2))
    clicks = [line for line in log["rewards"].read_text().splitlines() if line.endswith(",1")]
    log["rewards"].write_text("\n".join(["request,click", *clicks]))
    arguments = [*flags(log), "--id-column", "request", "--reward-column", "click"]
    assert "pass --missing-reward 0" in cli("check", poor, "--against", good, *arguments).err
    arguments += ["--missing-reward", 0, "--epsilon", 0.1]
    result = cli("check", poor, "--against", good, *arguments, "--format", "json")
    alone = json.loads(cli("eval", poor, *arguments, "--json").out)
    assert (result.status, json.loads(result.out)["files"][0]["drift"]["new_value"]) == (1, alone["dr"]["value"])


def test_a_default_that_the_application_overrides_is_a_warning_until_it_is_given(good, poor, tmp_path):
    log = write_picks(poor, tmp_path, 1000, epsilon=0.3)
    for settings, expected in (({}, [("value.epsilon", pytest.approx(0.3), 0)]), ({"epsilon": 0}, [])):
        findings = rlserve.check(good, poor, **log, log_settings=settings).findings
        assert [(each.place, each.old, each.new) for each in findings if each.rule == "SERVED_OTHERWISE"] == expected


@pytest.mark.parametrize(
    ("name", "cause"), [("recurrent", "recurrent"), ("gaussian", "continuous"), ("novice", "different observations")]
)
def test_a_policy_that_no_log_can_compare_is_a_finding(good, exported, tmp_path, name, cause):
    finding = verdict(rlserve.check(exported(name), good, **write_picks(good, tmp_path, 5)))
    assert (finding.rule, cause in finding.message) == ("VALUE_NOT_JUDGED", True)


def test_what_cannot_be_checked_is_an_error(good, cli, tmp_path):
    log, contract = write_picks(good, tmp_path, 5), tmp_path / "contract.json"
    contract.write_text('{"recurrent": false}')
    for arguments, cause in [
        (flags(log), "Pass the older one"),
        (["--against", contract, *flags(log)], "Pass the older one"),
        (["--against", good, *flags(log)[:2]], "go together"),
        (["--against", good, "--epsilon", 0.1], "--epsilon is for --logs"),
        (["--against", good, *flags(log), "--epsilon", 2], "epsilon"),
        (["--against", good, "--logs", tmp_path / "absent", *flags(log)[2:]], "Cannot read the log"),
    ]:
        result = cli("check", good, *arguments)
        assert (result.status, cause in result.err) == (2, True), result
    for options, cause in [
        ({"logs": log["logs"]}, "both logs and rewards"),
        (log | {"logs": 3}, "must be a path"),
        (log | {"log_settings": {"missing": 0}}, "missing_reward"),
    ]:
        with pytest.raises(rlserve.InputError, match=cause):
            rlserve.check(good, good, **options)
    damaged = edited(good, tmp_path / "p.onnx", manifest=lambda manifest: manifest["source"].update(training_sample=1))
    with pytest.raises(rlserve.InvalidModelError, match="training_sample"):
        rlserve.check(damaged, good, **log)


def test_a_log_cannot_judge_a_policy_that_was_trained_on_it(cli, tmp_path):
    old = POLICIES / "others/novice.onnx"
    seen, fresh = (write_log(rlserve.load(old), tmp_path, seed, 2000, epsilon=0.5) for seed in (0, 1))
    assert cli("train", "bandit", *seen, "--dir", tmp_path).status == 0
    new = rlserve.export(tmp_path / "models/bandit", tmp_path / "new.onnx")
    assert cli("check", new, "--against", old, *fresh).status == 0
    for command in (["check", new, "--against", old], ["check", old, "--against", new], ["eval", new]):
        result = cli(*command, *seen, *fresh)
        assert (result.status, "trained on decisions of this log" in result.out) == (1, True), result
        assert str(fresh[1]) + ", so" not in result.out
    assert "training_sample" not in cli("inspect", new).out
