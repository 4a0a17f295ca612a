"""Small built-in environments, each of which needs one ability of a trainer. See docs/training.md."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import TransformObservation


def cartpole_without_velocities(**arguments: Any) -> gym.Env[Any, Any]:
    """CartPole with both velocities zeroed. Only a policy with memory can balance it."""
    env = CartPoleEnv(**arguments)
    visible = np.array([1, 0, 1, 0], np.float32)
    return TransformObservation(env, lambda obs: obs * visible, env.observation_space)


cartpole_without_velocities.metadata = CartPoleEnv.metadata  # type: ignore[attr-defined]


def register() -> None:
    gym.register("rlserve/CartPoleNoVelocity-v0", cartpole_without_velocities, max_episode_steps=500)
