"""The batch of environments that the trainer steps, and its plainest kind: a list in this process."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rlserve.environments import Env
from rlserve.environments.masks import given_mask
from rlserve.environments.statistics import episode_statistics
from rlserve.training.rollout.graph_format import GraphFormat, Tensors
from rlserve_exporters.description.spaces import Spaces
from rlserve_runtime.errors import InputError
from rlserve_runtime.support.arrays import Array

EnvFactory = Callable[[], Env]


@dataclass(slots=True)
class Step:
    """What one step of a batch gave. Each array has a row for each environment.

    Attributes:
        inputs: The observations and masks to act on next, by graph name.
        following: The same, except that an episode that ended has its last observation.
        terminated: The episode reached a terminal state, after which nothing more is earned.
        ended: It terminated, or was cut off by a time limit.
        statistics: What each episode that ended says of itself, by row.
        skipped: The rows that ignored their action, and only started a new episode.
    """

    inputs: Tensors
    following: Tensors
    rewards: Array
    terminated: Array
    ended: Array
    statistics: dict[int, dict[str, float]]
    skipped: list[int] = field(default_factory=list)


class Envs(Protocol):
    """Environments that step together, and start a new episode by themselves. Results are never written to again."""

    count: int

    def reset(self, seeds: Sequence[int]) -> Tensors: ...

    def step(self, actions: Tensors) -> Step: ...

    def configure(self, parameters: Mapping[str, Any]) -> None:
        """Sets attributes of each environment when its next episode starts."""


class LocalEnvs:
    def __init__(self, factory: EnvFactory, spaces: Spaces, count: int) -> None:
        self.count, self._format = count, GraphFormat(spaces)
        self._envs = [factory() for _ in range(count)]
        self._parameters: list[dict[str, Any]] = [{} for _ in range(count)]
        self._is_masked = any(action.masked for action in spaces.actions)

    def configure(self, parameters: Mapping[str, Any]) -> None:
        for pending in self._parameters:
            pending.update(parameters)

    def reset(self, seeds: Sequence[int]) -> Tensors:
        inputs = self._format.blank(self.count)
        for row, seed in enumerate(seeds):
            self._start(row, seed, inputs)
        return inputs

    def step(self, actions: Tensors) -> Step:
        following, results, statistics = self._format.blank(self.count), [], {}
        for row, action in enumerate(self._format.each_action(actions)):
            obs, reward, terminated, truncated, info = self._envs[row].step(action)
            if not math.isfinite(reward):
                raise InputError(f"The reward is {reward}. It must be finite.")
            ended = bool(terminated or truncated)
            self._write(row, obs, info, following, ended)
            results.append((float(reward), bool(terminated), ended))
            if ended:
                statistics[row] = episode_statistics(info)
        inputs = {name: x.copy() for name, x in following.items()} if statistics else following
        for row in statistics:
            self._start(row, None, inputs)
        rewards, terminals, ends = map(np.array, zip(*results, strict=True))
        return Step(inputs, following, rewards, terminals, ends, statistics)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _start(self, row: int, seed: int | None, out: Tensors) -> None:
        env, pending = self._envs[row], self._parameters[row]
        while pending:
            env.set_wrapper_attr(*pending.popitem())
        obs, info = env.reset(seed=seed)
        self._write(row, obs, info, out, ended=False)

    def _write(self, row: int, obs: Any, info: Mapping[str, Any], out: Tensors, ended: bool) -> None:
        self._format.write_observation(obs, out, row)
        if self._is_masked or "action_mask" in info:
            self._format.write_masks(given_mask(self._envs[row], info), out, row, ended)


def distinct(factory: EnvFactory) -> EnvFactory:
    """Wraps a factory to raise if it returns one environment twice, which would then run several episodes at once."""
    made: list[Env] = []

    def make() -> Env:
        env = factory()
        if any(env.unwrapped is other for other in made):
            raise InputError("The env function returned the same environment twice. Make a new one at each call.")
        made.append(env.unwrapped)
        return env

    return make
