"""A policy file on an engine: checks that they agree, and hands out programs that are proved to."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rlserve_runtime import reference
from rlserve_runtime.engines import Engine, Program
from rlserve_runtime.errors import DeviceError, Error, InputError, InvalidModelError
from rlserve_runtime.manifest import TensorType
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
            _check_versions(file, engine, self._steps[0])
        self._programs: dict[tuple[Fixed, tuple[str, ...]], Program] = {}

    def program(self, fixed: Fixed, extras: tuple[str, ...]) -> Program:
        """The graph, pruned for this kind of call. The first request for a kind takes milliseconds."""
        program = self._programs.get((fixed, extras))
        if program is None:
            program = self._programs[fixed, extras] = self._prove(fixed, extras)
        return program

    def replay(self) -> None:
        """Proves the whole graph, with every extra."""
        self._prove((), self.manifest.extras)

    def _prove(self, fixed: Fixed, extras: tuple[str, ...]) -> Program:
        with engine_errors(self.file.name):
            program = self.engine.prepare(dict(fixed), [*self.manifest.outputs, *extras])
            mismatch = reference.first_mismatch(program, self._steps, dict(fixed))
        if mismatch:
            raise InvalidModelError(
                f"{self.file.name} does not act as its source did on {self.engine.name} "
                f"({self.engine.device}): {mismatch}. Export it again; if that does not help, "
                "the model uses an op that this engine computes differently."
            )
        return program


def open_executor(file: PolicyFile, *, device: str, engine: str, threads: int, verify: bool) -> Executor:
    executor = Executor(file, open_engine(file, device=device, engine=engine, threads=threads), verify)
    if verify:
        executor.replay()
    return executor


def open_engine(file: PolicyFile, *, device: str = "cpu", engine: str = "auto", threads: int = 1) -> Engine:
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer) or not 1 <= threads <= 1024:
        raise InputError(f"threads is {brief(threads)}, but must be a whole number from 1 to 1024.")
    if device not in ("cpu", "auto"):
        raise DeviceError(f"Device {brief(device)} is not available: this release runs on 'cpu' only.")
    kind, fitting = ("a SavedModel", "tensorflow") if isinstance(file.content, Path) else ("ONNX", "onnxruntime")
    if engine not in ("auto", fitting):
        raise DeviceError(
            f"Engine {brief(engine)} cannot run {file.name}, which is {kind}. {suggest(engine, ['auto', fitting])}"
        )
    with engine_errors(file.name):
        if isinstance(file.content, Path):
            prepare_tensorflow("Loading a SavedModel", "tensorflow")
            from rlserve_runtime.engines.tensorflow import TensorFlowEngine

            return TensorFlowEngine(file.content)
        from rlserve_runtime.engines.onnxruntime import OnnxRuntimeEngine

        return OnnxRuntimeEngine(file.content, int(threads))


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
        if name in outputs or not declared or 0 in declared.shape or declared.dtype == "unsupported":
            raise _disagreement(file, name, "an extra of fixed shape", declared or "absent")
    return inputs | outputs | {name: engine.outputs[name] for name in manifest.extras}


def _reference_steps(file: PolicyFile, types: dict[str, TensorType]) -> list[reference.Step]:
    try:
        return reference.decode(file.manifest.reference, types)
    except SchemaError as error:
        raise InvalidModelError(f"{file.name} has a damaged reference trajectory: {error} Export it again.") from None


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
