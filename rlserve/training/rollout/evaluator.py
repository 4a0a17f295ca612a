"""Scores the current weights, so that a run can keep its best checkpoint."""

from collections.abc import Mapping

import numpy as np

from rlserve.training.config import Config
from rlserve.training.rollout import curriculum
from rlserve.training.rollout.actor import Actor
from rlserve.training.rollout.flat_env import FlatEnv
from rlserve_runtime.format.manifest import ACTION, NEXT_STATE, STATE
from rlserve_runtime.support.arrays import Array


class Evaluator:
    """Runs deterministic episodes in its own environment, at the last lesson, with the same seeds every time."""

    def __init__(self, env: FlatEnv, actor: Actor, config: Config) -> None:
        self._env, self._manifest, self._max_steps = env, actor.manifest, config.eval_max_steps
        self._actor = actor
        env.configure(curriculum.parameters(config.lessons, len(config.lessons)))
        self._act = actor.bind(1, {"temperature": 0.0, "epsilon": 0.0})
        # Training seeds lie below 2**31, and so do those that people pass to `rlserve eval`.
        self._seeds = np.random.default_rng(config.seed).integers(2**31, 2**32, config.eval_episodes).tolist()

    def mean_return(self, weights: Mapping[str, Array]) -> float:
        self._actor.use(weights)
        return float(np.mean([self._play(seed) for seed in self._seeds]))

    def _play(self, seed: int) -> float:
        manifest = self._manifest
        obs, _ = self._env.reset(seed=seed)
        state = {STATE + entry.tensor: np.zeros(entry.shape, np.float32) for entry in manifest.state}
        total = 0.0
        for _ in range(self._max_steps):
            outputs = self._act(obs | state)
            state = {STATE + entry.tensor: outputs[NEXT_STATE + entry.tensor] for entry in manifest.state}
            action = {ACTION + entry.tensor: outputs[ACTION + entry.tensor][0] for entry in manifest.actions}
            obs, reward, terminated, truncated, _ = self._env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return total
