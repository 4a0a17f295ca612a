"""Environments that step on a Ray cluster. Their results are bit-identical to those of local environments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray

from rlserve.environments.builtin.bandits import REGRET
from rlserve.ray_cluster import gather, shares
from rlserve.training.rollout.spaces import Spaces
from rlserve.training.rollout.vector_envs import EnvFactory, distinct, vectorize
from rlserve_runtime.support.arrays import Array


class _Worker:
    def start(self, factory: EnvFactory, spaces: Spaces, count: int) -> None:
        self._envs = vectorize(distinct(factory), spaces, count, subprocess=False)

    def run(self, method: str, *arguments: Any, **options: Any) -> Any:
        return getattr(self._envs, method)(*arguments, **options)


class RayEnvs:
    """The part of a Gymnasium vector environment that a `Collector` uses, with an actor for each of the CPUs."""

    def __init__(self, factory: EnvFactory, spaces: Spaces, count: int) -> None:
        self.num_envs = count
        worker: Any = ray.remote(_Worker)
        # The workers reserve no CPU, so that they start at once on a busy cluster.
        spread = worker.options(num_cpus=0, scheduling_strategy="SPREAD")
        self._workers = [(spread.remote(), slice(rows.start, rows.stop)) for rows in shares(count)]
        gather([each.start.remote(factory, spaces, rows.stop - rows.start) for each, rows in self._workers])

    def call(self, name: str, *arguments: Any) -> None:
        gather([each.run.remote("call", name, *arguments) for each, _ in self._workers])

    def reset(self, *, seed: Sequence[int]) -> tuple[dict[str, Array], dict[str, Any]]:
        results = gather([each.run.remote("reset", seed=seed[rows]) for each, rows in self._workers])
        return _joined([obs for obs, _ in results]), {}

    def step(self, actions: Mapping[str, Array]) -> tuple[Any, ...]:
        calls = [
            each.run.remote("step", {name: x[rows] for name, x in actions.items()}) for each, rows in self._workers
        ]
        obs, *columns, infos = zip(*gather(calls), strict=True)
        final_obs = np.full(self.num_envs, None)
        final_info = {REGRET: np.zeros(self.num_envs), f"_{REGRET}": np.zeros(self.num_envs, np.bool_)}
        for (_, rows), info in zip(self._workers, infos, strict=True):
            if "final_obs" in info:
                final_obs[rows] = info["final_obs"]
                for key, values in info["final_info"].items():
                    final_info[key][rows] = values
        return _joined(obs), *map(np.concatenate, columns), {"final_obs": final_obs, "final_info": final_info}

    def close(self) -> None:
        ray.wait([each.run.remote("close") for each, _ in self._workers], num_returns=len(self._workers), timeout=10)
        for each, _ in self._workers:
            ray.kill(each)


def _joined(parts: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
