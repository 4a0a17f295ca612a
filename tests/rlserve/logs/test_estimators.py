"""The estimators, the reward model and the intervals, on arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

from rlserve.logs.estimators import Batch, compare, estimate
from rlserve.logs.intervals import Moments
from rlserve.logs.reward_model import RewardModel


def interval(sample):
    moments = Moments(1)
    moments.add(sample)
    return moments.interval(sample.mean(), [1])


def uniform_log(rng, count, pay, sharpness=(1,)):
    """Three arms, one feature for each. A target policy prefers the larger features."""
    features, taken = rng.normal(size=(count, 3)), rng.integers(3, size=(count, 1))
    probs = np.stack([special.softmax(each * features, axis=1) for each in sharpness], axis=1)
    rewards = pay(np.take_along_axis(features, taken, axis=1)[:, 0])
    return Batch(features, taken, np.full(count, 1 / 3), np.ones(count, bool), rewards, probs)


@given(st.lists(st.integers(1, 50), min_size=2, max_size=6), st.floats(-1e9, 1e9))
def test_chunks_and_a_large_offset_cost_no_precision(sizes, offset):
    rewards, moments = np.random.default_rng(0).normal(size=sum(sizes)), Moments(1)
    for part in np.split(rewards + offset, np.cumsum(sizes)[:-1]):
        moments.add(part)
    assert moments.error([1]) == pytest.approx(stats.sem(rewards), 1e-4)
    assert moments.interval(rewards.mean(), [1]).high == pytest.approx(interval(rewards).high, abs=1e-4)


def test_a_normal_sample_has_students_interval():
    sample = stats.norm.ppf((np.arange(200) + 0.5) / 200)
    found = interval(sample)
    assert (found.low, found.high) == pytest.approx(stats.t.interval(0.95, 199, 0, stats.sem(sample)), rel=2e-4)


def test_a_skewed_sample_has_the_interval_of_a_bootstrap_t():
    rng = np.random.default_rng(0)
    sample = rng.exponential(size=100)
    again = rng.choice(sample, (50_000, 100))
    quantiles = np.quantile((again.mean(axis=1) - sample.mean()) / stats.sem(again, axis=1), [0.975, 0.025])
    found, error = interval(sample), stats.sem(sample)
    assert (found.low, found.high) == pytest.approx(sample.mean() - quantiles * error, abs=0.08 * error)
    assert found.high - found.value > 1.2 * (found.value - found.low)


@given(arrays(np.float64, 12, elements=st.floats(-1e38, 1e38)), arrays(np.float64, 12, elements=st.floats(1e-30, 1)))
def test_every_interval_is_finite_and_holds_its_estimate(rewards, propensities):
    log = uniform_log(np.random.default_rng(0), 12, lambda _: rewards)._replace(propensities=propensities)
    found = estimate([log])
    for each in (found.ips, found.snips, found.dr, found.logged, found.gain, found.dr_gain):
        assert -np.inf < each.low <= each.value <= each.high < np.inf


def test_an_offset_in_the_rewards_moves_the_estimates_and_not_their_widths():
    log = uniform_log(np.random.default_rng(0), 500, np.exp)
    plain, moved = estimate([log]), estimate([log._replace(rewards=log.rewards + 1e7)])
    for before, after in ((plain.dr, moved.dr), (plain.snips, moved.snips)):
        assert (after.low - 1e7, after.high - 1e7) == pytest.approx((before.low, before.high), abs=1e-5)


@given(st.integers(0, 199), st.floats(-1e3, 1e3), st.integers(0, 2))
def test_a_prediction_ignores_its_own_rows_action_and_reward(row, reward, action):
    log = uniform_log(np.random.default_rng(0), 200, lambda picked: picked)
    taken, rewards = log.taken.copy(), log.rewards.copy()
    taken[row], rewards[row] = action, reward
    before = RewardModel(log.features, 3).cross_fit(log.features, log.taken, log.rewards)
    after = RewardModel(log.features, 3).cross_fit(log.features, taken, rewards)
    np.testing.assert_allclose(after[row], before[row], atol=1e-9)


def test_the_model_learns_from_earlier_batches():
    rng = np.random.default_rng(0)
    first, second = (uniform_log(rng, count, lambda picked: 7 + 2 * picked) for count in (3000, 1))
    model = RewardModel(first.features, 3)
    model.cross_fit(first.features, first.taken, first.rewards)
    predicted = model.cross_fit(second.features, second.taken, second.rewards)
    np.testing.assert_allclose(predicted, 7 + 2 * second.features, atol=0.02)


def test_with_a_model_that_fits_the_gain_has_almost_no_sampling_error():
    log = uniform_log(np.random.default_rng(0), 2000, lambda picked: 100 + picked, sharpness=(0, 2))
    truth = ((log.probs[:, 1] - log.probs[:, 0]) * log.features).sum(axis=1).mean()
    assert compare([log]).gain.value == pytest.approx(truth, abs=1e-3)


def test_the_doubly_robust_estimate_is_unbiased_with_a_model_that_cannot_fit():
    rng = np.random.default_rng(0)
    logs = [uniform_log(rng, 60, lambda picked: np.sin(3 * picked) + (picked > 1), (3,)) for _ in range(600)]
    truths = [(log.probs[:, 0] * (np.sin(3 * log.features) + (log.features > 1))).sum(axis=1).mean() for log in logs]
    errors = np.array([estimate([log]).dr.value for log in logs]) - truths
    assert abs(errors.mean()) < 3 * stats.sem(errors)


def test_many_features_that_say_nothing_do_not_widen_the_interval():
    rng = np.random.default_rng(0)
    log = uniform_log(rng, 2000, lambda picked: rng.normal(size=len(picked)))
    found = estimate([log._replace(features=rng.normal(size=(2000, 500)))])
    assert found.dr.high - found.dr.low < 1.03 * (found.snips.high - found.snips.low)
