"""`rlserve.train`: resolves a run's config, environment and folder, and starts the loop."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlserve.training.checkpoints import run_folder
from rlserve.training.config import (
    AnyConfig,
    BanditConfig,
    ConfigSource,
    DQNConfig,
    SACConfig,
    build_config,
    config_class,
    merged,
    preset,
    read_settings,
)
from rlserve_exporters import atomic
from rlserve_exporters.description.spaces import Spaces
from rlserve_runtime.errors import IncompatibleModelError, InputError
from rlserve_runtime.support import schema
from rlserve_runtime.support.extras import prepare_tensorflow
from rlserve_runtime.support.messages import brief

if TYPE_CHECKING:
    from rlserve.environments import VectorEnv
    from rlserve.logs.rewards import Rewards
    from rlserve.training.checkpoints.run_writer import Job


def train(
    algorithm: str,
    env: "str | Callable[[], Any] | VectorEnv | None" = None,
    *,
    config: ConfigSource | None = None,
    run_id: str | None = None,
    dir: str | os.PathLike[str] = ".",
    resume: bool = False,
    force: bool = False,
    ray: str | None = None,
    **settings: Any,
) -> Path:
    """Trains a policy, and returns the run's folder, `dir/models/run_id`, which `export` takes.

    Ctrl-C saves a checkpoint, and then raises `KeyboardInterrupt`. SIGTERM does the same with `SystemExit`.

    Args:
        algorithm: "ppo", "sac", "dqn" or "bandit".
        env: A Gymnasium id, `module:Id`, a vector environment, or a function that makes a new environment, single or
            vector, at each call.
        config: A TOML or JSON file, or a dict, of the keys in docs/training.md.
        run_id: The default is the algorithm's name.
        resume: Continue from the run's last checkpoint. Settings given here override the stored ones.
        force: Replace a run that has this id, once the new one has a trained checkpoint.
        ray: Step the environments on the Ray cluster at this address, or on a "local" one.
        settings: Config keys, such as `steps` and `seed`. They override `config`.
    """
    kind = config_class(algorithm)
    is_named = env is None or isinstance(env, str)
    if not (is_named or callable(env) or hasattr(env, "single_action_space")):
        raise InputError(
            "env must be a Gymnasium id, a vector environment, or a function that makes a new environment."
        )
    if ray is not None and not isinstance(ray, str):
        raise InputError(f"ray is {brief(ray)}, but must be a cluster's address or 'local'.")
    place = Place.of(algorithm, run_id, Path(dir), resume, force)
    given = merged(read_settings(config), settings, {"env": env} if isinstance(env, str) else {})
    given |= {} if is_named else {"env": None}
    resolved, trained_on = _resolved(kind, given, place)
    if not is_named and given.get("env_args"):
        raise InputError("env_args are for a Gymnasium id. With an env function, pass them inside it.")
    from rlserve.training.rollout.sources import EnvSource

    if env is None or isinstance(env, str):
        env = _factory(resolved, given, place.folder if resume else None)
    source = EnvSource(env, resolved, given, on_ray=ray is not None)
    resolved, spaces = source.config, source.spaces
    if source.is_normalized:
        resolved = _normalizing(resolved, trained_on, place)
    _require_learning(resolved)
    _require_trainable(resolved, spaces, trained_on, place)
    from rlserve.ray_cluster import connected
    from rlserve.training import loop

    with contextlib.nullcontext() if ray is None else connected(ray), _job(resolved, spaces, place) as job:
        loop.run(job, source)
    return place.folder


def train_from_logs(
    logs: Sequence[Path],
    rewards: "Rewards",
    given: Mapping[str, Any],
    *,
    like: Path | None,
    run_id: str | None,
    dir: Path,
    resume: bool,
    force: bool,
) -> list[str]:
    """Implements `rlserve train bandit --logs`. Returns report lines for the user."""
    from rlserve.training.algorithms.logged_steps import LoggedSteps, logged_spaces

    place = Place.of(BanditConfig.algorithm, run_id, dir, resume, force)
    spaces = logged_spaces(logs, like)
    resolved, trained_on = _resolved(BanditConfig, given, place)
    _require_trainable(resolved, spaces, trained_on, place)
    from rlserve.training.algorithms import offline
    from rlserve.training.checkpoints.stored_run import learnt_decisions

    assert isinstance(resolved, BanditConfig)
    learnt = learnt_decisions(run_folder.find_checkpoint(place.folder) if resume else None)
    with atomic.writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as scratch:
        steps = LoggedSteps(logs, rewards, spaces, scratch, learnt)
        scratch.flush()
        lines = steps.counts.lines(rewards)
        if steps.known:
            lines.append(f"{steps.known:,} of them are in the run already, and are not counted again.")
        if resolved.epsilon is None and (epsilon := offline.kept_epsilon(resolved, steps)):
            resolved = dataclasses.replace(resolved, epsilon=epsilon)
            lines.append(f"The policy goes on exploring, with epsilon {epsilon:g}. --set epsilon=X changes that.")
        with _job(resolved, spaces, place) as job:
            offline.run(job, steps)
    return lines


@dataclasses.dataclass(frozen=True)
class Place:
    """A run's location, and whether an existing run there is resumed or replaced."""

    dir: Path
    run_id: str
    resume: bool
    force: bool

    @classmethod
    def of(cls, algorithm: str, run_id: str | None, dir: Path, resume: bool, force: bool) -> "Place":
        return cls(dir, config_class(algorithm).algorithm if run_id is None else run_id, resume, force)

    def __post_init__(self) -> None:
        if self.resume and self.force:
            raise InputError("--resume goes on with a run, and --force replaces it. Pass only one.")
        run_folder.checked_run_id(self.run_id)

    @property
    def folder(self) -> Path:
        return self.dir / "models" / self.run_id


