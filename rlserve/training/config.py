"""A run's settings. docs/training.md explains each key."""

import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Annotated, Any, ClassVar, Literal, get_args

from rlserve_runtime.errors import InputError
from rlserve_runtime.format.noise import LIMIT
from rlserve_runtime.support import limits, schema
from rlserve_runtime.support.config_files import plain_document, read_document
from rlserve_runtime.support.messages import suggest
from rlserve_runtime.support.schema import Count, Fraction, Natural, NonNegative, Positive, Range, SchemaError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Schedule = Literal["constant", "linear", "cosine"]
Activation = Literal["tanh", "relu", "elu", "silu"]
Cell = Literal["lstm", "gru"]
Envs = Annotated[int, Range(1, limits.ENVIRONMENTS)]

MOST_LESSON_EPISODES = 1000
DEFAULT_EPSILON = 0.05


@dataclass(frozen=True, kw_only=True)
class SequenceEncoder:
    """Encodes an observation of shape `[length, ...]` with a recurrent cell that starts from zeros at every step."""

    cell: Cell = "lstm"
    size: Count = 32
    outputs: Literal["final", "all"] = "final"


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """Sets attributes of the environment until one of its thresholds is met.

    Attributes:
        reward: The threshold on the mean return over the lesson's last `episodes` episodes.
        progress: The threshold on the fraction of the run's steps taken.
    """

    parameters: dict[str, Any]
    reward: float | None = None
    progress: Fraction | None = None
    episodes: Annotated[int, Range(1, MOST_LESSON_EPISODES)] = 50


@dataclass(frozen=True, kw_only=True)
class Config:
    """The keys that every algorithm has."""

    algorithm: ClassVar[str]

    env: str | None = None
    env_args: dict[str, Any] = field(default_factory=dict)
    envs: Envs = 8
    subprocess: bool = False
    steps: Count = 100_000
    seed: Annotated[int, Range(0, LIMIT - 1)] = 0
    save_freq: Count = 10_000
    summary_freq: Count | None = None
    keep_checkpoints: Count = 3
    eval_freq: Natural = 20_000
    eval_episodes: Count = 10
    eval_max_steps: Count = 10_000
    threads: Annotated[int, Range(1, limits.THREADS)] = 1
    jit: bool = True
    lessons: tuple[Lesson, ...] = ()

    hidden: tuple[Count, ...] = (64, 64)
    activation: Activation = "tanh"
    layer_norm: bool = False
    normalize: bool = True
    sequences: dict[str, SequenceEncoder] = field(default_factory=dict)
    memory: Literal["none", "lstm", "gru"] = "none"
    memory_size: Count = 64

    batch_size: Count = 256
    learning_rate: Positive = 1e-3
    learning_rate_schedule: Schedule = "linear"
    max_grad_norm: Positive = 0.5

    def __post_init__(self) -> None:
        if self.memory != "none" and self.algorithm != "ppo":
            raise SchemaError(
                f"memory={self.memory!r} cannot be used, as {self.algorithm} learns from single steps. "
                "Train ppo, or put a window of steps in the observation and read it with `sequences`."
            )
        for index, lesson in enumerate(self.lessons[:-1]):
            if lesson.reward is None and lesson.progress is None:
                raise SchemaError(f"lessons[{index}] would never end. Give it a reward or a progress threshold.")
        try:
            json.dumps([self.env_args, *(lesson.parameters for lesson in self.lessons)], allow_nan=False)
        except (TypeError, ValueError) as error:
            raise SchemaError(f"env_args and lessons must be plain JSON data, to be checkpointed: {error}.") from None


@dataclass(frozen=True, kw_only=True)
class PPOConfig(Config):
    algorithm: ClassVar[str] = "ppo"

    distribution: Literal["gaussian", "tanh_gaussian", "beta"] = "gaussian"
    rollout_steps: Count = 128
    sequence_length: Count = 32
    epochs: Count = 10
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    clip: Positive = 0.2
    clip_schedule: Schedule = "constant"
    entropy_weight: NonNegative = 0.0
    entropy_schedule: Schedule = "constant"
    value_weight: NonNegative = 0.5
    scale_rewards: bool = True
    curiosity: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory != "none" and self.rollout_steps % min(self.sequence_length, self.rollout_steps):
            raise SchemaError(
                f"rollout_steps ({self.rollout_steps}) must be a multiple of sequence_length "
                f"({self.sequence_length}). Change one of them."
            )


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(Config):
    """The keys of the algorithms that learn from a replay buffer."""

    activation: Activation = "relu"
    batch_size: Count = 128
    max_grad_norm: Positive = 10.0

    updates: Count = 32
    replay_size: Count = 100_000
    save_replay: bool = True
    warmup_steps: Natural = 1_000


