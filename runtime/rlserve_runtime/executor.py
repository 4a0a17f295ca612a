"""A policy file on an engine: checks that they agree, and hands out programs that are proved to."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rlserve_runtime import limits, onnx_proto, reference
from rlserve_runtime.engines import Engine, Program
from rlserve_runtime.errors import DeviceError, Error, InputError, InvalidModelError
from rlserve_runtime.manifest import TensorType
from rlserve_runtime.native import UnsupportedError
from rlserve_runtime.optional import prepare_tensorflow
from rlserve_runtime.policy_file import PolicyFile
from rlserve_runtime.schema import SchemaError, brief, suggest
from rlserve_runtime.structure import layout_of
from rlserve_runtime.versions import version_values

Fixed = tuple[tuple[str, float], ...]
"""The inputs that a call fills with one known value: absent masks, and knobs at 0 or 1."""


class Executor:
    """Safe to share between threads.

    Attributes:
        types: Every batched input and output that the manifest describes, extras included.
    """

    def __init__(self, file: PolicyFile, engine: Engine, verify: bool) -> None:
        """With `verify`, every program replays the reference trajectory before it is handed out."""
        self.file, self.manifest, self.engine = file, file.manifest, engine
        self.observation_layout = layout_of(self.manifest.observations)
        self.action_layout = layout_of(self.manifest.actions)
        self.knobs = self.manifest.knobs
        self.types = _agreed_types(file, engine)
        self._steps = _reference_steps(file, self.types) if verify else []
        if verify:
            if engine.name == "onnxruntime":  # The native engine has tighter limits of its own.
                _rehearse(file, self._steps[-1])
            _check_versions(file, engine, self._steps[0])
        self._programs: dict[tuple[Fixed, tuple[str, ...]], Program] = {}

    def program(self, fixed: Fixed, extras: tuple[str, ...]) -> Program:
        """The graph, pruned for this kind of call. The first request for a kind takes milliseconds."""
        program = self._programs.get((fixed, extras))
        if program is None:
            program = self._programs[fixed, extras] = self._prepare(fixed, extras)
        return program

    def replay(self) -> None:
        """Proves the whole graph, with every extra."""
        self._prepare((), self.manifest.extras)

    def prove(self, program: Program, fixed: Fixed) -> None:
        """Raises unless a program of this engine gives the reference trajectory's results."""
        with engine_errors(self.file.name):
            mismatch = reference.first_mismatch(program, self._steps, dict(fixed))
        if not mismatch:
            return
        found = f"{self.file.name} does not act as its source did on {self.engine.name} ({self.engine.device})"
        if self.engine.device != "cpu":
            raise DeviceError(f"{found}: {mismatch}. If it loads on 'cpu', this device computes an op differently.")
        raise InvalidModelError(
            f"{found}: {mismatch}. Export it again; if that does not help, "
            "the model uses an op that this engine computes differently."
        )

    def _prepare(self, fixed: Fixed, extras: tuple[str, ...]) -> Program:
        with engine_errors(self.file.name):
            program = self.engine.prepare(dict(fixed), [*self.manifest.outputs, *extras])
        self.prove(program, fixed)
        return program


def open_executor(
    file: PolicyFile, *, device: str, engine: str, threads: int, verify: bool, tf32: bool = False
) -> Executor:
    if device == "auto":
        from rlserve_runtime.gpu.discovery import worth_trying

        for gpu in worth_trying(file):
            with contextlib.suppress(DeviceError):
                return open_executor(file, device=gpu, engine=engine, threads=threads, verify=verify, tf32=tf32)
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
    executor = Executor(file, open_engine(file, device=device, engine=engine, threads=threads, tf32=tf32), verify)
    if verify or device != "cpu":  # Even with no steps to replay, this shows that the device takes every op.
        executor.replay()
    return executor


