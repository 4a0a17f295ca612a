"""Wrappers that the trainer takes over, and those that it records."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

import rlserve
from tests.support.envs import Aim, Treadmill
from tests.support.training import TINY, curves, stored, train_and_load


def as_in_cleanrl(env):
    env = wrappers.NormalizeObservation(env)
    env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def rescaled(bound=1.0):
    return wrappers.RescaleAction(Aim(), np.float32(-bound), np.float32(bound))


def test_training_under_normalisers_gives_the_weights_of_the_bare_environment(tmp_path):
    wrapped = rlserve.train("ppo", lambda: as_in_cleanrl(Aim()), dir=tmp_path / "a", normalize=False, **TINY)
    expected, found = stored(rlserve.train("ppo", Aim, dir=tmp_path / "b", **TINY)), stored(wrapped)
    np.testing.assert_equal(found, expected)
    assert next(value for name, value in found.items() if name.endswith("obs_mean")) == pytest.approx(1000, abs=3)


def test_returns_are_in_the_environments_units(tmp_path):
    settings = TINY | {"eval_freq": 64}
    found = curves(rlserve.train("ppo", lambda: wrappers.NormalizeReward(Treadmill(True)), dir=tmp_path, **settings))
    assert found["Environment/Cumulative Reward"] == found["Evaluation/Return"] == {64: 4}


def test_another_transform_of_normalised_values_is_refused(tmp_path):
    def make():
        env = wrappers.NormalizeObservation(gym.make("CartPole-v1"))
        return wrappers.TransformObservation(env, np.tanh, env.observation_space)

    with pytest.raises(rlserve.InputError, match="TransformObservation works on normalised values"):
        rlserve.train("ppo", make, dir=tmp_path, **TINY)
    assert not (tmp_path / "models").exists()


def test_a_wrapper_that_changes_what_numbers_mean_must_be_there_afterwards(tmp_path):
    policy = train_and_load(tmp_path, "ppo", rescaled, **TINY)
    assert policy.manifest["wrappers"] == ["RescaleAction([-1, 1] to [5, 15])"]
    assert rlserve.check(policy, env=lambda: wrappers.RecordEpisodeStatistics(rescaled())).ok
    for other in (Aim, lambda: rescaled(2.0)):
        assert "WRAPPERS_CHANGED" in [each.rule for each in rlserve.check(policy, env=other).failures]

    def shifted():
        return wrappers.TransformAction(rescaled(), lambda action: -action, rescaled().action_space)

    with pytest.raises(rlserve.IncompatibleModelError, match="wrappers"):
        rlserve.train("ppo", shifted, dir=tmp_path, resume=True, steps=128)


def test_a_frame_skip_is_recorded_where_there_is_no_dt(tmp_path):
    policy = train_and_load(tmp_path, "ppo", lambda: wrappers.MaxAndSkipObservation(gym.make("CartPole-v1")), **TINY)
    assert [each.rule for each in rlserve.check(policy, env="CartPole-v1").failures] == ["WRAPPERS_CHANGED"]
