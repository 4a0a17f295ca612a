"""Steps a batch of environments with the current policy, for any algorithm."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve.environments import blaming_env
from rlserve.environments.builtin.bandits import REGRET
from rlserve.training.config import MOST_LESSON_EPISODES
from rlserve.training.monitoring.statistics import Statistics
from rlserve.training.rollout.actor import Actor
from rlserve.training.rollout.envs import Envs, Step
from rlserve.training.rollout.graph_format import Tensors
from rlserve_runtime.errors import Error
from rlserve_runtime.support.arrays import Array, all_finite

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
        terminated, ended: As in a `Step`.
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
        step: How many environment steps are in the run's rollouts so far, over all its environments.
        recent_returns: The returns of the latest episodes that began during the current lesson, newest last.
    """

    def __init__(
        self, envs: Envs, actor: Actor, statistics: Statistics, seed: int, step: int, before_step: Callable[[], None]
    ) -> None:
        self.actor, self.step = actor, step
        self._envs, self._statistics, self._before_step = envs, statistics, before_step
        self.recent_returns: deque[float] = deque(maxlen=MOST_LESSON_EPISODES)
        self._in_lesson = [True] * envs.count
        self._state = actor.initial_state(envs.count)
        self._returns = np.zeros(envs.count)
        self._clock, self._starts = 0, [0] * envs.count  # In steps of the batch. They give the episodes' lengths.
        with naming_step(step):
            self._inputs = envs.reset(np.random.default_rng([seed, step, 1]).integers(2**31, size=envs.count).tolist())

    def collect(
        self, rng: np.random.Generator, steps: int, *, temperature: float = 1.0, epsilon: float = 0.0
    ) -> Rollout:
        """Takes `steps` steps in each environment."""
        count, sampling = self._envs.count, {"temperature": temperature, "epsilon": epsilon}
        player = self.actor.player(count, sampling)
        rows: list[tuple[Any, ...]] = []
        skipped: list[tuple[int, int]] = []
        while missing := steps - len(rows) + max(Counter(row for _, row in skipped).values(), default=0):
            for noise in player.noise(rng, missing):
                self._before_step()
                inputs, at = self._inputs | self._state, self.step + count * (len(rows) + 1)
                outputs = player.act(inputs | noise | sampling)
                if not all_finite(outputs["log_prob"]):
                    raise Error(f"At step {at:,} the policy computed NaN or infinity. Lower learning_rate.")
                with naming_step(at):
                    step = self._envs.step(outputs)
                skipped += [(len(rows), row) for row in step.skipped]
                following = self._advance(step, self.actor.next_state(outputs))
                rows.append((inputs, following, outputs, step.rewards, step.terminated, step.ended))
        self.step += steps * count
        seen, seen_next, decided, rewards, terminated, ended = zip(*rows, strict=True)
        rollout = Rollout(
            _stacked(seen, seen[0]),
            _stacked(seen_next, seen[0]),
            _stacked(decided, self.actor.draws),
            np.array(rewards, np.float32),
            np.array(terminated),
            np.array(ended),
        )
        return _without_skipped(rollout, skipped, steps) if skipped else rollout

    def start_lesson(self, parameters: Mapping[str, Any]) -> None:
        """Sets the parameters for new episodes. Running episodes finish with the old ones."""
        self._envs.configure(parameters)
        self.recent_returns.clear()
        self._in_lesson = [False] * self._envs.count

    def _advance(self, step: Step, state: Tensors) -> Tensors:
        """Moves on to a step's results, and returns its next inputs within the same episodes."""
        self._inputs, self._state = step.inputs, state
        self._returns += step.rewards
        self._clock += 1
        for row, statistics in step.statistics.items():
            self._finish_episode(row, statistics)
        if fresh := [*step.statistics, *step.skipped]:
            self._state = {name: x.copy() for name, x in state.items()}
            for row in fresh:
                self._starts[row] = self._clock
                for array in (self._returns, *self._state.values()):
                    array[row] = 0
        return step.following | state

    def _finish_episode(self, row: int, statistics: dict[str, float]) -> None:
        total = float(self._returns[row])
        found = {"Environment/Cumulative Reward": total, "Environment/Episode Length": self._clock - self._starts[row]}
        if (regret := statistics.pop(REGRET, None)) is not None:
            found |= {"Bandit/Regret": regret, "Bandit/Suboptimal Arms": regret > 0}
        self._statistics.add(found | {f"Episode/{name}": value for name, value in statistics.items()})
        if self._in_lesson[row]:
            self.recent_returns.append(total)
        self._in_lesson[row] = True


def naming_step(step: int) -> AbstractContextManager[None]:
    return blaming_env(f"At step {step:,}")


def _stacked(rows: Sequence[Tensors], names: Iterable[str]) -> Tensors:
    return {name: np.array([row[name] for row in rows]) for name in names}


def _without_skipped(rollout: Rollout, skipped: Sequence[tuple[int, int]], steps: int) -> Rollout:
    """Keeps the first `steps` real steps of each environment.

    One that skipped fewer than another has steps to spare, which are dropped. Its last step is then marked as cut off,
    since the next rollout does not follow on from it.
    """
    is_skipped: Array = np.zeros(rollout.ended.shape, np.bool_)
    is_skipped[tuple(np.transpose(skipped))] = True
    kept = np.argsort(is_skipped, axis=0, kind="stable")[:steps], np.arange(is_skipped.shape[1])
    ended = rollout.ended[kept]
    ended[-1] |= (~is_skipped).sum(axis=0) > steps
    inputs, following, draws = (
        {name: x[kept] for name, x in each.items()} for each in (rollout.inputs, rollout.next_inputs, rollout.draws)
    )
    return Rollout(inputs, following, draws, rollout.rewards[kept], rollout.terminated[kept], ended)
