"""Wraps an environment to use the graph's format: flat dicts of tensors, with the masks among the observations."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from rlserve.environments import Env, blaming_env
from rlserve.environments.builtin.bandits import REGRET
from rlserve.environments.masks import masked_actions, read_masks
from rlserve.environments.spaces import control_period, describe_observations
from rlserve.environments.wrappers import describe_wrappers
from rlserve.training.config import BanditConfig, Config
from rlserve.training.rollout.spaces import Spaces
from rlserve_exporters.description.blueprint import Head
from rlserve_runtime.engines.inputs import write_observation
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import ACTION, MASK, OBSERVATION, Action, TensorType
from rlserve_runtime.format.nesting import layout_of, pack, unpack
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import suggest


def probe(env: Env, config: Config) -> Spaces:
    """Returns the environment's spaces. It also tries one step, so that an error appears before anything is written."""
    observations = describe_observations(env.observation_space)
    for name in (name for lesson in config.lessons for name in lesson.parameters):
        if not env.has_wrapper_attr(name):
            known = [key for key in vars(env.unwrapped) if not key.startswith("_")]
            raise InputError(f"A lesson sets {name!r}, which the environment lacks. {suggest(name, known)}")
    spaces = Spaces(observations, masked_actions(env), control_period(env), describe_wrappers(env))
    flat = FlatEnv(env, spaces)
    with blaming_env("On a trial step"):
        inputs, _ = flat.reset(seed=0)
        ended = any(flat.step({ACTION + a.tensor: _mild_action(a, inputs) for a in spaces.actions})[2:4])
    if isinstance(config, BanditConfig) and not ended:
        raise InputError("A bandit's episodes are one step long, but this environment's go on. Train ppo or dqn.")
    return spaces


def _mild_action(action: Action, inputs: Mapping[str, Array]) -> Array:
    """Returns each branch's first allowed choice, or the continuous value nearest to zero."""
    if not action.sizes:
        return np.reshape(np.clip(0, *Head(action).bounds), action.shape)
    branches = np.split(inputs.get(MASK + action.tensor, np.ones(action.choices)), action.branch_starts[1:])
    return np.reshape([branch.argmax() for branch in branches] + np.array(action.start), action.shape)


class FlatEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Flattens an environment. Observations pass the runtime's own checks, so training and serving see the same."""

    def __init__(self, env: Env, spaces: Spaces) -> None:
        super().__init__(env)
        self._spaces = spaces
        self._parameters: dict[str, Any] = {}
        self._masked = [action for action in spaces.actions if action.masked]
        self._observation_layout = layout_of(spaces.observations)
        self._action_layout = layout_of(spaces.actions)
        self._observations = [(e, OBSERVATION + e.tensor, e.tensor_type.dtype) for e in spaces.observations]
        self._actions = [
            (ACTION + action.tensor, action.dtype, () if action.sizes else ...) for action in spaces.actions
        ]
        types = {OBSERVATION + entry.tensor: entry.tensor_type for entry in spaces.observations}
        types |= {MASK + action.tensor: TensorType("float32", (action.choices,)) for action in self._masked}
        self.observation_space = _boxes(types)
        self.action_space = _boxes({ACTION + action.tensor: action.tensor_type for action in spaces.actions})

    def configure(self, parameters: Mapping[str, Any]) -> None:
        """Sets attributes of the environment when its next episode starts."""
        self._parameters.update(parameters)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        while self._parameters:
            self.env.set_wrapper_attr(*self._parameters.popitem())
        obs, info = self.env.reset(seed=seed)
        return self._flatten(obs, info, ended=False), {}

    def step(self, action: Mapping[str, Array]) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        # Indexing by () makes a Discrete action a scalar, and by ... leaves a Box an array.
        leaves = [np.array(action[name], dtype)[index] for name, dtype, index in self._actions]
        obs, reward, terminated, truncated, info = self.env.step(pack(self._action_layout, leaves))
        if not math.isfinite(reward):
            raise InputError(f"The reward is {reward}. It must be finite.")
        flat = self._flatten(obs, info, ended=terminated or truncated)
        return flat, reward, terminated, truncated, {REGRET: float(info[REGRET])} if REGRET in info else {}

    def _flatten(self, obs: Any, info: Mapping[str, Any], ended: bool) -> dict[str, Array]:
        flat = {}
        for position, value in unpack(self._observation_layout, obs, "The observation"):
            entry, name, dtype = self._observations[position]
            flat[name] = np.empty(entry.shape, dtype)
            write_observation(entry, value, flat[name], ())
        masks = read_masks(self.env, info, self._spaces.actions) if self._masked or "action_mask" in info else {}
        if len(masks) > len(self._masked):
            raise InputError("It gave a mask that its first reset did not. Give every mask from the start.")
        for action in self._masked:
            mask = masks.get(action.name, np.zeros(action.choices, np.bool_))
            if not np.logical_or.reduceat(mask, action.branch_starts).all():
                if not ended:
                    raise InputError(f"The mask of action {action.name!r} is missing, or allows nothing.")
                mask = np.ones_like(mask)  # Nobody acts on an episode's last observation.
            flat[MASK + action.tensor] = mask.astype(np.float32)
        return flat


def _boxes(types: Mapping[str, TensorType]) -> gym.spaces.Dict:
    # Only the shapes and dtypes matter: they size the batch's arrays.
    return gym.spaces.Dict({name: gym.spaces.Box(0, 1, t.shape, np.dtype(t.dtype).type) for name, t in types.items()})
