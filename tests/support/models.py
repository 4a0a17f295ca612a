"""Small models with their specs. In the simplest, the observation *is* the distribution's parameters."""

import functools

import numpy as np
import tensorflow as tf


def ten_classes():
    return (lambda logits: logits), {"observations": [{"shape": 10}], "actions": [{"sizes": 10}]}


def branches():
    action = {"sizes": [2, 3, 3, 4], "start": [0, -1, 5, 0], "dtype": "int16"}
    return (lambda logits: logits), {"observations": [{"shape": 12}], "actions": [action]}


def _continuous(distribution, least, **keys):
    action = {"distribution": distribution, "shape": 2, **keys}
    return (lambda parameters: parameters), {"observations": [{"shape": 4, "low": least}], "actions": [action]}


def gaussian():
    return _continuous("gaussian", [-9, -9, 0.1, 0.1], scale=[2, -0.5], offset=[1, 0], low=-50, high=50)


def tanh_gaussian():
    return _continuous("tanh_gaussian", [-9, -9, 0.1, 0.1], low=[-2, 0], high=[2, 10])


def beta():
    model, spec = _continuous("beta", 1, low=[-2, 0], high=[2, 10])
    spec["observations"][0]["low"] = 0
    return (lambda excess: model(excess + 1)), spec


def deterministic():
    action = {"distribution": "deterministic", "dtype": "float64", "low": -0.1, "high": 0.1}
    return (lambda x: x * x * x), {"observations": [{"shape": 2}], "actions": [action]}


def recurrent(seed=0, size=8):
    """Three kinds of observation, a masked discrete action and a Gaussian one, and a state."""
    rng = np.random.default_rng(seed)
    first, second = (
        tf.Variable(rng.normal(0, 0.5, shape), dtype=tf.float32) for shape in [(8 + size, size), (size, 8)]
    )

    def step(inputs):
        image = tf.reshape(tf.cast(inputs["Camera"], tf.float32), [-1, 4]) / 255
        gear = tf.cast(inputs["gear"], tf.float32)[:, None]
        hidden = tf.tanh(tf.concat([inputs["joints"], image, gear, inputs["h"]], axis=1) @ first)
        out = hidden @ second
        return {"move": out[:, :5], "aim": out[:, 5:7], "value": out[:, 7:], "next_h": hidden}

    spec = {
        "observations": [
            {"name": "joints", "shape": 3, "labels": ["hip", "knee", "ankle"], "units": "rad"},
            {"name": "Camera", "shape": [2, 2], "dtype": "uint8"},
            {"name": "gear", "sizes": 3, "start": -1},
        ],
        "actions": [
            {"name": "move", "sizes": 5, "masked": True},
            {"name": "aim", "distribution": "gaussian", "stddev": [0.3, 0.6], "low": -1, "high": 1},
        ],
        "state": [{"name": "memory", "source": "h", "next": "next_h", "shape": size}],
        "extras": ["value"],
        "control_period": 0.02,
    }
    return step, spec


def retrained():
    return recurrent(seed=1)


def wider():
    return recurrent(size=12)


def arm(size=4, joints=2, seed=0):
    """A small robot whose spec states everything that a caller can rely on."""
    rng = np.random.default_rng(seed)

    def step(inputs):
        x = tf.concat(
            [tf.reshape(tf.cast(x, tf.float32), [-1, x.shape[1:].num_elements()]) for x in inputs.values()], 1
        )
        out = tf.tanh(x @ rng_matrix(x.shape[1], size + joints + 4))
        return {"h": out[:, :size], "torque": out[:, size:-4], "grip": out[:, -4:-1], "value": out[:, -1]}

    @functools.cache
    def rng_matrix(*shape):
        return rng.normal(0, 0.5, shape).astype(np.float32)

    spec = {
        "observations": [
            {
                "name": "angles",
                "shape": 3,
                "labels": ["hip", "knee", "ankle"],
                "units": "rad",
                "low": -3.14,
                "high": 3.14,
            },
            {"name": "gear", "sizes": 3},
        ],
        "actions": [
            {"name": "torque", "distribution": "gaussian", "stddev": 0.5, "low": -2, "high": 2, "units": "N m"},
            {"name": "grip", "sizes": 3, "labels": ["open", "hold", "close"]},
        ],
        "state": [{"name": "memory", "source": "h", "next": "h", "shape": size}],
        "extras": ["value"],
        "control_period": 0.02,
    }
    return step, spec
