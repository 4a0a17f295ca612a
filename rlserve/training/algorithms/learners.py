"""The interface that the run loop needs from an algorithm, and the choice of algorithm from a config."""

from typing import Any, Protocol

import numpy as np

from rlserve.training.algorithms import bandits, dqn, ppo, sac
from rlserve.training.algorithms.replay_buffer import ReplayBuffer
from rlserve.training.config import AnyConfig, BanditConfig, DQNConfig, PPOConfig, SACConfig
from rlserve.training.nn.encoder import check_sequences
from rlserve.training.nn.network import Network
from rlserve.training.nn.weights import Variables
from rlserve.training.rollout.collector import Collector
from rlserve_exporters.description.spaces import Spaces


class Learner(Protocol):
    """An algorithm's own state, and its step.

    Attributes:
        saved: What a checkpoint must keep beside the policy's weights, by name.
    """

    saved: dict[str, Any]

    @property
    def replay(self) -> ReplayBuffer | None:
        """The past steps that it learns from, if it keeps any."""

    def iterate(self, collector: Collector, rng: np.random.Generator) -> dict[str, float]:
        """Collects some steps, learns from them, and returns statistics by tag."""


def build_network(config: AnyConfig, spaces: Spaces) -> Network:
    """Raises `InputError` if the algorithm cannot train on these spaces."""
    check_sequences(config, spaces.observations)
    match config:
        case PPOConfig():
            return ppo.network(config, spaces)
        case SACConfig():
            return sac.network(config, spaces)
        case DQNConfig():
            return dqn.network(config, spaces)
        case BanditConfig():
            return bandits.network(config, spaces)


def build_learner(config: AnyConfig, network: Network, variables: Variables) -> Learner:
    match config:
        case PPOConfig():
            return ppo.PPO(config, network, variables)
        case SACConfig():
            return sac.SAC(config, network, variables)
        case DQNConfig():
            return dqn.DQN(config, network, variables)
        case BanditConfig():
            return (bandits.LinearLearner if config.is_linear else bandits.NeuralLearner)(config, network, variables)
