"""The stepper of the fused engine. A step is at most one upload, one launch, one download and one wait."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from rlserve_runtime.compiler.targets.cuda import AGENT, DRAWN, KINDS, NUMBER
from rlserve_runtime.compiler.targets.cuda_tiles import wanted_rows
from rlserve_runtime.engines import Programs
from rlserve_runtime.engines.decision import Decision, DeferredDecision, Results
from rlserve_runtime.engines.failures import explain
from rlserve_runtime.engines.gpu.cuda import Resource
from rlserve_runtime.engines.gpu.cuda_arrays import DeviceArrays, layout_of_rows
from rlserve_runtime.engines.gpu.fused.kernel import AGENTS, NO_RESET, Kernel
from rlserve_runtime.engines.gpu.fused.kernels import Kernels
from rlserve_runtime.engines.gpu.fused.repeat import RepeatedStep
from rlserve_runtime.engines.gpu.fused.state_table import StateTable
from rlserve_runtime.engines.gpu.fused.transfers import Transfers
from rlserve_runtime.engines.gpu.stepper import RESET, GpuStepper
from rlserve_runtime.engines.inputs import Ids, checked_resets
from rlserve_runtime.engines.members import Members
from rlserve_runtime.engines.options import ResolvedOptions, Sampling, Specialization
from rlserve_runtime.format.manifest import TensorType
from rlserve_runtime.format.noise import AgentId, draw
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.dlpack import Borrowed, exchange_of

_FLAG = TensorType("bool", ())
_FLOAT = struct.Struct("<f")

_Ports = dict[str, tuple[int, int]]


class FusedStepper(GpuStepper):
    """The kernel reads a record for each acting agent: its noise key, its `t`, and where its state is.

    A subset's records are sent with its inputs. The records stay on the device while all agents step together,
    so with device arrays the host does no work per agent.
    """

    def __init__(self, kernels: Kernels, programs: Programs, options: ResolvedOptions, capacity: int | None) -> None:
        super().__init__(programs, options, capacity)
        self._kernels, self._cuda = kernels, kernels.cuda
        self._arrays = DeviceArrays(self._cuda, kernels.results, self._signature, self._unbatched)
        self._most_rows = wanted_rows(self._cuda.card, self.capacity)
        with self._cuda:
            self._table = StateTable(self._cuda, self._manifest.state, self.capacity)
        self._ports: _Ports = {**NO_RESET, "noise": (0, DRAWN), **self._table.ports}
        self._host_types = {name: programs.types[name] for name in (*self._actions, "log_prob", *options.extras)}
        # The host does not convert actions that stay on the device, so the kernel writes the environment's dtypes.
        self._device_types = self._host_types | {
            name: TensorType(a.dtype, a.shape) for name, a in self._actions.items()
        }
        self._records: Resource | None = None
        self._records_address = 0
        self._records_epoch: object = None  # The `Members.epoch` that `_records` is valid for, or None.
        self._repeated: RepeatedStep | None = None
        self._own_transfers: Transfers | None = None
        if self.capacity:  # Built now, so that the first decision is as quick as the rest.
            self._kernel(self._signature.usual(options))

    def act_one(self, obs: Any, mask: Any, sampling: Sampling, seed: int, id: AgentId, number: int, t: int) -> Decision:
        keys = draw(np.array([seed], np.uint64), np.array([number], np.uint64)).view(np.int64)
        members, row = Members(np.array([seed]), keys, np.array([t], np.int64)), np.zeros(1, np.intp)
        results = self._step(self._by_tensor(obs, mask, None), sampling, members, (id,), row, False, False)
        self._table.advance(row)
        return Decision(*results, self._signature.origin, seed, id, t)

    def act_many(
        self,
        obs: Any,
        mask: Any,
        sampling: Sampling,
        members: Members,
        ids: Ids,
        rows: Array | None,
        reset: Any,
        on_device: bool,
    ) -> Decision:
        given, results = self._by_tensor(obs, mask, reset), None
        is_usual = on_device and rows is None and sampling is self._options.sampling
        if is_usual and self._repeated and self._records_epoch is members.epoch:
            results = self._repeated.run(given, self._table.steps)
        results = results or self._step(given, sampling, members, ids, rows, on_device, is_usual)
        if rows is None:
            decision = DeferredDecision(results, self._signature.origin, ids, members.seeds, members.t, members.steps)
            self._table.advance_all(len(ids))
            members.steps, self._records_epoch = members.steps + 1, members.epoch
            return decision
        self._table.advance(rows)
        seeds, t = members.advance(rows)
        return Decision(*results, self._signature.origin, seeds, ids, t)

    def read_state(self, rows: Array | slice) -> list[Array]:
        with self._cuda:
            return self._changing().read(rows)

    def write_state(self, rows: Array | slice, values: Sequence[Array]) -> None:
        with self._cuda:
            self._changing().write(rows, values)

    def clear_state(self, rows: Array | slice) -> None:
        if self._manifest.state:
            self._changing().clear(rows)

    def holding(self, rows: Array, capacity: int) -> Self:
        result = self
        if capacity > self.capacity:
            result = type(self)(self._kernels, self._programs, self._options, capacity)
            with self._cuda:
                self._changing().copy_to(result._table)
        result._changing().keep(rows)
        return result

    def _changing(self) -> StateTable:
        """Returns the table, and marks the records on the device as stale. A step of all agents does not use it."""
        self._records_epoch = self._repeated = None
        return self._table

    def _kernel(self, fixed: Specialization) -> Kernel:
        return self._kernels.verified(self._programs, fixed, self._options.extras, self._most_rows)

    def _step(
        self,
        given: Mapping[str, Any],
        sampling: Sampling,
        members: Members,
        ids: Ids,
        rows: Array | None,
        on_device: bool,
        is_usual: bool,
    ) -> Results:
        """Runs one step. With `is_usual`, it also prepares the fast path for later steps of the same form."""
        cuda, kernel, count = self._cuda, self._kernel(self._specialization(given, sampling)), len(ids)
        ports = self._ports | _numbers(sampling)
        with cuda, self._kernels.transfers() as transfers:
            borrowed, stream = self._arrays.borrow(given, ids)
            ports |= _ports_of(borrowed)
            on_host = {name: value for name, value in given.items() if name not in borrowed}
            has_records = rows is None and self._records_epoch is members.epoch
            try:
                agents = self._records_address
                if on_host or not has_records or not sampling.keys() <= ports.keys():
                    agents = self._send(
                        transfers, ports, on_host, sampling, None if has_records else members, ids, rows, stream
                    )
                if on_device:
                    memory = self._arrays.results(self._device_types, count)
                    ports |= _ports_of(memory.buffers_in(block := memory.take()))
                else:
                    fetched = transfers.fetched.lay_out(layout_of_rows(self._host_types, count))
                    ports |= transfers.fetched.ports
                kernel.describe(transfers, ports, agents, count)
                kernel.queue(transfers, self._table.steps, stream)
                if not on_device:
                    transfers.fetched.queue_download(stream)
            finally:  # Queued work must finish before its arrays are freed.
                self._arrays.wait(stream)
            if transfers.flags.value:
                raise self._failure(kernel, {**given, **self._arrays.on_host(borrowed)}, sampling, members, ids, rows)
            if is_usual and not on_host:
                self._remember(kernel, given, ports, count)
            return self._arranged(memory.arrays_in(block)) if on_device else self._copied_out(fetched)

    def _remember(self, kernel: Kernel, given: Mapping[str, Any], ports: _Ports, count: int) -> None:
        exchanges = {exchange_of(value.__class__) for value in given.values()}
        if len(exchanges) == 1 and (exchange := exchanges.pop()) and count:
            self._own_transfers = self._own_transfers or Transfers(self._cuda)
            self._repeated = None  # Its `Call` is about to be overwritten.
            kernel.describe(self._own_transfers, ports, self._records_address, count)
            memory = self._arrays.results(self._device_types, count)
            self._repeated = RepeatedStep(
                self._cuda, kernel, self._own_transfers, exchange, given, memory, self._arranged
            )

    def _send(
        self,
        transfers: Transfers,
        ports: _Ports,
        given: Mapping[str, Any],
        sampling: Sampling,
        members: Members | None,
        ids: Ids,
        rows: Array | None,
        stream: int,
    ) -> int:
        """Checks and uploads the host arrays, and the records of `members` if given. Returns the records' address."""
        count, types = len(ids), self._programs.types
        names = [*given, *(name for name in sampling if name not in ports)]
        layout = layout_of_rows({name: _FLAG if name == RESET else types[name] for name in names}, count)
        staged = transfers.sent.lay_out({**layout, AGENTS: ((count if members else 0, AGENT.itemsize), "uint8")})
        ports |= transfers.sent.ports
        for name in layout:
            if name in sampling:
                staged[name][...] = sampling[name]
            elif name == RESET:
                staged[name][...] = False
                staged[name][checked_resets(given[name], ids)] = True
            else:
                self._signature.write(name, given[name], staged[name][0, ...] if self._unbatched else staged[name], ids)
        if members:
            records, acting = staged[AGENTS].view(AGENT)[:, 0], slice(count) if rows is None else rows
            records["key"], records["t"] = members.keys[acting], members.next_t(acting)
            self._changing().describe(records, acting)
        transfers.sent.queue_upload(stream)
        if rows is not None:
            return ports[AGENTS][0]
        if members and count:
            self._records = self._records or self._cuda.allocate(self.capacity * AGENT.itemsize)
            self._records_address = self._records.address
            self._cuda.queue_copy(self._records_address, ports[AGENTS][0], count * AGENT.itemsize, stream)
        return self._records_address

    def _failure(
        self,
        kernel: Kernel,
        given: Mapping[str, Any],
        sampling: Sampling,
        members: Members,
        ids: Ids,
        rows: Array | None,
    ) -> Exception:
        (arrays, resets), acting = self._checked(given, ids), slice(len(ids)) if rows is None else rows
        states, keys, t = self.read_state(acting), members.keys[acting], members.next_t(acting)
        return explain(self._programs, kernel, {**arrays, **sampling}, states, resets, keys, t, ids)


def _ports_of(arrays: Mapping[str, Borrowed]) -> _Ports:
    return {name: (array.address, KINDS[array.dtype]) for name, array in arrays.items()}


def _numbers(sampling: Sampling) -> _Ports:
    """Returns ports for the sampling settings that are the same for every row."""
    return {
        name: (int.from_bytes(_FLOAT.pack(x), "little"), NUMBER) for name, x in sampling.items() if type(x) is float
    }
