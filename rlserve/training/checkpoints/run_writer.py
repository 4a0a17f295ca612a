"""Writes a run's output: its checkpoints, its config and its statistics."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

from rlserve.training.algorithms.replay_buffer import ReplayBuffer
from rlserve.training.checkpoints import run_folder
from rlserve.training.checkpoints.run_state import RunState
from rlserve.training.config import AnyConfig
from rlserve.training.monitoring.statistics import Statistics, remove_summaries
from rlserve_exporters import atomic
from rlserve_exporters.description.spaces import Spaces
from rlserve_runtime.support import schema


@dataclass(frozen=True)
class Job:
    """A run whose settings and environment have been checked.

    Attributes:
        resume_from: The checkpoint to resume from, or None for a new run.
        replace: Whether to remove the existing checkpoints and summaries.
    """

    config: AnyConfig
    spaces: Spaces
    folder: Path
    summaries: Path
    resume_from: Path | None
    replace: bool


class RunWriter:
    """Writes a run's files. A run that is being replaced is kept until the new one has a trained checkpoint.

    Attributes:
        is_replacing: Whether the earlier run is still there, and nothing of the new one has been written.
    """

    def __init__(self, job: Job, state: RunState, replay: ReplayBuffer | None = None) -> None:
        """`replay` is saved with the last checkpoint."""
        self._job, self._state, self._replay = job, state, replay
        self.statistics = Statistics(job.summaries, int(state.step))
        self.is_replacing = job.replace and run_folder.last_step(job.folder) is not None
        with atomic.writing(job.summaries):
            job.summaries.mkdir(parents=True, exist_ok=True)
            atomic.probe(job.summaries)
        if not self.is_replacing:
            if job.replace:
                remove_summaries(job.summaries)
            if job.resume_from is None:
                self.save(0)
            self._begin()

    def save(self, step: int) -> None:
        job, write = self._job, functools.partial(self._write_with_replay, step)
        if not self.is_replacing:
            run_folder.add_checkpoint(job.folder, step, write, job.config.keep_checkpoints)
            return

        def write_and_clear(prefix: Path) -> None:
            write(prefix)
            # The summaries are removed first, so that no later run can find them with no checkpoint and reuse them.
            remove_summaries(job.summaries)
            run_folder.remove_checkpoints(job.folder)

        run_folder.move_in(job.folder, step, write_and_clear)
        self.is_replacing = False
        self._begin()

    def save_as_best(self, step: int) -> None:
        if self.is_replacing:
            self.save(step)
        run_folder.add_best(self._job.folder, step, functools.partial(self._state.write, step))

    def _write_with_replay(self, step: int, prefix: Path) -> None:
        self._state.write(step, prefix)
        if self._replay:
            self._replay.save(run_folder.replay_of(prefix))

    def _begin(self) -> None:
        config = json.dumps(schema.plain(self._job.config), indent=2)
        atomic.write_bytes(self._job.folder / "config.json", config.encode() + b"\n")
        self.statistics.open()
