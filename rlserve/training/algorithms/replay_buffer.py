"""A ring buffer of past steps for off-policy learning."""

import itertools
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rlserve.training.nn.normalizer import OutlierLimit
from rlserve.training.rollout.collector import NEXT, Rollout
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.support.arrays import Array

_LARGEST_REWARDS = "largest_rewards"


class ReplayBuffer:
    """Keeps each column as `[rows, envs, ...]`.

    Attributes:
        reward_limit: For a learner that clips the rewards that it adds. It is saved with them.
    """

    def __init__(self, capacity: int, envs: int) -> None:
        self._rows, self._envs = max(1, capacity // envs), envs
        self._columns: dict[str, Array] = {}
        self._added = 0
        self.reward_limit = OutlierLimit()

    def __len__(self) -> int:
        return min(self._added, self._rows) * self._envs

    def is_past(self, warmup_steps: int) -> bool:
        """Whether it holds that many steps, or is half full."""
        return len(self) >= min(warmup_steps, self._rows * self._envs // 2)

    def add(self, rollout: Rollout) -> None:
        columns = rollout.inputs | rollout.draws | {NEXT + name: x for name, x in rollout.next_inputs.items()}
        columns |= {"rewards": rollout.rewards, "terminated": rollout.terminated, "ended": rollout.ended}
        self._append(columns)

    def save(self, path: Path) -> None:
        """Writes the steps as an `.npz` file, oldest first. Only one column is copied at a time."""
        order = np.arange(max(0, self._added - self._rows), self._added) % self._rows
        with zipfile.ZipFile(path, "w") as archive:
            arrays = ((name, values[order]) for name, values in self._columns.items())
            for name, values in itertools.chain(arrays, [(_LARGEST_REWARDS, self.reward_limit.largest)]):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, values)

    def restore(self, path: Path) -> None:
        """Fills an empty buffer from what `save` wrote, for any number of environments."""
        try:
            with np.load(path) as archive:
                columns = dict(archive)
            self.reward_limit.largest = columns.pop(_LARGEST_REWARDS)
            columns["ended"][-1] = True  # The running episodes are over.
            # Each environment's steps are laid end to end, and cut into as many parts as there are environments now.
            spare = columns["ended"].size % self._envs
            for name, values in columns.items():
                steps = values.swapaxes(0, 1).reshape(-1, *values.shape[2:])[spare:]
                columns[name] = steps.reshape(self._envs, -1, *steps.shape[1:]).swapaxes(0, 1)
            columns["ended"][-1:] = True
        except (zipfile.BadZipFile, EOFError, LookupError, ValueError) as error:
            raise InvalidModelError(
                f"The replay buffer {path} is damaged: {error}. Copy it again, or delete it to go on without it."
            ) from error
        self._append(columns)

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

    def _append(self, columns: Mapping[str, Array]) -> None:
        rows = (self._added + np.arange(len(columns["rewards"]))) % self._rows
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = np.zeros((self._rows, *values.shape[1:]), values.dtype)
            self._columns[name][rows[-self._rows :]] = values[-self._rows :]
        self._added += len(rows)
