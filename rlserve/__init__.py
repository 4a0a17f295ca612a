"""Ship a reinforcement-learning policy as one file that acts the same everywhere.

    policy = rlserve.load("cartpole.onnx")
    agent = policy.agent(seed=7)
    action = agent.act(obs).action

Only the names in `__all__` are public. Importing this package does not import TensorFlow or PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlserve_runtime.acting.agent import Agent
from rlserve_runtime.acting.group import Group
from rlserve_runtime.acting.policy import Policy, load
from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.errors import (
    DeviceError,
    Error,
    IncompatibleModelError,
    InputError,
    InvalidModelError,
    VersionWarning,
)
from rlserve_runtime.format.versions import RELEASE as _RELEASE
from rlserve_runtime.support.extras import prepare_tensorflow as _prepare_tensorflow

if TYPE_CHECKING:
    from rlserve.adopting import Adoption, adopt
    from rlserve.checking.check import check
    from rlserve.compiling import compile
    from rlserve.exporting import export
    from rlserve.initializing import init
    from rlserve.stable_baselines.predictor import Predictor
    from rlserve.training.checkpoints.checkpoint import Checkpoint
    from rlserve.training.train import train
    from rlserve_runtime.compatibility.report import Finding, Report

__version__ = _RELEASE

__all__ = [
    "Adoption",
    "Agent",
    "Checkpoint",
    "Decision",
    "DeviceError",
    "Error",
    "Finding",
    "Group",
    "IncompatibleModelError",
    "InputError",
    "InvalidModelError",
    "Policy",
    "Predictor",
    "Report",
    "VersionWarning",
    "adopt",
    "check",
    "compile",
    "export",
    "init",
    "load",
    "train",
]

# An application that only acts does not pay for importing these.
_ON_DEMAND = {
    "adopt": "rlserve.adopting",
    "Adoption": "rlserve.adopting",
    "Predictor": "rlserve.stable_baselines.predictor",
    "check": "rlserve.checking.check",
    "compile": "rlserve.compiling",
    "Finding": "rlserve_runtime.compatibility.report",
    "Report": "rlserve_runtime.compatibility.report",
    "export": "rlserve.exporting",
    "init": "rlserve.initializing",
    "train": "rlserve.training.train",
    "Checkpoint": "rlserve.training.checkpoints.checkpoint",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'rlserve' has no attribute {name!r}")
    if name == "Checkpoint":
        _prepare_tensorflow("rlserve.Checkpoint", "tensorflow")
    return getattr(importlib.import_module(_ON_DEMAND[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
