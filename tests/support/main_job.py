"""What the base install is for: it loads, acts, snapshots, logs, checks, adopts and compiles, in the current folder.

It imports nothing of the tests, so it also runs as a script where only rlserve is installed, and prints its engine.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import rlserve
from rlserve.cli import main

RELEASE = Path(__file__).parents[1] / "frozen/0.1.0"
THEIRS = """
<ir_version: 10, opset_import: ["" : 17]>
theirs (float[1,2] x) => (float[1,2] y) <float[2,2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }
"""
SPEC = """
[[actions]]
source = "y"
distribution = "deterministic"
labels = ["épaule", "肘"]
"""


def status(*arguments):
    try:
        main(list(arguments))
    except SystemExit as stop:
        return stop.code


def act():
    """A stored agent and a stored group go on as they did when they were stored, and so do new snapshots of them."""
    policy = rlserve.load("pôle [1].onnx", expect="contract.json")
    expected = json.loads((RELEASE / "expected.json").read_bytes())
    for kind, obs in [("agent", [0.1] * 4), ("group", [[0.1] * 4] * 2)]:
        snapshot = (RELEASE / f"{kind}.snapshot").read_bytes()
        for action, log_prob in zip(expected[kind]["actions"], expected[kind]["log_probs"], strict=True):
            actor = policy.restore(snapshot, log="décisions.jsonl")
            decision, snapshot = actor.act(obs), actor.snapshot()
            np.testing.assert_array_equal(decision.action, action)
            np.testing.assert_allclose(decision.log_prob, log_prob, atol=1e-5)
    assert status("replay", "pôle [1].onnx", "décisions.jsonl") == 0
    return policy.engine


def check():
    assert status("inspect", "pôle [1].onnx") == 0
    assert status("check", "pôle [1].onnx", "--against", "contract.json") == 0
    Path("cut.onnx").write_bytes(Path("pôle [1].onnx").read_bytes()[:-1])
    assert status("check", "cut.onnx") == 1


def adopt():
    onnx.save(onnx.parser.parse_model(THEIRS), "theirs.onnx")
    Path("spec.toml").write_text(SPEC, encoding="utf-8", newline="\r\n")
    assert status("adopt", "theirs.onnx", "-o", "adopted.onnx", "--spec", "spec.toml") == 0
    policy = rlserve.load("adopted.onnx")
    assert policy.manifest["actions"][0]["labels"] == ["épaule", "肘"]
    np.testing.assert_array_equal(policy.group(2).act([[1, 0], [1, 1]]).action, [[1, 2], [4, 6]])
    assert status("check", "adopted.onnx", "--against", "contract.json") == 1
    assert status("compile", "adopted.onnx", "-o", "src") == 0
    assert "adopted_act(" in Path("src/adopted.h").read_text(encoding="ascii")
    return policy.engine


if __name__ == "__main__":
    shutil.copyfile(RELEASE / "policy.onnx", "pôle [1].onnx")
    shutil.copyfile(RELEASE / "contract.json", "contract.json")
    check()
    print(*{act(), adopt()})
