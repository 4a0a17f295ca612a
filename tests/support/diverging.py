"""A policy whose fed-back action doubles at each step, once an observation has disturbed it."""

import numpy as np
import onnx
import pytest

import rlserve
from tests.support.originals import graph

SPEC = {
    "observations": [{"name": "gyro", "shape": [1]}, {"name": "last", "shape": [1], "feedback": "action"}],
    "actions": [{"distribution": "deterministic"}],
}


def diverging(folder):
    model = graph("g (float[1,2] x) => (float[1,1] y) { y = MatMul(x, w) }", w=np.float32([[1], [2]]))
    onnx.save(model, folder / "original.onnx")
    return rlserve.adopt(folder / "original.onnx", folder / "diverging.onnx", SPEC).path


def assert_the_state_is_blamed(policy):
    group = policy.group(3)
    group.act([[0], [0], [1]])
    for _ in range(127):
        group.act(np.zeros((3, 1)))
    for ids in ((0, 1, 2), (2, 0, 1)):
        with pytest.raises(rlserve.InputError, match=r"state '.*last.*' has diverged to 1.7e\+38. Reset") as refusal:
            group.act(np.full((3, 1), 0.5), ids=None if ids == group.ids else ids)
        assert refusal.value.ids == (2,)
    assert group.act(np.ones((3, 1)), reset=True).action.tolist() == [[1]] * 3
