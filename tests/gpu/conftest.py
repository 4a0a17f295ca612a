import functools
import importlib.util
import os

import pytest

import rlserve
from rlserve_runtime.engines.gpu import discovery
from rlserve_runtime.engines.gpu.providers.webgpu import ALLOW_SOFTWARE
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


@pytest.fixture
def gpu(webgpu):
    return webgpu
