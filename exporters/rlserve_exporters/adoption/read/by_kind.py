"""Chooses the reader for an original model, from a file's first bytes or a folder's contents."""

from pathlib import Path

from rlserve_exporters.adoption.families import kinfer
from rlserve_exporters.adoption.original import Original
from rlserve_exporters.adoption.read.onnx_file import read_onnx
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format.policy_file import MANIFEST_ASSET, folder_size
from rlserve_runtime.support import limits
from rlserve_runtime.support.extras import prepare_tensorflow


def read_original(source: Path | bytes) -> Original:
    if isinstance(source, bytes):
        return _read_bytes(source, "The model", None)
    if source.is_dir() or (source.name == "saved_model.pb" and source.is_file()):
        return _read_folder(source if source.is_dir() else source.parent)
    return _read_bytes(limits.read_file(source, limits.MODEL, InvalidModelError), str(source), source)


def _read_bytes(data: bytes, name: str, path: Path | None) -> Original:
    return (kinfer.read_archive if data.startswith(kinfer.GZIP) else read_onnx)(data, name, path)


def _read_folder(folder: Path) -> Original:
    if (folder / MANIFEST_ASSET).exists():
        raise InputError(f"{folder} is already an rlserve policy. Load it as it is.")
    if not (folder / "saved_model.pb").is_file():
        inside = next(iter(sorted(folder.glob("*.onnx"))), folder / "policy.onnx")
        raise InputError(f"{folder} is a folder, but not a SavedModel. Name the file in it, such as {inside}.")
    limits.MODEL.check(folder_size(folder), str(folder), InvalidModelError)
    prepare_tensorflow("Adopting a SavedModel", "tensorflow", "tf2onnx")
    from rlserve_exporters.adoption.read.saved_model import read_saved_model

    return read_saved_model(folder)
