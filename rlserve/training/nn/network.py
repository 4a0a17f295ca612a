"""What every algorithm builds: a description of a policy, and its step as a function of named weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import tensorflow as tf

from rlserve.training.nn import weights
from rlserve.training.nn.weights import Variables, Weights
from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.sampling.tensorflow.distributions import Tensor


@dataclass(frozen=True)
class Network:
    """A policy without its weights.

    Attributes:
        step: One batched step, with the input and output names that `Blueprint` describes.
    """

    blueprint: Blueprint
    step: Callable[[Weights, Mapping[str, Tensor]], dict[str, Tensor]]


def blank_inputs(blueprint: Blueprint) -> dict[str, Tensor]:
    """Returns one row of zeros for each of the network's inputs."""
    return {name: tf.zeros([1, *kind.shape], kind.dtype) for name, kind in blueprint.network_inputs.items()}


def create_variables(network: Network, seed: int) -> Variables:
    return weights.create(lambda w: network.step(w, blank_inputs(network.blueprint)), seed)
