"""The sampler in numpy and float64, which an adopted policy is verified against.

It is the rule of `onnx/sampler.py` in its textbook form. The two share no arithmetic.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rlserve_exporters.description.blueprint import BETA_COLDEST, BETA_MARGIN, GAMMA_TRIES, Head
from rlserve_runtime.format.manifest import ACTION, MASK, NEXT_STATE, PARAMS, PROBS
from rlserve_runtime.support.arrays import Array

_log_gamma = np.vectorize(math.lgamma)


def sample(heads: Sequence[Head], network: Mapping[str, Array], inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the actions, `log_prob`, the heads' extras and the next state of fed-back actions."""
    rows = len(next(iter(inputs.values())))
    temperature, epsilon = (
        inputs.get(setting, np.zeros(rows))[:, None].astype(float) for setting in ("temperature", "epsilon")
    )
    all_noise = inputs.get("noise", np.zeros((rows, 0))).astype(float)
    outputs, log_prob, column = {}, np.zeros(rows), 0
    for head in heads:
        action, noise = head.action, all_noise[:, column : column + head.noise_columns]
        column += head.noise_columns
        parameters = np.broadcast_arrays(*(network[name].astype(float) for name in head.parameters))
        if action.sizes:
            sampling = (0 * temperature, 0 * epsilon) if head.greedy else (temperature, epsilon)
            noise = np.full((rows, action.size), 0.5) if head.greedy else noise
            unscaled, log_probs, probs = _choose(
                parameters[0], inputs[MASK + action.tensor], action.sizes, noise, *sampling
            )
            outputs[PROBS + action.tensor], flat = probs, unscaled + action.start
        else:
            unscaled, log_probs = _draw(head, parameters, noise, temperature)
            unscaled = unscaled.clip(-head.clip, head.clip) if head.clip else unscaled
            flat = np.clip(unscaled * head.affine[0] + head.affine[1], *head.bounds)
        log_prob += log_probs.sum(axis=1)
        outputs[ACTION + action.tensor] = flat.reshape(rows, *action.shape)
        outputs[PARAMS + action.tensor] = np.stack(parameters, axis=1) if len(parameters) == 2 else parameters[0]
        outputs |= {NEXT_STATE + tensor: unscaled.astype(float) for tensor in head.feedback}
    outputs["log_prob"] = log_prob
    return {name: value.astype(np.float32 if value.dtype.kind == "f" else np.int32) for name, value in outputs.items()}


def masked_softmax(scores: Array, mask: Array | float, sizes: Sequence[int]) -> Array:
    """Returns the softmax of each branch of `[B, sum(sizes)]`, over the allowed choices."""
    branches = np.split(np.where(np.greater(mask, 0.5), scores.astype(float), -np.inf), np.cumsum(sizes)[:-1], axis=1)
    weights = [np.exp(each - each.max(axis=1, keepdims=True)) for each in branches]
    return np.hstack([each / each.sum(axis=1, keepdims=True) for each in weights])


def _choose(
    scores: Array, mask: Array, sizes: Sequence[int], noise: Array, temperature: Array, epsilon: Array
) -> tuple[Array, Array, Array]:
    """Returns each branch's chosen index and its log-probability, and the probabilities of all choices."""
    soft = masked_softmax(scores / np.where(temperature > 0, temperature, 1), mask, sizes)
    index, log_probs, probs, end = [], [], [], 0
    for branch, size in enumerate(sizes):
        own, end = slice(end, end + size), end + size
        best = np.where(mask[:, own] > 0.5, scores[:, own], -np.inf).argmax(axis=1, keepdims=True)
        exploiting = np.where(temperature > 0, soft[:, own], best == np.arange(size))
        probs.append((1 - epsilon) * exploiting + epsilon * mask[:, own] / mask[:, own].sum(axis=1, keepdims=True))
        index.append((probs[-1].cumsum(axis=1) > noise[:, [branch]]).argmax(axis=1, keepdims=True))
        log_probs.append(np.log(np.take_along_axis(probs[-1], index[-1], axis=1)))
    return np.hstack(index), np.hstack(log_probs), np.hstack(probs)


def _draw(head: Head, parameters: Sequence[Array], noise: Array, temperature: Array) -> tuple[Array, Array]:
    """Returns a continuous action before scaling, and each element's log-density after scaling."""
    if head.action.distribution in ("deterministic", "implicit"):
        return parameters[0], np.zeros_like(parameters[0])
    warm = temperature > 0
    heat = np.where(warm, temperature, 1)
    if head.action.distribution == "beta":
        alpha, beta = parameters
        a, b = ((each - 1) / np.maximum(heat, BETA_COLDEST) + 1 for each in parameters)
        first, second = np.split(_gamma(np.hstack([a, b]), noise), 2, axis=1)
        x = np.clip(first / (first + second), BETA_MARGIN, 1 - BETA_MARGIN)
        density = (a - 1) * np.log(x) + (b - 1) * np.log1p(-x) + _log_gamma(a + b) - _log_gamma(a) - _log_gamma(b)
        mode = np.divide(alpha - 1, alpha + beta - 2, out=np.full(alpha.shape, 0.5), where=alpha + beta != 2)
        value = np.where(np.minimum(alpha, beta) < 1, np.nan, np.where(warm, x, mode))
    elif head.action.distribution in ("gaussian", "tanh_gaussian"):
        mean, stddev, z = parameters[0], parameters[1] * heat, _normal(*np.split(noise, 2, axis=1))
        value = np.where(warm, mean + stddev * z, mean)
        density = -0.5 * z**2 - np.log(stddev * math.sqrt(2 * math.pi))
        if head.action.distribution == "tanh_gaussian":
            density += 2 * (np.logaddexp(value, -value) - math.log(2))  # The slope of tanh is 1 / cosh².
            value = np.tanh(value)
    else:
        raise NotImplementedError(f"The numpy sampler lacks {head.action.distribution}.")
    return value, np.where(warm, density - np.log(np.abs(head.affine[0])), 0.0)


def _normal(radius: Array, angle: Array) -> Array:
    return np.asarray(np.sqrt(-2 * np.log(radius)) * np.cos(2 * math.pi * angle))


def _gamma(shape: Array, noise: Array) -> Array:
    """Draws from a gamma by Marsaglia and Tsang's method. It takes the first accepted try, or else the first try."""
    radius, angle, test = np.moveaxis(noise.reshape(len(shape), 3, -1, GAMMA_TRIES), 1, 0)
    z, d = _normal(radius, angle), shape[..., None] - 1 / 3
    v = np.maximum((1 + z / np.sqrt(9 * d)) ** 3, 1e-30)
    first = (np.log(test) < z**2 / 2 + d * (1 - v + np.log(v))).argmax(axis=2, keepdims=True)
    return np.take_along_axis(d * v, first, axis=2)[..., 0]
