"""onnxruntime's WebGPU plugin, as a `Device`."""

import contextlib
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from rlserve_runtime.engines.gpu.providers import vulkan
from rlserve_runtime.engines.gpu.providers.device import Device
from rlserve_runtime.engines.gpu.providers.device_lock import DeviceHandle
from rlserve_runtime.errors import DeviceError
from rlserve_runtime.support.arrays import Array

ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"


@dataclass
class _Buffer:
    shape: tuple[int, ...]
    dtype: str
    handle: DeviceHandle


class WebGpu(Device):
    name = "webgpu"
    provider = "WebGpuExecutionProvider"
    advice = "Update the GPU's driver (on Linux, its Vulkan driver), or use a smaller group."

    def __init__(self) -> None:
        try:
            import onnxruntime_ep_webgpu as plugin
        except ImportError:
            raise DeviceError(
                "onnxruntime's WebGPU plugin is not installed. "
                "Install rlserve's [webgpu] extra: pip install '.[webgpu]', or with your wheel or URL."
            ) from None
        adapter = _vulkan_adapter() if sys.platform == "linux" else None
        with contextlib.suppress(Exception):  # The application may have registered it already.
            ort.register_execution_provider_library("webgpu", plugin.get_library_path())
        self._listed = [each for each in ort.get_ep_devices() if each.ep_name == self.provider][:1]
        if not self._listed:
            raise DeviceError("onnxruntime's WebGPU plugin finds no GPU. Install the GPU's driver, or use 'cpu'.")
        hardware = self._listed[0].device
        adapter = adapter or vulkan.Adapter(hardware.vendor, hardware.type == ort.OrtHardwareDeviceType.CPU)
        self.adapter, self.software = adapter.name, adapter.software

    def session(self, model: bytes, options: Any, tf32: bool) -> Any:
        options.add_provider_for_devices(self._listed, {"enableInt64": "1"})
        return ort.InferenceSession(model, options, enable_fallback=False)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> _Buffer:
        shared = self._listed[0].memory_info(ort.OrtDeviceMemoryType.DEFAULT)
        value = ort.OrtValue.ortvalue_from_shape_and_type(shape, np.dtype(dtype).type, memory_info=shared)
        return _Buffer(shape, dtype, DeviceHandle(value))

    def bind(self, binding: Any, name: str, buffer: _Buffer, *, output: bool) -> None:
        (binding.bind_ortvalue_output if output else binding.bind_ortvalue_input)(name, buffer.handle.value)

    def upload(self, buffer: _Buffer, values: Array) -> None:
        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(values)], [buffer.handle.value])

    def download(self, buffer: _Buffer) -> Array:
        values = np.empty(buffer.shape, buffer.dtype)
        ort.copy_tensors([buffer.handle.value], [ort.OrtValue.ortvalue_from_numpy(values)])
        return values


def _vulkan_adapter() -> vulkan.Adapter:
    """Returns the adapter that the plugin will use: a hardware adapter, if there is one."""
    found = sorted(vulkan.adapters(), key=lambda adapter: adapter.software)
    if not found:
        raise DeviceError("Vulkan finds no adapter. Install the GPU's Vulkan driver, or use 'cpu'.")
    if found[0].software and os.environ.get(ALLOW_SOFTWARE) != "1":
        raise DeviceError(
            f"Vulkan finds only {found[0].name}, which runs on the CPU. "
            f"Install the GPU's Vulkan driver or, for tests, set {ALLOW_SOFTWARE}=1."
        )
    return found[0]
