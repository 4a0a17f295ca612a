"""Runs an ONNX policy as a plan in the C extension."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler import builder as v
from rlserve_runtime.compiler.from_onnx.walk import evaluate
from rlserve_runtime.compiler.passes import checks
from rlserve_runtime.compiler.targets.bytecode import Plan
from rlserve_runtime.engines import Programs, Stepper
from rlserve_runtime.engines.native import _core
from rlserve_runtime.engines.native.program import NativeProgram
from rlserve_runtime.engines.native.stepper import NativeStepper
from rlserve_runtime.engines.options import ResolvedOptions
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.format.manifest import NEXT_STATE, Manifest, TensorType
from rlserve_runtime.format.shortcuts import prune


class NativeEngine:
    """`prepare` raises UnsupportedError for a graph that it cannot lower or, with `only_if_faster`, should not.

    With a manifest, a program for `log_prob` also checks its inputs and results, and can serve a whole `act`.
    """

    name = "native"
    device = "cpu"

    def __init__(
        self,
        data: bytes,
        threads: int,
        manifest: Manifest | None = None,
        instruction_set: str = "",
        *,
        only_if_faster: bool = False,
    ) -> None:
        self._data, self._threads, self._manifest = data, threads, manifest
        self._only_if_faster = only_if_faster
        self.instruction_set = instruction_set or _core.instruction_sets()[0]
        graph = onnx_proto.Model.FromString(data).graph
        self.inputs: Mapping[str, TensorType] = onnx_proto.batched_types(graph.input)
        self.outputs: Mapping[str, TensorType] = onnx_proto.batched_types(graph.output)

    def prepare(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> NativeProgram:
        plan = self.lower(fixed, outputs)
        with _as_unsupported():
            return NativeProgram(plan, _core.Runner(plan.encode(), self.instruction_set, self._threads), self.outputs)

    def stepper(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> Stepper:
        return NativeStepper(programs, options, capacity)

    def lower(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> Plan:
        plan, model = Plan(self._only_if_faster), prune(self._data, fixed, outputs)
        with _as_unsupported():
            inputs = {name: self._input(plan, name, fixed.get(name)) for name in self.inputs}
            results = evaluate(model, inputs)
            for name in sorted(outputs, key=lambda name: name.startswith(NEXT_STATE)):
                self._output(plan, name, results[name])
            if self._manifest and "log_prob" in outputs:
                checks.add_guards(plan, self._manifest, inputs, results)
            plan.finish()
        return plan

    def _input(self, plan: Plan, name: str, fixed: float | None) -> v.Value:
        kind = self.inputs[name]
        shape = v.affordable((1, *kind.shape))
        if fixed is not None:
            return np.full(shape, fixed, kind.dtype)
        limits = {"float32": v.UNBOUNDED, "uint8": (0, 255)}.get(kind.dtype)
        if kind.dtype == "int32" and self._manifest:
            limits = checks.integer_limits(self._manifest).get(name)
        if limits is None or (kind.dtype == "int32" and max(map(abs, limits)) >= v.EXACT):
            raise UnsupportedError(f"its input {name} has values that float32 cannot hold")
        return v.Varying(plan, v.cells_from(plan.load(name, math.prod(shape)), shape), np.dtype(kind.dtype), limits)

    def _output(self, plan: Plan, name: str, value: v.Value) -> None:
        kind = self.outputs.get(name)
        if kind and (value.dtype.name, value.shape) != (kind.dtype, (1, *kind.shape)):
            raise UnsupportedError(f"its output {name} is not {kind}, as it declares")
        plan.store(name, v.cells_of(plan, value))


@contextlib.contextmanager
def _as_unsupported() -> Iterator[None]:
    """A graph that breaks ONNX's rules fails somewhere in numpy. onnxruntime can say what is wrong with it."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise UnsupportedError(f"it could not be lowered ({type(error).__name__}: {error})") from error
