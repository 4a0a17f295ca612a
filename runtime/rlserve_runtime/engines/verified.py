"""Checks that a policy file and its engine agree, and provides programs that match the reference trajectory."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlserve_runtime.engines import Engine, Program, Stepper
from rlserve_runtime.engines.options import ResolvedOptions, Specialization
from rlserve_runtime.engines.signature import Signature
from rlserve_runtime.errors import DeviceError, Error, InvalidModelError
from rlserve_runtime.format import onnx_proto, reference
from rlserve_runtime.format.manifest import TensorType
from rlserve_runtime.format.policy_file import PolicyFile
from rlserve_runtime.format.versions import version_values
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief
from rlserve_runtime.support.schema import SchemaError


class VerifiedPolicy:
    """Safe to share between threads.

    Attributes:
        types: Every batched input and output that the manifest describes, extras included.
        weights: How the engine stores the weights. Any but float32 change the results.
    """

    def __init__(self, file: PolicyFile, engine: Engine, verify: bool, weights: str = "float32") -> None:
        """With `verify`, every program replays the reference trajectory before it is handed out."""
        self.file, self.manifest, self.engine, self.weights = file, file.manifest, engine, weights
        self.signature = Signature(self.manifest)
        self.types = _agreed_types(file, engine)
        self._steps = _reference_steps(file, self.types) if verify else []
        if verify:
            if engine.name == "onnxruntime":  # The compiler has tighter limits of its own.
                _dry_run(file, self._steps[-1])
            _check_versions(file, engine, self._steps[0])
        self._programs: dict[tuple[Specialization, tuple[str, ...]], Program] = {}

    def program(self, fixed: Specialization, extras: tuple[str, ...]) -> Program:
        """Returns the graph pruned for this kind of call. The first request for a kind takes milliseconds."""
        program = self._programs.get((fixed, extras))
        if program is None:
            program = self._programs[fixed, extras] = self._prepare(fixed, extras)
        return program

    def stepper(self, options: ResolvedOptions, capacity: int | None) -> Stepper:
        return self.engine.stepper(self, options, capacity)

    def replay(self) -> None:
        """Replays the reference trajectory on the full graph, with every extra."""
        self._prepare((), self.manifest.extras)

    def verify(self, program: Program, fixed: Specialization) -> None:
        """Raises unless a program of this engine gives the reference trajectory's results."""
        with engine_errors(self.file.name):
            mismatch = first_mismatch(program, self._steps, dict(fixed))
        if not mismatch:
            return
        found = f"{self.file.name} does not act as its source did on {self.engine.name} ({self.engine.device})"
        if self.engine.device != "cpu":
            raise DeviceError(f"{found}: {mismatch}. If it loads on 'cpu', this device computes an op differently.")
        raise InvalidModelError(
            f"{found}: {mismatch}. Export it again; if that does not help, "
            "the model uses an op that this engine computes differently."
        )

    def _prepare(self, fixed: Specialization, extras: tuple[str, ...]) -> Program:
        with engine_errors(self.file.name):
            program = self.engine.prepare(dict(fixed), [*self.manifest.outputs, *extras])
        self.verify(program, fixed)
        return program


def _agreed_types(file: PolicyFile, engine: Engine) -> dict[str, TensorType]:
    """Returns the manifest's tensor types, after checking that the graph declares the same ones."""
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


def _reference_steps(file: PolicyFile, types: dict[str, TensorType]) -> list[reference.ReferenceStep]:
    try:
        return reference.decode(file.manifest.reference, types)
    except SchemaError as error:
        raise InvalidModelError(f"{file.name} has a damaged reference trajectory: {error} Export it again.") from None


def _dry_run(file: PolicyFile, step: reference.ReferenceStep) -> None:
    from rlserve_runtime.engines.onnxruntime.dry_run import dry_run

    dry_run(onnx_proto.Model.FromString(file.content), {k: v[:1] for k, v in step.inputs.items()}, file.name)


def _check_versions(file: PolicyFile, engine: Engine, step: reference.ReferenceStep) -> None:
    """Raises unless the four version outputs match the manifest."""
    described = version_values(file.manifest.trainer_version, file.manifest.model_format_version)
    declared = {name: np.zeros((), np.int32) for name in described}
    with engine_errors(file.name):
        run_once(engine.prepare({}, list(described)), step.inputs, declared)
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


def run_once(program: Program, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
    """Fills `outputs` through the same bound path that acting uses."""
    noise = program.noise_inputs(inputs["noise"]) if "noise" in inputs else {}
    program.bind(inputs | noise | outputs)()


def first_mismatch(
    program: Program, steps: Sequence[reference.ReferenceStep], fixed: Mapping[str, float]
) -> str | None:
    """Replays the steps whose inputs agree with `fixed`, and describes the first output that differs."""
    for number, step in enumerate(steps):
        if not step.has(fixed):
            continue
        actual = {name: np.zeros_like(step.outputs[name].value) for name in program.outputs}
        run_once(program, step.inputs, actual)
        for name, value in actual.items():
            expected = step.outputs[name]
            with np.errstate(invalid="ignore"):
                gap = np.abs(value.astype(np.float64) - expected.value)
            if not np.all(gap <= expected.atol + expected.rtol * np.abs(expected.value)):
                return (
                    f"at step {number}, output {name} is off by {np.max(gap):.3g} "
                    f"(the tolerance is {expected.atol:.3g})"
                )
    return None
