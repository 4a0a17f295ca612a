"""Built-in contextual bandits, with the settings of TF-Agents' examples. Each episode is one decision."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rlserve.environments.builtin.tasks import StepResult
from rlserve_runtime.support.arrays import Array

REGRET = "regret"
"""The `info` key for the best arm's expected reward minus the chosen arm's. Any environment may provide it."""

_ARMS = 5
_NOISE_STDDEV = 0.01


class _Bandit(gym.Env[Array, Any]):
    def __init__(self, contexts: spaces.Box) -> None:
        self.observation_space, self.action_space = contexts, spaces.Discrete(_ARMS)

    def draw(self) -> tuple[Array, Array]:
        """Returns a random context, and each arm's expected reward for it."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        context, self._means = self.draw()
        self._context = context.astype(np.float32)
        return self._context, {}

    def step(self, action: Any) -> StepResult:
        reward = self._means[action] + _NOISE_STDDEV * self.np_random.standard_normal()
        return (
            self._context.copy(),
            float(reward),
            True,
            False,
            {REGRET: float(self._means.max() - self._means[action])},
        )


class LinearBandit(_Bandit):
    """The context is 15 integers from -10 to 9. Arm i pays its dot product with (i, i + 1, ..., i + 14)."""

    _WEIGHTS = np.arange(_ARMS)[:, None] + np.arange(15.0)

    def __init__(self) -> None:
        super().__init__(spaces.Box(-10, 9, (15,)))

    def draw(self) -> tuple[Array, Array]:
        context = self.np_random.integers(-10, 10, 15)
        return context, self._WEIGHTS @ context


class WheelBandit(_Bandit):
    """The context is a point in the unit disc (Riquelme et al., 2018).

    Arm 0 pays 1.2 and the others 1, except that beyond radius 0.8 the arm of the point's quadrant pays 50.
    """

    def __init__(self) -> None:
        super().__init__(spaces.Box(-1, 1, (2,)))

    def draw(self) -> tuple[Array, Array]:
        radius, angle = np.sqrt(self.np_random.random()), 2 * np.pi * self.np_random.random()
        x, y = radius * np.cos(angle), radius * np.sin(angle)
        means = np.array([1.2, 1, 1, 1, 1])
        if radius > 0.8:
            means[1 + 2 * int(x < 0) + int(y < 0)] = 50
        return np.array([x, y]), means
