"""A variant of a policy, loaded on a CUDA device."""

import struct
from collections.abc import Callable, Mapping

import numpy as np

from rlserve_runtime.compiler.ops import BAD_INDEX
from rlserve_runtime.compiler.targets.cuda import ABSENT, AGENT, KINDS, CudaSource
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

NO_RESET = {RESET: (0, ABSENT)}

_MOST_WORKSPACE_BYTES = 2**28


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
        self._pack = struct.Struct(f"{6 + 2 * len(self._ports) + len(self._weights)}Q").pack_into

    def queue(self, transfers: Transfers, ports: Ports, agents: int, steps: int, rows: int, stream: int) -> None:
        """Queues a step. The arguments are those of `Call`, in kernels/tile.cuh."""
        tile, call = self._tile, transfers.parameter
        words = [agents, steps, 0, rows, transfers.flags_address, 0]
        for name in self._ports:
            words += ports[name]
        self._pack(call, 0, *words, *self._addresses)
        transfers.flags.value = 0
        tiles = at_once = -(-rows // tile.rows)
        if tile.is_split and tiles:
            at_once = min(tiles, max(1, _MOST_WORKSPACE_BYTES // tile.slot_bytes))
            call[5] = transfers.workspace(at_once * tile.slot_bytes)
        for first in range(0, tiles, at_once or 1):
            call[2] = first * tile.rows
            for function, blocks in self._launches:
                self._cuda.launch(
                    function, min(at_once, tiles - first), blocks, self._shared_bytes, stream, transfers.parameters
                )

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        return lambda: self._run(arrays)

    def _run(self, arrays: Mapping[str, Array]) -> None:
        """Each row is an agent of its own, with its state in the first of its two places."""
        cuda, rows = self._cuda, len(arrays[self.outputs[0]])
        states = {name: STATE + name.removeprefix(NEXT_STATE) for name in self.outputs if name.startswith(NEXT_STATE)}
        sent = {name: arrays[name] for name in self.inputs}
        for name in {*states.values(), *(name for name in self.inputs if name.startswith(STATE))}:
            sent[name] = arrays[name].repeat(2, axis=0)
        agents = np.zeros(rows, AGENT)
        agents["place"] = 2 * np.arange(rows)
        results = {name: arrays[name] for name in self.outputs if name not in states}
        with cuda:
            transfers = Transfers(cuda, [])
            staged = transfers.sent.lay_out({name: (x.shape, x.dtype) for name, x in {**sent, "": agents}.items()})
            for name, values in {**sent, "": agents}.items():
                staged[name][...] = values
            fetched = transfers.fetched.lay_out({name: (x.shape, x.dtype) for name, x in results.items()})
            addresses = transfers.sent.addresses | transfers.fetched.addresses
            ports = {name: (addresses[name], KINDS[x.dtype.name]) for name, x in (sent | results).items()}
            ports |= {name: ports[state] for name, state in states.items()}
            try:
                transfers.sent.queue_upload(cuda.stream)
                self.queue(transfers, ports | NO_RESET, addresses[""], 0, rows, cuda.stream)
                transfers.sent.queue_download(cuda.stream)
                transfers.fetched.queue_download(cuda.stream)
            finally:
                cuda.wait(cuda.stream)
        if transfers.flags.value & BAD_INDEX:
            raise IndexError("the indices of a Gather are out of bounds")
        for name in self.outputs:
            arrays[name][...] = staged[states[name]][1::2] if name in states else fetched[name]
