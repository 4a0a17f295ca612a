"""A variant of a policy, loaded on a CUDA device."""

import struct
from collections.abc import Callable, Mapping

import numpy as np

from rlserve_runtime.compiler.ops import Flag
from rlserve_runtime.compiler.targets.cuda import ABSENT, AGENT, CudaSource
from rlserve_runtime.engines import Program
from rlserve_runtime.engines.gpu.cuda import Cuda, Resource
from rlserve_runtime.engines.gpu.fused import nvrtc
from rlserve_runtime.engines.gpu.fused.transfers import Transfers
from rlserve_runtime.engines.gpu.stepper import RESET
from rlserve_runtime.engines.shared_weights import SharedWeights
from rlserve_runtime.format.manifest import NEXT_STATE, STATE
from rlserve_runtime.support.arrays import Array

Ports = Mapping[str, tuple[int, int]]
"""The `data` and `kind` of each of a kernel's ports and of `RESET`, by name."""

AGENTS = ""
"""The key of the `AGENT` records among the arrays that are uploaded."""

NO_RESET = {RESET: (0, ABSENT)}

_MOST_WORKSPACE_BYTES = 2**28
_STEPS, _FIRST_ROW, _ROWS, _WORKSPACE, _PORTS = 1, 2, 3, 5, 6  # Indices of 64-bit words in a `Call`.


class Kernel(Program):
    """Safe to share between threads."""

    def __init__(self, cuda: Cuda, source: CudaSource, weights: SharedWeights[Resource]) -> None:
        self._cuda, self._tile, self._shared_bytes = cuda, source.tile, source.tile.shared_bytes
        self.inputs, self.outputs = [port.name for port in source.inputs], [port.name for port in source.outputs]
        self._ports = [RESET, *self.inputs, *self.outputs]
        cubin, (names, blocks) = nvrtc.cached_cubin(source.text, cuda.card.arch), zip(*source.launches, strict=True)
        with cuda:
            self._module, functions = cuda.load(cubin, names, self._shared_bytes)
            self._weights = [weights.get(each) for each in source.weights]
        self._launches = list(zip(functions, blocks, strict=True))
        self._addresses = [each.address for each in self._weights]
        self._pack = struct.Struct(f"{_PORTS + 2 * len(self._ports) + len(self._weights)}Q").pack_into

    def word_of(self, name: str) -> int | None:
        """Returns the index of a port's address in `Call`, or None if the kernel has no such port."""
        return _PORTS + 2 * self._ports.index(name) if name in self._ports else None

    def describe(self, transfers: Transfers, ports: Ports, agents: int, rows: int) -> None:
        """Writes the `Call` of kernels/tile.cuh."""
        words = [agents, 0, 0, rows, transfers.flags_address, 0]
        for name in self._ports:
            words += ports[name]
        self._pack(transfers.call, 0, *words, *self._addresses)

    def queue(self, transfers: Transfers, steps: int, stream: int) -> None:
        """Queues the step that `describe` wrote."""
        tile, call, launch = self._tile, transfers.call, self._cuda.launch
        call[_STEPS], transfers.flags.value, tiles = steps, 0, -(-call[_ROWS] // tile.rows)
        if not tiles:
            return
        if not tile.is_split:
            launch(self._launches[0][0], tiles, 1, self._shared_bytes, stream, transfers.parameters)
            return
        at_once = min(tiles, max(1, _MOST_WORKSPACE_BYTES // tile.slot_bytes))
        call[_WORKSPACE] = transfers.workspace(at_once * tile.slot_bytes)
        for first in range(0, tiles, at_once):
            call[_FIRST_ROW] = first * tile.rows
            for function, blocks in self._launches:
                launch(function, min(at_once, tiles - first), blocks, self._shared_bytes, stream, transfers.parameters)

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        return lambda: self._run(arrays)

    def _run(self, arrays: Mapping[str, Array]) -> None:
        """Runs one step on host arrays. Each row is a separate agent, with its state in the first of its two places."""
        cuda, rows = self._cuda, len(arrays[self.outputs[0]])
        states = {name: STATE + name.removeprefix(NEXT_STATE) for name in self.outputs if name.startswith(NEXT_STATE)}
        sent = {name: arrays[name] for name in self.inputs}
        for name in {*states.values(), *(name for name in self.inputs if name.startswith(STATE))}:
            sent[name] = arrays[name].repeat(2, axis=0)
        agents = np.zeros(rows, AGENT)
        agents["place"], sent[AGENTS] = 2 * np.arange(rows), agents.view(np.uint8)
        results = {name: arrays[name] for name in self.outputs if name not in states}
        with cuda:
            transfers = Transfers(cuda)
            staged = transfers.sent.lay_out({name: (x.shape, x.dtype.name) for name, x in sent.items()})
            for name, values in sent.items():
                staged[name][...] = values
            fetched = transfers.fetched.lay_out({name: (x.shape, x.dtype.name) for name, x in results.items()})
            ports = transfers.sent.ports | transfers.fetched.ports | NO_RESET
            self.describe(
                transfers, ports | {name: ports[state] for name, state in states.items()}, ports[AGENTS][0], rows
            )
            try:
                transfers.sent.queue_upload(cuda.stream)
                self.queue(transfers, 0, cuda.stream)
                transfers.sent.queue_download(cuda.stream)
                transfers.fetched.queue_download(cuda.stream)
            finally:
                cuda.wait(cuda.stream)
        if transfers.flags.value & Flag.BAD_INDEX:
            raise IndexError("the indices of a Gather are out of bounds")
        for name in self.outputs:
            arrays[name][...] = staged[states[name]][1::2] if name in states else fetched[name]
