"""A run's statistics: gathered by tag, and written as means to TensorBoard and to the terminal."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rlserve_exporters import atomic

_EVENTS = "events.out.tfevents."


class Statistics:
    """Writes TensorBoard records directly, since TensorBoard's writer thread dies with a traceback on a full disk."""

    def __init__(self, folder: Path, step: int) -> None:
        self._totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        # TensorBoard reads a run's files in the order of their names.
        self._path = folder / "{}{:010}.{:09}".format(_EVENTS, *divmod(time.time_ns(), 10**9))
        self._last = (step, time.perf_counter())
        self._held: list[Event] | None = []
        self._emit(0, file_version="brain.Event:2")
        # Tells TensorBoard to drop what a killed trainer wrote past the checkpoint that this one resumes.
        self._emit(step + 1, session_log=SessionLog(status=SessionLog.START))

    def open(self) -> None:
        """Creates the event file, and writes the records that were buffered until now."""
        held, self._held = self._held, None
        self._append(held or ())

    def add(self, values: Mapping[str, Any]) -> None:
        for tag, value in values.items():
            total = self._totals[tag]
            total[0] += float(value)
            total[1] += 1

    def set(self, tag: str, value: float) -> None:
        """Replaces a tag's value, for a statistic whose latest value matters more than its mean."""
        self._totals[tag] = [value, 1]

    def write(self, step: int) -> dict[str, float]:
        """Writes and returns each tag's mean since the last write."""
        (last_step, last_time), self._last = self._last, (step, time.perf_counter())
        if step > last_step:
            self.add({"Performance/Steps per Second": (step - last_step) / (self._last[1] - last_time)})
        means = {tag: total / count for tag, (total, count) in sorted(self._totals.items())}
        self._totals.clear()
        values = [Summary.Value(tag=tag, simple_value=mean) for tag, mean in means.items()]
        self._emit(step, summary=Summary(value=values))
        return means

    def _emit(self, step: int, **content: Any) -> None:
        event = Event(wall_time=time.time(), step=step, **content)
        if self._held is None:
            self._append([event])
        else:
            self._held.append(event)

    def _append(self, events: Iterable[Event]) -> None:
        with atomic.writing(self._path), self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def remove_summaries(folder: Path) -> None:
    with atomic.writing(folder):
        for path in folder.glob(f"{_EVENTS}*"):
            path.unlink()
