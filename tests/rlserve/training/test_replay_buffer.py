"""A replay buffer is saved with the last checkpoint, so that a resumed run goes on as it would have."""

import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

import rlserve
from rlserve.training.algorithms.replay_buffer import ReplayBuffer
from rlserve.training.rollout.collector import Rollout
from tests.support.training import TINY, stored


class Slide(gym.Env):
    """Has no chance in it, and its episodes end with the rollouts. So a new episode is what would have come anyway."""

    observation_space = Box(-99, 99, (2,))

    def __init__(self, action_space, length, stop_at=0):
        self.action_space, self.length, self.left = action_space, length, stop_at

    def reset(self, *, seed=None, options=None):
        self.obs = np.zeros(2, np.float32)
        return self.obs, {}

    def step(self, action):
        self.left -= 1
        if self.left == 0:
            signal.raise_signal(signal.SIGTERM)
        self.obs = self.obs + np.float32([1, action - 0.5])
        return self.obs, float(self.obs[1]) ** 9, False, self.obs[0] == self.length, {}


@pytest.mark.parametrize(
    ("algorithm", "actions", "length", "own"),
    [
        ("sac", Box(0, 1, ()), 8, {}),
        ("dqn", Discrete(2), 8, {"target_sync": 64}),
        ("bandit", Discrete(2), 1, {"agent": "boltzmann"}),
    ],
)
def test_a_stopped_and_resumed_run_ends_with_the_same_bits(tmp_path, algorithm, actions, length, own):
    settings = TINY | own | {"steps": 256, "warmup_steps": 32, "updates": 2, "replay_size": 100, "dir": tmp_path}
    whole = rlserve.train(algorithm, lambda: Slide(actions, length), run_id="whole", **settings)
    with pytest.raises(SystemExit):
        rlserve.train(algorithm, lambda: Slide(actions, length, stop_at=70), **settings)

    resumed = rlserve.train(algorithm, lambda: Slide(actions, length), dir=tmp_path, resume=True)

    np.testing.assert_equal(*(stored(run) | {"save_counter": 0} for run in (resumed, whole)))
    assert {path.name for path in resumed.glob("ckpt-*.index")} == {"ckpt-0.index", "ckpt-128.index", "ckpt-256.index"}
    assert [path.name for path in resumed.rglob("*.npz")] == ["ckpt-256.replay.npz"]


def test_a_damaged_buffer_is_named_and_a_run_goes_on_without_one(tmp_path):
    run = rlserve.train("dqn", "CartPole-v1", dir=tmp_path, warmup_steps=16, updates=1, **TINY)
    file = run / "ckpt-64.replay.npz"
    for damaged in (file.read_bytes()[:-50], b"", b"text"):
        file.write_bytes(damaged)
        with pytest.raises(rlserve.InvalidModelError, match=r"ckpt-64\.replay\.npz is damaged.*delete it"):
            rlserve.train("dqn", dir=tmp_path, resume=True, steps=128)
    file.unlink()
    rlserve.train("dqn", dir=tmp_path, resume=True, steps=128, save_replay=False)
    assert (stored(run)["step"], list(run.glob("*.npz"))) == (128, [])


@given(st.integers(1, 4), st.integers(1, 4), st.integers(4, 30), st.integers(4, 12))
def test_steps_stay_with_their_successors_under_any_number_of_environments(tmp_path_factory, old, new, size, steps):
    path, x = tmp_path_factory.getbasetemp() / "replay.npz", 100 * np.arange(old) + np.arange(steps)[:, None]
    saved, restored, never = ReplayBuffer(size, old), ReplayBuffer(99, new), np.zeros(x.shape, bool)
    saved.add(Rollout({"x": x}, {"x": x + 1}, {}, np.ones(x.shape, np.float32), never, never))
    saved.save(path)

    restored.restore(path)

    assert len(restored) == len(saved) - len(saved) % new
    restored.add(Rollout(*[{"x": np.full((1, new), -1)}] * 2, {}, np.zeros((1, new)), *np.ones((2, 1, new), bool)))
    sample = restored.sample(np.random.default_rng(0), (300,), n_steps=3, gamma=1)
    np.testing.assert_array_equal(sample["next/x"] - sample["x"], sample["rewards"])


def test_a_run_that_replaces_another_does_not_inherit_its_buffer(tmp_path):
    settings = TINY | {"dir": tmp_path, "warmup_steps": 16, "updates": 1}
    rlserve.train("dqn", "CartPole-v1", **settings)
    assert not list(rlserve.train("dqn", "CartPole-v1", force=True, save_replay=False, **settings).glob("*.npz"))
