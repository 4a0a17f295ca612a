"""Runs an ONNX policy as bytecode in the C extension."""

from collections.abc import Mapping, Sequence

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.bytecode import OPCODES, Plan
from rlserve_runtime.engines import Programs, Stepper
from rlserve_runtime.engines.native import _core
from rlserve_runtime.engines.native.program import NativeProgram
from rlserve_runtime.engines.native.stepper import NativeStepper
from rlserve_runtime.engines.options import ResolvedOptions
from rlserve_runtime.engines.shared_weights import SharedWeights
from rlserve_runtime.support.arrays import Array

_CACHE_LINE = 64

if _core.OPS.split() != list(OPCODES):  # One op would then be computed as another.
    raise RuntimeError("The C extension's ops differ from the compiler's. Order plan.h as ops.py, and install again.")


class NativeEngine:
    """`prepare` raises UnsupportedError for a graph that the compiler does not support."""

    name = "native"
    device = "cpu"

    def __init__(self, compiler: Compiler, threads: int = 1, instruction_set: str = "") -> None:
        self._compiler, self._threads, self._weights = compiler, threads, SharedWeights(_aligned)
        self.inputs, self.outputs = compiler.inputs, compiler.outputs
        self.instruction_set = instruction_set or _core.instruction_sets()[0]

    def prepare(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> NativeProgram:
        return self.program(Plan(self._compiler.graph(fixed, outputs)))

    def program(self, plan: Plan) -> NativeProgram:
        constants = tuple(map(self._weights.get, plan.constants))
        try:
            runner = _core.Runner(plan.encode(), constants, self.instruction_set, self._threads)
        except ValueError as error:
            raise UnsupportedError(str(error)) from error
        return NativeProgram(runner, plan.inputs, plan.outputs)

    def stepper(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> Stepper:
        return NativeStepper(programs, options, capacity)


def _aligned(values: Array) -> Array:
    room = np.empty(len(values) + _CACHE_LINE // 4, np.float32)
    aligned = room[-room.ctypes.data % _CACHE_LINE // 4 :][: len(values)]
    aligned[...] = values
    return aligned
