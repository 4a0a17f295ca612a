"""Connects to a Ray cluster, or starts a local one. Ray is imported only when it is needed."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from rlserve_runtime.errors import Error, InputError
from rlserve_runtime.format.policy_file import PolicyFile
from rlserve_runtime.support.extras import require_extra
from rlserve_runtime.support.messages import brief

LOCAL = "local"

# Despite its name, this also works on Linux: Ray binds to loopback, and does not look for an external address.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Connects to Ray for the duration of the block. An existing connection is reused, and left open."""
    require_extra("ray", "--ray")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    os.environ.update(_NO_REPORTS)
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # One worker's error is raised. Ray would print the rest.
    if address.startswith((LOCAL, "127.")):
        _keep_to_loopback()
    import ray

    options: dict[str, Any] = {"logging_level": logging.ERROR}
    try:
        if address == LOCAL:
            with staying_local():
                ray.init(LOCAL, include_dashboard=False, object_store_memory=2**28, **options)
        else:
            _require_listener(address)
            ray.init(address, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise _unreachable(address, error) from error
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def staying_local() -> Iterator[None]:
    """A head node that starts in this block binds to loopback, and contacts no other host.

    Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which asks the cloud
    providers' metadata addresses where it runs. No setting stops that, so the process is not started.
    """
    _keep_to_loopback()
    from unittest import mock

    from ray._private import services

    with mock.patch.object(services, "start_api_server", return_value=("", None)):
        yield


def sendable(file: PolicyFile) -> bytes:
    if not isinstance(file.content, bytes):
        raise InputError("A SavedModel cannot be sent to other nodes. Export the policy as ONNX.")
    return file.content


def gather(references: list[Any]) -> list[Any]:
    """Returns the results of remote calls. A worker's exception is raised here with its original type."""
    import ray

    try:
        return list(ray.get(references))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        reason = str(error).strip().splitlines()[-1]
        raise Error(f"A Ray worker was lost: {reason} See Ray's logs on that node, and run it again.") from error


def shares(count: int, each_cpu: int = 1) -> list[range]:
    """Splits `range(count)` into even ranges, at most `each_cpu` for each of the cluster's CPUs."""
    import ray

    parts = max(1, min(count, each_cpu * int(ray.cluster_resources().get("CPU", 1))))
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def _keep_to_loopback() -> None:
    """Stops Ray from replacing 127.0.0.1 with the machine's external address, where no head node listens."""
    os.environ.update(_NO_REPORTS | _LOOPBACK_ONLY)
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # In case Ray was imported before the variable was set.


def _require_listener(address: str) -> None:
    """Raises at once if nothing listens at the address. Ray itself would retry for many minutes."""
    import socket

    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise Error(f"--ray takes local, auto or HOST:PORT, but got {brief(address)}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        raise _unreachable(address, error) from None


def _unreachable(address: str, error: Exception) -> Error:
    return Error(f"Cannot reach Ray at {brief(address)}: {error}. Check the head's address, or pass --ray local.")
