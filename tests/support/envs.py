"""Environments for tests. Importing this registers those that the command line needs."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Spaces(gym.Env):
    """Random observations from any space. It raises on an action that is outside its space or forbidden."""

    def __init__(self, observation_space, action_space, length=5, mask=None):
        self.observation_space, self.action_space, self.length, self.make_mask = (
            observation_space,
            action_space,
            length,
            mask,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.observation_space.sample(), self._info()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert_dtypes(self.action_space, action)
        if self.make_mask:
            assert self.allows(action), (action, self.mask)
        self.t += 1
        return self.observation_space.sample(), self.np_random.random(), self.t >= self.length, False, self._info()

    def allows(self, action):
        return self.mask[action - self.action_space.start]

    def _info(self):
        if not self.make_mask:
            return {}
        self.mask = self.make_mask(self.np_random)
        return {"action_mask": self.mask}


def assert_dtypes(space, value):
    if isinstance(space, spaces.Dict):
        assert list(value) == list(space.keys())
        for key, child in space.items():
            assert_dtypes(child, value[key])
    elif isinstance(space, spaces.Tuple):
        for child, part in zip(space, value, strict=True):
            assert_dtypes(child, part)
    else:
        assert (value.dtype, value.shape) == (space.dtype, space.shape)


class Recall(gym.Env):
    """Shows a cue once, and two steps later pays 1 for naming it."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        return np.array([0, self.t == 2], np.float32), float(self.t == 3 and action == self.cue), self.t == 3, False, {}


class Aim(gym.Env):
    """The best action is 10 plus the observation, which is far from unit scale. `bias` moves it."""

    observation_space, action_space = spaces.Box(990, 1010, (1,)), spaces.Box(5, 15, (1,))
    bias = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-3, 3)
        return np.array([1000 + self.offset], np.float32), {}

    def step(self, action):
        return np.array([1000], np.float32), self.bias - abs(float(action[0]) - 10 - self.offset), True, False, {}


class Treadmill(gym.Env):
    """Pays 1 a step for 4 steps, and then either terminates or runs out of time. The steps look alike."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, 1.0, self.t == 4 and self.terminates, self.t == 4 and not self.terminates, {}


class Spoiled(gym.Wrapper):
    """CartPole whose step number `at` calls `spoil` on its results."""

    def __init__(self, at, spoil):
        super().__init__(gym.make("CartPole-v1"))
        self.left, self.spoil = at, spoil

    def step(self, action):
        self.left -= 1
        results = super().step(action)
        return self.spoil(*results) if self.left == 0 else results


def stacked_pendulum():
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), *np.float32([-1, 1]))
    return gym.wrappers.FrameStackObservation(env, 2)


gym.register("Aim-v0", Aim)
gym.register("StackedPendulum-v0", stacked_pendulum)
