import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rlserve_runtime.format import noise
from tests.support import plain_host

counters = st.integers(0, 2**53 - 1)


def test_splitmix64_gives_its_published_first_output():
    zero = np.zeros(1, np.uint64)
    assert noise.draw(zero, zero)[0] == 0xE220A8397B1DCDAF


@pytest.mark.parametrize(("id", "t", "cell"), [(0, 0, 5111971), (3, 1000, 2330448), ("player-1", 0, 7713056)])
def test_known_answers(id, t, cell):
    assert noise.uniforms(noise.agent_keys(7, [id]), np.array([t]), 1)[0, 0] == (cell + 0.5) / 2**23


@given(counters, counters | st.text(st.characters(codec="utf-8")), counters)
def test_noise_equals_the_formula_in_python_integers(seed, id, t):
    made = noise.uniforms(noise.agent_keys(seed, [id]), np.array([t]), 5)[0]
    assert made.tolist() == [plain_host.uniform(seed, id, t, j) for j in range(5)]


def test_noise_made_ahead_equals_noise_made_step_by_step():
    keys, start = noise.agent_keys(1, [0, "b"]), np.array([0, 70])
    ahead = noise.Lookahead(keys, start, 3)
    for step in range(700):
        if ahead.index == ahead.steps:
            ahead.refill()
        np.testing.assert_array_equal(ahead.noise()[ahead.index], noise.uniforms(keys, start + step, 3))
        ahead.index += 1


def test_neighbouring_agents_and_columns_are_uniform_and_uncorrelated():
    values = noise.uniforms(noise.agent_keys(0, range(50_000)), np.zeros(50_000, np.int64), 2)
    assert stats.kstest(values.ravel(), "uniform").pvalue > 0.01
    correlations = np.corrcoef([values[:-1, 0], values[1:, 0], values[:-1, 1]]) - np.eye(3)
    assert np.abs(correlations).max() < 0.02
