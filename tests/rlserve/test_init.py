"""A first policy from a contract alone."""

import json
import math

import numpy as np
import pytest
from scipy import stats

import rlserve
from tests.support.cli import python
from tests.support.policies import stored
from tests.support.shop import CONTRACT, OFFERS, VISITOR


def entry_of(tmp_path, observation):
    path = rlserve.init({"observations": [observation], "actions": [{"sizes": 2}]}, tmp_path / "p.onnx")
    (entry,) = rlserve.load(path).manifest["observations"]
    return entry


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
@pytest.mark.parametrize("mask", [[1, 1, 1], [1, 0, 1]])
def test_each_allowed_choice_has_the_same_chance_and_says_so(shop, engine, mask):
    group, allowed = rlserve.load(shop, engine=engine).group(6000, seed=0), np.flatnonzero(mask)
    decision = group.act({"country": ["DE", "US"] * 3000, "basket": np.arange(6000)}, [mask] * 6000)
    choices, counts = np.unique(decision.action, return_counts=True)
    assert choices.tolist() == allowed.tolist()
    assert stats.chisquare(counts).pvalue > 0.01
    np.testing.assert_allclose(decision.log_prob, -math.log(len(allowed)), rtol=1e-6)


def test_a_continuous_action_is_uniform_between_its_bounds(tmp_path):
    actions = [{"name": "price", "low": 1, "high": 5}, {"name": "slots", "sizes": [2, 3]}]
    policy = rlserve.load(rlserve.init({"observations": [{}], "actions": actions}, tmp_path / "p.onnx"))
    decision = policy.group(4000, seed=0).act(np.zeros(4000))
    assert stats.kstest(decision.action["price"], stats.uniform(1, 4).cdf).pvalue > 0.01
    np.testing.assert_allclose(decision.log_prob, -math.log(4 * 2 * 3), atol=1e-4)


@pytest.mark.parametrize(
    ("stated", "shape", "sizes"),
    [
        ({"name": "age"}, [], None),
        ({"labels": ["a", "b", "c"]}, [], [3]),
        ({"labels": ["a", "b", "c"], "shape": 1}, [1], [3]),
        ({"labels": ["a", "b", "c"], "shape": 3}, [3], None),
        ({"labels": ["x", "y"], "units": "m"}, [2], None),
        ({"labels": ["x", "y"], "dtype": "float"}, [2], None),
        ({"low": [0, 0], "high": 1}, [2], None),
        ({"dtype": "bool"}, [], [2]),
        ({"sizes": 7, "start": 1}, [], [7]),
        ({"sizes": [2, 3], "labels": list("abcde")}, [2], [2, 3]),
        ({"sizes": 2, "shape": [2, 2]}, [2, 2], [2] * 4),
        ({"shape": [4, 4, 3], "dtype": "uint8"}, [4, 4, 3], None),
    ],
)
def test_an_entry_means_what_it_seems_to(tmp_path, stated, shape, sizes):
    entry = entry_of(tmp_path, stated)
    assert (entry["shape"], entry.get("sizes")) == (shape, sizes)


def test_it_passes_its_contract_strictly_and_so_does_the_full_one(cli, shop, tmp_path):
    full = json.loads(cli("inspect", shop, "--contract").out)
    more = {"control_period": 2, "trainer": "rlserve", "recurrent": False, "metadata": {"team": "growth"}}
    for contract in (CONTRACT, full, CONTRACT | more | {"defaults": {"temperature": 2, "epsilon": 0.1}}):
        (tmp_path / "contract.json").write_text(json.dumps(contract))
        assert cli("init", tmp_path / "contract.json", "-o", tmp_path / "p.onnx").status == 0
        assert rlserve.check(tmp_path / "p.onnx", contract, strict=True).findings == ()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": []}, "has no action"),
        ({"observations": []}, "has no observation"),
        ({"observations": [{}, {}]}, "each needs a name"),
        ({"observations": [{"labels": ["a", "b", "c"], "shape": 2}]}, "3 labels, and the shape has 2"),
        ({"observations": [{"name": "a", "path": "x"}, {"name": "b", "path": "x"}]}, "one path"),
        ({"observations": [{"scale": 2}]}, r"cannot meet .*\.scale"),
        ({"actions": [{"name": "offer"}]}, "'offer', there is nothing to choose from"),
        ({"actions": [{"labels": []}]}, "labels is empty"),
        ({"actions": [{"labels": ["a", "b", "a"]}]}, "2 choices have the label 'a'"),
        ({"actions": [{"labels": ["a", "b"], "sizes": 3}]}, "2 labels"),
        ({"actions": [{"low": 0}]}, "finite low and high"),
        ({"actions": [{"low": 1, "high": 1}]}, "finite low and high"),
        ({"defaults": {"temperature": 0}}, "does not choose at random"),
        ({"extras": ["value"]}, "cannot meet .*value"),
    ],
)
def test_a_contract_that_cannot_be_met_is_refused_by_its_cause(tmp_path, change, message):
    with pytest.raises(rlserve.InputError, match=message):
        rlserve.init(CONTRACT | change, tmp_path / "p.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("notes.txt", b"mine", "not an earlier export"), ("p.onnx", stored("linucb").read_bytes(), "trained policy")],
    ids=["text", "trained"],
)
def test_only_a_uniform_policy_is_replaced(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(rlserve.InputError, match=cause):
        rlserve.init(CONTRACT, tmp_path / name)
    assert (tmp_path / name).read_bytes() == content


def test_it_needs_only_the_base_install_and_gives_the_same_bytes(shop, tmp_path):
    code = """
import json, sys
sys.modules.update(dict.fromkeys(["tensorflow", "gymnasium", "torch", "orjson", "scipy"]))
import rlserve
rlserve.init(json.loads(sys.argv[1]), sys.argv[2])
"""
    python(code, json.dumps(CONTRACT), tmp_path / "p.onnx")
    assert (tmp_path / "p.onnx").read_bytes() == shop.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["linucb", "thompson", "epsilon_greedy"])
def test_its_log_trains_a_successor_that_keeps_the_labels_and_explores(cli, shop, tmp_path, agent):
    log, rewards, countries = tmp_path / "log", tmp_path / "rewards", ["DE", "FR"] * 300
    made = rlserve.load(shop).group(600, 0, log=log).act({"country": countries, "basket": [1] * 600})
    liked = {"DE": OFFERS[2], "FR": OFFERS[1]}
    rows = (f"{id},{label == liked[c]}" for id, label, c in zip(made.decision_id, made.label, countries, strict=True))
    rewards.write_text("\n".join(["decision_id,reward", *rows]))
    flags = ["--like", shop, "--dir", tmp_path, "--set", f"agent={agent}", "--steps", 4000]
    assert cli("train", "bandit", "--logs", log, "--rewards", rewards, *flags).status == 0
    new = rlserve.export(tmp_path / "models/bandit", tmp_path / "new.onnx")
    assert rlserve.check(new, shop, strict=True).ok
    assert rlserve.check(new, CONTRACT, strict=True).ok
    assert rlserve.load(new).decide(VISITOR, id=0, deterministic=True).label == liked["DE"]
    assert rlserve.load(new).decide(VISITOR, id=0, extras=["probs__offer"]).extras["probs__offer"].min() > 0
