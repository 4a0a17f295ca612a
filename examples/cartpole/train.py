"""Makes cartpole.onnx and cartpole.wasm again: python examples/cartpole/train.py"""

import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

import rlserve

HERE = Path(__file__).parent
HARDEST_PUSH = 2.0  # rad/s, a little more than the page's.
STEPS_BETWEEN_PUSHES = 100


class Pushed(gym.Wrapper):
    """Pushes the pole now and then, and pays most for a still pole in the middle of the track."""

    def step(self, action):
        _, _, fell, timed_out, info = self.env.step(action)
        state = self.unwrapped.state
        if self.np_random.random() < 1 / STEPS_BETWEEN_PUSHES:
            state[3] += self.np_random.uniform(-HARDEST_PUSH, HARDEST_PUSH)
        x, _, theta, theta_dot = np.abs(state)
        reward = 1 - 0.3 * x - theta - 0.2 * theta_dot
        return state.astype(np.float32), reward, fell, timed_out, info


if __name__ == "__main__":
    # The file records this id, so that `rlserve eval` and `check --drift` know where the policy can play.
    gym.spec("CartPole-v1").entry_point = lambda: Pushed(CartPoleEnv())
    with tempfile.TemporaryDirectory() as folder:
        run = rlserve.train("ppo", "CartPole-v1", dir=folder, steps=500_000, rollout_steps=128, hidden=[32, 32])
        policy = rlserve.export(run, HERE / "cartpole.onnx", HERE.parent / "cartpole.spec.toml")
    rlserve.compile(policy, HERE, target="wasm", extras=["probs__action"])
