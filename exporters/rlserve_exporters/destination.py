"""Where and in which format a policy is written. Checked first, since loading TensorFlow takes seconds."""

import mmap
import os
from pathlib import Path
from typing import Literal, get_args

from rlserve_exporters import atomic
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.policy_file import MANIFEST_ASSET, MANIFEST_KEY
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


def require_same_kind(path: Path, opening: bytes) -> None:
    """Refuses to replace a file unless it is empty, or begins as the new one does."""
    with atomic.writing(path):
        if path.exists() and not (path.is_file() and _may_begin_with(path, opening)):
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
        if path.is_file() and path.stat().st_size and not _has_manifest(path):
            raise InputError(f"{path} exists, and is not an earlier export. Move it, or choose another name.")
    elif path.is_file() or path.suffix.lower() == ".onnx":
        raise InputError(f"{path} names a file, but a SavedModel is a folder. Choose another name.")
    elif path.is_dir():
        own = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "assets.extra"}
        held = {each.name for each in path.iterdir()}
        if held and not (held <= own and (path / MANIFEST_ASSET).is_file()):
            raise InputError(f"{path} holds other files than an earlier export. Choose a new or empty folder.")


def _has_manifest(path: Path) -> bool:
    """Another tool's ONNX file has none, and may be the only copy of a trained network."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data[:1] == b"\x08" and data.rfind(MANIFEST_KEY.encode()) >= 0


def _may_begin_with(path: Path, opening: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(opening)) in (b"", opening)
    except OSError:
        return False