def open_native(file: PolicyFile, threads: int, verify: bool, *, only_if_faster: bool) -> Executor:
    """Raises UnsupportedError if onnxruntime should run the file instead, or else say what is wrong with it."""
    assert isinstance(file.content, bytes)
    try:
        from rlserve_runtime.native.engine import NativeEngine
    except ImportError as error:
        raise UnsupportedError("rlserve was installed without its C extension, which needs gcc or clang") from error
    try:
        with engine_errors(file.name):
            engine = NativeEngine(file.content, threads, file.manifest, only_if_faster=only_if_faster)
        executor = Executor(file, engine, verify)
        executor.replay()  # Even with no steps to replay, this shows that the whole graph can be lowered.
    except InvalidModelError as error:
        if isinstance(error.__cause__, UnsupportedError):
            raise error.__cause__ from None
        if only_if_faster:
            raise UnsupportedError("it fails its checks on the native engine") from error
        raise
    return executor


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
            from rlserve_runtime.engines.tensorflow import TensorFlowEngine

            return TensorFlowEngine(file.content, device, bool(tf32))
        if device != "cpu":
            from rlserve_runtime.gpu.discovery import open_device
            from rlserve_runtime.gpu.engine import GpuEngine

            return GpuEngine(file.name, file.content, file.manifest, open_device(device), bool(tf32))
        from rlserve_runtime.engines.onnxruntime import OnnxRuntimeEngine

        return OnnxRuntimeEngine(file.content, int(threads))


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


def _agreed_types(file: PolicyFile, engine: Engine) -> dict[str, TensorType]:
    """The manifest's tensors, once the graph is seen to declare the same."""
    manifest = file.manifest
    inputs, outputs = manifest.inputs, manifest.outputs
    pairs = [(name, inputs.get(name), engine.inputs.get(name)) for name in [*inputs, *engine.inputs]]
    pairs += [(name, kind, engine.outputs.get(name)) for name, kind in outputs.items()]
    for name, described, declared in pairs:
        if described != declared:
            raise _disagreement(file, name, described or "absent", declared or "absent")
    for name in manifest.extras:
        declared = engine.outputs.get(name)
        if name in outputs or not declared or min(declared.shape, default=1) < 1 or declared.dtype == "unsupported":
            raise _disagreement(file, name, "an extra of fixed shape", declared or "absent")
        limits.TENSOR.check(
            limits.size_of(declared.shape), f"{file.name}, in its extra {brief(name)},", InvalidModelError
        )
    return inputs | outputs | {name: engine.outputs[name] for name in manifest.extras}


def _reference_steps(file: PolicyFile, types: dict[str, TensorType]) -> list[reference.Step]:
    try:
        return reference.decode(file.manifest.reference, types)
    except SchemaError as error:
        raise InvalidModelError(f"{file.name} has a damaged reference trajectory: {error} Export it again.") from None


def _rehearse(file: PolicyFile, step: reference.Step) -> None:
    from rlserve_runtime.rehearsal import rehearse

    rehearse(onnx_proto.Model.FromString(file.content), {k: v[:1] for k, v in step.inputs.items()}, file.name)


def _check_versions(file: PolicyFile, engine: Engine, step: reference.Step) -> None:
    """The four version outputs must say what the manifest says."""
    described = version_values(file.manifest.trainer_version, file.manifest.model_format_version)
    declared = {name: np.zeros((), np.int32) for name in described}
    with engine_errors(file.name):
        reference.run_once(engine.prepare({}, list(described)), step.inputs, declared)
    for name, value in described.items():
        if int(declared[name]) != value:
            raise _disagreement(file, name, value, declared[name])


def _disagreement(file: PolicyFile, name: str, described: object, declared: object) -> InvalidModelError:
    return InvalidModelError(
        f"{file.name} disagrees with its manifest: {name!r} is {described} in the manifest, "
        f"but {declared} in the graph. Export it again."
    )


@contextlib.contextmanager
def engine_errors(name: str, advice: str = "Export it again.") -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # The engines' own errors share no base class but this one.
        raise InvalidModelError(f"{name} has a graph that cannot run: {error}. {advice}") from error
