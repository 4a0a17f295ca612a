"""A Gymnasium vector environment trains as it is, and episodes' own statistics are reported."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rlserve
from rlserve.environments.statistics import episode_statistics
from tests.support.envs import Spaces
from tests.support.kinds import ARMS, MIXED, NESTED, two_of_four
from tests.support.training import TINY, curves, mean_return, stored, train_and_load

modes = pytest.mark.parametrize("mode", AutoresetMode)
SETTINGS = {key: value for key, value in TINY.items() if key != "envs"}


class Counting(gym.Env):
    """Shows its step's number, and pays the next one. Action `t % 2` is forbidden."""

    observation_space, action_space = Dict({"t": Box(0, 9, ())}), Discrete(3)

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.results()

    def step(self, action):
        assert action != self.t % 2
        self.t += 1
        obs, info = self.results()
        if ended := self.t == self.length:
            info |= {"is_success": self.length > 2, "score": {"laps": self.length}, "note": "text"}
        return obs, float(self.t), ended, False, info

    def results(self):
        return {"t": np.array(self.t, np.float32)}, {"action_mask": np.arange(3) != self.t % 2}


gym.register("Counting-v0", Counting)


@modes
def test_every_step_that_is_learnt_from_is_a_real_one(tmp_path, mode):
    envs = SyncVectorEnv([lambda: Counting(2), lambda: Counting(7)], autoreset_mode=mode)

    run = rlserve.train("dqn", envs, dir=tmp_path, warmup_steps=16, updates=1, **SETTINGS | {"steps": 96})

    with np.load(run / "ckpt-96.replay.npz") as replay:
        now, following, ended = replay["obs__t"], replay["next/obs__t"], replay["ended"]
        np.testing.assert_array_equal([following, replay["rewards"]], [now + 1] * 2)
        np.testing.assert_array_equal(replay["terminated"], following == [2, 7])
        np.testing.assert_array_equal(replay["mask__action"].argmin(axis=2), now % 2)
    assert now.shape == (48, 2)
    np.testing.assert_array_equal(now[1:][~ended[:-1]], following[:-1][~ended[:-1]])
    logged = {tag: values[96] for tag, values in curves(run).items()}
    long = logged["Episode/is_success"]
    assert 0.2 < long < 0.3
    assert logged["Episode/score/laps"] == logged["Environment/Episode Length"] == pytest.approx(2 + 5 * long)
    assert logged["Environment/Cumulative Reward"] == pytest.approx(3 + 25 * long)
    assert not envs.closed


@modes
def test_a_function_that_makes_a_batch_trains_as_one_that_makes_each(tmp_path, mode):
    """With memory, so a state that a skipped step had moved would show. No step is dropped, as all end together."""
    settings = SETTINGS | {"memory": "gru", "eval_freq": 64, "eval_episodes": 3, "steps": 32, "envs": 2}

    def batch():
        return SyncVectorEnv([lambda: Counting(16)] * 2, autoreset_mode=mode)

    runs = [rlserve.train("ppo", env, dir=tmp_path / env.__name__, **settings) for env in (batch, lambda: Counting(16))]
    np.testing.assert_equal(*({k: v for k, v in stored(run).items() if k != "run"} for run in runs))
    for run in runs:
        assert (curves(run)["Evaluation/Return"], curves(run)["Evaluation/is_success"]) == ({32: 136}, {32: 1})


class MaskedByMethod(Spaces):
    def _info(self):
        super()._info()
        return {}

    def action_masks(self):
        return self.mask


@pytest.mark.parametrize(
    "make",
    [
        lambda: SyncVectorEnv([lambda: Spaces(NESTED, MIXED["arm"])] * 3),
        lambda: SyncVectorEnv([lambda: MaskedByMethod(Box(0, 1, (2,)), ARMS, 5, two_of_four)] * 3),
        lambda: gym.wrappers.vector.DictInfoToList(SyncVectorEnv([Counting] * 3)),
        pytest.param(lambda: AsyncVectorEnv([Counting] * 3, context="spawn"), marks=pytest.mark.slow),
    ],
    ids=["nested spaces", "masks from a method", "a list of infos", "in processes"],
)
def test_other_forms_train(tmp_path, make):
    """The environments raise on an action that is forbidden, or is not of their space."""
    assert stored(rlserve.train("ppo", make, dir=tmp_path, **SETTINGS))["step"] == 96


@pytest.mark.slow
def test_ppo_learns_on_gymnasiums_numpy_cartpole(tmp_path):
    envs = gym.make_vec("CartPole-v1", 8, "vector_entry_point")
    policy = train_and_load(tmp_path, "ppo", envs, steps=25_000, rollout_steps=32)
    assert mean_return(policy, gym.make("CartPole-v1"), episodes=10) > 200  # Random play gets 22.


@pytest.mark.parametrize(
    ("inside", "outside", "settings", "message"),
    [
        ([gym.wrappers.NormalizeObservation], None, {}, "has NormalizeObservation.*Remove it"),
        ([], gym.wrappers.vector.NormalizeReward, {}, "has NormalizeReward"),
        ([], None, {"envs": 8}, "envs is 8, but the vector environment has 2"),
        ([], None, {"subprocess": True}, "subprocess cannot be used"),
        ([], None, {"eval_freq": 10}, "Evaluation needs an environment of its own"),
    ],
)
def test_what_cannot_hold_for_a_batch_is_refused(tmp_path, inside, outside, settings, message):
    envs = gym.make_vec("CartPole-v1", 2, "sync", wrappers=inside)
    with pytest.raises(rlserve.InputError, match=message):
        rlserve.train("ppo", outside(envs) if outside else envs, dir=tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def test_eval_reports_the_environments_own_statistics(tmp_path, cli):
    train_and_load(tmp_path, "ppo", "Counting-v0", **TINY)
    assert cli("eval", tmp_path / "policy.onnx").out.endswith("\n  is_success: mean 1\n  score/laps: mean 3\n")
    found = json.loads(cli("eval", tmp_path / "policy.onnx", "--json").out)["statistics"]
    assert found["is_success"] == {"mean": 1, "episodes": 20}


def test_statistics_are_the_finite_numbers_and_flags():
    info = {"a": np.True_, "b": np.array([2.5]), "c": np.nan, "d": np.ones(2), "e": None, 7: 1, "f": np.array("x")}
    assert episode_statistics(info | {"episode": {"r": 1, "t": 0.1, "own": 4}}) == {
        "a": 1,
        "b": 2.5,
        "7": 1,
        "episode/own": 4,
    }
