"""Workers on a Ray cluster, with an actor for each of its CPUs."""

from collections.abc import Sequence
from typing import Any

import ray

from rlserve.ray_cluster import gather, shares
from rlserve.training.rollout.workers import Worker


class RayWorkers:
    def __init__(self, count: int) -> None:
        self.shares = shares(count)
        worker: Any = ray.remote(Worker)
        # The workers reserve no CPU, so that they start at once on a busy cluster.
        self._actors = [worker.options(num_cpus=0, scheduling_strategy="SPREAD").remote() for _ in self.shares]

    def run(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return gather([actor.run.remote(method, *own) for actor, own in zip(self._actors, arguments, strict=True)])

    def close(self) -> None:
        ray.wait([actor.run.remote("close") for actor in self._actors], num_returns=len(self._actors), timeout=10)
        for actor in self._actors:
            ray.kill(actor)
