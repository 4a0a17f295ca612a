"""Steps a Gymnasium vector environment as it is, in any of its three ways of starting a new episode."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlserve.environments import VectorEnv
from rlserve.environments.masks import given_masks
from rlserve.environments.statistics import episode_statistics, info_of
from rlserve.training.rollout.envs import Step
from rlserve.training.rollout.graph_format import GraphFormat, Tensors
from rlserve_exporters.description.spaces import Spaces
from rlserve_runtime.errors import InputError
from rlserve_runtime.support.arrays import Array, all_finite


class VectorEnvs:
    def __init__(self, envs: VectorEnv, spaces: Spaces) -> None:
        self.count, self._envs, self._format = envs.num_envs, envs, GraphFormat(spaces)
        self._is_masked = any(action.masked for action in spaces.actions)
        # Gymnasium's own classes write the mode into metadata that all environments of one class share.
        stated = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(stated or AutoresetMode.NEXT_STEP)
        self._waiting: list[int] = []  # The rows that the next step will reset.

    def configure(self, parameters: Mapping[str, Any]) -> None:
        assert not parameters

    def reset(self, seeds: Sequence[int]) -> Tensors:
        self._waiting = []
        return self._inputs(*self._envs.reset(seed=seeds[0]), ended=())

    def step(self, actions: Tensors) -> Step:
        obs, rewards, terminated, truncated, info = self._envs.step(self._format.batched_action(actions))
        rewards, terminated = self._column(rewards, np.float64), self._column(terminated, np.bool_)
        if not all_finite(rewards):
            raise InputError(f"A reward is {rewards[~np.isfinite(rewards)][0]}. It must be finite.")
        ended = terminated | self._column(truncated, np.bool_)
        rows, skipped = np.flatnonzero(ended).tolist(), self._waiting
        infos = {row: info_of(info, row, self.count) for row in rows}
        inputs = following = self._inputs(obs, info, () if self._mode == AutoresetMode.SAME_STEP else infos)
        if self._mode == AutoresetMode.NEXT_STEP:
            self._waiting = rows
        elif rows and self._mode == AutoresetMode.SAME_STEP:
            following = {name: x.copy() for name, x in inputs.items()}
            for row in rows:
                self._format.write_observation(infos[row]["final_obs"], following, row)
                infos[row] = infos[row].get("final_info", {})
                self._format.write_masks(infos[row].get("action_mask"), following, row, ended=True)
        elif rows:
            obs, info = self._envs.reset(options={"reset_mask": ended.copy()})
            inputs = self._inputs(obs, info, ended=set(range(self.count)) - set(rows))
            for name, x in inputs.items():  # A partial reset reports the masks of only its own rows.
                x[~ended] = following[name][~ended]
        statistics = {row: episode_statistics(each) for row, each in infos.items()}
        return Step(inputs, following, rewards, terminated, ended, statistics, skipped)

    def close(self) -> None:
        self._envs.close()

    def _column(self, values: Any, dtype: type) -> Array:
        return np.array(values, dtype).reshape(self.count)

    def _inputs(self, obs: Any, info: Any, ended: Container[int]) -> Tensors:
        inputs = self._format.blank(self.count)
        self._format.write_observation(obs, inputs, slice(None))
        if self._is_masked or "action_mask" in info:
            for row, given in enumerate(given_masks(self._envs, info)):
                self._format.write_masks(given, inputs, row, row in ended)
        return inputs
