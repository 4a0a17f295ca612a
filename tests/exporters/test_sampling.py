"""The exported samplers, through the runtime, against scipy and closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from tests.support.plain_host import PlainHost

DRAWS = 100_000
LOGITS = np.random.default_rng(0).permutation(np.linspace(-4, 4, 10))
MASK = np.array([1, 0, 1, 1, 0, 1, 1, 0, 1, 1], bool) & (LOGITS.max() > LOGITS)

formats = pytest.mark.parametrize("format", ["onnx", "savedmodel"])


def draw(policy, obs, mask=None, rows=DRAWS, **options):
    group = policy.group(rows, seed=0, **options)
    return group.act(np.tile(obs, (rows, 1)), None if mask is None else np.tile(mask, (rows, 1)))


def rule(logits, mask, temperature, epsilon):
    scores = np.where(mask, logits, -np.inf)
    exploiting = special.softmax(scores / temperature) if temperature else np.eye(len(logits))[scores.argmax()]
    return (1 - epsilon) * exploiting + epsilon * mask / mask.sum()


@formats
def test_draws_are_within_a_hundredth_of_the_softmax(loaded, format):
    frequencies = np.bincount(draw(loaded("ten_classes", format), LOGITS).action, minlength=10) / DRAWS
    assert np.abs(frequencies - special.softmax(LOGITS)).sum() < 0.01


def test_one_agents_successive_draws_fit_the_softmax(loaded):
    agent, logits = loaded("ten_classes").agent(0), LOGITS.astype(np.float32)
    frequencies = np.bincount([agent.act(logits).action for _ in range(DRAWS)], minlength=10) / DRAWS
    assert np.abs(frequencies - special.softmax(LOGITS)).sum() < 0.01


@formats
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("temperature", "epsilon"), [(1, 0), (3, 0), (0.5, 0.2), (1, 0.3), (0, 0.1), (0, 1)])
def test_log_prob_is_the_frequency_under_the_rule_in_force(loaded, format, masked, temperature, epsilon):
    options = {"temperature": temperature, "epsilon": epsilon, "extras": ["probs__action"]}
    decision = draw(loaded("ten_classes", format), LOGITS, MASK if masked else None, **options)
    expected = rule(LOGITS, MASK | (not masked), temperature, epsilon)

    np.testing.assert_allclose(decision.extras["probs__action"][0], expected, atol=1e-6)
    np.testing.assert_allclose(np.exp(decision.log_prob), expected[decision.action], rtol=1e-5)
    counts = np.bincount(decision.action, minlength=10)
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], DRAWS * expected[expected > 0]).pvalue > 1e-3


@formats
def test_branches_are_independent_and_their_log_probs_add(loaded, format):
    logits, mask = np.linspace(-1, 1, 12), np.arange(12) % 5 != 2
    decision = draw(loaded("branches", format), logits, mask, temperature=0.7, epsilon=0.1)
    index = decision.action - [0, -1, 5, 0]
    parts = [rule(x, m, 0.7, 0.1) for x, m in zip(np.split(logits, [2, 5, 8]), np.split(mask, [2, 5, 8]), strict=True)]
    joint = np.einsum("a,b,c,d->abcd", *parts)

    np.testing.assert_allclose(np.exp(decision.log_prob), joint[tuple(index.T)], rtol=1e-5)
    counts = np.bincount(np.ravel_multi_index(tuple(index.T), joint.shape), minlength=joint.size)
    assert stats.chisquare(counts[joint.ravel() > 0], DRAWS * joint[joint > 0]).pvalue > 1e-3


@formats
def test_a_greedy_tie_goes_to_the_lowest_allowed_index_with_certainty(loaded, format):
    agent = loaded("ten_classes", format).agent(deterministic=True)
    decision = agent.act([0, 3, 3, 3, 0, 0, 0, 0, 0, 0], mask=np.arange(10) != 1)
    assert (decision.action, decision.log_prob) == (2, 0.0)


@given(
    st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=10, max_size=10),
    st.lists(st.booleans(), min_size=10, max_size=10).filter(any),
    st.sampled_from([0, 1e-30, 1e-8, 1, 1e30]),
    st.sampled_from([0, 0.5, 1]),
)
def test_no_scores_sampling_settings_or_noise_pick_a_forbidden_action(exported, logits, mask, temperature, epsilon):
    host = PlainHost(exported("ten_classes"), 0, 0)
    for noise in (0, 2**-24, 0.5, 1 - 2**-24, 1):
        feed = host.feed(logits, {"action": mask}, temperature=temperature, epsilon=epsilon)
        outputs = host.run(feed | {"noise": np.array([[noise]], np.float32)})
        assert mask[outputs["action__action"][0]]
        assert np.isfinite(outputs["log_prob"]).all()


@formats
@pytest.mark.parametrize("temperature", [1, 0.4])
def test_gaussian_draws_and_density_are_in_the_environments_units(loaded, format, temperature):
    decision = draw(loaded("gaussian", format), [0.5, -1, 1.5, 0.2], temperature=temperature)
    truth = stats.norm([2, 0.5], np.array([3, 0.1]) * temperature)

    assert (stats.kstest(truth.cdf(decision.action), "uniform").pvalue > 1e-3).all()
    assert abs(np.corrcoef(decision.action.T)[0, 1]) < 0.015
    np.testing.assert_allclose(decision.log_prob, truth.logpdf(decision.action).sum(axis=1), atol=1e-4)


@formats
def test_a_clipped_gaussian_reports_the_density_of_its_unclipped_draw(loaded, format):
    inside, outside = (draw(loaded("gaussian", format), [mean, 0, 1, 1], rows=9) for mean in (0, 1000))
    assert (outside.action[:, 0] == 50).all()
    np.testing.assert_allclose(outside.log_prob, inside.log_prob, atol=1e-6)


@formats
def test_tanh_gaussian_density_includes_the_change_of_units(loaded, format):
    decision = draw(loaded("tanh_gaussian", format), [0.3, -0.5, 0.8, 0.6], temperature=0.5)
    unit = (decision.action.astype(np.float64) - [0, 5]) / [2, 5]
    truth = stats.norm([0.3, -0.5], [0.4, 0.3])

    assert (stats.kstest(truth.cdf(np.arctanh(unit)), "uniform").pvalue > 1e-3).all()
    expected = truth.logpdf(np.arctanh(unit)) - np.log((1 - unit**2) * [2, 5])
    np.testing.assert_allclose(decision.log_prob, expected.sum(axis=1), atol=2e-4)


@formats
def test_tanh_gaussian_stays_finite_and_bounded_far_out(loaded, format):
    decision = draw(loaded("tanh_gaussian", format), [60, -60, 1, 1], rows=500)
    assert decision.action.tolist() == [[2, 0]] * 500
    assert np.abs(decision.log_prob - 233).max() < 15


@formats
@pytest.mark.parametrize(
    ("alpha", "beta", "temperature"), [([1, 1.3], [1, 6], 1), ([2, 30], [5, 3], 0.5), ([1e4, 500], [1e4, 3e3], 1)]
)
def test_beta_draws_and_density_match_scipy(loaded, format, alpha, beta, temperature):
    excess = np.array([alpha, beta]) - 1
    decision = draw(loaded("beta", format), excess.ravel(), temperature=temperature)
    truth = stats.beta(*(excess / temperature + 1), loc=[-2, 0], scale=[4, 10])

    assert (stats.kstest(truth.cdf(decision.action), "uniform").pvalue > 1e-3).all()
    np.testing.assert_allclose(decision.log_prob, truth.logpdf(decision.action).sum(axis=1), atol=5e-4)


@formats
@pytest.mark.parametrize(
    ("name", "obs", "action"),
    [
        ("gaussian", [0.5, -1, 1, 1], [2, 0.5]),
        ("tanh_gaussian", [0.5, 0, 1, 1], [2 * np.tanh(0.5), 5]),
        ("beta", [3, 0, 1, 0], [1, 5]),
    ],
)
def test_temperature_zero_is_the_mean_or_mode_with_certainty(loaded, format, name, obs, action):
    policy = loaded(name, format)
    for decision in (policy.group(1, deterministic=True).act([obs]), policy.group(1).act([obs], temperature=[0])):
        np.testing.assert_allclose(decision.action, [action], atol=1e-6)
        assert decision.log_prob == 0
    nearly = policy.agent(0, temperature=1e-20).act([*obs[:3], 1] if name != "beta" else [3, 1, 1, 1])
    np.testing.assert_allclose(nearly.action, action, atol=0.02)
