import functools
import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

import rlserve
from rlserve.cli import main
from rlserve_runtime.support.extras import prepare_tensorflow
from tests.support.cli import Result
from tests.support.policies import POLICIES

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


def stored_export(name, format="onnx"):
    return next(POLICIES.rglob(f"{name}.{format}"), None) or skip_for_tensorflow()


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The path of one of `tests.support.models`, exported once."""
    if not HAS_TENSORFLOW:
        return stored_export
    from tests.support import models

    folder = tmp_path_factory.mktemp("exported")

    @functools.cache
    def export(name, format="onnx"):
        model, spec = getattr(models, name)()
        return rlserve.export(model, folder / f"{name}.{format}", spec, format=format)

    return export


@pytest.fixture(scope="session")
def loaded(exported):
    return functools.cache(lambda name, format="onnx": rlserve.load(exported(name, format)))


@pytest.fixture(scope="session")
def cartpole_run(tmp_path_factory):
    """A run that has learnt to balance. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("cartpole")
    quick = {"steps": 24_000, "epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    return rlserve.train("ppo", "CartPole-v1", dir=folder, save_freq=8_000, eval_freq=8_000, **quick)


@pytest.fixture(scope="session")
def cartpole(cartpole_run):
    return rlserve.export(cartpole_run, cartpole_run.parent / "cartpole.onnx", "examples/cartpole.spec.toml")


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
def recurrent_cartpole(tmp_path_factory):
    from tests.support.training import TINY

    folder = tmp_path_factory.mktemp("recurrent")
    return rlserve.export(rlserve.train("ppo", "CartPole-v1", dir=folder, memory="lstm", **TINY), folder / "pole.onnx")
