"""Chooses the reader for an original model, from a file's first bytes or a folder's contents."""

import importlib.util
import io
import zipfile
from collections.abc import Callable
from pathlib import Path

from rlserve_exporters.adoption.families import kinfer
from rlserve_exporters.adoption.original import Original
from rlserve_exporters.adoption.read.onnx_file import read_onnx
from rlserve_runtime.errors import Error, InputError, InvalidModelError
from rlserve_runtime.format.policy_file import MANIFEST_ASSET, folder_size
from rlserve_runtime.format.spec import Spec
from rlserve_runtime.support import limits
from rlserve_runtime.support.extras import prepare_tensorflow


def read_original(source: Path | bytes, spec: Callable[[], Spec] = Spec, trust: bool = False) -> Original:
    """Reads a file or a SavedModel.

    Args:
        spec: Gives the inputs' shapes, for a TorchScript file, which does not state them.
        trust: Whether a TorchScript file may be loaded.
    """
    if isinstance(source, bytes):
        data, name, path = source, "The model", None
    elif source.is_dir() or (source.name == "saved_model.pb" and source.is_file()):
        return _read_saved_model(source if source.is_dir() else source.parent)
    else:
        data, name, path = limits.read_file(source, limits.MODEL, InvalidModelError), str(source), source
    if _is_torchscript(data):
        return _read_torchscript(data, name, path, spec, trust)
    return (kinfer.read_archive if data.startswith(kinfer.GZIP) else read_onnx)(data, name, path)


def _is_torchscript(data: bytes) -> bool:
    """Reads only the archive's list of names. A checkpoint is a zip file too, but has no code."""
    try:
        return data.startswith(b"PK") and any(
            x.endswith("/constants.pkl") for x in zipfile.ZipFile(io.BytesIO(data)).namelist()
        )
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False


def _read_torchscript(data: bytes, name: str, path: Path | None, spec: Callable[[], Spec], trust: bool) -> Original:
    if not trust:
        raise InputError(f"{name} is TorchScript, and loading it runs its code. If you trust its author, pass --trust.")
    if not (stated := spec()).observations:
        raise InputError(f"{name} is TorchScript, which does not state its inputs. Pass its --config, or a --spec.")
    if importlib.util.find_spec("torch") is None:
        raise Error(f"Adopting {name} needs PyTorch, which is not installed: pip install torch.")
    from rlserve_exporters.adoption.read.torchscript import read_torchscript

    return read_torchscript(data, name, path, stated)


def _read_saved_model(folder: Path) -> Original:
    if (folder / MANIFEST_ASSET).exists():
        raise InputError(f"{folder} is already an rlserve policy. Load it as it is.")
    limits.MODEL.check(folder_size(folder), str(folder), InvalidModelError)
    prepare_tensorflow("Adopting a SavedModel", "tensorflow", "tf2onnx")
    from rlserve_exporters.adoption.read.saved_model import read_saved_model

    return read_saved_model(folder)
