"""The stepper whose state stays on a GPU."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from rlserve_runtime.engines import Programs, Stepper, inputs
from rlserve_runtime.engines.decision import Decision, Results, action_reader
from rlserve_runtime.engines.gpu.providers import device_arrays
from rlserve_runtime.engines.gpu.providers.bound_graph import Graph, Lane, batch_size, bucket
from rlserve_runtime.engines.gpu.providers.cuda import Cuda
from rlserve_runtime.engines.gpu.providers.device_lock import in_turn
from rlserve_runtime.engines.gpu.providers.io_graph import EXACT, RESET, Route
from rlserve_runtime.engines.gpu.providers.sessions import device_errors
from rlserve_runtime.engines.host.noise_blocks import NoiseBlocks
from rlserve_runtime.engines.inputs import Ids
from rlserve_runtime.engines.members import Members
from rlserve_runtime.engines.options import Knobs, ResolvedOptions, Specialization
from rlserve_runtime.errors import DeviceError, InputError
from rlserve_runtime.format.manifest import ACTION, MASK, OBSERVATION
from rlserve_runtime.format.nesting import pack, unpack
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.dlpack import Borrowed

T = TypeVar("T")


class GpuStepper(Stepper):
    """A `Stepper`. Checks and host copies happen on the caller's thread, and only the device's work in turn."""

    def __init__(self, engine: Any, verified: Programs, options: ResolvedOptions, capacity: int | None) -> None:
        if capacity and capacity > EXACT:
            raise InputError(f"A group on a GPU holds at most {EXACT:,} agents. Split it.")
        self._verified, self._options, self._manifest = verified, options, verified.manifest
        self._engine, self._blocks = engine, NoiseBlocks(verified.manifest.noise)
        self._cuda = engine.gpu if isinstance(engine.gpu, Cuda) else None
        self._unbatched, self.capacity = capacity is None, bucket(capacity or 1)
        self._table = self._on_device(lambda: engine.take_table(self.capacity))
        weakref.finalize(self, engine.give_back, self._table)
        self._observations = {OBSERVATION + entry.tensor: entry for entry in self._manifest.observations}
        self._discrete = {MASK + action.tensor: action for action in self._manifest.discrete_actions}
        verified.program(verified.signature.usual(options), options.extras)  # A refusal comes now, not in a step.

    def act_one(self, obs: Any, mask: Any, knobs: Knobs, seed: int, id: AgentId, number: int, t: int) -> Decision:
        index = self._blocks.for_agent(seed, number, t)
        return Decision(*self._step(obs, mask, knobs, (id,), index, None, None, False), self._manifest.id, seed, id, t)

    def act_many(
        self,
        obs: Any,
        mask: Any,
        knobs: Knobs,
        members: Members,
        ids: Ids,
        rows: Array | None,
        reset: Any,
        on_device: bool,
    ) -> Decision:
        results = self._step(obs, mask, knobs, ids, self._blocks.for_members(members, rows), rows, reset, on_device)
        seeds, t = members.advance(rows)
        return Decision(*results, self._manifest.id, seeds, ids, t)

    def _step(
        self, obs: Any, mask: Any, knobs: Knobs, ids: Ids, step: int, rows: Array | None, reset: Any, on_device: bool
    ) -> Results:
        if on_device and not self._cuda:
            raise DeviceError("WebGPU's buffers cannot be shared with other libraries. Leave on_device out.")
        count, given = len(ids), self._by_tensor(obs, mask, reset)
        size = batch_size(count, self.capacity)
        # Without state, rows are all alike. With it, a run of the whole table needs no gathering.
        subset = bool(self._table.sides) and (rows is not None or size < self.capacity)
        acting = rows if subset and rows is not None else slice(count)
        borrowed = device_arrays.borrow(self._cuda, self._manifest, given, self._unbatched, ids) if self._cuda else {}
        fixed = self._verified.signature.specialization(map(given.get, self._discrete), knobs)
        lane = self._lane(fixed, subset, borrowed, on_device, size)

        index: Any = (0, ...) if self._unbatched else slice(count)
        resets = self._write(lane.inputs, index, {name: given[name] for name in given if name not in borrowed}, ids)
        for name in knobs.keys() & lane.inputs.keys():
            lane.inputs[name][:count] = knobs[name]
        if "noise" in lane.inputs:
            lane.inputs["noise"][:count] = self._blocks.block[step]

        def work() -> dict[str, Any]:
            filled = device_arrays.fill(self._cuda, lane, borrowed) if self._cuda else ()
            lane.launch(self._table, acting, resets, skip=filled)
            kept = device_arrays.hand_out(self._cuda, lane, count) if self._cuda and on_device else {}
            lane.collect()
            return kept

        results = self._on_device(work)
        if (bad := lane.unsound(count)) is not None:
            raise self._fault(lane, index, borrowed, bad, ids)
        self._table.advance(acting)
        return self._decision(results or {name: values[index] for name, values in lane.results.items()}, on_device)

    def read_state(self, rows: Array | slice) -> list[Array]:
        return list(self._on_device(lambda: self._table.read(rows)))

    def write_state(self, rows: Array | slice, values: Sequence[Array]) -> None:
        self._on_device(lambda: self._table.write(rows, values))

    def clear_state(self, rows: Array | slice) -> None:
        self._table.fresh[rows] = True

    def holding(self, rows: Array, capacity: int) -> "GpuStepper":
        # Beyond half of the table, a step of all the agents needs no gathering.
        fits = self.capacity // 2 < max(capacity, 1) <= self.capacity
        result = self if fits else GpuStepper(self._engine, self._verified, self._options, capacity)
        self._on_device(lambda: result._table.take_rows(self._table, rows, self._engine.mover))
        return result

    def _on_device(self, work: Callable[[], T]) -> T:
        with device_errors(self._engine.gpu, self._engine.file_name):
            return in_turn(work)

    def _by_tensor(self, obs: Any, mask: Any, reset: Any) -> dict[str, Any]:
        names, layout = list(self._observations), self._verified.signature.observation_layout
        given = {names[position]: value for position, value in unpack(layout, obs, "obs")}
        masks = inputs.masks_by_action(list(self._discrete.values()), mask)
        optional = (*zip(self._discrete, masks, strict=True), (RESET, reset))
        return given | {name: value for name, value in optional if value is not None}

    def _lane(
        self, fixed: Specialization, subset: bool, borrowed: Mapping[str, Borrowed], on_device: bool, size: int
    ) -> Lane:
        program = self._verified.program(fixed, self._options.extras)
        dtypes = [(name, array.dtype) for name, array in borrowed.items()]
        graph = self._routed(program, fixed, Route(subset, tuple(sorted(dtypes)), on_device))
        lanes = self._table.lanes.get(graph, {})
        return lanes.get(size) or self._on_device(lambda: Lane.of(self._table, graph, size))

    def _routed(self, program: Any, fixed: Specialization, route: Route) -> Graph:
        if route not in program.routes:
            routed = self._engine.routed(dict(fixed), program.outputs, route)
            self._verified.verify(routed, fixed)
            program.routes.setdefault(route, routed.routes[route])
        return cast(Graph, program.routes[route])

    def _write(self, arrays: Mapping[str, Array], index: Any, given: Mapping[str, Any], ids: Ids) -> Array | None:
        """Checks the values, and copies them to `arrays`. Returns the rows to reset."""
        for name, value in given.items():
            if name in self._observations:
                inputs.write_observation(self._observations[name], value, arrays[name][index], ids)
            elif name in self._discrete:
                inputs.write_mask(self._discrete[name], value, arrays[name][index], ids)
        return inputs.checked_resets(given[RESET], ids) if RESET in given else None

    def _fault(self, lane: Lane, index: Any, borrowed: Mapping[str, Borrowed], bad: Array, ids: Ids) -> InputError:
        """Brings the caller's device arrays to the host, whose checks find the words for what is wrong."""
        fetched = self._on_device(lambda: {name: lane.fetch(name)[index] for name in borrowed})
        types = self._manifest.inputs
        self._write({name: np.empty((len(ids), *k.shape), k.dtype) for name, k in types.items()}, index, fetched, ids)
        seen = {entry.name: fetched.get(name, lane.inputs[name][index]) for name, entry in self._observations.items()}
        return inputs.non_finite_results(bad, seen, ids)

    def _decision(self, results: Mapping[str, Any], on_device: bool) -> Results:
        actions = [results[ACTION + action.tensor] for action in self._manifest.actions]
        log_prob, extras = results["log_prob"], {name: results[name] for name in self._options.extras}
        if not on_device:
            actions = [action_reader(*pair)() for pair in zip(self._manifest.actions, actions, strict=True)]
            log_prob = log_prob.item() if self._unbatched else log_prob.copy()
            extras = {name: values.copy() for name, values in extras.items()}
        return pack(self._verified.signature.action_layout, actions), log_prob, extras
