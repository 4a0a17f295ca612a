"""The game in docs/guides/game.md: carts that each balance a pole, with the physics of Gymnasium's CartPole-v1."""

import numpy as np

PERIOD = 0.02


class Carts:
    def __init__(self, count, seed=0):
        self._rng = np.random.default_rng(seed)
        self.obs = self._rng.uniform(-0.05, 0.05, (count, 4))  # x, x_dot, theta, theta_dot

    def step(self, actions):
        """Pushes each cart left (0) or right (1). Returns which fell or left the track. Those start again."""
        _, x_dot, theta, theta_dot = self.obs.T
        sin, cos = np.sin(theta), np.cos(theta)
        drive = (np.where(actions == 1, 10, -10) + 0.05 * theta_dot**2 * sin) / 1.1
        theta_acc = (9.8 * sin - cos * drive) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        x_acc = drive - 0.05 * theta_acc * cos / 1.1
        self.obs = self.obs + PERIOD * np.stack([x_dot, x_acc, theta_dot, theta_acc], axis=1)
        fell = (np.abs(self.obs[:, 0]) > 2.4) | (np.abs(self.obs[:, 2]) > 0.2095)
        self.obs[fell] = self._rng.uniform(-0.05, 0.05, (fell.sum(), 4))
        return fell
