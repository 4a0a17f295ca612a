"""A small wheeled robot with a trainer's folder, for tests that need nobody else's files."""

from pathlib import Path

import numpy as np
import onnx

import rlserve
from tests.support.originals import graph

MODEL = Path(__file__).with_suffix(".xml")
LEGS, WHEELS = ([f"{kind}_{corner}" for corner in ("fl", "fr", "bl", "br")] for kind in ("leg", "wheel"))
_WHEEL_RADIUS, _WHEEL_SCALE = 0.05, 10

CONFIG = """\
joint_ids_map: [2, 3, 0, 1, 4, 5, 6, 7]
step_dt: 0.02
stiffness: [STIFFNESS, STIFFNESS, STIFFNESS, STIFFNESS, 0, 0, 0, 0]
damping: [1, 1, 1, 1, 0.2, 0.2, 0.2, 0.2]
default_joint_pos: [0.4, 0.4, -0.4, -0.4, 0, 0, 0, 0]
actions:
  JointPositionAction:
    scale: [0.25, 0.25, 0.25, 0.25]
    offset: [0.4, 0.4, -0.4, -0.4]
    joint_ids: [0, 1, 2, 3]
  JointVelocityAction:
    scale: [10, 10, 10, 10]
    offset: [0, 0, 0, 0]
    joint_ids: [4, 5, 6, 7]
observations:
  velocity_commands:
    scale: [1, 1, 1]
  projected_gravity:
    scale: [1, 1, 1]
  joint_vel_rel:
    params: {asset_cfg: {joint_ids: !!python/object/apply:builtins.slice [null, null, null]}}
    scale: [0.05, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05]
  last_action:
    scale: [1, 1, 1, 1, 1, 1, 1, 1]
"""


def trained(folder, stiffness=40, eagerness=1.0):
    """Writes a folder whose policy holds the legs still, and turns the wheels at this share of the commanded speed."""
    weights = np.zeros((22, 8), np.float32)
    weights[0, 4:] = eagerness / (_WHEEL_RADIUS * _WHEEL_SCALE)
    for name in ("params", "exported"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "params/deploy.yaml").write_text(CONFIG.replace("STIFFNESS", str(stiffness)))
    model = graph("g (float[1,22] obs) => (float[1,8] actions) { actions = Gemm(obs, w) }", w=weights)
    onnx.save(model, folder / "exported/policy.onnx")
    return folder


def adopted(folder, spec=None, **settings):
    return rlserve.adopt(trained(folder, **settings), folder / "rover.onnx", spec, robot=MODEL).path
