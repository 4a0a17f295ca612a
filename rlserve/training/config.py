"""A run's settings. docs/training.md explains each key."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Annotated, Any, ClassVar, Literal

from rlserve_runtime import schema
from rlserve_runtime.documents import read_document
from rlserve_runtime.errors import InputError
from rlserve_runtime.noise import LIMIT
from rlserve_runtime.schema import Count, Fraction, Natural, NonNegative, Positive, Range, SchemaError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Schedule = Literal["constant", "linear", "cosine"]
Cell = Literal["lstm", "gru"]


@dataclass(frozen=True, kw_only=True)
class SequenceEncoder:
    """Reads an observation of shape `[length, ...]` with a recurrent cell, afresh at every step."""

    cell: Cell = "lstm"
    size: Count = 32
    outputs: Literal["final", "all"] = "final"


@dataclass(frozen=True, kw_only=True)
class Config:
    """The keys that every algorithm has."""

    algorithm: ClassVar[str]

    env: str | None = None
    env_args: dict[str, Any] = field(default_factory=dict)
    envs: Count = 8
    subprocess: bool = False
    steps: Count = 100_000
    seed: Annotated[int, Range(0, LIMIT - 1)] = 0
    save_freq: Count = 10_000
    summary_freq: Count | None = None
    keep_checkpoints: Count = 3
    eval_freq: Natural = 20_000
    eval_episodes: Count = 10
    eval_max_steps: Count = 10_000
    threads: Count = 1
    jit: bool = True

    hidden: tuple[Count, ...] = (64, 64)
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    layer_norm: bool = False
    normalize: bool = True
    sequences: dict[str, SequenceEncoder] = field(default_factory=dict)
    memory: Literal["none", "lstm", "gru"] = "none"
    memory_size: Count = 64

    batch_size: Count = 256
    learning_rate: Positive = 1e-3
    learning_rate_schedule: Schedule = "linear"
    max_grad_norm: Positive = 0.5


@dataclass(frozen=True, kw_only=True)
class PPOConfig(Config):
    algorithm: ClassVar[str] = "ppo"

    distribution: Literal["gaussian", "tanh_gaussian", "beta"] = "gaussian"
    rollout_steps: Count = 128
    sequence_length: Count = 16
    epochs: Count = 10
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    clip: Positive = 0.2
    clip_schedule: Schedule = "constant"
    entropy_weight: NonNegative = 0.0
    entropy_schedule: Schedule = "constant"
    value_weight: NonNegative = 0.5
    scale_rewards: bool = True

    def __post_init__(self) -> None:
        if self.memory != "none" and self.rollout_steps % self.sequence_length:
            raise SchemaError(
                f"rollout_steps ({self.rollout_steps}) must be a multiple of sequence_length "
                f"({self.sequence_length}). Change one of them."
            )


CONFIGS: tuple[type[Config], ...] = (PPOConfig,)


def config_class(algorithm: object) -> type[Config]:
    by_name = {each.algorithm: each for each in CONFIGS}
    if not isinstance(algorithm, str) or algorithm.lower() not in by_name:
        raise InputError(f"There is no algorithm named {algorithm!r}. {schema.suggest(algorithm, by_name)}")
    return by_name[algorithm.lower()]


def read_settings(source: ConfigSource | None) -> dict[str, Any]:
    if source is None or isinstance(source, Mapping):
        return dict(source or {})
    return read_document(source, "config")


def preset(algorithm: str, env_id: object) -> dict[str, Any]:
    """The tuned settings that ship for this environment, if any."""
    text = (resources.files(__package__) / "presets" / f"{algorithm}.toml").read_text(encoding="utf-8")
    return dict(tomllib.loads(text).get(str(env_id).rpartition(":")[2], {}))


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. Tables are merged key by key, and lists are replaced."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = merged(result[key], value) if both_tables else value
    return result


def build_config(kind: type[Config], settings: Mapping[str, Any]) -> Config:
    try:
        return schema.parse(kind, settings, by_hand=True)
    except SchemaError as error:
        raise InputError(f"In the {kind.algorithm} config, {error}") from None
