"""The interface that hides the differences between providers."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

from rlserve_runtime.engines.gpu.providers.device_lock import device_lock
from rlserve_runtime.engines.signature import Signature
from rlserve_runtime.errors import DeviceError, Error
from rlserve_runtime.support.arrays import Array

if TYPE_CHECKING:  # It needs the [cuda] extra.
    from rlserve_runtime.engines.gpu.cuda_arrays import DeviceArrays


class Buffer(Protocol):
    """A tensor on the device. Any of the device's sessions may use it."""

    shape: tuple[int, ...]
    dtype: str


class Device(Protocol):
    """A GPU, opened once for the process. Call its methods inside `using`. They are all synchronous.

    Attributes:
        name: The device's name, as passed to `load`.
        provider: The name of onnxruntime's execution provider for it.
        adapter: The hardware's own name.
        software: True if it is emulated on the CPU.
        advice: What to try when the provider fails.
    """

    name: str
    provider: str
    adapter: str
    software: bool
    advice: str

    def __hash__(self) -> int:
        return id(self)

    def current(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def device_arrays(self, signature: Signature, unbatched: bool) -> "DeviceArrays | None":
        """Returns None if the device's memory cannot be shared with other libraries."""
        return None

    def session(self, model: bytes, options: Any, tf32: bool) -> Any: ...

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Buffer: ...

    def bind(self, binding: Any, name: str, buffer: Any, *, output: bool) -> None: ...

    def upload(self, buffer: Any, values: Array) -> None: ...

    def download(self, buffer: Any) -> Array: ...


@contextlib.contextmanager
def using(device: Device, what: str) -> Iterator[None]:
    """Takes the lock, makes the device current, and turns the provider's errors into ours."""
    try:
        with device_lock(), device.current():
            yield
    except Error:
        raise
    except Exception as error:  # onnxruntime's errors share no base class but this one.
        raise DeviceError(f"{what} failed on {device.name}: {str(error).strip()} {device.advice}") from error
