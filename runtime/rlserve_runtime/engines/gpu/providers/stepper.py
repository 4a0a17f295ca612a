"""The stepper of onnxruntime's GPU providers. The host makes the noise."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import numpy as np

from rlserve_runtime.engines import Programs
from rlserve_runtime.engines.decision import Decision, Results
from rlserve_runtime.engines.gpu.providers.device import using
from rlserve_runtime.engines.gpu.providers.io_graph import CallVariant
from rlserve_runtime.engines.gpu.providers.program import OnDevice, ProviderProgram, Session
from rlserve_runtime.engines.gpu.providers.sessions import mover_of
from rlserve_runtime.engines.gpu.providers.state_table import StateTable
from rlserve_runtime.engines.gpu.stepper import GpuStepper
from rlserve_runtime.engines.host.noise_blocks import NoiseBlocks
from rlserve_runtime.engines.inputs import Ids
from rlserve_runtime.engines.members import Members
from rlserve_runtime.engines.options import ResolvedOptions, Sampling, Specialization
from rlserve_runtime.errors import DeviceError
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.support.arrays import Array

Variants = dict[tuple[Specialization, tuple[str, ...], CallVariant], Session]
"""The verified sessions that one policy's steppers share."""


class ProviderStepper(GpuStepper):
    def __init__(
        self, policy: OnDevice, variants: Variants, programs: Programs, options: ResolvedOptions, capacity: int | None
    ) -> None:
        super().__init__(programs, options, capacity)
        self._policy, self._variants, self._blocks = policy, variants, NoiseBlocks(self._manifest.noise)
        self._arrays = policy.device.device_arrays(self._signature, self._unbatched)
        with self._using():
            self._table = StateTable(policy.device, self._manifest, self.capacity)
        self._session(self._signature.usual(options), CallVariant())  # Fail now, not in the first step.

    def act_one(self, obs: Any, mask: Any, sampling: Sampling, seed: int, id: AgentId, number: int, t: int) -> Decision:
        step = self._blocks.for_agent(seed, number, t)
        results = self._step(obs, mask, None, sampling, self._blocks.block[step], (id,), np.arange(1), False)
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
        step, acting = self._blocks.for_members(members, rows), np.arange(len(ids)) if rows is None else rows
        results = self._step(obs, mask, reset, sampling, self._blocks.block[step], ids, acting, on_device)
        seeds, t = members.advance(rows)
        return Decision(*results, self._signature.origin, seeds, ids, t)

    def read_state(self, rows: Array | slice) -> list[Array]:
        with self._using():
            return self._table.read(rows)

    def write_state(self, rows: Array | slice, values: Sequence[Array]) -> None:
        with self._using():
            self._table.write(rows, values)

    def clear_state(self, rows: Array | slice) -> None:
        self._table.fresh[rows] = True

    def holding(self, rows: Array, capacity: int) -> Self:
        result = self
        if capacity > self.capacity:
            result = type(self)(self._policy, self._variants, self._programs, self._options, capacity)
        with self._using():
            result._table.take_rows(self._table, rows, mover_of(self._policy.device))
        return result

    def _using(self) -> AbstractContextManager[None]:
        return using(self._policy.device, self._policy.name)

    def _session(self, fixed: Specialization, call: CallVariant) -> Session:
        key = (fixed, self._options.extras, call)
        if key not in self._variants:
            program = ProviderProgram(self._policy, dict(fixed), [*self._manifest.outputs, *self._options.extras], call)
            self._programs.verify(program, fixed)
            self._variants[key] = program.session
        return self._variants[key]

    def _step(
        self, obs: Any, mask: Any, reset: Any, sampling: Sampling, noise: Array, ids: Ids, rows: Array, on_device: bool
    ) -> Results:
        arrays, count = self._arrays, len(ids)
        if on_device and not arrays:
            raise DeviceError("WebGPU's buffers cannot be shared with other libraries. Leave on_device out.")
        given = self._by_tensor(obs, mask, reset)
        with self._using():
            borrowed, stream = arrays.borrow(given, ids, own_stream=True) if arrays else ({}, 0)
        host, resets = self._checked({name: value for name, value in given.items() if name not in borrowed}, ids)
        host |= {"noise": noise, **{name: np.full(count, value, np.float32) for name, value in sampling.items()}}
        fresh = self._table.fresh[rows]
        if resets is not None:
            fresh[resets] = True
        call = CallVariant(tuple((name, x.dtype) for name, x in borrowed.items()), on_device)
        session = self._session(self._specialization(given, sampling), call)

        with self._using():
            memory = arrays.results(session.results, count) if arrays and on_device else None
            kept = memory.buffers_in(block := memory.take()) if memory else {}
            if count:
                buffers = {
                    name: replace(x, shape=(1, *x.shape)) if self._unbatched else x for name, x in borrowed.items()
                }
                results = session.run(self._table, rows, fresh, host, buffers | kept)
            else:
                results = {name: np.empty((0, *kind.shape), kind.dtype) for name, kind in session.results.items()}
            if memory:
                memory.wait(stream)
        bad = np.zeros(count, np.bool_)
        for values in results.values():
            bad |= ~np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        if bad.any():
            seen = self._checked({**given, **(arrays.on_host(borrowed) if arrays else {})}, ids)[0]
            started = self.read_state(rows)
            for state in started:
                state[fresh] = 0
            raise self._signature.non_finite(bad, seen, started, ids)
        if count:
            self._table.advance(rows)
        return self._arranged(memory.arrays_in(block)) if memory else self._copied_out(results)
