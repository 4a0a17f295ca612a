"""Small built-in environments, each of which tests one feature of a trainer. See docs/training.md."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

from rlserve_runtime.support.arrays import Array

StepResult = tuple[Any, float, bool, bool, dict[str, Any]]


class CartPoleNoVelocity(CartPoleEnv):
    """CartPole with both velocities zeroed. Only a policy with memory can balance it."""

    _VISIBLE = np.array([1, 0, 1, 0], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        return obs * self._VISIBLE, info

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = super().step(action)  # type: ignore[no-untyped-call]
        return obs * self._VISIBLE, float(reward), terminated, truncated, info


class Catch(gym.Env[Array, Any]):
    """A ball falls down a 12 by 12 image. A paddle under it earns 1 for a catch, and -1 for a miss."""

    _SIZE = 12

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 255, (self._SIZE, self._SIZE, 3), np.uint8)
        self.action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._height = 0
        self._ball, self._paddle = self.np_random.integers(self._SIZE, size=2).tolist()
        return self._image(), {}

    def step(self, action: Any) -> StepResult:
        self._paddle = min(max(self._paddle + int(action), 0), self._SIZE - 1)
        self._height += 1
        landed = self._height == self._SIZE - 1
        reward = (1.0 if self._ball == self._paddle else -1.0) if landed else 0.0
        return self._image(), reward, landed, False, {}

    def _image(self) -> Array:
        image = np.zeros((self._SIZE, self._SIZE, 3), np.uint8)
        image[self._height, self._ball, 0] = image[-1, self._paddle, 2] = 255
        return image


class Courier(gym.Env[Any, Any]):
    """Steer to a door, and arrive holding the key that it asks for. A complete delivery has a return of 1.

    Half of that is earned by getting closer, and the rest at the door.
    """

    def __init__(self) -> None:
        key: spaces.Discrete[Any] = spaces.Discrete(3, start=1)
        self.observation_space = spaces.Dict({"door": spaces.Box(-20, 20, (2,)), "lock": key})
        self.action_space = spaces.Dict({"key": key, "velocity": spaces.Box(-2, 2, (2,))})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        angle, self._start = self.np_random.uniform((0, 4), (2 * np.pi, 10))
        self._door = self._start * np.array([np.cos(angle), np.sin(angle)])
        self._lock = int(self.np_random.integers(1, 4))
        return self._observation(), {}

    def step(self, action: Any) -> StepResult:
        before = np.linalg.norm(self._door)
        self._door = np.clip(self._door - 0.5 * action["velocity"], -20, 20)
        distance = np.linalg.norm(self._door)
        arrived = bool(distance < 1)
        reward = 0.5 * (before - (0 if arrived else distance)) / self._start
        reward += 0.5 * (arrived and action["key"] == self._lock)
        return self._observation(), float(reward), arrived, False, {}

    def _observation(self) -> dict[str, Any]:
        return {"door": self._door.astype(np.float32), "lock": self._lock}


class Maze(gym.Env[Any, Any]):
    """A winding corridor of 49 cells, with a reward of 1 at its far end and none before.

    Attributes:
        nearest: An episode starts at random, at least this many cells from the end. A curriculum may lower it.
    """

    _MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))

    def __init__(self, nearest: int = 48) -> None:
        self.nearest = nearest
        cells = []
        for row in range(9):
            along = list(range(9)) if row % 4 < 2 else list(range(8, -1, -1))
            cells += [(row, column) for column in (along[-1:] if row % 2 else along)]
        self._cells, self._numbers = cells, {cell: number for number, cell in enumerate(cells)}
        self.observation_space = spaces.Discrete(len(cells))
        self.action_space = spaces.Discrete(len(self._MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._here = int(self.np_random.integers(len(self._cells) - self.nearest))
        return self._here, {}

    def step(self, action: Any) -> StepResult:
        (row, column), (down, right) = self._cells[self._here], self._MOVES[action]
        self._here = self._numbers.get((row + down, column + right), self._here)
        arrived = self._here == len(self._cells) - 1
        return self._here, float(arrived), arrived, False, {}
