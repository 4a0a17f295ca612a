"""onnxruntime-gpu's real CUDA provider over stand-in libraries. This shows placement and transfers, not values."""

import json
import os
import re
import subprocess

import pytest

from tests.cuda import shim
from tests.support.cli import ROOT
from tests.support.graphs import uncompilable
from tests.support.needs import need
from tests.support.policies import every_kind, stored

VENV = ROOT / "build/cuda-venv"
RUNTIME = ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10")
STATE_BYTES = 4 * 256  # An agent's, in the LSTM network.


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    provider = next(VENV.glob("lib/*/site-packages/onnxruntime/capi/libonnxruntime_providers_cuda.so"), None)
    need(provider, "Run .ci/gpu-tools, which installs onnxruntime-gpu in an environment of its own.")
    folder, source = tmp_path_factory.mktemp("cuda"), (shim.HERE / "runtime.c").read_text()
    linked = re.findall(r" U ((?:__)?cu\w+)", subprocess.check_output(["nm", "-Du", provider], text=True))
    source += "".join(f"long {name}() {{ return 0; }}\n" for name in linked if f" {name}(" not in source)
    for name in RUNTIME:
        command = ["cc", "-xc", "-", "-shared", "-fPIC", f"-Wl,-soname,{name},--default-symver,-Bsymbolic"]
        subprocess.run([*command, "-o", folder / name], input=source, text=True, check=True)
    driver = shim.driver(*(f"-Wl,--defsym={name}=shim_cuInit" for name in linked if re.match("cu[A-Z]", name)))

    def run(*arguments, libraries=folder):
        paths = os.pathsep.join(str(ROOT / each) for each in (".", "runtime", "exporters"))
        env = {"PATH": os.environ["PATH"], "PYTHONPATH": paths, "LD_LIBRARY_PATH": libraries, "SHIM_DRIVER": driver}
        env |= {"CUDA_CALLS": folder / "calls", "CUDA_ZEROS": "1"}
        command = [VENV / "bin/python", "-m", "tests.cuda.on_real_provider", *arguments]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "No registered plugin" not in result.stderr
        return json.loads(result.stdout)

    return run


def test_every_node_of_every_kind_of_policy_is_placed_on_cuda(run):
    placed = run("placement")
    assert {name: set(providers) for name, providers in placed.items()} == {
        name: {"CUDAExecutionProvider"} for name in every_kind()
    }


def test_no_step_moves_state_or_a_device_array(run):
    calls = run("calls")
    # 24 values of noise, a row and a flag go up, and a sum or three comes down. So may 48 observations and 13 results.
    for step, rows, values in [("plain", 64, 88), ("resets", 64, 88), ("subset", 16, 88), ("on_device", 64, 31)]:
        moved = sum(size for name, size, _ in calls[step] if name in ("upload", "download"))
        assert 4 * rows * 24 < moved <= 4 * rows * values + 256 < rows * STATE_BYTES, step
    assert calls["result"] == ["cuda", [64, 12], "tensor(float)"]


def test_tf32_is_off_unless_asked_for_and_the_device_is_the_one_named(run):
    assert [(each["use_tf32"], each["device_id"]) for each in run("settings")] == [("0", "0"), ("1", "1")]


def test_it_takes_only_what_the_compiler_lacks_and_is_strict(run):
    uncompiled, hardmax = uncompilable("ThresholdedRelu"), uncompilable("Hardmax")
    assert [run("outcome", each) for each in (stored("c51"), uncompiled)] == [
        "fused on cuda:0",
        "onnxruntime on cuda:0",
    ]
    assert "would leave Hardmax on the CPU" in run("outcome", hardmax)
    # The stand-ins compute nothing, and the replay notices.
    assert "does not act as its source did" in run("outcome", uncompiled, "cuda", "verify")
    assert run("outcome", uncompiled, "auto", "verify") == "onnxruntime on cpu"


def test_a_missing_library_is_named_and_nothing_runs_on_the_cpu(run, tmp_path):
    assert "pip install 'onnxruntime-gpu[cuda,cudnn]'" in run("outcome", uncompilable(), libraries=tmp_path)
