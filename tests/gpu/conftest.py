import functools
import importlib.util
import os
import shutil
import sys

import pytest

import rlserve
from rlserve_runtime.engines.gpu import discovery
from rlserve_runtime.engines.gpu.cuda import Driver
from rlserve_runtime.engines.gpu.providers.webgpu import ALLOW_SOFTWARE
from tests.gpu import stand_in
from tests.support.cli import ROOT
from tests.support.needs import need
from tests.support.policies import stored


@pytest.fixture(scope="session")
def webgpu():
    """Loads a stored policy on WebGPU: on software Vulkan if that is installed, or else on this machine's GPU."""
    need(importlib.util.find_spec("onnxruntime_ep_webgpu"), "Install the [webgpu] extra.")
    for driver in ROOT.glob("build/lavapipe/share/vulkan/icd.d/*.json"):
        os.environ.update({"VK_DRIVER_FILES": str(driver), ALLOW_SOFTWARE: "1"})
    need(discovery.survey()[-1].usable, "WebGPU needs a GPU, or the software Vulkan that .ci/gpu-tools installs.")
    return functools.cache(lambda name: rlserve.load(stored(name), device="webgpu"))


@pytest.fixture(scope="session")
def stand_in_device(tmp_path_factory):
    need(sys.platform == "linux" and shutil.which("cc"), "The stand-in for CUDA's driver needs Linux and a C compiler.")
    library = stand_in.build(tmp_path_factory.mktemp("driver")) / "libcuda.so.1"
    return stand_in.CudaOnCpu(0, Driver(0, str(library)))


@pytest.fixture
def cuda_on_cpu(stand_in_device, monkeypatch):
    """Loads a stored policy through all of the CUDA code, with the CPU provider to compute the values."""
    monkeypatch.setattr(discovery, "open_device", lambda name: stand_in_device)
    return lambda name: rlserve.load(stored(name), device="cuda")


@pytest.fixture(params=["webgpu", "cuda_on_cpu"])
def gpu(request):
    return request.getfixturevalue(request.param)
