"""Finds the network and the config in a trainer's folder."""

from collections.abc import Sequence
from pathlib import Path

from rlserve_runtime.errors import InputError

ENCODER_FILE = "encoder.onnx"

# The first pattern that matches anything decides. A config for deployment comes before one for training.
_NETWORKS = (
    "exported/policy.onnx", "policy.onnx", "exported/*.onnx", "*.onnx", "*.kinfer", "exported/*.pt", "*.pt",
    "*.zip", "*.pth", "*.safetensors", "*.tflite",
)  # fmt: skip
_CONFIGS = ("params/deploy.yaml", "deploy.yaml", "io_descriptors/*.yaml", "params/env.yaml", "env.yaml", "*.y*ml")


def is_trainers_folder(path: Path) -> bool:
    return path.is_dir() and not (path / "saved_model.pb").is_file()


def network_in(folder: Path) -> Path:
    network = _only(folder, _NETWORKS, "Name the one to adopt, and pass its config with --config.")
    if network is None:
        raise InputError(f"{folder} has no SavedModel, and no ONNX or TorchScript file in it or in exported/.")
    return network


def config_in(folder: Path) -> Path | None:
    return _only(folder, _CONFIGS, "Choose one with --config.")


def _only(folder: Path, patterns: Sequence[str], advice: str) -> Path | None:
    for pattern in patterns:
        found = sorted(each for each in folder.glob(pattern) if each.name != ENCODER_FILE and each.name[0] != ".")
        if len(found) > 1:
            raise InputError(f"{folder} has {', '.join(str(each.relative_to(folder)) for each in found[:5])}. {advice}")
        if found:
            return found[0]
    return None
