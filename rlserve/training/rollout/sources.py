"""Where a run's environments come from: a function that makes one, a function that makes a batch, or a batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym

from rlserve.environments import Env, VectorEnv
from rlserve.environments.wrappers import normalizes_observations, refuse_normalizers, without_normalizers
from rlserve.training.config import AnyConfig
from rlserve.training.rollout.envs import Envs, LocalEnvs, distinct
from rlserve.training.rollout.probe import probe
from rlserve.training.rollout.vector_env import VectorEnvs
from rlserve.training.rollout.workers import RemoteEnvs, Subprocesses, Workers
from rlserve_exporters.description.spaces import Spaces
from rlserve_runtime.errors import InputError


class EnvSource:
    """Probes the environment, and later opens it for the run.

    Attributes:
        config: The run's config, with what the environment itself decides.
        is_normalized: Whether it had NormalizeObservation, which the policy must take over.
    """

    def __init__(
        self, env: "Callable[[], Any] | VectorEnv", config: AnyConfig, given: Mapping[str, Any], on_ray: bool
    ) -> None:
        """`given` is the settings that the user passed."""
        self._env, self._on_ray = env, on_ray
        first = env() if callable(env) else env
        if not isinstance(first, gym.Env | gym.vector.VectorEnv):
            raise InputError(f"The env function returned a {type(first).__name__}. It must make a gymnasium.Env.")
        with contextlib.closing(first) if callable(env) else contextlib.nullcontext():
            self._is_vector = isinstance(first, gym.vector.VectorEnv)
            if isinstance(first, gym.vector.VectorEnv):
                self.config, self.is_normalized = self._for_batch(first, config, given), False
                self.spaces = probe(first, self.config)
            else:
                self.config, self.is_normalized = config, normalizes_observations(first)
                self.spaces = probe(without_normalizers(first), config)

    def open(self, config: AnyConfig, spaces: Spaces, stack: contextlib.ExitStack) -> tuple[Envs, Envs | None]:
        """Returns the environments for training, and any for evaluation. `stack` closes those that it makes."""

        def closing(each: Any) -> Any:
            return stack.enter_context(contextlib.closing(each))

        if not callable(self._env):
            return VectorEnvs(self._env, spaces), None
        raw = functools.partial(_raw_env, self._env)
        factory: Any = distinct(raw)
        if self._is_vector:
            envs = closing(VectorEnvs(factory(), spaces))
            return envs, closing(VectorEnvs(factory(), spaces)) if config.eval_freq else None
        if self._on_ray or config.subprocess:
            envs = RemoteEnvs(closing(self._workers(config.envs)), raw, spaces)
        else:
            envs = closing(LocalEnvs(factory, spaces, config.envs))
        return envs, closing(LocalEnvs(factory, spaces, 1)) if config.eval_freq else None

    def _workers(self, count: int) -> Workers:
        if not self._on_ray:
            return Subprocesses(count)
        from rlserve.training.rollout.ray_workers import RayWorkers

        return RayWorkers(count)

    def _for_batch(self, envs: VectorEnv, config: AnyConfig, given: Mapping[str, Any]) -> AnyConfig:
        refuse_normalizers(envs)
        for name, is_set in (("lessons", config.lessons), ("subprocess", config.subprocess), ("ray", self._on_ray)):
            if is_set:
                raise InputError(f"{name} cannot be used with a vector environment. Pass a function for one Env.")
        if given.get("envs", envs.num_envs) != envs.num_envs:
            raise InputError(f"envs is {config.envs}, but the vector environment has {envs.num_envs}. Leave it out.")
        if given.get("eval_freq") and not callable(self._env):
            raise InputError("Evaluation needs an environment of its own. Pass a function that makes the vector one.")
        return dataclasses.replace(config, envs=envs.num_envs, eval_freq=config.eval_freq * callable(self._env))


def _raw_env(factory: Callable[[], Any]) -> Env:
    return without_normalizers(factory())
