"""The example rover's folder, with changes, for tests that need nobody else's files."""

import shutil

import onnx

import rlserve
from tests.support.cli import ROOT

EXAMPLE = ROOT / "examples/rover"
MODEL = EXAMPLE / "rover.xml"
LEGS, WHEELS = ([f"{kind}_{corner}" for corner in ("fl", "fr", "bl", "br")] for kind in ("leg", "wheel"))


def trained(folder, stiffness=40, eagerness=1.0):
    """Writes a folder whose policy turns the wheels at this share of the commanded speed."""
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    config, model = folder / "params/deploy.yaml", onnx.load(folder / "exported/policy.onnx")
    config.write_text(config.read_text().replace("40, ", f"{stiffness}, "))
    (weights,) = model.graph.initializer
    weights.CopyFrom(onnx.numpy_helper.from_array(eagerness * onnx.numpy_helper.to_array(weights), weights.name))
    onnx.save(model, folder / "exported/policy.onnx")
    return folder


def adopted(folder, **settings):
    return rlserve.adopt(trained(folder, **settings), folder / "rover.onnx", robot=MODEL).path
