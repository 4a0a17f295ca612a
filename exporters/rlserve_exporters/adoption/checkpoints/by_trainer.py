"""Chooses the trainer that wrote a checkpoint, from the names inside it."""

import contextlib
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from rlserve_exporters.adoption.checkpoints import actors, stable_baselines, tensors
from rlserve_exporters.adoption.original import Original
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format.spec import Spec
from rlserve_runtime.support.schema import SchemaError

_UNREADABLE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, StopIteration)
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, SchemaError)


def read_weights(data: bytes, name: str, activation: str | None) -> Original:
    """Reads a file of `torch.save`, or safetensors."""
    with reporting_damage(name):
        found = (tensors.read_safetensors if tensors.is_safetensors(data) else tensors.read_torch)(data, name)
        if not found:
            raise InputError(f"{name} is a PyTorch file with no dict of tensors in it. Pass the network's checkpoint.")
        for trainer in (actors.rsl_rl, actors.rl_games, actors.skrl):
            if original := trainer(found, name, activation):
                return original
        return actors.plain_mlp(found, name, activation)


def read_stable_baselines(
    data: bytes, name: str, path: Path | None, vec_normalize: Path | None, spec: Callable[[], Spec]
) -> Original:
    with reporting_damage(name if vec_normalize is None else f"{name} or {vec_normalize}"):
        return stable_baselines.read_zip(tensors.open_archive(data, name), name, path, vec_normalize, spec)


@contextlib.contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    """The readers take each value to be what the format says. One that is not raises one of Python's own errors."""
    try:
        with np.errstate(all="ignore"):  # Verification reports any number that is not finite.
            yield
    except (*_UNREADABLE, *_MALFORMED) as error:
        raise InvalidModelError(
            f"{name} is truncated or damaged ({type(error).__name__}: {str(error)[:200]}). Copy or save it again."
        ) from error
