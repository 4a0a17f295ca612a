"""The sampler in TensorFlow: from a network's parameters to a policy's outputs."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from rlserve_exporters.description.blueprint import NOISE_MARGIN, Head
from rlserve_exporters.sampling.tensorflow import distributions
from rlserve_exporters.sampling.tensorflow.distributions import Categorical, Tensor
from rlserve_runtime.format.manifest import ACTION, MASK, NEXT_STATE, PARAMS, PROBS


def sample(heads: Sequence[Head], network: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the actions, `log_prob`, the heads' extras and the next state of fed-back actions.

    Args:
        network: The tensor for each name in the heads' `parameters`.
        inputs: The policy's inputs, for the noise, temperature, epsilon and masks.
    """
    outputs, log_probs, column = {}, [], 0
    for head in heads:
        action, parameters = head.action, [network[name] for name in head.parameters]
        noise = None
        if head.noise_columns:
            noise = inputs["noise"][:, column : column + head.noise_columns]
            noise = tf.clip_by_value(noise, NOISE_MARGIN, 1 - NOISE_MARGIN)
            column += head.noise_columns
        if action.sizes:
            sampling = dict.fromkeys(("temperature", "epsilon"), tf.zeros([1])) if head.greedy else inputs
            rule, nan_if_invalid = _rule(parameters[0], action.sizes, inputs[MASK + action.tensor], sampling)
            index = rule.mode() if head.greedy else rule.sample(noise)
            unscaled, flat = tf.cast(index, tf.float32), index + np.array(action.start, np.int32)
            log_probs.append(rule.log_prob(index) + nan_if_invalid)
            outputs[PROBS + action.tensor] = distributions.from_grid(rule.probs, action.sizes)
        else:
            unscaled, log_prob = _continuous(head, parameters, noise, inputs)
            if head.clip is not None:
                unscaled = tf.clip_by_value(unscaled, -head.clip, head.clip)
            (scale, offset), (low, high) = head.affine, head.bounds
            flat = tf.minimum(tf.maximum(unscaled * scale + offset, low), high)
            log_probs.append(log_prob)
        outputs[ACTION + action.tensor] = tf.reshape(flat, [-1, *action.shape])
        batched = [each + tf.zeros_like(parameters[0]) for each in parameters]
        outputs[PARAMS + action.tensor] = tf.stack(batched, axis=1) if len(batched) == 2 else batched[0]
        outputs |= {NEXT_STATE + tensor: unscaled for tensor in head.feedback}
    return outputs | {"log_prob": tf.add_n(log_probs)}


def _rule(
    scores: Tensor, sizes: Sequence[int], mask: Tensor, inputs: Mapping[str, Tensor]
) -> tuple[Categorical, Tensor]:
    """Returns the distribution under temperature and epsilon, and a `[B]` that is 0 for valid scores, else NaN."""
    warm, epsilon = inputs["temperature"] > 0, inputs["epsilon"][:, None, None]
    soft = Categorical.from_scores(scores, sizes, mask, tf.where(warm, inputs["temperature"], 1.0))
    best = distributions.first_maximum(tf.where(soft.allowed, distributions.to_grid(scores, sizes), -np.inf))
    exploiting = tf.where(warm[:, None, None], soft.probs, tf.one_hot(best, max(sizes)))
    allowed = tf.cast(soft.allowed, tf.float32)
    uniform = allowed / tf.reduce_sum(allowed, axis=-1, keepdims=True)
    return soft.with_probs((1 - epsilon) * exploiting + epsilon * uniform), _soundness(soft.probs, [1, 2])


def _continuous(
    head: Head, parameters: list[Tensor], noise: Tensor, inputs: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    if head.action.distribution == "deterministic":
        return parameters[0], _soundness(parameters[0], [1])
    warm = inputs["temperature"] > 0
    plain = distributions.continuous_distribution(head, *parameters)
    tempered = plain.tempered(tf.where(warm, inputs["temperature"], 1.0))
    draw = tf.where(warm[:, None], tempered.sample(noise), plain.mode())
    log_prob = tf.where(warm, tempered.log_prob_of_sample(noise), 0.0)
    return plain.squash(draw), log_prob + _soundness(plain.mode(), [1])


def _soundness(values: Tensor, axes: list[int]) -> Tensor:
    # Not `0 * values`, which TensorFlow's graph optimiser would replace with 0.
    return tf.where(tf.reduce_all(tf.math.is_finite(values), axes), 0.0, np.nan)
