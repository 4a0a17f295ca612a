"""A variant of a policy, in a session that runs entirely on a provider's device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlserve_runtime.engines import Program
from rlserve_runtime.engines.gpu.providers import io_graph
from rlserve_runtime.engines.gpu.providers.device import Buffer, Device, using
from rlserve_runtime.engines.gpu.providers.device_lock import DeviceHandle
from rlserve_runtime.engines.gpu.providers.io_graph import FRESH, NEXT_TABLE, ON_DEVICE, CallVariant
from rlserve_runtime.engines.gpu.providers.sessions import strict_session
from rlserve_runtime.engines.gpu.providers.state_table import StateTable
from rlserve_runtime.engines.onnxruntime.engine import run_options
from rlserve_runtime.format.manifest import NEXT_STATE, STATE, Manifest, TensorType
from rlserve_runtime.format.shortcuts import prune
from rlserve_runtime.support.arrays import Array


@dataclass(frozen=True)
class OnDevice:
    """A policy, and where it is to run. `outputs` lists all outputs that its graph declares."""

    name: str
    data: bytes
    manifest: Manifest
    outputs: Mapping[str, TensorType]
    device: Device
    tf32: bool


class Session:
    """A pruned graph wrapped by `io_graph`. `exact` turns off TF32 and float16, which would fail a replay.

    Attributes:
        host_inputs: The policy's inputs that are read from the host.
        results: All the outputs but the next state.
    """

    def __init__(
        self, policy: OnDevice, fixed: Mapping[str, float], outputs: Sequence[str], call: CallVariant, exact: bool
    ) -> None:
        manifest, self._device = policy.manifest, policy.device
        self.results = io_graph.result_types(
            manifest, {name: policy.outputs[name] for name in outputs}, call.results, exact
        )
        model = prune(policy.data, fixed, [*outputs, *io_graph.scores(manifest)])
        io_graph.put_around(model, manifest, self.results, call)
        self.handle = strict_session(policy.device, policy.name, model.SerializeToString(), policy.tf32 and not exact)
        self.host_inputs = [value.name for value in model.graph.input if value.name in manifest.inputs]
        self._host_outputs = [x.name for x in model.graph.output if not x.name.startswith((NEXT_TABLE, ON_DEVICE))]

    def run(
        self, table: StateTable, rows: Array, fresh: Array, host: Mapping[str, Array], on_device: Mapping[str, Buffer]
    ) -> dict[str, Array]:
        """Returns the outputs that come to the host. `on_device` has the other inputs and results."""
        session, binding = self.handle, DeviceHandle(self.handle.value.io_binding())
        for name in self._host_outputs:
            binding.value.bind_output(name)
        for name in self.host_inputs:
            binding.value.bind_cpu_input(name, host[name])
        for name, buffer in on_device.items():
            self._device.bind(binding.value, ON_DEVICE + name, buffer, output=name in self.results)
        if table.sides:
            table.bind(binding.value, rows, table)
            binding.value.bind_cpu_input(FRESH, fresh.astype(np.float32))
        session.value.run_with_iobinding(binding.value, run_options())
        return {
            name: value.numpy() for name, value in zip(self._host_outputs, binding.value.get_outputs(), strict=False)
        }


class ProviderProgram(Program):
    """A program for replays. `bind` uses the same code path as a real step of this kind."""

    def __init__(self, policy: OnDevice, fixed: Mapping[str, float], outputs: Sequence[str], call: CallVariant) -> None:
        self._policy, self._call = policy, call
        self._exact = self.session = Session(policy, fixed, outputs, call, exact=True)
        if policy.tf32 or (call.results and any(action.dtype == "float16" for action in policy.manifest.actions)):
            self.session = Session(policy, fixed, outputs, call, exact=False)
        self.inputs, self.outputs = self._exact.host_inputs, outputs

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        return lambda: self._replay(arrays)

    def _replay(self, arrays: Mapping[str, Array]) -> None:
        device, manifest, count = self._policy.device, self._policy.manifest, len(arrays["log_prob"])
        rows, results = np.arange(count)[::-1], self._exact.results
        with using(device, self._policy.name):
            table = StateTable(device, manifest, count)
            table.write(rows, [arrays[STATE + entry.tensor] for entry in manifest.state])
            on_device = {
                name: device.allocate((count, *x.shape), x.dtype) for name, x in results.items() if self._call.results
            }
            for name, dtype in self._call.inputs:
                values = arrays.get(name, np.zeros(count)).astype(dtype)  # A reference has no resets.
                on_device[name] = device.allocate(values.shape, dtype)
                device.upload(on_device[name], values)
            on_host = self._exact.run(table, rows, table.fresh[rows], arrays, on_device)
            table.advance(rows)
            for name in results:
                arrays[name][...] = on_host[name] if name in on_host else device.download(on_device[name])
            for entry, values in zip(manifest.state, table.read(rows), strict=True):
                arrays[NEXT_STATE + entry.tensor][...] = values
