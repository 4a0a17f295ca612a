"""Gymnasium environments, as training and evaluation see them. Importing this registers the built-in ones."""

import contextlib
import functools
import os
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.wrappers import vector as vector_wrappers

from rlserve_runtime.errors import Error, InputError
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.support.messages import brief

Env: TypeAlias = gym.Env[Any, Any]
VectorEnv: TypeAlias = "gym.vector.VectorEnv[Any, Any, Any]"

_INTERFACE = (
    "reset(*, seed, options) must return (obs, info), and step(action) must return "
    "(obs, reward, terminated, truncated, info), with one number as the reward."
)

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # It would print to stdout, where results go.

gym.register("rlserve/CartPoleNoVelocity-v0", f"{__name__}.builtin.tasks:CartPoleNoVelocity", max_episode_steps=500)
gym.register("rlserve/Catch-v0", f"{__name__}.builtin.tasks:Catch")
gym.register("rlserve/Courier-v0", f"{__name__}.builtin.tasks:Courier", max_episode_steps=50)
gym.register("rlserve/Maze-v0", f"{__name__}.builtin.tasks:Maze", max_episode_steps=120)
gym.register("rlserve/LinearBandit-v0", f"{__name__}.builtin.bandits:LinearBandit")
gym.register("rlserve/WheelBandit-v0", f"{__name__}.builtin.bandits:WheelBandit")


def registered_ids() -> list[str]:
    return sorted(gym.registry)


def make_env(env_id: str, arguments: Mapping[str, Any]) -> Env:
    """Makes an environment from a Gymnasium id. With `module:Id`, the module is imported first."""
    if not isinstance(env_id, str) or not env_id:
        raise InputError("env must be a Gymnasium id, or a function that makes a new environment at each call.")
    try:
        # Gymnasium's checker only warns. rlserve raises its own errors for the faults that matter.
        return gym.make(env_id, disable_env_checker=True, **arguments)
    except Exception as error:  # Gymnasium passes on whatever the module or the constructor raises.
        worded = isinstance(error, gym.error.Error | ImportError | TypeError | ValueError)
        hint = " For your own environment, pass module:Id." * isinstance(error, gym.error.UnregisteredEnv)
        reason = f"{error}{hint}" if worded else explained(error)
        raise InputError(f"Cannot make the environment {brief(env_id)}: {reason}") from error


@contextlib.contextmanager
def blaming_env(when: str) -> Iterator[None]:
    """Turns an environment's exception or invalid result into an `InputError` that says when it happened."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{when} the environment went wrong. {error}") from error
    except Error:
        raise
    except Exception as error:
        raise InputError(f"{when} the environment went wrong. {explained(error)}") from error


def explained(error: Exception) -> str:
    """Describes an exception that an environment raised, and where it came from."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(frame.filename).is_relative_to(Path(__file__).parents[1])
    advice = _INTERFACE if ours else f"See {frame.filename}, line {frame.lineno}."
    return f"{type(error).__name__}: {error}. {advice}"


def layers(env: "Env | VectorEnv") -> Iterator[Any]:
    """Yields each wrapper, outermost first, and then the environment itself. Of a batch, it follows the first."""
    is_vectorized = isinstance(
        env, vector_wrappers.VectorizeTransformObservation | vector_wrappers.VectorizeTransformAction
    )
    yield vars(env)["wrapper"] if is_vectorized else env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers(env.env)
    elif isinstance(env, gym.vector.SyncVectorEnv):
        yield from layers(env.envs[0])
    elif isinstance(env, gym.vector.AsyncVectorEnv):
        yield from layers(_closed_copy(env.env_fns[0]))


@functools.lru_cache(maxsize=1)
def _closed_copy(factory: Callable[[], Env]) -> Env:
    with contextlib.closing(factory()) as env:
        return env


def from_factory(factory: Callable[[], Any]) -> Env:
    env = factory()
    if not isinstance(env, gym.Env):
        raise InputError(f"The env function returned a {type(env).__name__}. It must make one gymnasium.Env.")
    return env


def policy_env(manifest: Manifest, name: str, env_id: str | None, *, render: bool = False) -> tuple[str, Env]:
    """Returns the id and the environment for `env_id`, or by default for the one that the policy was trained on."""
    trained_on, arguments = manifest.source.get("env"), manifest.source.get("env_args")
    env_id = stored_env_id(trained_on, name) if env_id is None else env_id
    arguments = dict(arguments) if env_id == trained_on and isinstance(arguments, dict) else {}
    if render:  # An environment that cannot render gets an error instead, here or at its first frame.
        warnings.filterwarnings("ignore", ".*not in the possible render_modes")
    try:
        env = make_env(env_id, arguments | ({"render_mode": "rgb_array"} if render else {}))
    except InputError as error:
        if render and isinstance(error.__cause__, TypeError) and "argument 'render_mode'" in str(error):
            raise InputError(f"The environment {brief(env_id)} cannot draw itself. Leave out --video.") from error
        raise
    if manifest.wrappers is None:
        return env_id, env
    from rlserve.environments.unwrapping import unwrapped
    from rlserve.environments.wrappers import without_normalizers

    env = without_normalizers(env)  # As in training.
    return env_id, unwrapped(env) if manifest.source.get("unwrapped") else env


def stored_env_id(env_id: object, holder: str) -> str:
    """Checks an environment id read from a file. `module:Id` is refused, since loading a file must never run code."""
    if not isinstance(env_id, str) or not env_id:
        raise InputError(f"{holder} does not name its environment. Pass one with --env.")
    if ":" in env_id:
        raise InputError(
            f"{holder} names the environment {brief(env_id)}, which imports a module. "
            "If you trust that module, pass the same id with --env."
        )
    return env_id
