"""One wild reading does not spoil a run."""

import itertools

import gymnasium as gym
import numpy as np
import pytest

import rlserve
from rlserve.training.nn.normalizer import OutlierLimit
from tests.support.envs import Spoiled
from tests.support.training import TINY, stored, train_and_load


class Arms(gym.Env):
    """Each arm pays its own element of the context. The hundredth context or reward reads as 1e6."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, wild):
        self.wild, self.count = wild, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context, self.count = self.np_random.uniform(-1, 1, 2).astype(np.float32), self.count + 1
        return self.read("context", self.context), {}

    def step(self, action):
        return self.context, self.read("reward", float(self.context[action])), True, False, {}

    def read(self, what, value):
        return value + 1e6 * ((what, self.count) == (self.wild, 100))


def test_the_normalisers_stay_of_the_size_of_a_clean_runs(tmp_path):
    def spoil(obs, _, *rest):
        return obs * 0 + 1e6, 1e6, *rest

    def variances(run_id, at):
        settings = TINY | {"steps": 1024, "rollout_steps": 64, "envs": 1, "epochs": 1}
        run = rlserve.train("ppo", lambda: Spoiled(at, spoil), dir=tmp_path, run_id=run_id, **settings)
        return np.hstack([value for name, value in stored(run).items() if name.endswith("variance")])

    assert (np.maximum(variances("early", 1), variances("late", 200)) < 10 * variances("clean", 0)).all()


def test_a_rare_large_reward_counts_in_full_from_its_third_time():
    limit, rewards = OutlierLimit().clipped, np.array([1.0] * 99 + [5000.0])
    assert [limit(rewards)[-1] for _ in range(4)] == [10, 10, 5000, 5000]
    assert OutlierLimit().clipped(np.tile(rewards, 3)).sum() == 3 * rewards.sum()


@pytest.mark.parametrize("wild", ["context", "reward"])
def test_a_linear_bandit_still_finds_the_best_arms(tmp_path, wild):
    policy = train_and_load(tmp_path, "bandit", lambda: Arms(wild), steps=2000, envs=1, rollout_steps=32, epsilon=0.3)
    obs = np.random.default_rng(0).uniform(-1, 1, (1000, 2))
    assert np.mean(policy.group(1000, deterministic=True).act(obs).action == obs.argmax(axis=1)) > 0.95


def test_rewards_that_are_all_large_are_not_clipped():
    rewards = np.linspace(-1e6, 1e6, 100)
    np.testing.assert_array_equal(OutlierLimit().clipped(rewards), rewards)


def test_ppo_scales_rewards_by_the_rare_large_ones_too(tmp_path):
    """On the scale of the usual rewards, it learns to avoid the arm that pays 1000 once in 100 pulls."""

    def make():
        steps = itertools.count(1)
        return gym.wrappers.TransformReward(Arms(None), lambda _: 1.0 if next(steps) % 100 else 1000.0)

    run = rlserve.train("ppo", make, dir=tmp_path, **TINY | {"steps": 1000, "rollout_steps": 500, "epochs": 1})
    assert stored(run)["weights/stats_return_variance"] == pytest.approx(0.01 * 0.99 * 999**2, rel=0.01)
