"""Describes Gymnasium spaces as manifest entries. An unsupported space gives an error that names it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces, vector

from rlserve.environments import Env, VectorEnv, layers
from rlserve.environments.wrappers import REPEATS
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Action, Observation, tensor_keys
from rlserve_runtime.format.nesting import Path
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.schema import SchemaError

_MOST_OBSERVATION_BOUNDS = 1024  # Beyond this, a bound for each element would bloat the manifest.


def spaces_of(env: "Env | VectorEnv") -> tuple[Space[Any], Space[Any]]:
    """Returns the observation space and the action space. For a batch, they are those of one environment."""
    if isinstance(env, vector.VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def describe_observations(space: Space[Any]) -> tuple[Observation, ...]:
    entries = []
    for keys in _entries(space, "obs", "observation"):
        if "sizes" not in keys and np.prod(keys["shape"]) > _MOST_OBSERVATION_BOUNDS:
            del keys["low"], keys["high"]
        entries.append(Observation(**keys))
    return tuple(entries)


def describe_actions(space: Space[Any]) -> tuple[Action, ...]:
    actions = []
    for keys in _entries(space, "action", "action"):
        try:
            actions.append(Action(**keys, kind="discrete" if "sizes" in keys else "continuous"))
        except SchemaError:
            raise InputError(
                f"The action {keys['name']!r} is a Box of {keys['dtype']}. "
                "Use a float Box, or MultiDiscrete for whole numbers."
            ) from None
    return tuple(actions)


def control_period(env: "Env | VectorEnv") -> float | None:
    """Returns the seconds between decisions, if the environment or a wrapper has the usual `dt` attribute."""
    repeats = 1
    for layer in layers(env):
        if isinstance(dt := getattr(layer, "dt", None), float | np.floating) and 0 < dt < np.inf:
            return repeats * float(dt)
        repeats *= int(getattr(layer, REPEATS.get(type(layer).__name__, ""), 1))
    return None


def _entries(space: Space[Any], default_name: str, role: str) -> list[dict[str, Any]]:
    leaves = list(leaves_of(space, role))
    # A Dict's leaves are named by their keys. A Tuple's have only indices, which need a word in front.
    names = [".".join(map(str, p if p and isinstance(p[0], str) else (default_name, *p))) for p, _ in leaves]
    if len(set(names)) < len(names):
        raise InputError(f"Two parts of the {role} space would share a name, among {names}. Rename one key.")
    return [
        {"name": name, "tensor": key, "path": path, **_leaf(leaf, f"{role} {name!r}")}
        for name, key, (path, leaf) in zip(names, tensor_keys(names), leaves, strict=True)
    ]


def leaves_of(space: Space[Any], role: str, path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, space
        return
    if not space.spaces or (isinstance(space, spaces.Dict) and not all(isinstance(k, str) for k in space)):
        raise InputError(f"The {role} space holds {space}. A Dict needs string keys, and none may be empty.")
    children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    for key, child in children:
        yield from leaves_of(child, role, (*path, key))


def _leaf(space: Space[Any], what: str) -> dict[str, Any]:
    keys: dict[str, Any] = {"dtype": str(space.dtype), "shape": tuple(map(int, space.shape or ()))}
    if 0 in keys["shape"]:
        raise InputError(f"The {what} has the empty shape {space.shape}. Remove it from the space.")
    if isinstance(space, spaces.Box):
        return keys | {"low": _bounds(space.low), "high": _bounds(space.high)}
    if isinstance(space, spaces.Discrete):
        return keys | {"sizes": (int(space.n),), "start": (int(space.start),)}
    if isinstance(space, spaces.MultiDiscrete):
        return keys | {
            "sizes": tuple(space.nvec.ravel().tolist()),
            "start": tuple(space.start.ravel().tolist()),
        }
    if isinstance(space, spaces.MultiBinary):
        size = int(np.prod(keys["shape"]))
        return keys | {"sizes": (2,) * size, "start": (0,) * size}
    raise InputError(
        f"The {what} is a {type(space).__name__} space, which has no fixed shape to export. Wrap the "
        "environment to use Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of those."
    )


def _bounds(bounds: Array) -> tuple[float | None, ...]:
    # Some environments write the largest float32 for "unbounded".
    return tuple(bound if abs(bound) < 3e38 else None for bound in bounds.astype(np.float64).ravel().tolist())
