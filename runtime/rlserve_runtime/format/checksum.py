"""A policy's checksum: SHA-256 of its bytes, with the checksum's own 64 digits read as zeros."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

BLANK = "0" * 64


def digest(parts: Iterable[bytes], recorded: str = BLANK) -> str:
    """Hashes an ONNX file's bytes, or a SavedModel's files one after another."""
    sha256 = hashlib.sha256()
    for part in parts:
        view, start = memoryview(part), part.rfind(recorded.encode())
        for piece in (view,) if start < 0 else (view[:start], BLANK.encode(), view[start + len(recorded) :]):
            sha256.update(piece)
    return sha256.hexdigest()


def saved_model_parts(folder: Path) -> Iterator[bytes]:
    """Yields the contents of the files to hash, sorted by path. It skips TensorFlow's fingerprint and hidden files."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    for name in names:
        if name != "fingerprint.pb" and not any(part.startswith(".") for part in name.split("/")):
            yield (folder / name).read_bytes()
