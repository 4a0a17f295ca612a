"""Reads an environment's spaces, and tries one step, so that an error appears before anything is written."""

from collections.abc import Mapping

import numpy as np
from gymnasium import vector

from rlserve.environments import Env, VectorEnv, blaming_env
from rlserve.environments.masks import masked_actions
from rlserve.environments.spaces import control_period, describe_observations, spaces_of
from rlserve.environments.unwrapping import describe_unwrapping
from rlserve.environments.wrappers import describe_wrappers
from rlserve.training.config import BanditConfig, Config
from rlserve.training.rollout.envs import LocalEnvs
from rlserve.training.rollout.vector_env import VectorEnvs
from rlserve_exporters.description.blueprint import Head
from rlserve_exporters.description.spaces import Spaces
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import ACTION, MASK, Action
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import suggest


def probe(env: Env | VectorEnv, config: Config) -> Spaces:
    observations = describe_observations(spaces_of(env)[0])
    spaces = Spaces(
        observations, masked_actions(env), control_period(env), describe_wrappers(env), describe_unwrapping(env)
    )
    if isinstance(env, vector.VectorEnv):
        envs: LocalEnvs | VectorEnvs = VectorEnvs(env, spaces)
    else:
        _require_lesson_attributes(env, config)
        envs = LocalEnvs(lambda: env, spaces, 1)
    with blaming_env("On a trial step"):
        inputs = envs.reset([0])
        step = envs.step({ACTION + each.tensor: _mild_action(each, inputs, envs.count) for each in spaces.actions})
    if isinstance(config, BanditConfig) and not step.ended.all():
        raise InputError("A bandit's episodes are one step long, but this environment's go on. Train ppo or dqn.")
    return spaces


def _require_lesson_attributes(env: Env, config: Config) -> None:
    for name in (name for lesson in config.lessons for name in lesson.parameters):
        if not env.has_wrapper_attr(name):
            known = [key for key in vars(env.unwrapped) if not key.startswith("_")]
            raise InputError(f"A lesson sets {name!r}, which the environment lacks. {suggest(name, known)}")


def _mild_action(action: Action, inputs: Mapping[str, Array], count: int) -> Array:
    """Returns each branch's first allowed choice, or the continuous value nearest to zero."""
    if action.sizes:
        mask = inputs.get(MASK + action.tensor, np.ones((count, action.choices)))
        branches = np.split(mask, action.branch_starts[1:], axis=1)
        flat = np.column_stack([branch.argmax(axis=1) for branch in branches]) + np.array(action.start)
    else:
        flat = np.tile(np.clip(0, *Head(action).bounds), (count, 1))
    return np.reshape(flat, (count, *action.shape))
