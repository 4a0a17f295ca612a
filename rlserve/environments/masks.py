"""Finds an environment's action masks, in the forms that environments give them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlserve.environments import Env, blaming_env
from rlserve.environments.spaces import describe_actions
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Action
from rlserve_runtime.support.arrays import Array


def masked_actions(env: Env) -> tuple[Action, ...]:
    """Returns the environment's actions, each with `masked` set if a reset gives a mask for it."""
    actions = describe_actions(env.action_space)
    with blaming_env("At its first reset"):
        _, info = env.reset(seed=0)
        masks = read_masks(env, info, actions)
    return tuple(dataclasses.replace(action, masked=action.name in masks) for action in actions)


def read_masks(env: Env, info: Mapping[str, Any], actions: Sequence[Action]) -> dict[str, Array]:
    """Returns flat boolean masks by action name, from `info["action_mask"]` or else `action_masks()`.

    The environment may give one array over all its discrete choices, a dict by action name, or the action's
    own dict or tuple with None where there is no mask. A branch may have an array of its own.
    """
    given = info.get("action_mask")
    if given is None and env.has_wrapper_attr("action_masks"):
        given = env.get_wrapper_attr("action_masks")()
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
