"""Opens a GPU by name, or says why it cannot be used."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort
from packaging.version import Version

from rlserve_runtime.engines.gpu.cuda import Driver
from rlserve_runtime.engines.gpu.providers import io_graph
from rlserve_runtime.engines.gpu.providers.cuda import Cuda
from rlserve_runtime.engines.gpu.providers.device import Device
from rlserve_runtime.engines.gpu.providers.device_lock import in_turn
from rlserve_runtime.engines.gpu.providers.sessions import strict_session
from rlserve_runtime.engines.gpu.providers.webgpu import WebGpu
from rlserve_runtime.errors import DeviceError
from rlserve_runtime.format.policy_file import PolicyFile

_OLDEST_ONNXRUNTIME = "1.30"
_SWAP = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"


@dataclass(frozen=True)
class Status:
    """`detail` is the hardware's name, or the reason and the fix."""

    device: str
    usable: bool
    detail: str


def open_device(name: str) -> Device:
    """The device, once it is seen to take a graph: onnxruntime lists providers that cannot start."""
    try:
        return in_turn(lambda: _opened(name))
    except DeviceError as error:
        providers = ", ".join(each.removesuffix("ExecutionProvider") for each in ort.get_available_providers())
        raise DeviceError(f"Device {name!r} is not available. {error} (onnxruntime has: {providers}.)") from None


def worth_trying(file: PolicyFile) -> Iterator[str]:
    """The GPUs that "auto" may choose, best first."""
    yield "cuda:0"
    if not isinstance(file.content, Path):
        with contextlib.suppress(DeviceError):
            if not open_device("webgpu").software:
                yield "webgpu"


def survey() -> list[Status]:
    """Every device, opened to see whether it works."""
    count = 1
    with contextlib.suppress(DeviceError):
        count = in_turn(lambda: Driver(0).count)
    found = [Status("cpu", True, f"onnxruntime {ort.__version__}")]
    for name in (*(f"cuda:{index}" for index in range(count)), "webgpu"):
        try:
            device = in_turn(functools.partial(_opened, name))
        except DeviceError as error:
            found.append(Status(name, False, str(error)))
        else:
            found.append(Status(name, True, device.adapter + ", software, so never chosen by auto" * device.software))
    return found


def package_clash() -> str | None:
    """Both packages write the same folder, so the later one wins in silence, and removing either breaks both."""
    if all(
        next(iter(importlib.metadata.distributions(name=name)), None) for name in ("onnxruntime", "onnxruntime-gpu")
    ):
        return f"onnxruntime and onnxruntime-gpu are installed over each other. Keep one: {_SWAP}"
    return None


@functools.cache
def _opened(name: str) -> Device:
    if name != "webgpu" and Cuda.provider not in ort.get_available_providers():
        raise DeviceError(package_clash() or f"This onnxruntime is built without CUDA. Swap it: {_SWAP}")
    if Version(ort.__version__) < Version(_OLDEST_ONNXRUNTIME):
        raise DeviceError(f"GPUs need onnxruntime {_OLDEST_ONNXRUNTIME}, and this is {ort.__version__}. Upgrade it.")
    index = int(name.partition(":")[2] or 0)
    device: Device = WebGpu() if name == "webgpu" else Cuda(index, Driver(index))
    strict_session(device, "A one-node graph", io_graph.mover(), capture=False)
    return device
