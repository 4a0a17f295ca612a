"""Inputs for `models.recurrent`, and ways to compare its decisions."""

import numpy as np


def batch(rng, rows):
    obs = {
        "joints": rng.normal(size=(rows, 3)).astype(np.float32),
        "Camera": rng.integers(256, size=(rows, 2, 2), dtype=np.uint8),
        "gear": rng.integers(-1, 2, size=rows),
    }
    mask = rng.random((rows, 5)) < 0.5
    mask[np.arange(rows), rng.integers(5, size=rows)] = True
    return obs, mask


def single(rng):
    obs, mask = batch(rng, 1)
    return pick(obs, 0), mask[0]


def pick(arrays, index):
    return {name: array[index] for name, array in arrays.items()}


def first_row(value):
    if isinstance(value, dict):
        return {key: first_row(each) for key, each in value.items()}
    return tuple(map(first_row, value)) if isinstance(value, tuple) else value if value is None else value[0]


def assert_same(one, other, row=None):
    """`other` may be a group's decision, of which `row` is compared."""
    action, log_prob, t = other.action, other.log_prob, other.t
    if row is not None:
        action, log_prob, t = pick(action, row), log_prob[row], t[row]
    np.testing.assert_array_equal(one.t, t)
    np.testing.assert_array_equal(one.action["move"], action["move"])
    np.testing.assert_allclose(one.action["aim"], action["aim"], atol=1e-5)
    np.testing.assert_allclose(one.log_prob, log_prob, atol=1e-5)