def _resolved(kind: type[AnyConfig], given: Mapping[str, Any], place: Place) -> tuple[AnyConfig, Spaces | None]:
    """Returns the final config, and the stored spaces if the run is resumed."""
    prepare_tensorflow("Training")
    _check_folder(place.folder, place.resume, place.force)
    stored = _stored_run(place.folder, kind) if place.resume else None
    base = schema.plain(stored.config) if stored else preset(kind.algorithm, given.get("env"))
    return build_config(kind, merged(base, given)), stored.spaces if stored else None


def _require_trainable(config: AnyConfig, spaces: Spaces, trained_on: Spaces | None, place: Place) -> None:
    """Raises if the run cannot train on these spaces. Call it before the run's folder is created."""
    if trained_on and not _go_together(trained_on, spaces):
        raise IncompatibleModelError(
            f"The spaces, masks or wrappers are not those that {place.folder} was trained on. "
            "Resume with the same ones, or start another --run-id."
        )
    _pin_threads(config.threads)
    from rlserve.training.algorithms import learners

    learners.build_network(config, spaces)


def _go_together(old: Spaces, new: Spaces) -> bool:
    have_same_wrappers = None in (old.wrappers, new.wrappers) or old.wrappers == new.wrappers
    return have_same_wrappers and (old.observations, old.actions) == (new.observations, new.actions)


def _normalizing(config: AnyConfig, trained_on: Spaces | None, place: Place) -> AnyConfig:
    """Turns on the policy's own normaliser, to replace the environment's NormalizeObservation."""
    if trained_on and trained_on.wrappers is None:
        raise IncompatibleModelError(
            f"{place.folder} was trained on what NormalizeObservation gave, whose statistics are lost. "
            "Start another --run-id: the policy now takes that wrapper over."
        )
    return dataclasses.replace(config, normalize=True)


def _require_learning(config: AnyConfig) -> None:
    if isinstance(config, DQNConfig | SACConfig) and config.steps < min(config.warmup_steps, config.replay_size // 2):
        raise InputError(f"The run would end within its {config.warmup_steps:,} warmup_steps, untrained. Raise steps.")


@contextlib.contextmanager
def _job(config: AnyConfig, spaces: Spaces, place: Place) -> Iterator["Job"]:
    from rlserve.training.checkpoints.run_writer import Job

    folder = place.folder
    with run_folder.claimed(folder):
        _check_folder(folder, place.resume, place.force)  # Checked again, now that the lock keeps other trainers out.
        resume_from = run_folder.find_checkpoint(folder) if place.resume else None
        yield Job(config, spaces, folder, place.dir / "summaries" / place.run_id, resume_from, place.force)


def _check_folder(folder: Path, resume: bool, force: bool) -> None:
    if resume and not run_folder.checkpoints(folder):
        raise InputError(f"{folder} has no checkpoint to resume. Check --run-id and --dir, or leave out --resume.")
    if not (resume or force) and (step := run_folder.last_step(folder)) is not None:
        raise InputError(
            f"The run {folder} already exists, at step {step:,}. "
            "Go on with --resume, replace it with --force, or choose another --run-id."
        )


def _stored_run(folder: Path, kind: type[AnyConfig]) -> Any:
    from rlserve.training.checkpoints.stored_run import read_run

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


def _pin_threads(threads: int) -> None:
    """Sets TensorFlow's thread count. The trained weights depend on it, so it is part of the config."""
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # The caller has already used TensorFlow, so their setting stays.
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)
