import functools
import importlib.util
import os

import filelock
import pytest
from hypothesis import HealthCheck, settings

import rlserve
from rlserve.cli import main
from rlserve_runtime.engines.gpu import discovery
from rlserve_runtime.engines.gpu.providers.webgpu import ALLOW_SOFTWARE
from rlserve_runtime.support.extras import prepare_tensorflow
from tests.support.cli import ROOT, Result
from tests.support.needs import need
from tests.support.policies import POLICIES, stored
from tests.support.shop import CONTRACT

pytest.register_assert_rewrite("tests.gpu.promises")


def skip_for_tensorflow(*_, **__):
    pytest.skip("This needs TensorFlow.")


HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None
if HAS_TENSORFLOW:
    prepare_tensorflow("The test suite")
else:  # `.ci/installs` runs some of the tests on dependencies that are too old for it.
    rlserve.export = rlserve.train = skip_for_tensorflow
# Weights depend on the number of threads, which must not depend on which test uses TensorFlow first.
os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["TF_NUM_INTEROP_THREADS"] = "1"
settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def freshly_exported(tmp_path_factory):
    """The path of one of `tests.support.models`, exported once."""
    folder = tmp_path_factory.mktemp("exported")

    @functools.cache
    def export(name, format="onnx"):
        if not HAS_TENSORFLOW:
            skip_for_tensorflow()
        from tests.support import models

        model, spec = getattr(models, name)()
        return rlserve.export(model, folder / f"{name}.{format}", spec, format=format)

    return export


@pytest.fixture(scope="session")
def exported(freshly_exported):
    """The same, but from tests/policies where it is stored. A test holds those files to what the exporter writes."""
    return lambda name, format="onnx": next(POLICIES.rglob(f"{name}.{format}"), None) or freshly_exported(name, format)


@pytest.fixture(scope="session")
def loaded(exported):
    return functools.cache(lambda name, format="onnx": rlserve.load(exported(name, format)))


@pytest.fixture(scope="session")
def cartpole_run(tmp_path_factory):
    """A run that has learnt to balance. Copy it before changing it."""
    base, quick = tmp_path_factory.getbasetemp(), {"steps": 24_000, "epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cartpole"  # One for all workers.
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            rlserve.train("ppo", "CartPole-v1", dir=folder, save_freq=8_000, eval_freq=8_000, **quick)
    return folder / "models/ppo"


@pytest.fixture(scope="session")
def cartpole(cartpole_run, tmp_path_factory):
    return rlserve.export(
        cartpole_run, tmp_path_factory.mktemp("pole") / "cartpole.onnx", "examples/cartpole.spec.toml"
    )


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, which spares TensorFlow's start-up."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def recurrent_cartpole():
    return POLICIES / "others/pole.onnx"


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A uniform policy with labels."""
    return rlserve.init(CONTRACT, tmp_path_factory.mktemp("shop") / "shop.onnx")


@pytest.fixture(scope="session")
def webgpu():
    """Loads a stored policy on WebGPU: on software Vulkan if that is installed, or else on this machine's GPU."""
    need(importlib.util.find_spec("onnxruntime_ep_webgpu"), "Install the [webgpu] extra.")
    for driver in ROOT.glob("build/lavapipe/share/vulkan/icd.d/*.json"):
        os.environ.update({"VK_DRIVER_FILES": str(driver), ALLOW_SOFTWARE: "1"})
    need(discovery.survey()[-1].usable, "WebGPU needs a GPU, or the software Vulkan that .ci/gpu-tools installs.")
    return functools.cache(lambda name: rlserve.load(stored(name), device="webgpu"))
