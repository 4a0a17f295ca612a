"""Joins the requests that are waiting into one batch. It never waits for more."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlserve.serving.errors import Refusal
from rlserve.serving.metrics import Metrics
from rlserve.serving.served_policy import DecisionRequest, Responses, ServedPolicy
from rlserve.serving.settings import Settings
from rlserve_runtime.acting.line_file import LogError
from rlserve_runtime.acting.log import DecisionLog, by_row
from rlserve_runtime.format.labels import labels_of
from rlserve_runtime.format.nesting import pack_rows

_MOST_TURNS = 4


class Batch:
    """The results of one call of the policy, for all the requests in the batch."""

    def __init__(self, model: ServedPolicy, answers: Responses) -> None:
        self.rows, self.outcome, self.snapshots = answers
        self.actions = by_row(model.manifest.actions, self.outcome.actions)
        self.log_probs = self.outcome.log_prob.tolist()
        self.labels: list[Any] = []
        if model.has_labels:
            columns = map(labels_of, model.manifest.actions, self.outcome.actions)
            self.labels = pack_rows(model.manifest.actions, [each or [None] * len(self.actions) for each in columns])


@dataclass(slots=True)
class _Job:
    model: ServedPolicy
    asks: Sequence[DecisionRequest]
    done: "asyncio.Future[tuple[Batch, int]]"


class Batcher:
    """Runs a batch on the event loop, as soon as the requests that have already arrived are read.

    So a single request runs at once, and the requests that arrive during a batch form the next batch.
    """

    def __init__(self, settings: Settings, log: DecisionLog | None, metrics: Metrics) -> None:
        self._most, self._room, self._log, self._metrics = settings.max_batch, settings.max_queue, log, metrics
        self._jobs: deque[_Job] = deque()

    def submit(self, model: ServedPolicy, asks: Sequence[DecisionRequest]) -> "asyncio.Future[tuple[Batch, int]]":
        """Queues the requests. The future gives the batch that answers them, and their first row in it."""
        if len(asks) > self._room:
            raise Refusal(None, "The queue is full. Try again shortly, or serve with a higher --max-queue.", 429)
        if not self._jobs:
            self._loop = asyncio.get_running_loop()  # Once for a batch, as it makes a system call.
            self._loop.call_soon(self._gather, 0, _MOST_TURNS)
        done = self._loop.create_future()
        self._jobs.append(_Job(model, asks, done))
        self._room -= len(asks)
        return done

    def _gather(self, before: int, turns: int) -> None:
        """Yields to the event loop, up to `turns` times, while each turn reads more requests from the sockets."""
        if turns and before < len(self._jobs) < self._most:
            self._loop.call_soon(self._gather, len(self._jobs), turns - 1)
        else:
            self._run_next()

    def _run_next(self) -> None:
        waiting = self._jobs
        jobs = [waiting.popleft()]
        model, rows = jobs[0].model, len(jobs[0].asks)
        while waiting and waiting[0].model is model and rows + len(waiting[0].asks) <= self._most:
            jobs.append(waiting.popleft())
            rows += len(jobs[-1].asks)
        self._room += rows
        if waiting:
            self._loop.call_soon(self._run_next)
        if jobs := [job for job in jobs if not job.done.cancelled()]:
            self._run(model, jobs)

    def _run(self, model: ServedPolicy, jobs: Sequence[_Job]) -> None:
        """Runs a batch. If it fails, it is split in half repeatedly, so that only the faulty requests get the error."""
        asks = [ask for job in jobs for ask in job.asks]
        try:
            batch = Batch(model, model.decide(asks, self._log))
        except Exception as error:  # Any error must be passed to the waiting requests.
            if len(jobs) > 1 and not isinstance(error, LogError):
                self._run(model, jobs[: len(jobs) // 2])
                self._run(model, jobs[len(jobs) // 2 :])
            else:
                for job in jobs:
                    job.done.set_exception(error)
            return
        self._metrics.batch_size.observe(len(asks))
        row = 0
        for job in jobs:
            job.done.set_result((batch, row))
            row += len(job.asks)
