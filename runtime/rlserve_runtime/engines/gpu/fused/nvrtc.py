"""Builds CUDA source into a cubin, and keeps it on disk. It needs no card and no driver."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from rlserve_runtime.errors import DeviceError

# Only the source's own multiply-adds are fused, so a row has the same bits in any tile.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=--verbose")
_FOR_CUDA_12 = "pip uninstall -y nvidia-cuda-nvrtc && pip install 'cuda-bindings<13' nvidia-cuda-nvrtc-cu12"
_DIGEST = 32
_MOST_ENTRIES = 1024


def version() -> str:
    try:
        return "{}.{}".format(*_checked(nvrtc.nvrtcVersion()))
    except RuntimeError:
        raise DeviceError(
            "NVIDIA's compiler library, NVRTC, is missing. Install rlserve's [cuda] extra "
            "(pip install '.[cuda]'), or set CUDA_HOME to a CUDA toolkit."
        ) from None


def require_fit(arch: str, driver_major: int) -> None:
    """Raises unless this NVRTC makes cubins that the card and its driver take."""
    ours, (known,) = version(), _checked(nvrtc.nvrtcGetSupportedArchs())
    number = int(arch.removeprefix("sm_"))
    if driver_major < int(ours.partition(".")[0]):
        fix = f"Upgrade the driver, or: {_FOR_CUDA_12}" if driver_major == 12 else "Upgrade the driver."
        raise DeviceError(f"The driver is for CUDA {driver_major}, and cannot run what NVRTC {ours} builds. {fix}")
    if number not in known:
        fix = "Upgrade nvidia-cuda-nvrtc." if number > min(known) else "The card is too old."
        raise DeviceError(f"NVRTC {ours} builds for sm_{min(known)} to sm_{max(known)}, and not for {arch}. {fix}")


def build(source: str, arch: str) -> tuple[bytes, str]:
    """Returns the cubin, and the compiler's report of registers and spills.

    It builds a cubin because a driver may refuse PTX from a newer compiler.
    """
    options, compiler = [each.encode() for each in (f"--gpu-architecture={arch}", *_OPTIONS)], f"NVRTC {version()}"
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"step.cu", 0, [], []))
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = (
            _fetched(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            .rstrip(b"\0")
            .decode(errors="replace")
        )
        if failure:
            raise DeviceError(f"{compiler} cannot build the policy's kernel for {arch}: {log.strip()[:2000]}")
        return _fetched(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: str, arch: str) -> bytes:
    """Returns the cubin from the disk cache, or builds it.

    A cache entry is a checksum and the cubin. A damaged entry or an unwritable folder only causes a rebuild.
    """
    key = hashlib.sha256(repr((source, arch, _OPTIONS, version())).encode()).hexdigest()
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rlserve", "cubins", key)  # noqa: PTH111
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry == _entry(key, entry[_DIGEST:]):
            return entry[_DIGEST:]
    cubin = build(source, arch)[0]
    if path.is_absolute():  # The path is relative if the user has no home folder.
        with contextlib.suppress(OSError):
            _store(path, _entry(key, cubin))
    return cubin


def _entry(key: str, cubin: bytes) -> bytes:
    return hashlib.sha256(key.encode() + cubin).digest() + cubin


def _store(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(entry)
    Path(file.name).replace(path)
    for old in sorted(path.parent.iterdir(), key=lambda each: each.stat().st_mtime)[:-_MOST_ENTRIES]:
        old.unlink()


def _fetched(program: Any, get_size: Any, get: Any) -> bytes:
    data = bytearray(*_checked(get_size(program)))
    _checked(get(program, data))
    return bytes(data)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise DeviceError(f"NVRTC failed: {returned[0].name}.")
    return returned[1:]
