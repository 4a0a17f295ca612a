"""Action distributions in TensorFlow. The trainer learns with them, and exports are verified against them.

Each is batched over rows, and has `sample(noise)`, `mode()`, `log_prob(draw)`, `entropy()` and `kl(other)`.
A continuous one also has `tempered`, `squash` and `log_prob_of_sample`, which `sampler.py` uses.
A *draw* is `[B, n]`, in the distribution's own space: an index for each branch, or a value before any tanh
and scaling. Densities and entropies are of the action in the environment's units, summed over its `n` parts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
import tensorflow as tf

from rlserve_exporters.description.blueprint import BETA_COLDEST, BETA_MARGIN, GAMMA_TRIES, Head

Tensor: TypeAlias = Any

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_FORBIDDEN = float(np.finfo(np.float32).min)  # With -inf, entropy and its gradient would be NaN.


@dataclass(frozen=True)
class Categorical:
    """Independent branches, laid out `[B, branches, largest size]`. A shorter branch is padded as forbidden.

    Attributes:
        log_probs: Normalised within each branch, and 0 where not `allowed`.
    """

    log_probs: Tensor
    allowed: Tensor
    sizes: Sequence[int]

    @classmethod
    def from_scores(cls, scores: Tensor, sizes: Sequence[int], mask: Tensor = None, temperature: Tensor = None) -> Self:
        """Builds the distribution from scores and a mask `[B, sum(sizes)]`, and a positive temperature `[B]`."""
        allowed = to_grid(tf.ones_like(scores) if mask is None else mask, sizes) > 0.5
        scores = tf.where(allowed, to_grid(scores, sizes), _FORBIDDEN)
        if temperature is not None:
            below_best = scores - tf.reduce_max(scores, axis=-1, keepdims=True)
            scores = tf.where(allowed, below_best / temperature[:, None, None], _FORBIDDEN)
        return cls(tf.where(allowed, tf.nn.log_softmax(scores), 0.0), allowed, sizes)

    @property
    def probs(self) -> Tensor:
        return tf.where(self.allowed, tf.exp(self.log_probs), 0.0)

    def with_probs(self, probs: Tensor) -> Self:
        """Returns the same branches with new probabilities. A choice with probability 0 is no longer allowed."""
        possible = ~(probs <= 0)  # NaN stays, so that it reaches log_prob.
        return replace(self, log_probs=tf.math.log(tf.where(possible, probs, 1.0)), allowed=possible)

    def sample(self, noise: Tensor) -> Tensor:
        cumulative = tf.cumsum(self.probs, axis=-1)
        passed = cumulative > noise[:, :, None] * cumulative[:, :, -1:]
        return first_maximum(tf.cast(passed, tf.float32))

    def mode(self) -> Tensor:
        return first_maximum(self.probs)

    def log_prob(self, draw: Tensor) -> Tensor:
        return tf.reduce_sum(self.log_probs * tf.one_hot(draw, max(self.sizes)), axis=[1, 2])

    def entropy(self) -> Tensor:
        return -tf.reduce_sum(self.probs * self.log_probs, axis=[1, 2])

    def kl(self, other: Self) -> Tensor:
        """Returns the KL divergence. Both distributions must have the same mask."""
        return tf.reduce_sum(self.probs * (self.log_probs - other.log_probs), axis=[1, 2])


@dataclass(frozen=True)
class Gaussian:
    """Independent normals.

    Attributes:
        mean, stddev: `[B, n]`.
        log_scale: The sum of `log |scale|` over the n parts, for the change to the environment's units.
    """

    mean: Tensor
    stddev: Tensor
    log_scale: float = 0.0

    def tempered(self, temperature: Tensor) -> Self:
        return replace(self, stddev=self.stddev * temperature[:, None])

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + self.stddev * _normal(*tf.split(noise, 2, axis=1))

    def mode(self) -> Tensor:
        return self.mean

    def squash(self, draw: Tensor) -> Tensor:
        return draw

    def log_prob(self, draw: Tensor) -> Tensor:
        return self.log_prob_at(draw, (draw - self.mean) / self.stddev)

    def log_prob_of_sample(self, noise: Tensor) -> Tensor:
        """Returns the log-density of `sample(noise)`. It is exact even if a tiny stddev rounds the noise away."""
        return self.log_prob_at(self.sample(noise), _normal(*tf.split(noise, 2, axis=1)))

    def log_prob_at(self, draw: Tensor, z: Tensor) -> Tensor:
        return tf.reduce_sum(-0.5 * z * z - tf.math.log(self.stddev) - _HALF_LOG_2PI, axis=1) - self.log_scale

    def entropy(self) -> Tensor:
        return tf.reduce_sum(0.5 + _HALF_LOG_2PI + tf.math.log(self.stddev), axis=1) + self.log_scale

    def kl(self, other: Self) -> Tensor:
        ratio, gap = self.stddev / other.stddev, (self.mean - other.mean) / other.stddev
        return tf.reduce_sum(0.5 * (ratio * ratio + gap * gap - 1) - tf.math.log(ratio), axis=1)


@dataclass(frozen=True)
class TanhGaussian(Gaussian):
    """A Gaussian squashed by tanh. Its KL equals that of the Gaussians, since tanh is invertible."""

    def squash(self, draw: Tensor) -> Tensor:
        return tf.tanh(draw)

    def log_prob_at(self, draw: Tensor, z: Tensor) -> Tensor:
        return super().log_prob_at(draw, z) - tf.reduce_sum(_log_tanh_slope(draw), axis=1)

    def entropy(self) -> Tensor:
        # The expected slope has no closed form. Gauss-Hermite quadrature is smooth and needs no noise.
        points, weights = (each.astype(np.float32) for each in np.polynomial.hermite_e.hermegauss(32))
        slopes = _log_tanh_slope(self.mean[..., None] + self.stddev[..., None] * points)
        return super().entropy() + tf.reduce_sum(slopes * (weights / weights.sum()), axis=[1, 2])


@dataclass(frozen=True)
class Beta:
    """A Beta distribution on (0, 1). `alpha` and `beta` are `[B, n]` and at least 1, so that it has one mode.

    Its log-gamma terms nearly cancel, so they are computed in float64.
    """

    alpha: Tensor
    beta: Tensor
    log_scale: float = 0.0

    def tempered(self, temperature: Tensor) -> Self:
        divisor = tf.maximum(temperature, BETA_COLDEST)[:, None]
        return replace(self, alpha=(self.alpha - 1) / divisor + 1, beta=(self.beta - 1) / divisor + 1)

    def sample(self, noise: Tensor) -> Tensor:
        first, second = tf.split(_gamma(tf.concat([self.alpha, self.beta], axis=1), noise), 2, axis=1)
        return tf.clip_by_value(first / (first + second), BETA_MARGIN, 1 - BETA_MARGIN)

    def mode(self) -> Tensor:
        above_a, above_b = self.alpha - 1, self.beta - 1
        mode = tf.where(above_a + above_b == 0, 0.5, above_a / (above_a + above_b))
        return tf.where((above_a < 0) | (above_b < 0), math.nan, mode)

    def squash(self, draw: Tensor) -> Tensor:
        return draw

    def log_prob(self, draw: Tensor) -> Tensor:
        a, b, x = _double(self.alpha, self.beta, draw)
        return _total((a - 1) * tf.math.log(x) + (b - 1) * tf.math.log1p(-x) - _log_beta(a, b)) - self.log_scale

    def log_prob_of_sample(self, noise: Tensor) -> Tensor:
        return self.log_prob(self.sample(noise))

    def entropy(self) -> Tensor:
        a, b = _double(self.alpha, self.beta)
        psi = tf.math.digamma
        terms = _log_beta(a, b) - (a - 1) * psi(a) - (b - 1) * psi(b) + (a + b - 2) * psi(a + b)
        return _total(terms) + self.log_scale

    def kl(self, other: Self) -> Tensor:
        a, b, c, d = _double(self.alpha, self.beta, other.alpha, other.beta)
        psi = tf.math.digamma
        gap = (a - c) * psi(a) + (b - d) * psi(b) - (a - c + b - d) * psi(a + b)
        return _total(_log_beta(c, d) - _log_beta(a, b) + gap)


def continuous_distribution(head: Head, first: Tensor, second: Tensor) -> Gaussian | Beta:
    """The distribution of a continuous head, from its two parameters."""
    log_scale = float(np.log(np.abs(head.affine[0].astype(np.float64))).sum())
    second += tf.zeros_like(first)  # A constant stddev gains its batch axis.
    kinds: dict[str | None, type[Gaussian | Beta]] = {"gaussian": Gaussian, "tanh_gaussian": TanhGaussian, "beta": Beta}
    return kinds[head.action.distribution](first, second, log_scale)


def to_grid(flat: Tensor, sizes: Sequence[int]) -> Tensor:
    """From `[B, sum(sizes)]` to `[B, branches, max(sizes)]`, padded with zeros."""
    if len(set(sizes)) == 1:
        return tf.reshape(flat, [-1, len(sizes), sizes[0]])
    branches = tf.split(flat, list(sizes), axis=1)
    return tf.stack([tf.pad(each, [[0, 0], [0, max(sizes) - each.shape[1]]]) for each in branches], axis=1)


def from_grid(grid: Tensor, sizes: Sequence[int]) -> Tensor:
    places = [branch * max(sizes) + choice for branch, size in enumerate(sizes) for choice in range(size)]
    return tf.gather(tf.reshape(grid, [-1, len(sizes) * max(sizes)]), places, axis=1)


def one_hot(values: Tensor, sizes: Sequence[int], start: Sequence[int]) -> Tensor:
    """One-hot encodes float `[B, branches]` as `[B, sum(sizes)]`, by comparison: GPU providers lack a OneHot op."""
    choices = np.concatenate([np.arange(first, first + size) for size, first in zip(sizes, start, strict=True)])
    if len(sizes) > 1:
        values = tf.gather(values, np.repeat(np.arange(len(sizes)), sizes), axis=1)
    return tf.cast(tf.equal(values, choices.astype(np.float32)), tf.float32)


def first_maximum(values: Tensor) -> Tensor:
    """The arg max along the last axis, with ties to the lowest index."""
    return tf.argmax(values, axis=-1, output_type=tf.int32)


def _normal(radius: Tensor, angle: Tensor) -> Tensor:
    return tf.sqrt(-2 * tf.math.log(radius)) * tf.cos(2 * math.pi * angle)


def _gamma(shape: Tensor, noise: Tensor) -> Tensor:
    """Draws from a gamma by Marsaglia and Tsang's method. It takes the first accepted try, or else the first try."""
    radius, angle, test = tf.unstack(tf.reshape(noise, [-1, 3, shape.shape[1], GAMMA_TRIES]), axis=1)
    z, d = _normal(radius, angle), shape[..., None] - 1 / 3
    v = tf.maximum((1 + z / tf.sqrt(9 * d)) ** 3, 1e-30)
    passed = tf.math.log(test) < 0.5 * z * z + d * (1 - v + tf.math.log(v))
    return tf.gather(d * v, first_maximum(tf.cast(passed, tf.float32)), batch_dims=2)


def _log_tanh_slope(x: Tensor) -> Tensor:
    return 2 * (math.log(2) - x - tf.nn.softplus(-2 * x))


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return tf.math.lgamma(a) + tf.math.lgamma(b) - tf.math.lgamma(a + b)


def _double(*tensors: Tensor) -> list[Tensor]:
    return [tf.cast(tensor, tf.float64) for tensor in tensors]


def _total(terms: Tensor) -> Tensor:
    return tf.cast(tf.reduce_sum(terms, axis=1), tf.float32)
