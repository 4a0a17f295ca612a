import json

import numpy as np
import pytest
from gymnasium import spaces
from scipy import special

import rlserve
from tests.support.envs import Aim, Spaces, Spoiled
from tests.support.inputs import batch
from tests.support.originals import graph
from tests.support.policies import stored


def rules(report):
    return [finding.rule for finding in report.findings]


def test_reordered_observations_are_caught_by_the_return_alone_and_another_seed_passes(cli):
    old, other_seed, reversed_pole = (stored(f"others/pole_{name}") for name in ("0", "1", "reversed"))
    assert rlserve.check(other_seed, old).findings == rlserve.check(reversed_pole, old).findings == ()

    result = cli(
        "check", other_seed, reversed_pole, "--against", old, "--drift", "--env", "CartPole-v1", "--format=json"
    )

    good, bad = json.loads(result.out)["files"]
    assert (result.status, good["findings"], [each["rule"] for each in bad["findings"]]) == (1, [], ["RETURN_DROPPED"])
    assert bad["drift"]["new_return"] < 100 < 400 < good["drift"]["new_return"]
    assert 0.5 < good["drift"]["agreement"] < 1


def test_a_policy_does_not_drift_from_itself_in_the_environment_that_it_names(cartpole):
    drift = rlserve.check(cartpole, cartpole, drift={"episodes": 2, "min_agreement": 1, "max_kl": 0}).drift
    assert (drift["agreement"], drift["kl"], drift["new_return"]) == (1, 0, drift["old_return"])


def test_an_engines_rounding_is_not_drift(exported, tmp_path):
    obs, mask = batch(np.random.default_rng(0), 200)
    np.savez(tmp_path / "steps.npz", **obs, mask__move=mask)
    settings = {"observations": tmp_path / "steps.npz", "max_distance": 0, "max_kl": 0}
    report = rlserve.check(exported("recurrent"), exported("recurrent"), drift=settings)
    assert (report.drift, rules(report)) == ({"steps": 200, "agreement": 1, "kl": 0, "distance": 0}, [])


def test_agreement_and_kl_on_a_recording_equal_their_closed_forms(exported, tmp_path):
    logits, shift = np.random.default_rng(0).normal(size=(300, 10)), np.linspace(0, 1, 10, dtype=np.float32)
    new = rlserve.export(
        lambda x: x + shift, tmp_path / "new.onnx", {"observations": [{"shape": 10}], "actions": [{"sizes": 10}]}
    )
    np.savez(tmp_path / "steps.npz", logits)
    settings = {"observations": tmp_path / "steps.npz"}

    report = rlserve.check(new, exported("ten_classes"), drift=settings | {"max_kl": 0.01})

    kl = special.rel_entr(special.softmax(logits, 1), special.softmax(logits + shift, 1)).sum(1).mean()
    agreement = np.mean(logits.argmax(1) == (logits + shift).argmax(1))
    assert report.drift == pytest.approx({"steps": 300, "agreement": agreement, "kl": kl}, rel=1e-4)
    assert rules(report) == ["AGREEMENT_LOW", "KL_HIGH"]
    assert rlserve.check(new, exported("ten_classes"), drift=settings | {"min_agreement": 0.5}).ok


def test_distance_is_a_share_of_the_actions_range(exported, tmp_path):
    np.savez(tmp_path / "steps.npz", obs=[[0, 0, 1, 1], [0, 0, 1, 3]])
    report = rlserve.check(exported("beta"), exported("tanh_gaussian"), drift={"observations": tmp_path / "steps.npz"})
    assert (report.drift["distance"], "DISTANCE_HIGH" in rules(report)) == (pytest.approx(0.5), True)


def test_a_recording_may_have_masks_and_resets_for_a_recurrent_policy(exported, tmp_path):
    obs, mask = batch(np.random.default_rng(0), 40)
    mask[:] = [0, 0, 1, 0, 0]
    np.savez(tmp_path / "steps.npz", **obs, mask__move=mask, reset=np.arange(40) % 10 == 0)
    drift = rlserve.check(
        exported("retrained"), exported("recurrent"), drift={"observations": tmp_path / "steps.npz"}
    ).drift
    assert (drift["agreement"], drift["kl"], drift["distance"] > 0.1) == (1, 0, True)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"obs": np.array([{}], object)}, "pickled objects are never loaded"),
        ({"obs": np.zeros((3, 10)), "resets": np.zeros(3)}, "Did you mean 'reset'"),
        ({"obs": np.zeros((3, 10)), "reset": np.zeros(2)}, "one row for every step"),
        ({"obs": np.zeros((0, 10))}, "one row for every step"),
        ({"obs": np.zeros((3, 9))}, r"step 0 of .*steps\.npz.* must have shape \(10,\)"),
    ],
)
def test_a_wrong_recording_is_an_error(exported, tmp_path, arrays, message):
    np.savez(tmp_path / "steps.npz", **arrays)
    with pytest.raises(rlserve.InputError, match=message):
        rlserve.check(exported("ten_classes"), exported("ten_classes"), drift={"observations": tmp_path / "steps.npz"})