@dataclass(frozen=True, kw_only=True)
class DQNConfig(OffPolicyConfig):
    algorithm: ClassVar[str] = "dqn"

    envs: Envs = 4
    eval_freq: Natural = 5_000
    hidden: tuple[Count, ...] = (128, 128)
    layer_norm: bool = True
    batch_size: Count = 64

    rollout_steps: Count = 32
    target_sync: Count = 250
    gamma: Fraction = 0.99
    n_steps: Count = 3
    double: bool = True
    dueling: bool = True
    distributional: bool = False
    atoms: Annotated[int, Range(2)] = 51
    return_min: float = -100.0
    return_max: float = 100.0
    exploration: Literal["epsilon_greedy", "soft_q", "parameter_noise"] = "epsilon_greedy"
    epsilon_start: Fraction = 1.0
    epsilon_end: Fraction = 0.05
    exploration_fraction: Annotated[float, Range(0, 1, open_below=True)] = 0.2
    temperature: Positive = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.return_min >= self.return_max:
            raise SchemaError(f"return_min ({self.return_min}) must be below return_max ({self.return_max}).")


@dataclass(frozen=True, kw_only=True)
class SACConfig(OffPolicyConfig):
    algorithm: ClassVar[str] = "sac"

    envs: Envs = 4
    eval_freq: Natural = 5_000
    hidden: tuple[Count, ...] = (128, 128)
    learning_rate_schedule: Schedule = "constant"
    max_grad_norm: Positive = 10_000.0
    replay_size: Count = 1_000_000

    rollout_steps: Count = 8
    gamma: Fraction = 0.99
    tau: Annotated[float, Range(0, 1, open_below=True)] = 0.005
    initial_temperature: Positive = 1.0
    target_entropy: float | None = None


@dataclass(frozen=True, kw_only=True)
class BanditConfig(OffPolicyConfig):
    algorithm: ClassVar[str] = "bandit"

    steps: Count = 32_000
    eval_freq: Natural = 4_000
    eval_episodes: Count = 500
    learning_rate: Positive = 3e-3
    updates: Count = 8

    agent: Literal["linucb", "thompson", "epsilon_greedy", "boltzmann"] = "linucb"
    rollout_steps: Count = 4
    alpha: Positive = 1.0
    ridge: Positive = 1.0
    epsilon: Fraction | None = None
    temperature: Positive = 0.1

    @property
    def is_linear(self) -> bool:
        return self.agent in ("linucb", "thompson")


AnyConfig = PPOConfig | SACConfig | DQNConfig | BanditConfig


# The keys that give the weights their meaning, beyond their shapes. A resumed run cannot change them.
NETWORK_KEYS = (
    *("hidden", "activation", "layer_norm", "normalize", "sequences", "memory", "distribution"),
    *("dueling", "distributional", "return_min", "return_max", "agent"),
)


def config_class(algorithm: object) -> type[AnyConfig]:
    by_name: dict[str, type[AnyConfig]] = {each.algorithm: each for each in get_args(AnyConfig)}
    if not isinstance(algorithm, str) or algorithm.lower() not in by_name:
        raise InputError(f"There is no algorithm named {algorithm!r}. {suggest(algorithm, by_name)}")
    return by_name[algorithm.lower()]


def read_settings(source: ConfigSource | None) -> dict[str, Any]:
    if source is None or isinstance(source, Mapping):
        return dict(plain_document(source or {}, "config"))
    return read_document(source, "config")


def preset(algorithm: str, env_id: object) -> dict[str, Any]:
    """Returns the tuned settings that ship for this environment, if any."""
    text = (resources.files(__package__) / "presets" / f"{algorithm}.toml").read_text(encoding="utf-8")
    return dict(tomllib.loads(text).get(str(env_id).rpartition(":")[2], {}))


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges settings, and later layers override earlier ones. Tables are merged by key, and lists are replaced."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = merged(result[key], value) if both_tables else value
    return result


def build_config(kind: type[AnyConfig], settings: Mapping[str, Any]) -> AnyConfig:
    try:
        return schema.parse(kind, plain_document(settings, "config"), by_hand=True)
    except SchemaError as error:
        raise InputError(f"In the {kind.algorithm} config, {error}") from None
