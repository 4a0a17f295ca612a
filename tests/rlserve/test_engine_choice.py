"""What decides for rows from elsewhere runs on the engine that `load` takes."""

import json

import numpy as np
import pytest
from starlette.testclient import TestClient

import rlserve
from rlserve.serving.app import make_app
from rlserve.serving.reload import Watcher
from rlserve.serving.settings import Settings
from rlserve_runtime.engines.native.stepper import NativeStepper
from tests.support.policies import POLICIES

POLICY = POLICIES / "8-64-64-4.onnx"


@pytest.fixture
def logs(tmp_path):
    decision = rlserve.load(POLICY).group(37, seed=1, log=tmp_path / "log").act(np.zeros((37, 8)))
    (tmp_path / "rewards").write_text("\n".join(json.dumps({"id": id, "reward": 1}) for id in decision.id))
    return tmp_path / "log", tmp_path / "rewards"


@pytest.fixture
def native_batches(monkeypatch):
    """The size of each batch that the native engine decides from here on."""
    sizes, act_many = [], NativeStepper.act_many

    def counted(self, obs, *rest):
        sizes.append(len(obs))
        return act_many(self, obs, *rest)

    monkeypatch.setattr(NativeStepper, "act_many", counted)
    return sizes


def test_the_server_decides_natively(native_batches):
    settings = Settings(name="p")
    client = TestClient(make_app(Watcher(POLICY, settings), settings))
    native_batches.clear()
    assert client.post("/act", json={"obs": [0.0] * 8}).status_code == 200
    assert native_batches == [1]


def test_replay_decides_natively(logs, native_batches, cli):
    assert cli("replay", POLICY, logs[0]).status == 0
    assert native_batches == [37]


def test_estimates_decide_natively(logs, native_batches, cli):
    cli("eval", POLICY, "--logs", logs[0], "--rewards", logs[1])
    assert native_batches == [37]
