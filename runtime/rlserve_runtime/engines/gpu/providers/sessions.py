"""onnxruntime sessions that are wholly on a device, or do not open."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rlserve_runtime.engines.gpu.providers.device import Device
from rlserve_runtime.engines.gpu.providers.device_lock import Held
from rlserve_runtime.engines.onnxruntime.engine import session_options
from rlserve_runtime.errors import DeviceError, Error


def strict_session(device: Device, what: str, model: bytes, capture: bool, tf32: bool = False) -> Held:
    with device_errors(device, what):
        try:
            return Held(_session(device, model, "session.disable_cpu_ep_fallback", capture, tf32))
        except Exception:  # Its message does not say which nodes. A lenient session does.
            lenient = _session(device, model, "session.record_ep_graph_assignment_info", False, tf32)
            parts = [part for part in lenient.get_provider_graph_assignment_info() if part.ep_name != device.provider]
            if not (ops := sorted({node.op_type for part in parts for node in part.get_nodes()})):
                raise
    raise DeviceError(
        f"{what} cannot run wholly on {device.name}: onnxruntime would leave {', '.join(ops)} on the CPU. "
        "Write the model without those ops, or load it on 'cpu'."
    )


@contextlib.contextmanager
def device_errors(device: Device, what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # onnxruntime's errors share no base class but this one.
        raise DeviceError(f"{what} failed on {device.name}: {str(error).strip()} {device.advice}") from error


def _session(device: Device, model: bytes, flag: str, capture: bool, tf32: bool) -> Any:
    options = session_options(1)
    options.add_session_config_entry(flag, "1")
    session = device.session(model, options, capture=capture, tf32=tf32)
    if session.get_providers()[0] != device.provider:  # It fell back to the CPU, with only a line in its log.
        raise DeviceError(f"onnxruntime could not start its {device.provider}. {device.advice}")
    return session
