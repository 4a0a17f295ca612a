"""Reads a policy file and checks that it is intact, without running it."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format import checksum, onnx_proto
from rlserve_runtime.format.manifest import Manifest, decode_manifest, parse_manifest
from rlserve_runtime.format.onnx_checks import check_graph
from rlserve_runtime.support import limits

MANIFEST_KEY = "rlserve.manifest"
MANIFEST_ASSET = "assets.extra/rlserve.manifest.json"
PRODUCER = "rlserve"

Source = str | os.PathLike[str] | bytes | bytearray | memoryview


@dataclass(frozen=True)
class PolicyFile:
    """A policy file that is intact, and in a format that this release reads.

    Attributes:
        name: The file's name in messages.
        document: The manifest's JSON, including keys that this release does not know.
        content: An ONNX model's bytes, or a SavedModel's folder.
    """

    name: str
    manifest: Manifest
    document: dict[str, Any]
    content: bytes | Path

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else folder_size(self.content)


def read_policy_file(source: Source, *, verify: bool = True) -> PolicyFile:
    """Checks the format version, then the checksum (if `verify`), then the manifest."""
    if isinstance(source, bytes | bytearray | memoryview):
        limits.MODEL.check(memoryview(source).nbytes, "The policy", InvalidModelError)
        return _read_onnx(bytes(source), "The policy", verify)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A policy is loaded from a path or bytes, not from a {type(source).__name__}.")
    path = Path(source)
    try:
        if path.is_dir():
            return _read_saved_model(path, verify)
        return _read_onnx(limits.read_file(path, limits.MODEL, InvalidModelError), str(path), verify)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from None


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _read_onnx(data: bytes, name: str, verify: bool) -> PolicyFile:
    refuse_placeholder(data, name)
    try:
        model = onnx_proto.Model.FromString(data)
    except DecodeError:
        raise InvalidModelError(f"{name} {_why_unreadable(data)}") from None
    text = onnx_proto.metadata(model, MANIFEST_KEY)
    if text is None:
        if model.producer_name == PRODUCER.encode() or not model.graph.node:
            raise InvalidModelError(f"{name} {_why_unreadable(data)}")
        raise InvalidModelError(
            f"{name} is an ONNX model with no rlserve manifest, so nothing says what its inputs and outputs "
            "mean. Turn it into a policy with `rlserve adopt`, or write one with `rlserve export`."
        )
    file = _checked(name, text, data, [data], verify)
    check_graph(model, name)
    if any(tensor.external_data for tensor in onnx_proto.stored_tensors(model)):
        raise InvalidModelError(f"{name} keeps weights in other files. Export it again, as a single file.")
    return file


def _read_saved_model(folder: Path, verify: bool) -> PolicyFile:
    if not (folder / MANIFEST_ASSET).is_file():
        if (folder / "saved_model.pb").exists():
            raise InvalidModelError(
                f"{folder} is a SavedModel with no rlserve manifest ({MANIFEST_ASSET}). "
                "Turn it into a policy with `rlserve adopt`, or write one with `rlserve export --format savedmodel` "
                "and do not save it again."
            )
        raise InputError(
            f"{folder} is a folder, but not a SavedModel. "
            f"If it is a training run, export it first: rlserve export {folder} -o policy.onnx"
        )
    limits.MODEL.check(folder_size(folder), str(folder), InvalidModelError)
    text = limits.read_file(folder / MANIFEST_ASSET, limits.MANIFEST, InvalidModelError)
    refuse_placeholder(text, str(folder / MANIFEST_ASSET))

    def parts() -> Iterable[bytes]:
        for part in checksum.saved_model_parts(folder):
            _refuse_lfs_pointer(part, f"A file in {folder}")
            yield part

    return _checked(str(folder), text, folder, parts(), verify)


def _checked(name: str, text: bytes, content: bytes | Path, parts: Iterable[bytes], verify: bool) -> PolicyFile:
    document = decode_manifest(text, name)
    recorded = str(document.get("sha256"))
    if verify and not (re.fullmatch("[0-9a-f]{64}", recorded) and checksum.digest(parts, recorded) == recorded):
        raise InvalidModelError(
            f"{name} does not match its checksum: it was damaged or edited after export. Copy or export it again."
        )
    return PolicyFile(name, parse_manifest(document, name), document, content)


def refuse_placeholder(data: bytes, name: str) -> None:
    if not data:
        raise InvalidModelError(f"{name} is empty (0 bytes). Copy or export it again.")
    _refuse_lfs_pointer(data, name)


def _refuse_lfs_pointer(data: bytes, name: str) -> None:
    if data.startswith(b"version https://git-lfs"):
        raise InvalidModelError(f"{name} is a Git LFS pointer, not the policy itself. Run `git lfs pull`.")


def _why_unreadable(data: bytes) -> str:
    if data.startswith(b"\0asm"):
        return "is WebAssembly, which only the npm package loads. Pass the ONNX file that it was compiled from."
    # A policy begins with the tag of ONNX's ir_version field, and ends with its manifest's closing brace.
    _, found, manifest = data.rpartition(MANIFEST_KEY.encode())
    # Weight data can also end in a brace, and the manifest's key may be the damaged part.
    has_manifest = found or b'"sha256"' in data
    unclosed = found and manifest.count(b"{") > manifest.count(b"}")
    if data.endswith(b"}") and has_manifest and not unclosed:
        return "is damaged: its bytes no longer form a policy. Copy or export it again."
    if data.startswith(b"\x08"):
        return f"is truncated: it stops after {len(data):,} bytes, short of its end. Copy or export it again."
    return f"is not an ONNX file: it begins with {data[:16]!r}. Pass a file that `rlserve export` wrote."
