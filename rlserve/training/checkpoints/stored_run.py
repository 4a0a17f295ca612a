"""What a checkpoint says about its run: enough to rebuild the network with no environment."""

import dataclasses
import functools
import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlserve.training.algorithms import learners
from rlserve.training.algorithms.logged_steps import LEARNT
from rlserve.training.checkpoints.checkpoint import Checkpoint, opened, stored_value
from rlserve.training.config import AnyConfig, config_class
from rlserve.training.nn.heads import CONCENTRATION
from rlserve.training.nn.network import Network, create_variables
from rlserve.training.nn.normalizer import typical_observations
from rlserve.training.nn.weights import Variables, lookup
from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.description.spaces import Spaces
from rlserve_exporters.from_tensorflow.tracing import NetworkStep
from rlserve_exporters.from_tensorflow.unwrap import unwrap
from rlserve_runtime.errors import IncompatibleModelError, InputError
from rlserve_runtime.format.versions import RELEASE
from rlserve_runtime.support import schema
from rlserve_runtime.support.arrays import Array

TRAINER = "rlserve"


@dataclass(frozen=True)
class StoredRun:
    config: AnyConfig
    spaces: Spaces
    step: int


class _RunCheckpoint(Checkpoint):
    _newer_variables = (CONCENTRATION,)

    def read(self, save_path: Any, options: Any = None) -> Any:
        for name, variable in self.weights.items():
            if name.startswith(CONCENTRATION):  # Release 0.1 lacks these. At 0, its weights mean what they did.
                variable.assign(np.zeros(variable.shape, np.float32))
        return super().read(save_path, options)


def run_checkpoint(**objects: Any) -> Checkpoint:
    return _RunCheckpoint(trainer=TRAINER, version=RELEASE, **objects)


def encode_run(config: AnyConfig, spaces: Spaces) -> str:
    """Returns the JSON that a checkpoint keeps in its `run` variable."""
    return json.dumps({"algorithm": config.algorithm, "config": schema.plain(config), "spaces": schema.plain(spaces)})


def read_run(prefix: Path) -> StoredRun:
    with opened(prefix) as (_, reader):
        text, step = stored_value(reader, "run"), stored_value(reader, "step")
    if text is None or step is None:
        raise InputError(
            f"{prefix} was not written by `rlserve train`, so it does not describe its network. "
            "Restore your model in Python, and pass it to rlserve.export with a spec."
        )
    try:
        run = json.loads(text)
        config = schema.parse(config_class(run["algorithm"]), run["config"], by_hand=False)
        return StoredRun(config, schema.parse(Spaces, run["spaces"], by_hand=False), int(step))
    except (ValueError, KeyError, TypeError, InputError) as error:
        raise IncompatibleModelError(
            f"rlserve {RELEASE} cannot read the settings in {prefix}: {error} Use the release that wrote it."
        ) from error


def learnt_decisions(prefix: Path | None) -> Array:
    """Returns the logged decisions that the checkpoint has learned from, sorted by hash."""
    if prefix is None:
        return np.empty(0, LEARNT)
    with opened(prefix) as (_, reader):
        return np.frombuffer(stored_value(reader, "decisions") or b"", LEARNT)


def stored_weights(prefix: Path) -> dict[str, Array]:
    return {name: variable.numpy() for name, variable in _restored(prefix, read_run(prefix))[1].items()}


def restore_network(prefix: Path, *, unwrapped: bool = False) -> tuple[NetworkStep, Blueprint]:
    run = read_run(prefix)
    network, variables, (trainer, version) = _restored(prefix, run)
    source: dict[str, Any] = {
        "trainer": trainer,
        "algorithm": run.config.algorithm,
        "env": run.config.env,
        "step": run.step,
    }
    source["env_args"] = run.config.env_args or None
    blueprint = dataclasses.replace(
        network.blueprint,
        source={key: value for key, value in source.items() if value is not None},
        trainer_version=version,
        control_period=run.spaces.control_period,
        wrappers=run.spaces.wrappers,
        typical=typical_observations(variables, run.spaces.observations),
    )
    step = functools.partial(network.step, lookup(variables))
    if not unwrapped:
        return step, blueprint
    bare = run.spaces.unwrapping
    if bare is None:
        raise InputError(
            f"{prefix} does not record what its wrappers do. Resume the run with its environment for a few more steps, "
            "and export that."
        )
    if bare.kept:
        warnings.warn(f"The environment must keep {', '.join(bare.kept)}, which cannot be folded in.", stacklevel=3)
    return unwrap(step, blueprint, bare) if bare.folded else (step, blueprint)


def _restored(prefix: Path, run: StoredRun) -> tuple[Network, Variables, tuple[str, str]]:
    """Returns the network, its weights, and the trainer and version that made them."""
    network = learners.build_network(run.config, run.spaces)
    variables = create_variables(network, seed=0)
    checkpoint = run_checkpoint(weights=variables)
    checkpoint.read(prefix).expect_partial()
    return network, variables, checkpoint.trained_by
