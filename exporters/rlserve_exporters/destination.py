"""Where and in which format a policy is written. Checked first, since loading TensorFlow takes seconds."""

import os
from pathlib import Path
from typing import Literal, get_args

from google.protobuf.message import DecodeError

from rlserve_exporters import atomic
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.format.policy_file import MANIFEST_ASSET, MANIFEST_KEY
from rlserve_runtime.support import limits
from rlserve_runtime.support.messages import brief, suggest

Format = Literal["onnx", "savedmodel"]


def checked_destination(out: str | os.PathLike[str], format: str) -> Path:
    """Returns the output path. Raises if writing there would fail, or would destroy anything but an earlier export."""
    if format not in get_args(Format):
        raise InputError(f"There is no format named {brief(format)}. {suggest(format, get_args(Format))}")
    path = Path(out)
    if path.is_symlink() or path.name in ("", ".."):
        path = path.resolve()
    with atomic.writing(path):
        _require_replaceable(path, format)
        atomic.probe(path.parent)
    return path


def require_marked(path: Path, mark: bytes) -> None:
    """Refuses to replace a file unless it is empty, or has `mark` in it."""
    with atomic.writing(path):
        if path.exists() and not (path.is_file() and mark in (path.read_bytes() or mark)):
            raise InputError(f"{path} exists, and rlserve did not write it. Move it, or choose another folder.")


def _require_replaceable(path: Path, format: str) -> None:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a device or a pipe, which the policy would replace. Name a file.")
    if format == "onnx":
        if path.is_dir():
            raise InputError(
                f"{path} is a folder, but an ONNX policy is one file. "
                f"Name the file, as in {path / 'policy.onnx'}. Only a SavedModel is a folder."
            )
        if path.is_file() and not _may_be_an_export(path):
            raise InputError(f"{path} exists, and is not an earlier export. Move it, or choose another name.")
    elif path.is_file() or path.suffix.lower() == ".onnx":
        raise InputError(f"{path} names a file, but a SavedModel is a folder. Choose another name.")
    elif path.is_dir():
        own = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "assets.extra"}
        held = {each.name for each in path.iterdir()}
        if held and not (held <= own and (path / MANIFEST_ASSET).is_file()):
            raise InputError(f"{path} holds other files than an earlier export. Choose a new or empty folder.")


def _may_be_an_export(path: Path) -> bool:
    """True for a policy, even a damaged one. Another tool's ONNX file may be the only copy of a trained network."""
    if path.suffix.lower() != ".onnx" and not _may_begin_with(path, b"\x08"):
        return False
    try:
        model = onnx_proto.Model.FromString(limits.read_file(path, limits.MODEL))
    except DecodeError:
        return True
    return not model.graph.node or onnx_proto.metadata(model, MANIFEST_KEY) is not None


def _may_begin_with(path: Path, opening: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(opening)) in (b"", opening)
    except OSError:
        return False
