"""Curiosity (Pathak et al., 2017): a reward for steps whose outcome a learnt model fails to predict.

An inverse model guesses the action from the features before and after a step. It alone shapes the features,
so they hold what the agent can influence. A forward model predicts the features after, and its error is the
reward.
"""

from collections.abc import Mapping

import tensorflow as tf

from rlserve.training.config import PPOConfig
from rlserve.training.nn import layers
from rlserve.training.nn.encoder import encode
from rlserve.training.nn.weights import Weights
from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.sampling.onnx.sampler import DRAW
from rlserve_exporters.sampling.tensorflow.distributions import Categorical, Tensor, one_hot

_FEATURES = 32


def losses(
    w: Weights,
    config: PPOConfig,
    blueprint: Blueprint,
    steps: Mapping[str, Tensor],
    following: Mapping[str, Tensor],
) -> tuple[Tensor, Tensor]:
    """Returns the forward model's and the inverse model's loss on each step, both `[B]`."""

    def features(inputs: Mapping[str, Tensor]) -> Tensor:
        x = encode(w, config, blueprint.observations, inputs, learning=True, scope="curiosity")
        return tf.tanh(layers.dense(w, "curiosity_features", x, _FEATURES, gain=4.0))

    before, after = features(steps), features(following)
    hidden = layers.mlp(w, "curiosity_inverse", tf.concat([before, after], axis=1), config)
    taken, inverse = [], []
    for head in blueprint.heads:
        action, draw = head.action, steps[DRAW + head.action.tensor]
        guess = layers.dense(w, f"curiosity_guess_{action.tensor}", hidden, head.width, gain=0.1)
        if action.sizes:
            taken.append(one_hot(tf.cast(draw, tf.float32), action.sizes, (0,) * action.size))
            inverse.append(-Categorical.from_scores(guess, action.sizes).log_prob(draw))
        else:
            taken.append(draw)
            inverse.append(0.5 * tf.reduce_sum(tf.square(guess - draw), axis=1))
    hidden = layers.mlp(w, "curiosity_forward", tf.concat([tf.stop_gradient(before), *taken], axis=1), config)
    predicted = layers.dense(w, "curiosity_prediction", hidden, _FEATURES, gain=0.1)
    return tf.reduce_mean(tf.square(predicted - tf.stop_gradient(after)), axis=1), tf.add_n(inverse)
