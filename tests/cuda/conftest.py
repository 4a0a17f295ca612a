"""These tests have a process of their own, as the shim cannot be unloaded: make test-cuda."""

import functools
import importlib.util
import shutil
import sys

import onnxruntime as ort
import pytest

import rlserve
from tests.cuda import shim
from tests.support.needs import need
from tests.support.policies import stored


@pytest.fixture(scope="session", autouse=True)
def _shim():
    need(sys.platform == "linux" and shutil.which("g++"), "The shim for CUDA needs Linux and g++.")
    need(importlib.util.find_spec("cuda"), "Install the [cuda] extra.")
    shim.install()


@pytest.fixture(scope="session")
def fused():
    """Loads a stored policy, as a user would."""
    return functools.cache(lambda name, device="cuda": rlserve.load(stored(name), device=device))


@pytest.fixture
def provider_on_cpu(monkeypatch):
    """Loads one through the code for onnxruntime's CUDA provider. The CPU computes, in the shim's memory."""
    from rlserve_runtime.engines.gpu import discovery
    from rlserve_runtime.engines.gpu.providers.cuda import CudaProvider

    class OnCpu(CudaProvider):
        provider = "CPUExecutionProvider"

        def session(self, model, options, tf32):
            plain = ort.SessionOptions()
            plain.intra_op_num_threads, plain.log_severity_level = 1, 4
            return ort.InferenceSession(model, plain, providers=[self.provider])

        def bind(self, binding, name, buffer, *, output):
            bind = binding.bind_output if output else binding.bind_input
            bind(name, "cpu", 0, buffer.dtype, buffer.shape, buffer.address)

    monkeypatch.setattr(discovery, "open_provider", lambda name: OnCpu(discovery.open_cuda(name)))
    return functools.cache(lambda name: rlserve.load(stored(name), device="cuda", engine="onnxruntime"))


@pytest.fixture(params=["fused", "provider_on_cpu"])
def gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The driver's calls since the last time."""
    monkeypatch.setenv("CUDA_CALLS", str(tmp_path / "calls"))
    return lambda: shim.take_calls(tmp_path / "calls")


def pytest_terminal_summary(terminalreporter):
    """A time is shown, and never asserted."""
    reports = terminalreporter.stats.get("passed", [])
    if builds := sorted(value for each in reports for name, value in each.user_properties if name == "build"):
        median, (seconds, name, arch) = builds[len(builds) // 2][0], builds[-1]
        terminalreporter.write_line(
            f"{len(builds)} NVRTC builds: median {median:.1f} s, at most {seconds:.1f} s ({name}, {arch})."
        )
