"""All that differs between providers. Every method is called in turn (see `turns`)."""

from dataclasses import dataclass
from typing import Any, Protocol

from rlserve_runtime.engines.gpu.providers.device_lock import Held
from rlserve_runtime.support.arrays import Array


@dataclass(frozen=True)
class Buffer:
    """A tensor on the device, at an address that never changes. Any of the device's sessions may use it."""

    shape: tuple[int, ...]
    dtype: str
    memory: Held


class Device(Protocol):
    """A GPU, opened once for the process.

    Attributes:
        name: As `load` takes it.
        provider: onnxruntime's name for what runs on it.
        adapter: The hardware's own name.
        software: It is a stand-in that runs on the CPU.
        advice: What to try when the provider fails.
    """

    name: str
    provider: str
    adapter: str
    software: bool
    advice: str

    def session(self, model: bytes, options: Any, *, capture: bool, tf32: bool) -> Any: ...

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Buffer: ...

    def staging(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Host memory that is quick to transfer."""

    def bind(self, binding: Any, name: str, buffer: Buffer, *, output: bool) -> None: ...

    def upload(self, buffer: Buffer, values: Array) -> None:
        """Queues a copy. Staging memory must not change until the next `download`."""

    def run(self, session: Any, binding: Any, options: Any) -> None:
        """Queues the graph."""

    def download(self, buffer: Buffer, values: Array) -> None:
        """Copies back, and so waits for all that is queued."""
