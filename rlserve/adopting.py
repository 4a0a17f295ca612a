"""`rlserve.adopt`: turns another tool's file, or a model in memory, into a policy file."""

import os
import sys
from pathlib import Path
from typing import Any

from rlserve_exporters.adoption import pipeline
from rlserve_exporters.adoption.original import Original
from rlserve_exporters.adoption.pipeline import Adoption
from rlserve_exporters.adoption.read.by_kind import read_original
from rlserve_exporters.destination import checked_destination
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.spec import Spec, SpecSource, read_spec

__all__ = ["Adoption", "adopt"]


def adopt(
    source: Any, out: str | os.PathLike[str], spec: SpecSource | None = None, *, vec_normalize: Any = None
) -> Adoption:
    """Writes a policy file, after verifying that it acts as the original does. The original is never changed.

    Args:
        source: The path of an ONNX file, a SavedModel or a K-Scale archive; an ONNX file's bytes; a
            Stable-Baselines3 model; or a `torch.nn.Module`.
        spec: A TOML or JSON file, or a dict, for what the original does not say. Where one is needed and
            missing, the error holds a draft.
        vec_normalize: The VecNormalize that a Stable-Baselines3 model was trained with, unless the model's
            own environment has it.

    Raises:
        InputError: An argument or the spec is wrong, or a spec is needed.
        InvalidModelError: The original is damaged or faulty, or cannot be adopted faithfully.
    """
    path = checked_destination(out, "onnx")
    parsed = None if spec is None else read_spec(spec)
    return pipeline.adopt(_original(source, parsed, vec_normalize), parsed, path)


def _original(source: Any, spec: Spec | None, vec_normalize: Any) -> Original:
    if _is_a(source, "stable_baselines3.common.base_class", "BaseAlgorithm"):
        from rlserve.stable_baselines.models import read_model

        return read_model(source, vec_normalize, spec)
    if vec_normalize is not None:
        raise InputError("vec_normalize goes with a Stable-Baselines3 model. Give mean and stddev in the spec.")
    if isinstance(source, bytes | bytearray | memoryview | str | os.PathLike):
        return read_original(Path(source) if isinstance(source, str | os.PathLike) else bytes(source))
    if not _is_a(source, "torch.nn", "Module"):
        raise InputError(
            f"Cannot adopt a {type(source).__name__}. Pass a file's path, a Stable-Baselines3 model or a "
            "torch.nn.Module. A TensorFlow or Keras model goes to rlserve.export."
        )
    if spec is None:
        raise InputError("A torch.nn.Module needs a spec, which says what its inputs and outputs mean.")
    from rlserve_exporters.adoption.read.torch_module import read_module

    return read_module(source, spec)


def _is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` without importing the module. If the value has that type, the module is already imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
