"""Opens onnxruntime sessions that run entirely on a device, or fails."""

import functools
from typing import Any

from rlserve_runtime.engines.gpu.providers import io_graph
from rlserve_runtime.engines.gpu.providers.device import Device, using
from rlserve_runtime.engines.gpu.providers.device_lock import DeviceHandle
from rlserve_runtime.engines.onnxruntime.engine import session_options
from rlserve_runtime.errors import DeviceError


def strict_session(device: Device, what: str, model: bytes, tf32: bool = False) -> DeviceHandle:
    with using(device, what):
        try:
            return DeviceHandle(_session(device, model, "session.disable_cpu_ep_fallback", tf32))
        except Exception:  # The error does not name the nodes. A session with CPU fallback does.
            lenient = _session(device, model, "session.record_ep_graph_assignment_info", tf32)
            parts = [part for part in lenient.get_provider_graph_assignment_info() if part.ep_name != device.provider]
            if not (ops := sorted({node.op_type for part in parts for node in part.get_nodes()})):
                raise
    raise DeviceError(
        f"{what} cannot run wholly on {device.name}: onnxruntime would leave {', '.join(ops)} on the CPU. "
        "Write the model without those ops, or load it on 'cpu'."
    )


def _session(device: Device, model: bytes, flag: str, tf32: bool) -> Any:
    options = session_options(1)
    options.add_session_config_entry(flag, "1")
    session = device.session(model, options, tf32)
    if session.get_providers()[0] != device.provider:  # It fell back to the CPU, with only a line in its log.
        raise DeviceError(f"onnxruntime could not start its {device.provider}. {device.advice}")
    return session


@functools.cache
def mover_of(device: Device) -> DeviceHandle:
    """Returns the session of `io_graph.mover`. Opening it also shows that the provider can load a graph."""
    return strict_session(device, "A one-node graph", io_graph.mover())
