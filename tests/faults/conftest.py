import shutil
import sys
import warnings

import pytest

import rlserve
from tests.support.cli import ROOT
from tests.support.originals import graph

collect_ignore_glob = ["*"] if sys.platform == "win32" else []  # The faults are made with fork, signals and rlimits.


@pytest.fixture
def copy_given():
    """Puts a run, its two exports and another tool's file with its spec in a folder."""

    warnings.simplefilter("ignore", rlserve.VersionWarning)

    def copy(folder):
        frozen = ROOT / "tests/frozen/0.1.0"
        shutil.copytree(frozen / "models/bandit", folder / "models/bandit")
        shutil.copytree(frozen / "saved", folder / "saved")
        shutil.copy(frozen / "policy.onnx", folder)
        model = graph("g (float[1,3] x) => (float[1,4] y) { y = MatMul(x, w) }", w=(3, 4))
        (folder / "theirs.onnx").write_bytes(model.SerializeToString())
        (folder / "spec.toml").write_text("[[actions]]\nsizes = 4\n")
        return folder

    return copy
