"""Loads a TorchScript file. It holds code, which loading and calling it will run."""

import dataclasses
import io
import warnings
from pathlib import Path

import torch

from rlserve_exporters.adoption.original import Original
from rlserve_exporters.adoption.read.torch_module import read_module
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.spec import Spec


def read_torchscript(data: bytes, name: str, path: Path | None, spec: Spec) -> Original:
    """The caller must have the user's consent."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch says that TorchScript is deprecated.
            module = torch.jit.load(io.BytesIO(data), map_location="cpu")  # type: ignore[no-untyped-call]
    except (RuntimeError, ValueError) as error:
        raise InvalidModelError(f"PyTorch cannot load {name}: {str(error).strip()[:300]}") from error
    if not any(each.source for each in spec.observations):  # Such a file takes one tensor.
        spec = dataclasses.replace(
            spec, observations=tuple(dataclasses.replace(x, source="obs") for x in spec.observations)
        )
    return dataclasses.replace(read_module(module, spec), name=name, files=(path,) if path else ())
