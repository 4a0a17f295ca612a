"""The kernels of one policy on one CUDA device, and what they share."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.cuda import render
from rlserve_runtime.engines import Programs
from rlserve_runtime.engines.gpu.cuda import Cuda, Resource
from rlserve_runtime.engines.gpu.cuda_arrays import ResultPool
from rlserve_runtime.engines.gpu.fused.kernel import Kernel
from rlserve_runtime.engines.gpu.fused.transfers import Transfers
from rlserve_runtime.engines.options import Specialization
from rlserve_runtime.engines.shared_weights import SharedWeights
from rlserve_runtime.errors import DeviceError
from rlserve_runtime.support.arrays import Array


class Kernels:
    """Safe to share between threads."""

    def __init__(self, compiler: Compiler, cuda: Cuda) -> None:
        self._compiler, self.cuda, self._weights = compiler, cuda, SharedWeights(functools.partial(_uploaded, cuda))
        self._verified: dict[tuple[Specialization, tuple[str, ...], int], Kernel] = {}
        self.results = ResultPool(cuda)
        self._idle: list[Transfers] = []

    @contextlib.contextmanager
    def transfers(self) -> Iterator[Transfers]:
        """Lends a `Transfers` for one step, and keeps it afterwards for reuse."""
        try:
            transfers = self._idle.pop()
        except IndexError:
            transfers = Transfers(self.cuda)
        yield transfers
        self._idle.append(transfers)

    def build(self, fixed: Mapping[str, float], outputs: Sequence[str], most_rows: int) -> Kernel:
        return Kernel(self.cuda, render(self._compiler.graph(fixed, outputs), self.cuda.card, most_rows), self._weights)

    def verified(self, programs: Programs, fixed: Specialization, extras: tuple[str, ...], most_rows: int) -> Kernel:
        """Returns a verified kernel. Each tile size is a separate kernel, so each replays the reference trajectory."""
        kernel = self._verified.get(key := (fixed, extras, most_rows))
        if kernel is None:
            try:
                kernel = self.build(dict(fixed), [*programs.manifest.outputs, *extras], most_rows)
            except UnsupportedError as reason:
                raise DeviceError(
                    f"Engine 'fused' cannot run this kind of call: {reason}. Use engine 'onnxruntime'."
                ) from None
            programs.verify(kernel, fixed)
            self._verified[key] = kernel
        return kernel


def _uploaded(cuda: Cuda, values: Array) -> Resource:
    memory = cuda.allocate(values.nbytes)
    cuda.upload(memory.address, values)
    return memory
