"""Scores the current weights, so that a run can keep its best checkpoint."""

from collections.abc import Mapping, Sequence

import numpy as np

from rlserve.environments.statistics import mean_statistics
from rlserve.training.config import Config
from rlserve.training.rollout import curriculum
from rlserve.training.rollout.actor import Actor
from rlserve.training.rollout.envs import Envs
from rlserve_runtime.support.arrays import Array

RETURN = "Evaluation/Return"


class Evaluator:
    """Runs deterministic episodes in its own environments, at the last lesson, with the same seeds every time."""

    def __init__(self, envs: Envs, actor: Actor, config: Config) -> None:
        self._envs, self._actor, self._max_steps = envs, actor, config.eval_max_steps
        envs.configure(curriculum.parameters(config.lessons, len(config.lessons)))
        self._player = actor.player(envs.count, {"temperature": 0.0, "epsilon": 0.0})
        # Training seeds lie below 2**31, and so do those that people pass to `rlserve eval`.
        self._seeds = np.random.default_rng(config.seed).integers(2**31, 2**32, config.eval_episodes).tolist()

    def evaluate(self, weights: Mapping[str, Array]) -> dict[str, float]:
        """Returns the mean of the return and of the episodes' own statistics, by tag."""
        self._actor.use(weights)
        returns: list[float] = []
        statistics: list[dict[str, float]] = []
        for first in range(0, len(self._seeds), self._envs.count):
            returns.extend(self._play(self._seeds[first : first + self._envs.count], statistics))
        means = {f"Evaluation/{name}": mean for name, (mean, _) in mean_statistics(statistics).items()}
        return means | {RETURN: float(np.mean(returns))}

    def _play(self, seeds: Sequence[int], statistics: list[dict[str, float]]) -> Array:
        """Plays one episode in each of the first `len(seeds)` environments, and returns their returns."""
        inputs = self._envs.reset(seeds) | self._actor.initial_state(self._envs.count)
        returns, running = np.zeros(len(seeds)), set(range(len(seeds)))
        for _ in range(self._max_steps):
            outputs = self._player.act(inputs)
            step = self._envs.step(outputs)
            inputs = step.inputs | self._actor.next_state(outputs)
            for row in running:
                returns[row] += step.rewards[row]
            statistics += [each for row, each in step.statistics.items() if row in running]
            running -= step.statistics.keys()
            if not running:
                break
        return returns
