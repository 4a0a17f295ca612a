"""The TensorFlow distributions that the trainer learns with, against scipy and quadrature."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from rlserve_exporters.sampling.tensorflow.distributions import Beta, Categorical, Gaussian, TanhGaussian


def row(*values):
    return tf.constant([values], tf.float32)


def one(tensor):
    return float(tensor[0])


@given(st.integers(0, 2**32), st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_masked_branches_match_scipy(seed, sizes):
    rng, cuts = np.random.default_rng(seed), np.cumsum(sizes)[:-1]
    mask = np.concatenate([rng.permutation(size) < rng.integers(1, size + 1) for size in sizes])
    scores = rng.normal(0, 3, (2, sum(sizes)))
    p, q = (Categorical.from_scores(row(*each), sizes, row(*mask.astype(float))) for each in scores)
    ps, qs = ([special.softmax(part) for part in np.split(np.where(mask, each, -np.inf), cuts)] for each in scores)
    noise = rng.random(len(sizes))
    drawn = [np.searchsorted(np.cumsum(each), u, side="right") for each, u in zip(ps, noise, strict=True)]

    assert p.sample(row(*noise))[0].numpy().tolist() == drawn
    assert p.mode()[0].numpy().tolist() == [each.argmax() for each in ps]
    expected = sum(np.log(each[index]) for each, index in zip(ps, drawn, strict=True))
    assert one(p.log_prob(tf.constant([drawn]))) == pytest.approx(expected, abs=1e-5)
    assert one(p.entropy()) == pytest.approx(sum(map(stats.entropy, ps)), abs=1e-5)
    assert one(p.kl(q)) == pytest.approx(sum(map(stats.entropy, ps, qs)), abs=1e-4)


def test_a_mask_leaves_the_entropys_gradient_finite():
    scores = tf.Variable([[1.0, 2.0, 3.0]])
    with tf.GradientTape() as tape:
        entropy = Categorical.from_scores(scores, [3], row(1, 0, 1)).entropy()
    p = special.softmax([1, 3])
    slope = -p * (np.log(p) + stats.entropy(p))
    np.testing.assert_allclose(tape.gradient(entropy, scores), [[slope[0], 0, slope[1]]], atol=1e-6)


def divergence(p, q, low, high):
    return integrate.quad(lambda x: p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), low, high, points=[p.mean()])[0]


@given(st.floats(-2, 2), st.floats(0.2, 2), st.floats(-2, 2), st.floats(0.2, 2))
def test_gaussian_matches_scipy(mean, stddev, other_mean, other_stddev):
    ours, truth = Gaussian(row(mean), row(stddev), np.log(3)), stats.norm(3 * mean, 3 * stddev)
    assert one(ours.log_prob(row(0.7))) == pytest.approx(truth.logpdf(2.1), abs=1e-4)
    assert one(ours.entropy()) == pytest.approx(truth.entropy(), abs=1e-5)
    expected = divergence(truth, stats.norm(3 * other_mean, 3 * other_stddev), *truth.ppf([1e-12, 1 - 1e-12]))
    assert one(ours.kl(Gaussian(row(other_mean), row(other_stddev)))) == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(("mean", "stddev"), [(0, 1), (0.8, 0.3), (-1, 1.4)])
def test_tanh_gaussian_matches_quadrature_over_the_bounded_action(mean, stddev):
    ours, other = TanhGaussian(row(mean), row(stddev), np.log(2)), TanhGaussian(row(0.2), row(0.9), np.log(2))
    draws = np.linspace(mean - 9 * stddev, mean + 9 * stddev, 20_001)
    log_p, log_q = (each.log_prob(tf.constant(draws[:, None], tf.float32)).numpy() for each in (ours, other))
    mass = np.exp(log_p) * 2 / np.cosh(draws) ** 2  # The density of the action 2 tanh(x), times its slope.

    assert integrate.trapezoid(mass, draws) == pytest.approx(1, abs=1e-5)
    assert one(ours.entropy()) == pytest.approx(-integrate.trapezoid(mass * log_p, draws), abs=1e-4)
    assert one(ours.kl(other)) == pytest.approx(integrate.trapezoid(mass * (log_p - log_q), draws), abs=1e-4)


@given(*[st.floats(1, 300)] * 4)
def test_beta_matches_scipy(a, b, c, d):
    a, b, c, d = np.float32([a, b, c, d]).tolist()
    ours, truth = Beta(row(a), row(b), np.log(4)), stats.beta(a, b, scale=4)
    assert one(ours.log_prob(row(0.25))) == pytest.approx(truth.logpdf(1), rel=1e-5, abs=1e-5)
    assert one(ours.entropy()) == pytest.approx(truth.entropy(), abs=1e-5)
    expected = divergence(truth, stats.beta(c, d, scale=4), *truth.ppf([1e-10, 1 - 1e-10]))
    assert one(ours.kl(Beta(row(c), row(d)))) == pytest.approx(expected, rel=1e-4, abs=1e-4)
