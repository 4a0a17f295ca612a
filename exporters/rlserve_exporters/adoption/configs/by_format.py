"""Chooses the reader for a config, from its keys."""

from pathlib import Path

from rlserve_exporters.adoption.configs import io_descriptors, isaac_lab, legged_gym, limx, unitree
from rlserve_exporters.adoption.configs.config import Config
from rlserve_exporters.adoption.configs.yaml_file import read_yaml
from rlserve_exporters.adoption.robot import Robot
from rlserve_runtime.errors import InputError
from rlserve_runtime.support.schema import SchemaError

_FORMATS = (unitree, legged_gym, io_descriptors, isaac_lab, limx)


def read_config(path: Path, robot: Robot | None) -> Config | None:
    """Returns None for YAML in no known format."""
    document = read_yaml(path)
    try:
        return next((each.read(document, robot) for each in _FORMATS if each.recognises(document)), None)
    except SchemaError as error:
        raise InputError(f"In the config {path}, {error}") from None


def unknown_format(path: Path) -> str:
    return f"{path} is in no format that rlserve knows: {', '.join(each.TITLE for each in _FORMATS)}."
