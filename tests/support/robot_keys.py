"""Small policies that between them have every key that robots need. Each target of the compiler runs them."""

import functools
import tempfile
from pathlib import Path

import rlserve
from tests.support.originals import graph

_FOLDER = tempfile.TemporaryDirectory()
_JOINTS = {"labels": ["a", "b"], "order": ["b", "a"]}
_OBSERVATIONS = [
    {"signal": "base_quat", "indirect": True},
    {"signal": "projected_gravity", "from": "base_quat", "history": 2},
    {"signal": "command", "outside": "refuse", "low": -9, "high": 9},
    {"signal": "joint_pos", **_JOINTS, "offset": [0.1, -0.2], "outside": "clip", "low": -1, "high": 1},
    {"name": "earlier", "from": "joint_pos", "delay": 2},
    {"name": "phase", "from": "clock", "period": 0.3, "stand_below": 1},
    {"name": "gait", "value": [2]},
    {"name": "last", "feedback": "joint_pos_target", "scale": 0.1},
]
ACTIONS = {
    "robot/filtered": {"relative_to": "joint_pos", "smoothing": 0.3, "max_step": [0.5, 1], "low": -2, "high": 2},
    "robot/queue": {"chunk": 4, "execute": 3},
    "robot/ensemble": {"chunk": 4, "ensemble": 0.01},
}


def spec_of(name):
    action = {"signal": "joint_pos_target", **_JOINTS, **ACTIONS[name]}
    return {"control_period": 0.02, "observations": _OBSERVATIONS, "actions": [action]}


@functools.cache
def with_robot_keys(name):
    spec, size = spec_of(name), 2 * ACTIONS[name].get("chunk", 1)
    model = graph(f"g (float[N,18] x) => (float[N,{size}] y) {{ h = MatMul(x, w) y = Tanh(h) }}", w=(18, size))
    return rlserve.adopt(model.SerializeToString(), Path(_FOLDER.name, f"{Path(name).name}.onnx"), spec).path
