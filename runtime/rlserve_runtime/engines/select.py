"""Chooses the engine for a file and a device, and opens it."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.graph import Graph
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.engines import Engine
from rlserve_runtime.engines.verified import VerifiedPolicy, engine_errors
from rlserve_runtime.errors import DeviceError, InputError, InvalidModelError
from rlserve_runtime.format.policy_file import PolicyFile
from rlserve_runtime.support import limits
from rlserve_runtime.support.extras import prepare_tensorflow
from rlserve_runtime.support.messages import brief, suggest

# Beyond these, onnxruntime was measured to be as fast as the native engine, or faster: see `benchmarks.engines`.
_MOST_WEIGHTS, _MOST_VARYING_PRODUCTS = 2**21, 256
_MOST_PARTS, _MOST_PRODUCTS_OF_PARTS = 16, 2**18


def open_verified(
    file: PolicyFile,
    *,
    device: str = "cpu",
    engine: str = "auto",
    threads: int = 1,
    verify: bool = True,
    tf32: bool = False,
) -> VerifiedPolicy:
    if device == "auto":
        from rlserve_runtime.engines.gpu.discovery import worth_trying

        for gpu in worth_trying(file):
            with contextlib.suppress(DeviceError):
                return open_verified(file, device=gpu, engine=engine, threads=threads, verify=verify, tf32=tf32)
        device = "cpu"
    if device == "cpu" and engine in ("auto", "native") and isinstance(file.content, bytes):
        _check_settings(threads, tf32)
        try:
            return open_native(file, int(threads), verify, only_if_faster=engine == "auto")
        except UnsupportedError as reason:
            if engine == "native":
                raise DeviceError(
                    f"Engine 'native' cannot run {file.name}: {reason}. Use engine 'onnxruntime', or 'auto'."
                ) from None
    verified = VerifiedPolicy(file, open_engine(file, device=device, engine=engine, threads=threads, tf32=tf32), verify)
    if verify or device != "cpu":  # Even with no steps to replay, this shows that the device takes every op.
        verified.replay()
    return verified


def open_native(file: PolicyFile, threads: int, verify: bool, *, only_if_faster: bool) -> VerifiedPolicy:
    """Raises UnsupportedError if onnxruntime should run the file instead, or else say what is wrong with it."""
    assert isinstance(file.content, bytes)
    try:
        from rlserve_runtime.engines.native.engine import NativeEngine
    except ImportError as error:
        raise UnsupportedError("rlserve was installed without its C extension, which needs gcc or clang") from error
    try:
        with engine_errors(file.name):
            engine = NativeEngine((_FasterOnly if only_if_faster else Compiler)(file.content, file.manifest), threads)
        verified = VerifiedPolicy(file, engine, verify)
        verified.replay()  # Even with no steps to replay, this shows that the whole graph can be lowered.
    except InvalidModelError as error:
        if isinstance(error.__cause__, UnsupportedError):
            raise error.__cause__ from None
        if only_if_faster:
            raise UnsupportedError("it fails its checks on the native engine") from error
        raise
    return verified


def open_engine(
    file: PolicyFile, *, device: str = "cpu", engine: str = "auto", threads: int = 1, tf32: bool = False
) -> Engine:
    """The reference engine for this kind of file. The native one comes only from `open_native`."""
    _check_settings(threads, tf32)
    device = checked_device(device)
    kind, fitting = ("a SavedModel", "tensorflow") if isinstance(file.content, Path) else ("ONNX", "onnxruntime")
    if engine not in ("auto", fitting):
        if engine == "native" and kind == "ONNX":
            raise DeviceError(f"Engine 'native' runs on 'cpu' only, not on {device!r}. Leave the engine out.")
        choices = suggest(engine, ["auto", "native", fitting] if kind == "ONNX" else ["auto", fitting])
        raise DeviceError(f"Engine {brief(engine)} cannot run {file.name}, which is {kind}. {choices}")
    with engine_errors(file.name):
        if isinstance(file.content, Path):
            prepare_tensorflow("Loading a SavedModel", "tensorflow")
            from rlserve_runtime.engines.tensorflow.engine import TensorFlowEngine

            return TensorFlowEngine(file.content, device, bool(tf32))
        if device != "cpu":
            from rlserve_runtime.engines.gpu.discovery import open_device
            from rlserve_runtime.engines.gpu.providers.engine import GpuEngine

            return GpuEngine(file.name, file.content, file.manifest, open_device(device), bool(tf32))
        from rlserve_runtime.engines.onnxruntime.engine import OnnxRuntimeEngine

        return OnnxRuntimeEngine(file.content, int(threads))


class _FasterOnly(Compiler):
    """Also refuses what onnxruntime would run faster."""

    def graph(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> Graph:
        graph = super().graph(fixed, outputs)
        if any(node.op == "dot" and node.inputs[0].size > _MOST_VARYING_PRODUCTS for node in graph.nodes):
            raise UnsupportedError("it multiplies large matrices that both vary, as attention does")
        for layer in graph.layers:
            parts = layer.size // len(layer.bias)
            if parts > _MOST_PARTS and parts * layer.data.size > _MOST_PRODUCTS_OF_PARTS:
                raise UnsupportedError("it applies a large layer to many parts of one observation")
        if sum({id(layer.data): layer.data.size for layer in graph.layers}.values()) > _MOST_WEIGHTS:
            raise UnsupportedError("its weights are too many for a processor's cache")
        return graph


def checked_device(device: object) -> str:
    """A device's one name: "cuda" is "cuda:0"."""
    if not isinstance(device, str) or not re.fullmatch(r"cpu|webgpu|cuda(:(0|[1-9][0-9]{0,3}))?", device):
        choices = suggest(device, ["cpu", "cuda", "cuda:1", "webgpu"])
        raise DeviceError(f"Device {brief(device)} is not available: it names no one device. {choices}")
    return "cuda:0" if device == "cuda" else device


def _check_settings(threads: object, tf32: object) -> None:
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer) or not 1 <= threads <= limits.THREADS:
        raise InputError(f"threads is {brief(threads)}, but must be a whole number from 1 to {limits.THREADS}.")
    if tf32 not in (True, False):
        raise InputError(f"tf32 is {brief(tf32)}, but must be True or False.")
