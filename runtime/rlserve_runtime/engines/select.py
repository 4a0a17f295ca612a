"""Chooses the engine for a file and a device, and opens it."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.engines import Engine
from rlserve_runtime.engines.verified import VerifiedPolicy, engine_errors
from rlserve_runtime.errors import DeviceError, InputError, InvalidModelError
from rlserve_runtime.format.policy_file import PolicyFile
from rlserve_runtime.support import limits
from rlserve_runtime.support.extras import prepare_tensorflow
from rlserve_runtime.support.messages import brief, suggest

if TYPE_CHECKING:  # The compiler is imported only by a process that uses it.
    from rlserve_runtime.compiler.pipeline import Compiler


def open_verified(
    file: PolicyFile,
    *,
    device: str = "cpu",
    engine: str = "auto",
    threads: int = 1,
    verify: bool = True,
    tf32: bool = False,
    weights: str = "float32",
) -> VerifiedPolicy:
    if weights != "float32":
        _check_settings(threads, tf32)
        return _with_smaller_weights(file, device, engine, int(threads), verify, weights)
    if device == "auto":
        from rlserve_runtime.engines.gpu.discovery import worth_trying

        for gpu in worth_trying(file):
            with contextlib.suppress(DeviceError):
                return open_verified(file, device=gpu, engine=engine, threads=threads, verify=verify, tf32=tf32)
        device = "cpu"
    _check_settings(threads, tf32)
    device, reason = checked_device(device), None
    compiled = "native" if device == "cpu" else "fused" if device.startswith("cuda") else None
    if compiled and engine in ("auto", compiled) and isinstance(file.content, bytes):
        try:
            if device == "cpu":
                return open_native(file, int(threads), verify, has_fallback=engine == "auto")
            return _open_fused(file, device, verify)
        except UnsupportedError as error:
            if engine == compiled:
                raise DeviceError(
                    f"Engine {engine!r} cannot run {file.name}: {error}. Use engine 'onnxruntime', or 'auto'."
                ) from None
            reason = error
    try:
        opened = open_engine(file, device=device, engine=engine, threads=threads, tf32=tf32)
    except DeviceError as error:
        if reason is None:
            raise
        raise DeviceError(f"{file.name} needs onnxruntime's CUDA provider, because {reason}. {error}") from None
    verified = VerifiedPolicy(file, opened, verify)
    if verify or device != "cpu":  # Even with no steps to replay, this shows that the device supports every op.
        verified.replay()
    return verified


def open_native(file: PolicyFile, threads: int, verify: bool, *, has_fallback: bool) -> VerifiedPolicy:
    """Opens the file on the native engine. Raises UnsupportedError if onnxruntime should run it or report its error."""
    try:
        from rlserve_runtime.engines.native.engine import NativeEngine
    except ImportError as error:
        raise UnsupportedError("rlserve was installed without its C extension, which needs gcc or clang") from error
    try:
        return _compiled(file, lambda compiler: NativeEngine(compiler, threads), verify)
    except InvalidModelError as error:
        if has_fallback:
            raise UnsupportedError("it fails its checks on the native engine") from error
        raise


def _with_smaller_weights(
    file: PolicyFile, device: str, engine: str, threads: int, verify: bool, weights: str
) -> VerifiedPolicy:
    """The reference trajectory is for the file's own weights, so those are verified first."""
    from rlserve_runtime.compiler.passes.quantise import WEIGHT_TYPES
    from rlserve_runtime.compiler.pipeline import Compiler

    if weights not in WEIGHT_TYPES:
        raise InputError(f"weights cannot be {brief(weights)}. {suggest(weights, WEIGHT_TYPES)}")
    if device not in ("cpu", "auto") or engine not in ("native", "auto") or not isinstance(file.content, bytes):
        raise DeviceError(f"{weights} weights are only for an ONNX policy on the native engine. Leave `weights` out.")
    try:
        open_native(file, threads, verify, has_fallback=False)
    except UnsupportedError as error:
        raise DeviceError(f"{weights} weights need the native engine, which cannot run {file.name}: {error}.") from None
    from rlserve_runtime.engines.native.engine import NativeEngine

    return VerifiedPolicy(file, NativeEngine(Compiler(file.content, file.manifest, weights), threads), False, weights)


