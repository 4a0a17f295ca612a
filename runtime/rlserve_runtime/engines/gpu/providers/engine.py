"""An ONNX policy on one of onnxruntime's GPU providers."""

from collections.abc import Mapping, Sequence

from rlserve_runtime.engines import Program, Programs, Stepper
from rlserve_runtime.engines.gpu.providers.device import Device
from rlserve_runtime.engines.gpu.providers.io_graph import CallVariant
from rlserve_runtime.engines.gpu.providers.program import OnDevice, ProviderProgram
from rlserve_runtime.engines.gpu.providers.stepper import ProviderStepper, Variants
from rlserve_runtime.engines.onnxruntime.engine import OnnxRuntimeEngine
from rlserve_runtime.engines.options import ResolvedOptions
from rlserve_runtime.format.manifest import Manifest


class ProviderEngine:
    name = "onnxruntime"

    def __init__(self, file_name: str, data: bytes, manifest: Manifest, device: Device, tf32: bool) -> None:
        self._host, self.device = OnnxRuntimeEngine(data, 1), device.name
        self.inputs, self.outputs = self._host.inputs, self._host.outputs
        self._policy = OnDevice(file_name, data, manifest, self.outputs, device, tf32 and device.name != "webgpu")
        self._variants: Variants = {}

    def prepare(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> Program:
        if self.outputs.keys().isdisjoint(outputs):  # The version numbers are constants, with nothing to compute.
            return self._host.prepare(fixed, outputs)
        return ProviderProgram(self._policy, fixed, outputs, CallVariant())

    def stepper(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> Stepper:
        return ProviderStepper(self._policy, self._variants, programs, options, capacity)
