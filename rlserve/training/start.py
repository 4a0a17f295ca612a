"""`rlserve.train`: settles a run's config, environment and folder, and starts the loop."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rlserve.training import run_folder
from rlserve.training.config import (
    AnyConfig,
    ConfigSource,
    build_config,
    config_class,
    merged,
    preset,
    read_settings,
)
from rlserve.training.spaces import Spaces
from rlserve_runtime import schema
from rlserve_runtime.errors import IncompatibleModelError, InputError
from rlserve_runtime.optional import prepare_tensorflow


def train(
    algorithm: str,
    env: str | Callable[[], Any] | None = None,
    *,
    config: ConfigSource | None = None,
    run_id: str | None = None,
    dir: str | os.PathLike[str] = ".",
    resume: bool = False,
    force: bool = False,
    **settings: Any,
) -> Path:
    """Trains a policy, and returns the run's folder, `dir/models/run_id`, which `export` takes.

    Ctrl-C saves a checkpoint, and then raises `KeyboardInterrupt`.

    Args:
        algorithm: "ppo", "dqn" or "bandit".
        env: A Gymnasium id, `module:Id`, or a function that makes one new environment at each call.
        config: A TOML or JSON file, or a dict, of the keys in docs/training.md.
        run_id: The default is the algorithm's name.
        resume: Go on from the run's last checkpoint, with its settings under those given here.
        force: Replace a run that has this id.
        settings: Config keys, such as `steps` and `seed`. They win over `config`.
    """
    kind = config_class(algorithm)
    if resume and force:
        raise InputError("--resume goes on with a run, and --force replaces it. Pass only one.")
    if env is not None and not isinstance(env, str) and not callable(env):
        raise InputError("env must be a Gymnasium id, or a function that makes a new environment at each call.")
    run_id = run_folder.checked_run_id(kind.algorithm if run_id is None else run_id)
    folder = Path(dir, "models", run_id)
    given = merged(read_settings(config), settings, {"env": env} if isinstance(env, str) else {})
    given |= {"env": None} if callable(env) else {}
    prepare_tensorflow("Training")
    _check_folder(folder, resume, force)

    stored = _stored_run(folder, kind) if resume else None
    base = schema.plain(stored.config) if stored else preset(kind.algorithm, given.get("env"))
    settled = build_config(kind, merged(base, given))
    if callable(env) and given.get("env_args"):
        raise InputError("env_args are for a Gymnasium id. With an env function, pass them inside it.")
    factory = env if callable(env) else _factory(settled, given, folder if resume else None)
    spaces = _probe(factory, settled)
    if stored and dataclasses.replace(stored.spaces, control_period=spaces.control_period) != spaces:
        raise IncompatibleModelError(
            f"The environment's spaces or masks are not those that {folder} was trained on. "
            "Resume with the same environment, or start another --run-id."
        )

    _pin_threads(settled.threads)
    from rlserve.training import algorithms, loop

    algorithms.build_network(settled, spaces)  # A refusal must come before the folder is made.
    with run_folder.claimed(folder):
        _check_folder(folder, resume, force)  # Again, now that no other trainer can change the answer.
        resume_from = run_folder.find_checkpoint(folder) if resume else None
        loop.run(loop.Job(settled, spaces, factory, folder, Path(dir, "summaries", run_id), resume_from, force))
    return folder


def _check_folder(folder: Path, resume: bool, force: bool) -> None:
    found = run_folder.checkpoints(folder) or (not resume and run_folder.checkpoints(folder / run_folder.BEST))
    if resume and not found:
        raise InputError(f"{folder} has no checkpoint to resume. Check --run-id and --dir, or leave out --resume.")
    if found and not (resume or force):
        raise InputError(
            f"The run {folder} already exists, at step {max(found):,}. "
            "Go on with --resume, replace it with --force, or choose another --run-id."
        )


def _stored_run(folder: Path, kind: type[AnyConfig]) -> Any:
    from rlserve.training.stored_run import read_run

    stored = read_run(run_folder.find_checkpoint(folder))
    if not isinstance(stored.config, kind):
        raise IncompatibleModelError(
            f"{folder} was trained with {stored.config.algorithm}, not {kind.algorithm}. Resume it with that."
        )
    return stored


def _factory(config: AnyConfig, given: Mapping[str, Any], resumed: Path | None) -> Callable[[], Any]:
    from rlserve.environments import make_env, stored_env_id

    if resumed and not given.get("env"):
        stored_env_id(config.env, f"The run {resumed}")
    if not config.env:
        raise InputError("No environment was named. Pass a Gymnasium id, as in --env CartPole-v1.")
    return functools.partial(make_env, config.env, config.env_args)


def _probe(factory: Callable[[], Any], config: AnyConfig) -> Spaces:
    from rlserve.environments import from_factory
    from rlserve.training.flat_env import probe

    with contextlib.closing(from_factory(factory)) as env:
        return probe(env, config)


def _pin_threads(threads: int) -> None:
    """The weights depend on the number of threads, so a run fixes it and its config records it."""
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # The caller has used TensorFlow already, so their choice stands.
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)
