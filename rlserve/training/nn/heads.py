"""A stochastic policy's last layer: from features to each action's distribution."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from rlserve.training.nn.layers import dense
from rlserve.training.nn.weights import Weights, constant
from rlserve_exporters.description.blueprint import Head
from rlserve_exporters.sampling.tensorflow.distributions import (
    Beta,
    Categorical,
    Gaussian,
    Tensor,
    continuous_distribution,
)
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import MASK, Action

CONCENTRATION = "concentration_root__"
"""The prefix of the weights whose square is a Beta distribution's least concentration."""

_GAIN = 0.01  # A new policy should barely prefer one action to another.


def head_for(action: Action, distribution: str) -> Head:
    if action.sizes:
        return Head(action)
    head = Head(dataclasses.replace(action, distribution=distribution))
    low, high = (bound.astype(np.float64) for bound in head.bounds)
    bounded = np.isfinite(high - low)
    if distribution != "gaussian":
        if not bounded.all():
            raise InputError(
                f"distribution={distribution!r} needs finite bounds, which action {action.name!r} lacks. "
                "Bound its Box, or use 'gaussian'."
            )
        return head
    # The network works in units where the bounds are -1 and 1, so one set of defaults fits every Box.
    low, high = np.where(bounded & (high > low), low, -1.0), np.where(bounded & (high > low), high, 1.0)
    return dataclasses.replace(
        head, scale=tuple(((high - low) / 2).tolist()), offset=tuple(((high + low) / 2).tolist())
    )


def single_discrete_head(algorithm: str, actions: Sequence[Action]) -> Head:
    """Returns the head of the only Discrete action, for algorithms that score every action. Other spaces raise."""
    if len(actions) > 1 or len(actions[0].sizes or ()) != 1:
        found = ", ".join(f"{each.name!r} ({each.kind}, shape {list(each.shape)})" for each in actions)
        raise InputError(f"{algorithm} needs one Discrete action, but the environment has {found}. Train ppo or sac.")
    return Head(actions[0])


def parameters(w: Weights, heads: Sequence[Head], x: Tensor) -> dict[str, Tensor]:
    """Returns each head's parameters, by the names in `Head.parameters`."""
    outputs: dict[str, Tensor] = {}
    for head in heads:
        if head.action.distribution == "beta":
            outputs |= _beta_parameters(w, head, x)
            continue
        outputs[head.parameters[0]] = dense(w, head.parameters[0], x, head.width, _GAIN)
        if not head.action.sizes:
            outputs[head.parameters[1]] = tf.exp(w(f"log_{head.parameters[1]}", (head.width,), constant(0)))
    return outputs


def _beta_parameters(w: Weights, head: Head, x: Tensor) -> dict[str, Tensor]:
    """Returns an alpha and a beta that are never both near 1.

    With softplus alone, both can die in some states. The policy is then uniform there and cannot recover, and its mode,
    which a deterministic agent plays, is the ratio of two vanishing numbers that training never sees.
    """
    a, b = (dense(w, name, x, head.width, _GAIN) for name in head.parameters)
    least = tf.square(w(CONCENTRATION + head.action.tensor, (head.width,), constant(1)))
    pair = (1 + tf.nn.softplus(own) + least * tf.sigmoid(own - other) for own, other in ((a, b), (b, a)))
    return dict(zip(head.parameters, pair, strict=True))


def distribution(
    head: Head, parameters: Mapping[str, Tensor], inputs: Mapping[str, Tensor]
) -> Categorical | Gaussian | Beta:
    values = [parameters[name] for name in head.parameters]
    if head.action.sizes:
        return Categorical.from_scores(values[0], head.action.sizes, inputs.get(MASK + head.action.tensor))
    return continuous_distribution(head, *values)
