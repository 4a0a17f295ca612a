"""Checks optional dependencies, names a missing extra in one line, and silences TensorFlow's start-up."""

import importlib
import importlib.util
import os
import sys

from rlserve_runtime.errors import Error

_MODULES = {
    "gym": ("gymnasium",),
    "train": ("gymnasium", "tensorflow", "tf2onnx", "tensorboard"),
    "serve": ("starlette", "uvicorn", "orjson", "prometheus_client"),
    "ray": ("ray",),
    "mujoco": ("mujoco", "PIL"),
}


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Checks, without importing them, that an extra's modules (or just `modules`) are installed."""
    for module in modules or _MODULES[extra]:
        if importlib.util.find_spec(module) is None:
            raise Error(
                f"{purpose} needs {module}, which is not installed. "
                f"Install rlserve's [{extra}] extra: pip install '.[{extra}]', or with your wheel or URL."
            )


def prepare_tensorflow(purpose: str, *modules: str) -> None:
    """Call before importing TensorFlow: checks the install and turns off its start-up banners."""
    require_extra("train", purpose, *modules)
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        # oneDNN prints a banner at every log level, and rounds differently from CPU to CPU.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
