"""What the run loop asks of an algorithm, and which one a config stands for."""

from typing import Any, Protocol

import numpy as np

from rlserve.training import ppo
from rlserve.training.collector import Collector
from rlserve.training.config import Config, PPOConfig
from rlserve.training.encoder import check_sequences
from rlserve.training.network import Network
from rlserve.training.spaces import Spaces
from rlserve.training.weights import Variables


class Learner(Protocol):
    """Attributes:
    saved: What a checkpoint must keep beside the policy's weights, by name.
    """

    saved: dict[str, Any]

    def iterate(self, collector: Collector, rng: np.random.Generator) -> dict[str, float]:
        """Collects some steps, learns from them, and returns statistics by tag."""


def build_network(config: Config, spaces: Spaces) -> Network:
    """Raises `InputError` if the algorithm cannot train on these spaces."""
    check_sequences(config, spaces.observations)
    assert isinstance(config, PPOConfig)
    return ppo.network(config, spaces)


def build_learner(config: Config, network: Network, variables: Variables) -> Learner:
    assert isinstance(config, PPOConfig)
    return ppo.PPO(config, network, variables)
