"""Finds an environment's action masks, in the forms that environments give them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import vector

from rlserve.environments import Env, VectorEnv, blaming_env, layers
from rlserve.environments.spaces import describe_actions, spaces_of
from rlserve.environments.statistics import info_of
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Action
from rlserve_runtime.support.arrays import Array


def masked_actions(env: "Env | VectorEnv") -> tuple[Action, ...]:
    """Returns the environment's actions, each with `masked` set if a reset gives a mask for it."""
    actions = describe_actions(spaces_of(env)[1])
    with blaming_env("At its first reset"):
        _, info = env.reset(seed=0)
        given = given_masks(env, info)[0] if isinstance(env, vector.VectorEnv) else given_mask(env, info)
        masks = masks_of(given, actions)
    return tuple(dataclasses.replace(action, masked=action.name in masks) for action in actions)


def read_masks(env: Env, info: Mapping[str, Any], actions: Sequence[Action]) -> dict[str, Array]:
    return masks_of(given_mask(env, info), actions)


def given_mask(env: Env, info: Mapping[str, Any]) -> Any:
    """Returns `info["action_mask"]`, or else what `action_masks()` gives, or None."""
    given = info.get("action_mask")
    return env.get_wrapper_attr("action_masks")() if given is None and env.has_wrapper_attr("action_masks") else given


def given_masks(envs: VectorEnv, info: Any) -> Sequence[Any]:
    """Returns `given_mask` for each environment of a batch."""
    given = [info_of(info, row, envs.num_envs).get("action_mask") for row in range(envs.num_envs)]
    if all(each is None for each in given):
        for layer in layers(envs):
            if hasattr(layer, "action_masks"):
                is_batched, inner = isinstance(layer, vector.VectorEnv), cast(Any, envs.unwrapped)
                return list(layer.action_masks() if is_batched else inner.call("action_masks"))
    return given


def masks_of(given: Any, actions: Sequence[Action]) -> dict[str, Array]:
    """Returns flat boolean masks by action name.

    The environment may give one array over all its discrete choices, a dict by action name, or the action's
    own dict or tuple with None where there is no mask. A branch may have an array of its own.
    """
    discrete = [action for action in actions if action.sizes]
    if given is None or not discrete:
        return {}
    if isinstance(given, Mapping) or (isinstance(given, tuple) and actions[0].path):
        parts = {action.name: _part(given, action) for action in discrete}
        masks = {a.name: _flat(parts[a.name], [a]) for a in discrete if parts[a.name] is not None}
        if not masks:
            raise InputError(f"The environment's mask covers none of its discrete actions, {list(parts)}.")
        return masks
    widths = [action.choices for action in discrete]
    whole = _flat(given, discrete)
    return dict(zip((action.name for action in discrete), np.split(whole, np.cumsum(widths)[:-1]), strict=True))


def _part(given: Any, action: Action) -> Any:
    if isinstance(given, Mapping) and action.name in given:
        return given[action.name]
    try:
        for key in action.path:
            given = given[key]
    except (KeyError, IndexError, TypeError):
        return None
    return given if action.path else None


def _raveled(mask: Any) -> Array:
    return np.concatenate([*map(_raveled, mask)]) if isinstance(mask, tuple | list) and mask else np.ravel(mask)


def _flat(mask: Any, actions: Sequence[Action]) -> Array:
    flat, width = _raveled(mask), sum(action.choices for action in actions)
    is_binary = all(action.dtype == "int8" and set(action.sizes or ()) == {2} for action in actions)
    if is_binary and 2 * len(flat) == width and np.isin(flat, (0, 1, 2)).all():
        # The format of MultiBinary.sample's mask, in which 2 allows both values.
        return np.column_stack([flat != 1, flat != 0]).ravel()
    if flat.shape != (width,) or ((flat != 0) & (flat != 1)).any():
        name = " and ".join(action.name for action in actions)
        raise InputError(
            f"The environment's mask for {name} is {flat.tolist()[:20]}, but must be {width} values: "
            "1 or True for each allowed choice, 0 or False for each other."
        )
    return flat.astype(np.bool_)
