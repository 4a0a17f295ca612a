"""Opens a GPU by name, or says why it cannot be used."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rlserve_runtime.engines.gpu.providers.device import Device
from rlserve_runtime.engines.gpu.providers.device_lock import device_lock
from rlserve_runtime.errors import DeviceError
from rlserve_runtime.format.policy_file import PolicyFile

if TYPE_CHECKING:
    from rlserve_runtime.engines.gpu.cuda import Cuda

_OLDEST_ONNXRUNTIME = "1.30"
_SWAP = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"


@dataclass(frozen=True)
class Status:
    """Whether a device is usable. `detail` is the hardware's name, or else the reason and the fix."""

    device: str
    usable: bool
    detail: str


def require_gpu(name: str) -> None:
    """Raises unless this machine has the device, and the software that every policy needs to run on it."""
    try:
        _described(name)
    except DeviceError as error:
        raise DeviceError(f"Device {name!r} is not available. {error}") from None


@functools.cache
def open_cuda(name: str) -> "Cuda":
    require_cuda_bindings()
    from rlserve_runtime.engines.gpu.cuda import Cuda

    return Cuda(int(name.partition(":")[2]))


@functools.cache
def open_provider(name: str) -> Device:
    """Opens the device and tests it with a graph, because onnxruntime lists providers that cannot start."""
    import onnxruntime as ort
    from packaging.version import Version

    from rlserve_runtime.engines.gpu.providers.sessions import mover_of

    if name != "webgpu" and "CUDAExecutionProvider" not in ort.get_available_providers():
        raise DeviceError(package_clash() or f"This onnxruntime is built without CUDA. Swap it: {_SWAP}")
    if Version(ort.__version__) < Version(_OLDEST_ONNXRUNTIME):
        raise DeviceError(f"GPUs need onnxruntime {_OLDEST_ONNXRUNTIME}, and this is {ort.__version__}. Upgrade it.")
    device: Device
    with device_lock():
        if name == "webgpu":
            from rlserve_runtime.engines.gpu.providers.webgpu import WebGpu

            device = WebGpu()
        else:
            from rlserve_runtime.engines.gpu.providers.cuda import CudaProvider

            device = CudaProvider(open_cuda(name))
    mover_of(device)
    return device


def worth_trying(file: PolicyFile) -> Iterator[str]:
    """Yields the GPUs that "auto" may choose, best first."""
    yield "cuda:0"
    if not isinstance(file.content, Path):
        with contextlib.suppress(DeviceError):
            if not open_provider("webgpu").software:
                yield "webgpu"


def survey() -> list[Status]:
    """Opens every device, and returns whether each one works."""
    import onnxruntime as ort

    count = 1
    with contextlib.suppress(DeviceError):
        require_cuda_bindings()
        from rlserve_runtime.engines.gpu.cuda import device_count

        count = max(1, device_count())
    found = [Status("cpu", True, f"onnxruntime {ort.__version__}")]
    for name in (*(f"cuda:{index}" for index in range(count)), "webgpu"):
        try:
            found.append(Status(name, True, _described(name)))
        except DeviceError as error:
            found.append(Status(name, False, str(error)))
    return found


def package_clash() -> str | None:
    """Returns a message if onnxruntime and onnxruntime-gpu are both installed.

    They write the same folder, so the later one silently overwrites the other, and removing either breaks both.
    """
    if all(
        next(iter(importlib.metadata.distributions(name=name)), None) for name in ("onnxruntime", "onnxruntime-gpu")
    ):
        return f"onnxruntime and onnxruntime-gpu are installed over each other. Keep one: {_SWAP}"
    return None


def _described(name: str) -> str:
    if name == "webgpu":
        device = open_provider(name)
        return device.adapter + ", software, so never chosen by auto" * device.software
    cuda = open_cuda(name)
    from rlserve_runtime.engines.gpu.fused import nvrtc

    nvrtc.require_fit(cuda.card.arch, cuda.driver_major)
    return f"{cuda.adapter} ({cuda.card.arch}), with NVRTC {nvrtc.version()}"


def require_cuda_bindings() -> None:
    try:
        import cuda.bindings  # noqa: F401
    except ImportError:
        raise DeviceError(
            "NVIDIA's Python bindings are not installed. "
            "Install rlserve's [cuda] extra: pip install '.[cuda]', or with your wheel or URL."
        ) from None
