"""`rlserve.init`: writes a first policy from a contract alone."""

import os
from pathlib import Path

from rlserve_exporters.destination import checked_destination
from rlserve_exporters.uniform import write_uniform
from rlserve_runtime.compatibility.compare import read_contract
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format.policy_file import read_policy_file
from rlserve_runtime.format.spec import SpecSource


def init(contract: SpecSource, out: str | os.PathLike[str]) -> Path:
    """Writes a policy that chooses uniformly at random, to collect a first log with. Returns its path.

    Args:
        contract: A TOML or JSON file, or a dict, that lists the observations and actions.

    Raises:
        InputError: The contract is incomplete, or `out` holds anything but an earlier uniform policy.
    """
    path = checked_destination(out, "onnx")
    if _is_trained_policy(path):
        raise InputError(f"{path} is a trained policy, which init does not replace. Move it, or choose another name.")
    write_uniform(read_contract(contract), path)
    return path


def _is_trained_policy(path: Path) -> bool:
    try:
        return path.exists() and not read_policy_file(path).manifest.is_uniform
    except InvalidModelError:
        return False
