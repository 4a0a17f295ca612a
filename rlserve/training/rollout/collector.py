"""Steps a batch of environments with the current policy, for any algorithm."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve.environments import blaming_env
from rlserve.environments.builtin.bandits import REGRET
from rlserve.training.config import MOST_LESSON_EPISODES
from rlserve.training.monitoring.statistics import Statistics
from rlserve.training.rollout.actor import Actor
from rlserve_exporters.description.blueprint import NOISE_MARGIN
from rlserve_exporters.sampling.onnx.sampler import DRAW
from rlserve_runtime.errors import Error
from rlserve_runtime.format.manifest import ACTION, NEXT_STATE, STATE
from rlserve_runtime.support.arrays import Array, all_finite

Tensors = dict[str, Array]

NEXT = "next/"
"""In a flat batch of steps, the name prefix of each step's next inputs."""


def as_rows(tensors: Mapping[str, Array]) -> Tensors:
    """Reshapes each array from `[steps, envs, ...]` to `[steps * envs, ...]`."""
    return {name: x.reshape(-1, *x.shape[2:]) for name, x in tensors.items()}


def next_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(NEXT): x for name, x in batch.items() if name.startswith(NEXT)}


@dataclass(frozen=True)
class Rollout:
    """The steps of one rollout, as arrays whose first axes are `[steps, envs]`.

    Attributes:
        inputs: What the policy saw: observations, masks and recurrent state, by graph name.
        next_inputs: The next inputs within the same episode. At an episode's end, they hold its last observation.
        draws: What the policy drew, by `draw__X` name.
        terminated: The episode reached a terminal state, after which nothing more is earned.
        ended: It terminated, or was cut off by a time limit.
    """

    inputs: Tensors
    next_inputs: Tensors
    draws: Tensors
    rewards: Array
    terminated: Array
    ended: Array


class Collector:
    """Keeps the environments, their recurrent state and their running episodes between rollouts.

    Attributes:
        step: How many environment steps the run has taken, over all its environments.
        recent_returns: The returns of the latest episodes that began during the current lesson, newest last.
    """

    def __init__(
        self,
        envs: Any,
        actor: Actor,
        statistics: Statistics,
        rng: np.random.Generator,
        step: int,
        before_step: Callable[[], None],
    ) -> None:
        self.actor, self.step = actor, step
        self._envs, self._statistics, self._rng, self._before_step = envs, statistics, rng, before_step
        manifest = actor.manifest
        self._count: int = envs.num_envs
        self.recent_returns: deque[float] = deque(maxlen=MOST_LESSON_EPISODES)
        self._in_lesson = np.ones(self._count, np.bool_)
        self._state = {STATE + e.tensor: np.zeros((self._count, *e.shape), np.float32) for e in manifest.state}
        self._returns, self._lengths = np.zeros(self._count), np.zeros(self._count, np.int64)
        with naming_step(step):
            obs, _ = envs.reset(seed=rng.integers(2**31, size=self._count).tolist())
        self._obs: Tensors = {name: value.copy() for name, value in obs.items()}

    def collect(self, steps: int, *, temperature: float = 1.0, epsilon: float = 0.0) -> Rollout:
        """Takes `steps` steps in each environment."""
        manifest = self.actor.manifest
        noise = self._rng.random((steps, self._count, manifest.noise), np.float32).clip(min=NOISE_MARGIN)
        sampling = {"temperature": temperature, "epsilon": epsilon}
        act = self.actor.bind(self._count, {name: value for name, value in sampling.items() if value in (0, 1)})
        rows = []
        for t in range(steps):
            self._before_step()
            inputs = self._obs | self._state
            outputs = act({**inputs, **sampling, "noise": noise[t]})
            if not all_finite(outputs["log_prob"]):
                raise Error(f"At step {self.step:,} the policy computed NaN or infinity. Lower learning_rate.")
            rows.append((inputs, *self._advance(outputs)))
        return Rollout(*(_stack(column) for column in zip(*rows, strict=True)))

    def start_lesson(self, parameters: Mapping[str, Any]) -> None:
        """Sets the parameters for new episodes. Running episodes finish with the old ones."""
        self._envs.call("configure", parameters)
        self.recent_returns.clear()
        self._in_lesson[:] = False

    def _advance(self, outputs: Tensors) -> tuple[Any, ...]:
        manifest = self.actor.manifest
        self.step += self._count
        actions = {ACTION + action.tensor: outputs[ACTION + action.tensor] for action in manifest.actions}
        with naming_step(self.step):
            obs, rewards, terminated, truncated, info = self._envs.step(actions)
        self._obs = {name: value.copy() for name, value in obs.items()}
        self._state = {STATE + entry.tensor: outputs[NEXT_STATE + entry.tensor] for entry in manifest.state}
        self._returns += rewards
        self._lengths += 1
        following, ended = self._obs | self._state, terminated | truncated
        if ended.any():
            following = {name: value.copy() for name, value in following.items()}
            for row in np.flatnonzero(ended).tolist():
                for name, value in info["final_obs"][row].items():
                    following[name][row] = value
                self._finish_episode(row, info["final_info"])
            for array in (self._returns, self._lengths, *self._state.values()):
                array[ended] = 0
        draws = {DRAW + action.tensor: outputs[DRAW + action.tensor] for action in manifest.actions}
        return following, draws, rewards.astype(np.float32), terminated, ended

    def _finish_episode(self, row: int, info: Mapping[str, Array]) -> None:
        total = float(self._returns[row])
        self._statistics.add({"Environment/Cumulative Reward": total, "Environment/Episode Length": self._lengths[row]})
        if REGRET in info and info[f"_{REGRET}"][row]:
            regret = info[REGRET][row]
            self._statistics.add({"Bandit/Regret": regret, "Bandit/Suboptimal Arms": regret > 0})
        if self._in_lesson[row]:
            self.recent_returns.append(total)
        self._in_lesson[row] = True


def naming_step(step: int) -> AbstractContextManager[None]:
    return blaming_env(f"At step {step:,}")


def _stack(column: tuple[Any, ...]) -> Any:
    if isinstance(column[0], Mapping):
        return {name: np.array([row[name] for row in column]) for name in column[0]}
    return np.array(column)
