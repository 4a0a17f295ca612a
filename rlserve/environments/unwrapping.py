"""Finds the Gymnasium wrappers that `export --unwrap` can fold into a policy, and describes what they do.

Observations and actions are followed apart, from the outside in, up to the first wrapper that is not understood.
"""

import itertools
from collections.abc import Callable
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

from rlserve.environments import Env, VectorEnv, layers
from rlserve.environments.spaces import describe_actions, describe_observations, leaves_of, spaces_of
from rlserve.environments.wrappers import ON_ACTIONS, ON_OBSERVATIONS, describe_wrappers
from rlserve_exporters.description.unwrapping import Transform, Unwrapping
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.nesting import layout_of, unpack
from rlserve_runtime.support.arrays import Array

# These hand observations and actions on as they are, one step for each step.
_PASSIVE = (
    *(gym.RewardWrapper, gym.vector.VectorRewardWrapper, wrappers.TimeLimit, wrappers.OrderEnforcing),
    *(wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics, wrappers.RecordVideo, wrappers.RenderCollection),
    *(wrappers.HumanRendering, wrappers.vector.RecordEpisodeStatistics, wrappers.vector.DictInfoToList),
)

_Folded = list[tuple[Any, Transform]]


def describe_unwrapping(env: "Env | VectorEnv") -> Unwrapping:
    on_observations, on_actions, kept = _foldable(env)
    folded = [wrapper for wrapper, _ in on_observations + on_actions]
    observation_space = on_observations[-1][0].env.observation_space if on_observations else spaces_of(env)[0]
    action_space = on_actions[-1][0].env.action_space if on_actions else spaces_of(env)[1]
    return Unwrapping(
        observations=describe_observations(observation_space),
        actions=describe_actions(action_space),
        on_observations=tuple(transform for _, transform in reversed(on_observations)),
        on_actions=tuple(transform for _, transform in on_actions),
        folded=tuple(type(each).__name__ for each in folded),
        kept=tuple(type(each).__name__ for each in kept),
        wrappers=describe_wrappers(env, without=folded),
    )


def unwrapped(env: Env) -> Env:
    """Removes the wrappers that an unwrapped policy has taken over."""
    on_observations, on_actions, _ = _foldable(env)
    folded = [wrapper for wrapper, _ in on_observations + on_actions]
    left = [each for each in layers(env) if each not in folded]
    for outer, inner in itertools.pairwise(left):
        outer.env = inner
    return cast(Env, left[0])


def _foldable(env: "Env | VectorEnv") -> tuple[_Folded, _Folded, list[Any]]:
    """Returns the wrappers to fold on each side, outermost first, and those that must stay."""
    active = [x for x in layers(env) if isinstance(x, gym.Wrapper | gym.vector.VectorWrapper)]
    active = [x for x in active if not isinstance(x, _PASSIVE)]

    def side(describe: Callable[[Any], Transform | None], other_side: tuple[type, ...]) -> _Folded:
        found = []
        for wrapper in (each for each in active if not isinstance(each, other_side)):
            try:
                transform = describe(wrapper)
            except InputError:  # The space under it is not one that a policy can take.
                transform = None
            if transform is None:
                break
            found.append((wrapper, transform))
        return found

    on_observations, on_actions = side(_on_observation, ON_ACTIONS), side(_on_action, ON_OBSERVATIONS)
    folded = [wrapper for wrapper, _ in on_observations + on_actions]
    return on_observations, on_actions, [each for each in active if each not in folded]


def _on_action(wrapper: Any) -> Transform | None:
    if not isinstance(wrapper, gym.Wrapper):
        return None
    inner: Any = wrapper.env.action_space
    describe_actions(inner)  # It raises for a space that no policy can give.
    match type(wrapper):  # Not a subclass, which may do something else.
        case wrappers.RescaleAction:
            return _affine(vars(wrapper)["func"], inner)
        case wrappers.ClipAction:
            return _clip(inner.low, inner.high)
    return None


def _on_observation(wrapper: Any) -> Transform | None:
    if not isinstance(wrapper, gym.Wrapper):
        return None
    inner: Any = wrapper.env.observation_space
    entries, leaves = describe_observations(inner), [leaf for _, leaf in leaves_of(inner, "observation")]
    outer: Any = wrapper.observation_space
    settings = vars(wrapper)
    match type(wrapper):
        case wrappers.FrameStackObservation:
            padding = unpack(layout_of(entries), settings["padding_value"], "The padding")
            values = () if settings["padding_type"] == "reset" else tuple(_flat(leaf) for _, leaf in padding)
            return Transform(kind="stack", frames=int(settings["stack_size"]), padding=values)
        case wrappers.FlattenObservation:
            coded = [isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) for leaf in leaves]
            sizes = tuple((entry.sizes or ()) * is_coded for entry, is_coded in zip(entries, coded, strict=True))
            return Transform(kind="flatten", sizes=sizes, start=tuple(entry.start or () for entry in entries))
        case wrappers.FilterObservation:
            paths, keys = [entry.path for entry in entries], settings["filter_keys"]
            kept = [path for path, _ in leaves_of(outer, "observation")]
            if isinstance(inner, spaces.Tuple):
                kept = [(keys[path[0]] % len(inner), *path[1:]) for path in kept]
            return Transform(kind="select", positions=tuple(map(paths.index, kept)))
        case wrappers.RescaleObservation if inner.dtype.kind == "f":
            return _affine(settings["func"], inner)
        case wrappers.ReshapeObservation:
            return Transform(kind="reshape", shape=tuple(map(int, outer.shape)))
        case wrappers.DtypeObservation if np.can_cast(inner.dtype, outer.dtype) or outer.dtype == np.float32:
            return Transform(kind="reshape", shape=tuple(map(int, outer.shape)))
        case wrappers.TransformObservation if isinstance(inner, spaces.Box) and inner.dtype.kind == "f":
            return _as_clip(settings["func"], inner)
    return None


def _affine(function: Callable[[Array], Array], space: Any) -> Transform:
    offset = function(np.zeros(space.shape))
    return Transform(kind="affine", scale=_flat(function(np.ones(space.shape)) - offset), offset=_flat(offset))


def _as_clip(function: Callable[[Array], Any], space: Any) -> Transform | None:
    """Recognises `lambda obs: np.clip(obs, low, high)`, for which Gymnasium has no wrapper, by trying it."""
    rng = np.random.default_rng(0)
    samples = [(rng.standard_normal(space.shape) * 10.0**power).astype(space.dtype) for power in np.arange(-3, 6, 0.25)]
    try:
        with np.errstate(all="ignore"):
            once = np.array(function(samples[0].copy()))
            if not np.array_equal(function(once.copy()), once):  # One that keeps statistics must never see infinity.
                return None
            low, high = (np.asarray(function(np.full(space.shape, end, space.dtype))) for end in (-np.inf, np.inf))
            is_clip = all(np.array_equal(function(each.copy()), each.clip(low, high)) for each in samples)
    except Exception:  # It is the user's function, and these are not observations that it expects.
        return None
    return _clip(low, high) if is_clip and low.shape == space.shape else None


def _clip(low: Array, high: Array) -> Transform:
    bounds = [tuple(x if np.isfinite(x) else None for x in _flat(each)) for each in (low, high)]
    return Transform(kind="clip", low=bounds[0], high=bounds[1])


def _flat(values: Any) -> tuple[float, ...]:
    """Returns the values, or only one if all are equal."""
    flat = np.ravel(values).astype(np.float64)
    return tuple((flat[:1] if (flat == flat[0]).all() else flat).tolist())
