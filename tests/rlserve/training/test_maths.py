"""The trainer's arithmetic, on inputs small enough to work out by hand or against a second implementation."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from rlserve.environments.spaces import describe_actions
from rlserve.training.algorithms import returns
from rlserve.training.algorithms.bandits import chance_of_being_best
from rlserve.training.algorithms.dqn import project
from rlserve.training.algorithms.replay_buffer import ReplayBuffer
from rlserve.training.nn import heads, layers, normalizer, weights
from rlserve.training.nn.compiled import compiled
from rlserve.training.nn.optimizer import LOSS, Adam, scheduled
from rlserve.training.rollout.collector import Rollout


def column(*values):
    return np.array(values)[:, None]


def test_a_time_limit_keeps_the_value_that_a_terminal_state_loses():
    rewards, values, next_values = column(1.0, 1, 1), column(2.0, 4, 6), column(4.0, 10, 8)
    ended = column(False, True, False)

    cut = returns.advantages(rewards, values, next_values, ended & False, ended, gamma=0.5, lam=0.5)
    terminal = returns.advantages(rewards, values, next_values, ended, ended, gamma=0.5, lam=0.5)

    assert cut.ravel().tolist() == [1 + 0.25 * 2, 2, -1]
    assert terminal.ravel().tolist() == [1 + 0.25 * -3, -3, -1]


def test_running_returns_restart_with_episodes_and_carry_over_rollouts():
    so_far = np.array([4.0])
    sums = returns.running_returns(column(1.0, 1, 1), column(False, True, False), 0.5, so_far)
    assert (sums.ravel().tolist(), so_far.tolist()) == ([3, 2.5, 1], [1])


@given(st.integers(0, 2**32), st.lists(st.integers(1, 30), min_size=1, max_size=4))
def test_running_moments_equal_those_of_all_the_data(seed, sizes):
    data = np.random.default_rng(seed).normal([1000, 0], [1, 1e-3], (sum(sizes), 2))
    variables = weights.create(lambda w: normalizer.moments(w, "x", (2,)), 0)
    for part in np.split(data, np.cumsum(sizes)[:-1]):
        normalizer.observe(variables, "x", tf.constant(part))
    np.testing.assert_allclose(variables["stats_x_mean"], data.mean(axis=0), rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(variables["stats_x_variance"], data.var(axis=0), rtol=1e-2)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_cells_match_keras_and_a_start_clears_the_state(cell):
    rng = np.random.default_rng(0)
    xs, zeros = tf.constant(rng.normal(size=(2, 6, 3)), tf.float32), tf.zeros([2, *layers.state_shape(cell, 4)])
    variables = weights.create(lambda w: layers.recurrent_step(w, "m", cell, xs[:, 0], zeros), 0)
    variables["m_bias"].assign(rng.normal(size=variables["m_bias"].shape))
    kernels = [variables[f"m_{name}"].numpy() for name in ("input_kernel", "state_kernel", "bias")]
    theirs = (keras.layers.LSTM if cell == "lstm" else keras.layers.GRU)(4, return_sequences=True)
    theirs.build(xs.shape)
    if cell == "gru":  # Keras has the keep gate first, and a second bias.
        kernels = [each[..., np.r_[4:8, 0:4, 8:12]] for each in kernels]
        kernels[2] = np.stack([kernels[2], np.zeros(12)])
    theirs.set_weights(kernels)
    starts = tf.constant([[0, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0]], tf.float32)

    ours = layers.recurrent_scan(weights.lookup(variables), "m", cell, xs, zeros, starts)

    np.testing.assert_allclose(ours[0], theirs(xs)[0], atol=1e-6)
    np.testing.assert_allclose(ours[1, 3:], theirs(xs[:, 3:])[1], atol=1e-6)


@pytest.mark.parametrize("jit", [False, True])
def test_adam_with_clipping_matches_keras(jit):
    ours, theirs = tf.Variable([1.0, -2.0]), keras.Variable([1.0, -2.0])
    optimizer, reference = Adam({"x": ours}, 0.5, jit), keras.optimizers.Adam(0.1, epsilon=1e-5, global_clipnorm=0.5)
    ten_steps = compiled(lambda _: optimizer.minimize(lambda w, _: {LOSS: tf.reduce_sum(w["x"] ** 4)}, 10, 0.1))
    ten_steps({})
    ten_steps({})
    for _ in range(20):
        reference.apply([4 * theirs**3], [theirs])
    np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-5)


def test_a_beta_keeps_a_mode_of_its_own_where_both_outputs_are_far_below_zero():
    head = heads.head_for(describe_actions(Box(-1, 1, (1,)))[0], "beta")
    variables = weights.create(lambda w: heads.parameters(w, [head], tf.zeros([1, 1])), 0)
    for name, bias in zip(head.parameters, (-20.0, -21.0), strict=True):
        variables[f"{name}_bias"].assign([bias])
    found = heads.parameters(weights.lookup(variables), [head], tf.zeros([1, 1]))
    alpha, beta = (float(each[0, 0]) for each in found.values())
    assert (alpha, beta) == pytest.approx((1 + special.expit(1), 1 + special.expit(-1)))


def test_schedules():
    values = [scheduled(2, name, at) for name in ("constant", "linear", "cosine") for at in (0, 1 / 3, 1.1)]
    assert values == pytest.approx([2, 2, 2, 2, 4 / 3, 0, 2, 1.5, 0])


def test_n_step_samples_stop_at_episode_ends_and_at_the_newest_step():
    steps = np.arange(8)[:, None]
    rollout = Rollout(
        {"x": steps}, {"x": steps + 100}, {}, steps.astype(np.float32), steps == 3, (steps == 3) | (steps == 5)
    )
    replay = ReplayBuffer(capacity=7, envs=1)
    replay.add(rollout)

    sample = replay.sample(np.random.default_rng(0), (200,), n_steps=3, gamma=0.5)

    assert set(zip(sample["x"], sample["rewards"], sample["discounts"], sample["next/x"], strict=True)) == {
        (1, 1 + 1 + 0.75, 0, 103),
        (2, 2 + 1.5, 0, 103),
        (3, 3, 0, 103),
        (4, 4 + 2.5, 0.25, 105),
        (5, 5, 0.5, 105),
        (6, 6 + 3.5, 0.25, 107),
        (7, 7, 0.5, 107),
    }


def test_projection_shares_each_return_between_its_two_nearest_atoms():
    projected = project(tf.constant([[0.5, 0.3, 0.2]]), tf.constant([[-7.0, 2.0, 3.5]]), np.float32([0, 2, 4]))
    np.testing.assert_allclose(projected, [[0.5, 0.3 + 0.05, 0.15]], atol=1e-7)


@given(st.integers(0, 2**32))
def test_thompson_chances_are_close_to_sampling_the_posteriors(seed):
    rng = np.random.default_rng(seed)
    mean, stddev, mask = rng.normal(size=4), rng.uniform(0.1, 2, 4), rng.permutation([1, 1, 1, 0])
    winners = np.where(mask, rng.normal(mean, stddev, (100_000, 4)), -np.inf).argmax(axis=1)
    chances = chance_of_being_best(*(tf.constant([each], tf.float32) for each in (mean, stddev, mask)))[0] * mask
    np.testing.assert_allclose(chances / np.sum(chances), np.bincount(winners, minlength=4) / 100_000, atol=0.025)


def test_thompson_keeps_exploring_uncertain_arms_that_are_far_behind():
    mean, stddev = tf.constant([[2.2] + [0] * 49]), tf.constant([[0.01] + [1] * 49])
    chances = chance_of_being_best(mean, stddev, tf.ones_like(mean))[0].numpy()
    assert chances[0] / np.sum(chances) == pytest.approx(stats.norm.cdf(2.2) ** 49, abs=0.025)
