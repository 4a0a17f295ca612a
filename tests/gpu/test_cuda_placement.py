"""onnxruntime-gpu's real CUDA provider over stand-in libraries. This proves placement and call order, not values."""

import json
import os
import re
import subprocess

import pytest

from tests.gpu import stand_in
from tests.support.cli import ROOT
from tests.support.graphs import with_op
from tests.support.needs import need
from tests.support.policies import every_kind

VENV = ROOT / "build/cuda-venv"
STATE_BYTES = 4 * 256  # An agent's, in the LSTM network.


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    provider = next(VENV.glob("lib/*/site-packages/onnxruntime/capi/libonnxruntime_providers_cuda.so"), None)
    need(provider, "Run .ci/gpu-tools, which installs onnxruntime-gpu in an environment of its own.")
    folder = stand_in.build(tmp_path_factory.mktemp("cuda"), provider)

    def run(*arguments, libraries=folder):
        paths = os.pathsep.join(str(ROOT / each) for each in (".", "runtime", "exporters"))
        env = {"PYTHONPATH": paths, "LD_LIBRARY_PATH": libraries, "CUDA_CALLS": folder / "calls", "CUDA_ZEROS": "1"}
        command = [VENV / "bin/python", "-m", "tests.gpu.on_real_provider", *arguments]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture(scope="module")
def calls(run):
    return run("calls")


def test_every_node_of_every_kind_of_policy_is_placed_on_cuda(run):
    placed = run("placement")
    assert {name: set(providers) for name, providers in placed.items()} == {
        name: {"CUDAExecutionProvider"} for name in every_kind()
    }


@pytest.mark.parametrize(("step", "uploads", "rows"), [("plain", 1, 64), ("resets", 1, 64), ("subset", 2, 16)])
def test_a_step_moves_no_state_and_waits_once(calls, step, uploads, rows):
    names, sizes, streams = zip(*calls[step], strict=True)
    assert names == (*["upload"] * uploads, "graph", "download", "wait")
    assert len(set(streams)) == 1
    # 48 observations, 24 noise and a flag or two go up; 12 actions, log_prob and an alarm come down.
    assert sum(sizes) <= 4 * rows * (48 + 24 + 2 + 14) + 4 * 64 < rows * STATE_BYTES


def test_new_threads_do_not_capture_anew(calls):
    names = [name for name, *_ in calls["threads"]]
    assert (names.count("graph"), names.count("capture")) == (20, 2)


def test_captures_are_legal_and_stay_valid_when_other_sizes_run(run):
    seen = run("captures")
    assert len(seen) >= 14
    for name, (first, later) in seen.items():
        captured = re.findall(r"capture (.*?)captured", first)
        assert captured, name
        assert not {"wait", "wait_for_device", "allocate", "download"} & set(" ".join(captured).split()), name
        assert "free" not in first, name
        assert re.fullmatch(r"((upload )+(noise upload )?graph download wait ?){4}", later), (name, later)


def test_tf32_is_off_unless_asked_for(run):
    assert [(each["use_tf32"], each["enable_cuda_graph"]) for each in run("settings")] == [("0", "1"), ("1", "1")]


def test_loading_is_strict(run, tmp_path):
    assert run("refusal") == "cuda:0"
    assert "would leave Hardmax on the CPU" in run("refusal", with_op("Hardmax", tmp_path / "hardmax.onnx"))
    assert "The driver sees 1 GPUs" in run("refusal", "", "cuda:1")
    # The stand-ins compute nothing, and the replay notices.
    assert "does not act as its source did" in run("refusal", "", "cuda", "verify")
    assert run("refusal", "", "auto", "verify") == "cpu"


def test_a_missing_driver_or_library_is_named_and_nothing_runs_on_the_cpu(run, tmp_path):
    if run("refusal", libraries=tmp_path) == "cuda:0":
        pytest.skip("This machine has a GPU.")
    assert "NVIDIA's driver (libcuda.so.1) is missing" in run("refusal", libraries=tmp_path)
    assert "pip install 'onnxruntime-gpu[cuda,cudnn]'" in run("refusal", libraries=stand_in.build(tmp_path))
