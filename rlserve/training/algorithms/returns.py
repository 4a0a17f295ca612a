"""Advantages and reward scales, as plain functions of arrays that begin `[steps, envs]`."""

import numpy as np

from rlserve_runtime.support.arrays import Array


def advantages(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    ended: Array,
    gamma: float,
    lam: float,
) -> Array:
    """Generalised advantage estimates (Schulman et al., 2016).

    A time limit ends the sum, as a terminal state does, but the state that it cut off still has a value.
    Treating it as worthless would teach the policy that states near the limit are bad.

    Args:
        next_values: The value of the state that followed each step within its own episode.
    """
    errors = rewards + gamma * np.where(terminated, 0, next_values) - values
    carries = gamma * lam * ~ended
    result = np.zeros_like(errors)
    later = np.zeros_like(errors[0])
    for t in reversed(range(len(errors))):
        result[t] = later = errors[t] + carries[t] * later
    return result


def running_returns(rewards: Array, ended: Array, gamma: float, so_far: Array) -> Array:
    """Returns the discounted sum of each episode's rewards up to each step. Their magnitude sets the reward scale.

    Args:
        so_far: `[envs]`, the sums that the last rollout ended on. It is updated for the next.
    """
    result = np.zeros(rewards.shape)
    for t in range(len(rewards)):
        result[t] = gamma * so_far + rewards[t]
        so_far[...] = np.where(ended[t], 0, result[t])
    return result
