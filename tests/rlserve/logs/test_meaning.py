"""A log is read only with the meaning that it was written with."""

import numpy as np
import pytest

import rlserve
from tests.support.shop import COUNTRIES, OFFERS


def first_policy(folder, name, countries=COUNTRIES, offers=OFFERS, units="EUR"):
    observations = [{"name": "country", "labels": countries}, {"name": "basket", "units": units}]
    return rlserve.init({"observations": observations, "actions": [{"labels": offers}]}, folder / name)


def logged(path, day, paid=300):
    rng, log, rewards = np.random.default_rng(0), path.with_name(f"{day}.jsonl"), path.with_name(f"{day}.csv")
    log.unlink(missing_ok=True)
    obs = {"country": rng.integers(3, size=300), "basket": rng.random(300)}
    ids = rlserve.load(path).group(300, day, log=log).act(obs).decision_id
    rewards.write_text("id,reward\n" + "".join(f"{id},{rng.random()}\n" for id in ids[:paid]))
    return ["--logs", log, "--rewards", rewards]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"countries": ["FR", "DE", "US"]}, "'country' had the labels ['DE', 'FR', 'US'], and now has ['FR', 'DE'"),
        ({"offers": ["gift", *OFFERS]}, "'action' had the labels"),
        ({"units": "cent"}, "'basket' had the units ['EUR']"),
    ],
)
def test_other_labels_or_units_are_refused_by_every_reader(tmp_path, cli, change, message):
    old, new = first_policy(tmp_path, "old"), first_policy(tmp_path, "new", **change)
    flags, train = logged(old, 1), ["train", "bandit", "--dir", tmp_path]
    for command in (["eval", new], ["check", new, "--against", new], [*train, "--like", new], train + logged(new, 2)):
        result = cli(*command, *flags)
        assert (result.status, message in result.err) == (2, True), result
    report = rlserve.check(new, old, logs=flags[1], rewards=flags[3])
    assert message in next(each.message for each in report.failures if each.rule == "VALUE_NOT_JUDGED")


def test_choices_may_be_added_at_the_end(tmp_path, cli):
    new = first_policy(tmp_path, "new", countries=[*COUNTRIES, "UK"])
    assert cli("eval", new, *logged(first_policy(tmp_path, "old"), 1)).status == 0


def test_a_resumed_run_does_not_pass_over_late_rewards(tmp_path, cli):
    policy, train = first_policy(tmp_path, "p"), ["train", "bandit", "--dir", tmp_path, "--missing-reward", 0]
    assert cli(*train, *logged(policy, 1, paid=30)).status == 0
    assert "300 of them are in the run already" in cli(*train, "--resume", *logged(policy, 1, paid=30)).err
    assert "270 decisions have other rewards" in cli(*train, "--resume", *logged(policy, 1)).err


def test_a_number_never_picks_another_choice_than_its_label(tmp_path):
    policy = rlserve.load(first_policy(tmp_path, "p", countries=["1", "2", "3"]))
    for given in (1, "1"):
        policy.decide({"country": given, "basket": 0}, id=str(type(given)), log=tmp_path / "log")
    assert (tmp_path / "log").read_text().count('"obs":{"country":1,') == 2
    with pytest.raises(rlserve.InputError, match=r"is True.*not the label of one choice"):
        policy.decide({"country": True, "basket": 0}, id=0)
    with pytest.raises(rlserve.InputError, match="the number 1 would get another choice than '1'"):
        first_policy(tmp_path, "q", countries=["1", "2", "5"])
