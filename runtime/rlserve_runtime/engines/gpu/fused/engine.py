"""Runs an ONNX policy on a CUDA device, with one kernel launch per step."""

from collections.abc import Callable, Mapping, Sequence

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.graph import Graph
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.cuda_tiles import wanted_rows
from rlserve_runtime.engines import Program, Programs, Stepper
from rlserve_runtime.engines.gpu.cuda import Cuda
from rlserve_runtime.engines.gpu.fused.kernels import Kernels
from rlserve_runtime.engines.gpu.fused.stepper import FusedStepper
from rlserve_runtime.engines.options import ResolvedOptions
from rlserve_runtime.support.arrays import Array


class FusedEngine:
    """`prepare` raises UnsupportedError for a graph that the compiler does not support."""

    name = "fused"

    def __init__(self, compiler: Compiler, cuda: Cuda) -> None:
        self._compiler, self._kernels, self.device = compiler, Kernels(compiler, cuda), cuda.name
        self.inputs, self.outputs = compiler.inputs, compiler.outputs

    def prepare(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> Program:
        if self.outputs.keys().isdisjoint(outputs):
            return _Constants(self._compiler.graph(fixed, outputs))
        return self._kernels.build(fixed, outputs, wanted_rows(self._kernels.cuda.card, 1))

    def stepper(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> Stepper:
        return FusedStepper(self._kernels, programs, options, capacity)


class _Constants(Program):
    """The version numbers, which have no batch axis and need no kernel."""

    def __init__(self, graph: Graph) -> None:
        self._tensors = {node.port.name: node.inputs[0] for node in graph.nodes if node.op == "output" and node.port}
        if any(x.node.op != "constant" for x in self._tensors.values()):
            raise UnsupportedError("its version numbers are not constants")
        self.inputs, self.outputs = [], list(self._tensors)

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        def run() -> None:
            for name, x in self._tensors.items():
                arrays[name][...] = x.values()

        return run