def test_drift_that_cannot_be_measured_does_not_pass(exported, tmp_path):
    np.savez(tmp_path / "steps.npz", np.zeros((3, 10)))
    report = rlserve.check(
        exported("branches"), exported("ten_classes"), drift={"observations": tmp_path / "steps.npz"}
    )
    assert "DRIFT_NOT_MEASURED" in [finding.rule for finding in report.failures]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"angles": spaces.Box(-3.14, 3.14, (3,), np.float64)}, []),
        ({"angles": spaces.Box(-3.14, 3.14, (4,))}, ["SHAPE_CHANGED"]),
        ({"angles": spaces.Box(-180, 180, (3,))}, ["OBSERVATION_BOUNDS_NARROWED"] * 2),
        ({"torque": spaces.Box(-2, 1, (2,))}, ["ACTION_BOUNDS_WIDENED"]),
        ({"grip": spaces.Discrete(3, start=1)}, ["START_CHANGED"]),
        ({"dt": 0.05}, ["CONTROL_PERIOD_CHANGED"]),
    ],
)
def test_against_an_environment(exported, changes, expected):
    def make():
        parts = {
            "angles": spaces.Box(-3.14, 3.14, (3,)),
            "torque": spaces.Box(-2, 2, (2,)),
            "grip": spaces.Discrete(3),
        } | changes
        env = Spaces(
            spaces.Dict({"gear": spaces.Discrete(3), "angles": parts["angles"]}),
            spaces.Dict({"grip": parts["grip"], "torque": parts["torque"]}),
        )
        env.dt = changes.get("dt", 0.02)
        return env

    assert rules(rlserve.check(exported("arm"), env=make)) == expected


def test_one_inverted_joint_among_many_is_caught_and_named(tmp_path):
    spec = {"observations": [{"shape": 12}], "actions": [{"distribution": "deterministic", "low": -1, "high": 1}]}
    signs = np.where(np.arange(12) == 7, -1, 1).astype(np.float32)
    old, new = (rlserve.export(m, tmp_path / n, spec) for n, m in (("a", lambda x: x), ("b", lambda x: x * signs)))
    np.savez(tmp_path / "steps.npz", np.full((5, 12), 0.25))
    (finding,) = rlserve.check(new, old, drift={"observations": tmp_path / "steps.npz"}).findings
    assert (finding.rule, finding.new, "action[7]" in finding.message) == ("DISTANCE_HIGH", 0.25, True)


def test_returns_that_are_nan_or_partial_do_not_pass_quietly(cartpole):
    report = rlserve.check(
        cartpole, cartpole, env=lambda: Spoiled(5, lambda o, r, *rest: (o, np.nan, *rest)), drift=True
    )
    assert (report.ok, rules(report)) == (False, ["DRIFT_NOT_MEASURED"])
    assert rules(rlserve.check(cartpole, cartpole, drift={"max_steps": 5})) == ["EPISODES_CUT_OFF"]
    assert {"SHAPE_CHANGED", "DRIFT_NOT_MEASURED"} < set(
        rules(rlserve.check(cartpole, cartpole, env="Pendulum-v1", drift=True))
    )


@pytest.mark.parametrize(("miss", "expected"), [(1.9, ["RETURN_DROPPED"]), (0.6, ["RETURN_DROPPED"]), (0.4, [])])
def test_a_significant_drop_of_over_five_percent_fails(tmp_path, miss, expected):
    def make():
        env = Aim()
        env.bias = 10.0
        return env

    def aim(name, miss):
        action = {"distribution": "deterministic", "low": 5, "high": 15}
        spec = {"observations": [{"shape": 1, "low": 990, "high": 1010}], "actions": [action]}
        model = graph("g (float[N,1] x) => (float[N,1] y) { y = Sub(x, b) }", b=np.float32(990 - miss))
        return rlserve.adopt(model.SerializeToString(), tmp_path / name, spec).path

    assert rules(rlserve.check(aim("new", miss), aim("old", 0), env=make, drift=True)) == expected
