"""Labels in place of numbers, and bare numbers in place of arrays."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlserve
from tests.support.editing import edited
from tests.support.shop import COUNTRIES, OFFERS, VISITOR

pytestmark = pytest.mark.usefixtures("exported")  # That runs each test on both engines.

GRID = {"sizes": [2, 3], "start": [-1, 5], "labels": ["no", "yes", "yes", "no", "maybe"]}
VALUES = [{"no": -1, "yes": 0}, {"yes": 5, "no": 6, "maybe": 7}]


@pytest.fixture(scope="module")
def branches(tmp_path_factory):
    contract = {"observations": [GRID], "actions": [{"name": "pick", **GRID}, {"name": "plain", "sizes": 2}]}
    return rlserve.load(rlserve.init(contract, tmp_path_factory.mktemp("branches") / "p.onnx"))


def logged(path):
    return [json.loads(line)["obs"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize("gear", ["low", "mid", "high"])
def test_a_label_acts_as_its_number_does(exported, tmp_path, gear):
    def name_gears(manifest):
        manifest["observations"][2]["labels"] = ["low", "mid", "high"]

    policy = rlserve.load(edited(exported("recurrent"), tmp_path / "p.onnx", manifest=name_gears))
    obs, number = {"joints": [0, 1, 2], "Camera": [[1, 2], [3, 4]]}, {"low": -1, "mid": 0, "high": 1}[gear]
    by_label, by_number = (policy.agent(0).act(obs | {"gear": each}, [1] * 5) for each in (gear, number))
    assert by_label.log_prob == by_number.log_prob


@pytest.mark.parametrize("listed", [list, tuple, np.array, lambda x: np.array(x, object)])
def test_groups_take_lists_of_labels_and_the_log_has_numbers_that_replay(cli, shop, tmp_path, listed):
    policy, log = rlserve.load(shop), tmp_path / "log"
    decision = policy.group(3, 0, log=log).act({"country": listed(["US", "DE", "FR"]), "basket": [4, 5, 6]})
    policy.group(["a", "b"], 0, log=log).act({"country": ["FR", 2], "basket": [[7], [8]]})
    alone = policy.decide({"country": np.str_("US"), "basket": np.float32(9)}, id="c", log=log)
    assert logged(log) == [{"country": c, "basket": [b]} for c, b in zip([2, 0, 1, 1, 2, 2], range(4, 10), strict=True)]
    assert (decision.label, alone.label) == ([OFFERS[each] for each in decision.action], OFFERS[alone.action])
    assert cli("replay", shop, log).out == "6 decisions replayed, 0 differ.\n"


@given(st.lists(st.tuples(*(st.sampled_from(list(each)) for each in VALUES)), max_size=4))
def test_each_branch_has_its_own_labels_and_start(branches, tmp_path_factory, rows):
    log = tmp_path_factory.mktemp("log") / "log"
    decision = branches.group(len(rows), 0, log=log).act(rows)

    def numbers(labels):
        return [[VALUES[branch][label] for branch, label in enumerate(row)] for row in labels]

    assert logged(log) == numbers(rows)
    assert numbers(decision.label["pick"]) == decision.action["pick"].tolist()
    assert decision.label["plain"] is None


@pytest.mark.parametrize(
    ("change", "message", "ids"),
    [
        ({"country": ["DE", "fr"]}, r"'fr' in row 1 \(agent 'b'\).* Did you mean 'FR'", ("b",)),
        ({"country": ["", "DE"]}, "Choose from: " + ", ".join(map(repr, COUNTRIES)), ("a",)),
        ({"country": ["DE", 3]}, "is 3 in row 1", ("b",)),
        ({"country": ["DE"]}, "has 1 rows", ()),
        ({"country": "DE"}, "one row for each agent", ()),
        ({"basket": 1}, "one row for each agent", ()),
        ({"basket": [1, np.nan]}, "is nan in row 1", ("b",)),
        ({"basket": ["1", "2"]}, "real numbers", ()),
    ],
)
def test_a_wrong_label_names_the_right_ones(shop, change, message, ids):
    with pytest.raises(rlserve.InputError, match=message) as refusal:
        rlserve.load(shop).group(["a", "b"]).act({"country": ["DE"] * 2, "basket": [1, 2]} | change)
    assert refusal.value.ids == ids


def test_a_label_that_two_choices_share_is_refused(shop, tmp_path):
    path = edited(shop, tmp_path / "p.onnx", manifest=lambda m: m["observations"][0].update(labels=["DE", "FR", "DE"]))
    with pytest.raises(rlserve.InputError, match="not the label of one choice"):
        rlserve.load(path).agent().act(VISITOR)


def test_a_decision_keeps_its_label_when_pickled_and_has_none_without_labels(shop, loaded):
    decision = rlserve.load(shop).decide(VISITOR, id=1)
    copy = pickle.loads(pickle.dumps(decision))
    assert (copy.label, copy.policy_id) == (decision.label, decision.policy_id)
    assert loaded("gaussian").decide([1] * 4, id=1).label is None
