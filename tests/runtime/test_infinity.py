"""An observation may be infinite exactly where the policy clips it."""

import numpy as np
import pytest

import rlserve
from tests.support.native import need_extension
from tests.support.walkers import depth_camera

PIXELS = np.array([np.inf, -np.inf, 2], np.float32)


@pytest.mark.parametrize("name", ["native", "onnxruntime"])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"clip": 5, "mean": 1, "stddev": 0.5}, [5, -5, 2]),
        ({"outside": "clip", "low": 0, "high": 10, "offset": 1, "scale": 0.5}, [4.5, -0.5, 0.5]),
        ({"outside": "clip", "low": 0}, None),
        ({"low": 0, "high": 10}, None),
        ({"clip": 5, "scale": [0, 1, 1]}, None),
    ],
)
def test_an_infinite_pixel(cli, tmp_path, name, keys, expected):
    if name == "native":
        need_extension()
    path, log = depth_camera(tmp_path / "p.onnx", **keys), tmp_path / "log"
    policy = rlserve.load(path, engine=name)
    calls = [
        policy.agent().act,
        lambda obs: policy.agent(log=log).act(obs.tolist()),
        lambda obs: policy.group(1).act(obs[None]),
    ]
    for act in calls:
        with pytest.raises(rlserve.InputError, match="is nan"):
            act(np.array([1, np.nan, 1], np.float32))
        if expected:
            assert act(PIXELS).action.ravel().tolist() == expected
        else:
            with pytest.raises(rlserve.InputError, match="is inf"):
                act(PIXELS)
    if expected:
        assert cli("replay", path, log).out == "1 decisions replayed, 0 differ.\n"
