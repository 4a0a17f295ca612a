"""Shows a run on stderr: a progress bar on a terminal, and log lines anywhere else."""

import statistics
import sys
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from rlserve_runtime.support.messages import printable


class Display:
    def __init__(self, title: str, step: int, steps: int) -> None:
        self._bar: Progress | None = None
        if sys.stderr.isatty():
            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TextColumn("{task.completed:,}/{task.total:,}"),
                TextColumn("{task.fields[note]}"),
                TimeRemainingColumn(elapsed_when_finished=True),
                console=Console(stderr=True),
                refresh_per_second=4,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(title, total=steps, completed=step, note="")
            self._bar.start()

    def advance(self, step: int, returns: Sequence[float]) -> None:
        if self._bar:
            note = f"return {statistics.fmean(list(returns)[-20:]):.4g}" if returns else ""
            self._bar.update(self._task, completed=step, note=note)

    def log(self, step: int, means: Mapping[str, float]) -> None:
        if not self._bar:
            lines = (f"[step={step}] {printable(tag)} = {mean:.6g}.\n" for tag, mean in means.items())
            print(*lines, sep="", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
