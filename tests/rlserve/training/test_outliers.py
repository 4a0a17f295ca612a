"""One wild reading does not spoil a run."""

import numpy as np
import pytest

import rlserve
from rlserve.training.nn.normalizer import RewardLimit
from tests.support.envs import Spoiled
from tests.support.training import TINY, stored

SPOILS = {"observation": lambda obs, *rest: (obs * 0 + 1e6, *rest), "reward": lambda obs, _, *rest: (obs, 1e6, *rest)}


@pytest.mark.parametrize("at", [1, 200])
@pytest.mark.parametrize("spoil", SPOILS)
def test_the_normalisers_stay_of_the_size_of_a_clean_runs(tmp_path, spoil, at):
    def variances(run_id, at):
        settings = TINY | {"steps": 1024, "rollout_steps": 64, "envs": 1, "epochs": 1}
        run = rlserve.train("ppo", lambda: Spoiled(at, SPOILS[spoil]), dir=tmp_path, run_id=run_id, **settings)
        return np.hstack([value for name, value in stored(run).items() if name.endswith("variance")])

    assert (variances("spoiled", at) < 10 * variances("clean", 0)).all()


def test_a_large_reward_that_recurs_soon_counts_whole():
    limit, rewards = RewardLimit(), np.array([1.0] * 99 + [5000.0])
    assert [limit(rewards)[-1] for _ in range(5)] == [10, 100, 1000, 5000, 5000]


def test_rewards_that_are_all_large_are_not_clipped():
    rewards = np.linspace(-1e6, 1e6, 100)
    np.testing.assert_array_equal(RewardLimit()(rewards), rewards)
