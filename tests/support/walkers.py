"""A two-joint robot's policy, whose spec has every kind of processing. It needs no TensorFlow."""

import numpy as np

import rlserve
from tests.support.originals import graph

SPEC = {
    "observations": [
        {"name": "position", "source": "x", "shape": 2, "offset": [0.3, -0.6], "history": 2},
        {"name": "velocity", "source": "x", "shape": 2, "scale": 0.05, "clip": 5, "history": 2},
        {"name": "last", "source": "x", "feedback": "joints", "history": 2},
    ],
    "history": {"order": "oldest_first"},
    "terms": ["hip", "knee"],
    "actions": [
        {
            "name": "joints",
            "shape": 2,
            "distribution": "deterministic",
            "clip": 100,
            "scale": 0.25,
            "offset": [0.3, -0.6],
            "stiffness": [40, 90],
            "damping": 1,
        }
    ],
}


def walker(out, spec=SPEC, seed=0):
    weights = np.random.default_rng(seed).normal(0, 0.3, (12, 2)).astype(np.float32)
    model = graph("g (float[N,12] x) => (float[N,2] y) { y = MatMul(x, w) }", w=weights)
    return rlserve.adopt(model.SerializeToString(), out, spec).path


def depth_camera(out, **keys):
    """Its action is its three pixels, once the spec's keys have been applied."""
    model = graph("g (float[N,3] x) => (float[N,3] y) { y = MatMul(x, w) }", w=np.eye(3, dtype=np.float32))
    spec = {"observations": [keys], "actions": [{"distribution": "deterministic"}]}
    return rlserve.adopt(model.SerializeToString(), out, spec).path
