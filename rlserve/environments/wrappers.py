"""Handles Gymnasium wrappers: removes the normalisers, and lists those that a policy's caller must also apply."""

from collections.abc import Collection
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from rlserve.environments import Env, VectorEnv, layers
from rlserve_runtime.errors import InputError

REPEATS = {"RepeatAction": "num_repeats", "MaxAndSkipObservation": "_skip"}
"""Gymnasium's wrappers that take several steps for one action, and where each keeps the count."""

ON_OBSERVATIONS = (gym.ObservationWrapper, gym.vector.VectorObservationWrapper, wrappers.FrameStackObservation)
ON_ACTIONS = (gym.ActionWrapper, gym.vector.VectorActionWrapper)
_CHANGING = (*ON_OBSERVATIONS, *ON_ACTIONS, wrappers.AtariPreprocessing)
# These wrappers' effects are visible in the spaces, or only make training harder.
_HARMLESS = (wrappers.ClipAction, wrappers.DtypeObservation, wrappers.StickyAction, wrappers.DelayObservation)
_REARRANGING = (wrappers.FlattenObservation, wrappers.ReshapeObservation, wrappers.FilterObservation)


def describe_wrappers(env: "Env | VectorEnv", without: Collection[Any] = ()) -> tuple[str, ...]:
    """Describes the wrappers that change what an observation or action means, innermost first, with their settings."""
    changing = [each for each in layers(env) if isinstance(each, _CHANGING) or type(each).__name__ in REPEATS]
    changing = [each for each in changing if each not in without]
    return tuple(_described(each) for each in changing if not isinstance(each, _HARMLESS + _REARRANGING))[::-1]


def normalizes_observations(env: Env) -> bool:
    return any(isinstance(each, wrappers.NormalizeObservation) for each in layers(env))


def refuse_normalizers(envs: VectorEnv) -> None:
    """Raises for a normaliser in a vector environment, from which it cannot be removed."""
    single = (wrappers.NormalizeObservation, wrappers.NormalizeReward)
    for each in layers(envs):
        if isinstance(each, (*single, wrappers.vector.NormalizeObservation, wrappers.vector.NormalizeReward)):
            raise InputError(
                f"The vector environment has {type(each).__name__}, whose statistics no policy file could hold. "
                "Remove it: the trainer normalises inside the policy."
            )


def without_normalizers(env: Env) -> Env:
    """Removes NormalizeObservation and NormalizeReward, and any wrapper that clips their results.

    Their statistics would not reach the exported file. The trainer normalises and clips inside the policy instead.
    """
    if not isinstance(env, gym.Wrapper):
        return env
    if isinstance(env, wrappers.NormalizeObservation | wrappers.NormalizeReward):
        return without_normalizers(env.env)
    if isinstance(env, gym.RewardWrapper):
        follows = any(isinstance(each, wrappers.NormalizeReward) for each in layers(env))
    else:
        follows = isinstance(env, gym.ObservationWrapper) and normalizes_observations(env)
        follows &= not isinstance(env, (*_HARMLESS, *_REARRANGING, wrappers.TimeAwareObservation))
    if not follows:
        env.env = without_normalizers(env.env)
        return env
    if not _only_clips(env):
        raise InputError(
            f"{type(env).__name__} works on normalised values, whose statistics no policy file could hold. "
            "Remove the Normalize wrapper inside it: the trainer normalises inside the policy."
        )
    return without_normalizers(env.env)


def _only_clips(wrapper: Any) -> bool:
    if not isinstance(wrapper, wrappers.TransformObservation | wrappers.TransformReward):
        return False
    shape = () if isinstance(wrapper, gym.RewardWrapper) else wrapper.env.observation_space.shape
    samples = (np.full(shape or (), value, np.float32)[()] for value in (-1, -0.25, 0, 0.5, 1))
    return all(np.array_equal(np.asarray(wrapper.func(sample)), sample) for sample in samples)


def _described(wrapper: Any) -> str:
    name = type(wrapper).__name__
    if isinstance(wrapper, wrappers.RescaleAction):
        return f"{name}({_range(wrapper.action_space)} to {_range(wrapper.env.action_space)})"
    if isinstance(wrapper, wrappers.RescaleObservation):
        return f"{name}({_range(wrapper.env.observation_space)} to {_range(wrapper.observation_space)})"
    settings = vars(wrapper).get("_saved_kwargs", {})
    plain = [
        f"{key}={value}" for key, value in sorted(settings.items()) if isinstance(value, int | float | str | tuple)
    ]
    return f"{name}({', '.join(plain)})" if plain else name


def _range(space: Any) -> str:
    ranges = [f"[{low:g}, {high:g}]" for low, high in zip(space.low.flat, space.high.flat, strict=True)]
    return ranges[0] if len(set(ranges)) == 1 else " ".join(ranges)