def _open_fused(file: PolicyFile, device: str, verify: bool) -> VerifiedPolicy:
    from rlserve_runtime.engines.gpu.discovery import open_cuda, require_gpu

    require_gpu(device)
    from rlserve_runtime.engines.gpu.fused.engine import FusedEngine

    return _compiled(file, lambda compiler: FusedEngine(compiler, open_cuda(device)), verify)


def _compiled(file: PolicyFile, engine: "Callable[[Compiler], Engine]", verify: bool) -> VerifiedPolicy:
    from rlserve_runtime.compiler.pipeline import Compiler

    assert isinstance(file.content, bytes)
    try:
        with engine_errors(file.name):
            opened = engine(Compiler(file.content, file.manifest))
        verified = VerifiedPolicy(file, opened, verify)
        verified.replay()  # Even with no steps to replay, this shows that the compiler supports every op.
    except InvalidModelError as error:
        if isinstance(error.__cause__, UnsupportedError):
            raise error.__cause__ from None
        raise
    return verified


def open_engine(
    file: PolicyFile, *, device: str = "cpu", engine: str = "auto", threads: int = 1, tf32: bool = False
) -> Engine:
    """Opens onnxruntime or TensorFlow for the file. Only `open_verified` opens the native and fused engines."""
    device = checked_device(device)
    kind, fitting = ("a SavedModel", "tensorflow") if isinstance(file.content, Path) else ("ONNX", "onnxruntime")
    if engine not in ("auto", fitting):
        if engine in ("native", "fused") and kind == "ONNX":
            place = "cpu" if engine == "native" else "cuda"
            raise DeviceError(f"Engine {engine!r} runs on {place!r} only, not on {device!r}. Leave the engine out.")
        choices = suggest(engine, ["auto", "native", "fused", fitting] if kind == "ONNX" else ["auto", fitting])
        raise DeviceError(f"Engine {brief(engine)} cannot run {file.name}, which is {kind}. {choices}")
    with engine_errors(file.name):
        if isinstance(file.content, Path):
            prepare_tensorflow("Loading a SavedModel", "tensorflow")
            from rlserve_runtime.engines.tensorflow.engine import TensorFlowEngine

            return TensorFlowEngine(file.content, device, bool(tf32))
        if device != "cpu":
            from rlserve_runtime.engines.gpu.discovery import open_provider, require_gpu
            from rlserve_runtime.engines.gpu.providers.engine import ProviderEngine

            require_gpu(device)
            return ProviderEngine(file.name, file.content, file.manifest, open_provider(device), bool(tf32))
        from rlserve_runtime.engines.onnxruntime.engine import OnnxRuntimeEngine

        return OnnxRuntimeEngine(file.content, int(threads))


def checked_device(device: object) -> str:
    """Returns a device's canonical name: "cuda" becomes "cuda:0"."""
    if not isinstance(device, str) or not re.fullmatch(r"cpu|webgpu|cuda(:(0|[1-9][0-9]{0,3}))?", device):
        choices = suggest(device, ["cpu", "cuda", "cuda:1", "webgpu"])
        raise DeviceError(f"Device {brief(device)} is not available: it does not name one device. {choices}")
    return "cuda:0" if device == "cuda" else device


def _check_settings(threads: object, tf32: object) -> None:
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer) or not 1 <= threads <= limits.THREADS:
        raise InputError(f"threads is {brief(threads)}, but must be a whole number from 1 to {limits.THREADS}.")
    if tf32 not in (True, False):
        raise InputError(f"tf32 is {brief(tf32)}, but must be True or False.")
