import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rlserve_runtime.engines.host.noise_blocks import NoiseBlocks
from rlserve_runtime.engines.members import Members, keys_of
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
    seeds, t = np.array([1, 1]), np.array([0, 70])
    members, ours, alone = Members(seeds, keys_of(seeds, [0, "b"]), t.copy()), NoiseBlocks(3), NoiseBlocks(3)
    for step in range(700):
        rows = np.array([1]) if step % 300 == 299 else None
        acting = slice(None) if rows is None else rows
        expected = noise.uniforms(noise.agent_keys(1, [0, "b"]), t, 3)
        ours.for_members(members, None)  # As a step that fails does.
        index, own = ours.for_members(members, rows), alone.for_agent(1, noise.number_of("b"), int(t[1]))
        np.testing.assert_array_equal(ours.block[index], expected[acting])
        np.testing.assert_array_equal(alone.block[own], expected[1:])
        np.testing.assert_array_equal(members.advance(rows)[1], t[acting])
        t[acting] += 1
    assert len(alone.block) == 256


def test_neighbouring_agents_and_columns_are_uniform_and_uncorrelated():
    values = noise.uniforms(noise.agent_keys(0, range(50_000)), np.zeros(50_000, np.int64), 2)
    assert stats.kstest(values.ravel(), "uniform").pvalue > 0.01
    correlations = np.corrcoef([values[:-1, 0], values[1:, 0], values[:-1, 1]]) - np.eye(3)
    assert np.abs(correlations).max() < 0.02
