"""A ring buffer of past steps for off-policy learning. It is not checkpointed: a resumed run fills it again."""

import numpy as np

from rlserve.training.rollout.collector import NEXT, Rollout
from rlserve_runtime.support.arrays import Array


class ReplayBuffer:
    def __init__(self, capacity: int, envs: int) -> None:
        self._rows, self._envs = max(1, capacity // envs), envs
        self._columns: dict[str, Array] = {}
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self._rows) * self._envs

    def add(self, rollout: Rollout) -> None:
        columns = rollout.inputs | rollout.draws | {NEXT + name: x for name, x in rollout.next_inputs.items()}
        columns |= {"rewards": rollout.rewards, "terminated": rollout.terminated, "ended": rollout.ended}
        rows = (self._added + np.arange(len(rollout.rewards))) % self._rows
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = np.zeros((self._rows, *values.shape[1:]), values.dtype)
            self._columns[name][rows[-self._rows :]] = values[-self._rows :]
        self._added += len(rows)

    def sample(
        self, rng: np.random.Generator, shape: tuple[int, ...], n_steps: int = 1, gamma: float = 0.0
    ) -> dict[str, Array]:
        """Samples steps uniformly, each with the discounted sum of up to `n_steps` rewards and the inputs after them.

        The sum stops early at an episode's end, or at the newest step. `discounts` multiplies the value of the
        `next/` inputs. It is 0 after a terminal state, but not after a time limit.
        """
        columns = self._columns
        first = rng.integers(max(0, self._added - self._rows), self._added, shape)
        envs = rng.integers(self._envs, size=shape)
        last = first.copy()
        rewards, discounts = columns["rewards"][first % self._rows, envs], np.full(shape, gamma, np.float32)
        for _ in range(n_steps - 1):
            goes_on = ~columns["ended"][last % self._rows, envs] & (last + 1 < self._added)
            last += goes_on
            rewards += goes_on * discounts * columns["rewards"][last % self._rows, envs]
            discounts[goes_on] *= gamma
        sample = {
            name: values[(last if name.startswith(NEXT) else first) % self._rows, envs]
            for name, values in columns.items()
            if name not in ("rewards", "terminated", "ended")
        }
        return sample | {
            "rewards": rewards,
            "discounts": discounts * ~columns["terminated"][last % self._rows, envs],
        }
