"""Runs the app on Ray Serve. The file is watched here, so the other nodes need no copy of it."""

import logging
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any

import ray
from ray import serve as ray_serve

from rlserve.ray_cluster import sendable
from rlserve.serving.app import make_app
from rlserve.serving.local import GRACE, announce, listening
from rlserve.serving.reload import Watcher, open_model
from rlserve.serving.settings import Settings
from rlserve_runtime.errors import Error
from rlserve_runtime.format.policy_file import PolicyFile

_APPLICATION = "rlserve"  # Not the file's name, in which a "#" would break Ray's ids for the replicas.


class _Shelf:
    """A Ray actor that holds the last valid file. A replica that starts late gets this, not the file at the path."""

    def put(self, file: PolicyFile, refused: int) -> None:
        self._file, self._refused = file, refused

    def get(self, unless: str | None) -> tuple[PolicyFile | None, int]:
        return None if self._file.manifest.sha256 == unless else self._file, self._refused


class _Follower:
    """A replica's `Source`."""

    def __init__(self, shelf: Any, settings: Settings) -> None:
        self._shelf, self._settings = shelf, settings
        file, self.refused = ray.get(shelf.get.remote(None))
        self.model = open_model(file, settings)

    def look(self) -> None:
        file, self.refused = ray.get(self._shelf.get.remote(self.model.manifest.sha256), timeout=GRACE)
        if file:
            self.model = open_model(file, self._settings)


def serve(watcher: Watcher, settings: Settings, host: str, port: int, replicas: int) -> None:
    """Serves on the connected Ray cluster until SIGINT or SIGTERM, and then removes the deployment."""
    sendable(watcher.file)
    others = ray_serve.status()
    for name in others.applications:
        raise Error(f"The cluster already runs the Ray Serve application {name!r}. Stop that with `serve shutdown`.")
    if others.proxies:  # Ray would keep their address, and only log that it ignored ours.
        raise Error("Ray Serve already runs on the cluster, with its own address. Stop it with `serve shutdown`.")
    with listening(host, port) as listener:  # Ray would retry a port that is in use for a minute.
        port = listener.getsockname()[1]
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
    shelf = ray.remote(_Shelf).options(num_cpus=0, scheduling_strategy=here).remote()
    shelved = (watcher.file, watcher.refused)
    ray.get(shelf.put.remote(*shelved))

    cpus = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]

    def app() -> Any:
        return make_app(_Follower(shelf, settings), settings)

    @ray_serve.deployment(
        name="rlserve",
        num_replicas=replicas,
        # Ray queues the requests beyond `max_ongoing_requests`, by default without limit.
        max_ongoing_requests=settings.max_queue,
        max_queued_requests=settings.max_queue,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        graceful_shutdown_timeout_s=GRACE,
        graceful_shutdown_wait_loop_s=0.2,
        health_check_period_s=2,
        ray_actor_options={"num_cpus": cpu_share(cpus, replicas)},
    )
    @ray_serve.ingress(app)
    class Replica:
        pass

    # Ray waits without end for replicas that a busy cluster has no room for, so a signal must interrupt.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        http = {"host": host, "port": port, "request_timeout_s": settings.read_timeout}
        ray_serve.start(http_options=http, logging_config=quiet)
        try:
            ray_serve.run(Replica.bind(), name=_APPLICATION, logging_config=quiet)  # type: ignore[attr-defined]
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise Error(f"The replicas did not start: {reason} Every node needs rlserve[ray].") from error
        stop = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        announce(watcher, settings, host, port)
        while not stop.wait(settings.poll or None):
            watcher.look()
            if watcher.file is not shelved[0] or watcher.refused != shelved[1]:
                shelved = (watcher.file, watcher.refused)
                ray.get(shelf.put.remote(*shelved))
    finally:
        if set(ray_serve.status().applications) <= {_APPLICATION}:
            ray_serve.shutdown()
        else:
            ray_serve.delete(_APPLICATION)


def cpu_share(cpus: Sequence[float], replicas: int) -> float:
    """Returns the CPUs per replica: 1, or the largest fraction with which all fit. A replica cannot span two nodes."""
    for parts in range(1, min(replicas, 100) + 1):
        if sum(int(each * parts) for each in cpus) >= replicas:
            return 100 // parts / 100
    return 0
