"""Environments that step in other processes. Their results are bit-identical to those of local ones."""

import contextlib
import multiprocessing
import signal
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, Protocol

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from rlserve.environments import explained
from rlserve.training.rollout.envs import EnvFactory, LocalEnvs, Step, distinct
from rlserve.training.rollout.graph_format import Tensors
from rlserve_exporters.description.spaces import Spaces
from rlserve_runtime.errors import InputError


class Worker:
    """What runs in the other process."""

    def run(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self if method == "start" else self._envs, method)(*arguments)
        except InputError as error:
            raise InputError(str(error)) from None
        except Exception as error:  # It goes back as text, since it may not survive pickling.
            raise InputError(explained(error)) from None

    def start(self, factory: EnvFactory, spaces: Spaces, count: int) -> None:
        self._envs = LocalEnvs(distinct(factory), spaces, count)


class Workers(Protocol):
    """Some `Worker`s.

    Attributes:
        shares: The rows of the batch that each one steps.
    """

    shares: list[range]

    def run(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls them all at once, each with its own arguments."""

    def close(self) -> None: ...


class RemoteEnvs:
    def __init__(self, workers: Workers, factory: EnvFactory, spaces: Spaces) -> None:
        self._workers, self._shares = workers, [slice(rows.start, rows.stop) for rows in workers.shares]
        self.count = workers.shares[-1].stop
        workers.run("start", [(CloudpickleWrapper(factory), spaces, len(rows)) for rows in workers.shares])

    def configure(self, parameters: Mapping[str, Any]) -> None:
        self._workers.run("configure", [(parameters,)] * len(self._shares))

    def reset(self, seeds: Sequence[int]) -> Tensors:
        return _joined(self._workers.run("reset", [(seeds[rows],) for rows in self._shares]))

    def step(self, actions: Tensors) -> Step:
        parts = [({name: x[rows] for name, x in actions.items()},) for rows in self._shares]
        steps: list[Step] = self._workers.run("step", parts)
        return Step(
            _joined([step.inputs for step in steps]),
            _joined([step.following for step in steps]),
            np.concatenate([step.rewards for step in steps]),
            np.concatenate([step.terminated for step in steps]),
            np.concatenate([step.ended for step in steps]),
            {
                rows.start + row: each
                for rows, step in zip(self._shares, steps, strict=True)
                for row, each in step.statistics.items()
            },
        )


class Subprocesses:
    """A process for each environment."""

    def __init__(self, count: int) -> None:
        self.shares = [range(row, row + 1) for row in range(count)]
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        context = multiprocessing.get_context("spawn")  # A fork would inherit TensorFlow's threads in any state.
        for _ in range(count):
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=_serve, args=(theirs,), daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        try:
            for pipe, own in zip(self._pipes, arguments, strict=True):
                pipe.send((method, *own))
            results = [pipe.recv() for pipe in self._pipes]
        except (EOFError, ConnectionError) as error:
            advice = "It may have crashed, or run out of memory."
            if method == "start":
                advice = 'Scripts need an `if __name__ == "__main__":` guard around their training.'
            raise InputError(f"A worker's process ended. {advice} To debug it, set subprocess=false.") from error
        for result in results:
            if isinstance(result, InputError):
                raise result
        return results

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(10)
            process.kill()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The trainer handles Ctrl-C, and still needs its workers afterwards.
    worker = Worker()
    with contextlib.suppress(EOFError, ConnectionError):  # The trainer has closed its end, or has died.
        while True:
            try:
                result = worker.run(*pipe.recv())
            except InputError as error:
                result = error
            pipe.send(result)
    with contextlib.suppress(InputError):
        worker.run("close")


def _joined(parts: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
