"""Logged decisions and their rewards, in the form of the steps that a bandit learns from. Needs no TensorFlow."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from rlserve.logs import reading
from rlserve.logs.joining import Counts, joined
from rlserve.logs.meaning import recorded_spaces
from rlserve.logs.reading import Line
from rlserve.logs.rewards import Rewards
from rlserve.logs.tally import Tally
from rlserve.logs.training_sample import decision_hashes
from rlserve_exporters.description.spaces import Spaces
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import OBSERVATION, unprocessed
from rlserve_runtime.format.policy_file import read_policy_file
from rlserve_runtime.support.arrays import Array

ARM, REWARD = "arm", "reward"

LEARNT = np.dtype([("hash", "<u8"), ("reward", "<f4")])
"""What a checkpoint keeps of each logged decision that it has learnt from."""


def logged_spaces(logs: Sequence[Path], like: Path | None) -> Spaces:
    """Returns the spaces of the policy `like`, or else the first spaces that the log records."""
    if like:
        manifest = read_policy_file(like).manifest
        observations, actions = (
            tuple(map(unprocessed, manifest.observations)),
            tuple(map(unprocessed, manifest.actions)),
        )
        return Spaces(observations, actions, manifest.control_period, manifest.wrappers)
    for line in itertools.chain.from_iterable(reading.read_log(logs, Tally())):
        if "spaces" in line.record:
            return recorded_spaces(line)
    raise InputError("No line of the log describes the observations and actions. Pass its policy as --like FILE.")


class LoggedSteps:
    """Reads and validates the logs once, into a temporary file that can then be iterated many times.

    Attributes:
        decisions: The `LEARNT` record of each decision to learn from, in order.
        known: How many decisions were skipped because they are in `learnt`, which is sorted.
        exploration: How many decisions used each pair of epsilon and temperature.
    """

    def __init__(
        self, logs: Sequence[Path], rewards: Rewards, spaces: Spaces, scratch: IO[bytes], learnt: Array
    ) -> None:
        self.counts, self._spaces, self._scratch = Counts(), spaces, scratch
        fields = [(OBSERVATION + entry.tensor, entry.tensor_type.dtype, entry.shape) for entry in spaces.observations]
        self._dtype = np.dtype([*fields, (ARM, np.int32, (1,)), (REWARD, np.float32, ())])
        self.pulls = np.zeros(spaces.actions[0].choices, np.int64)
        self.exploration: Counter[tuple[float, ...]] = Counter()
        parts, changed, known_hashes = [], 0, learnt["hash"].copy()
        for lines, values in joined(logs, rewards, self.counts, spaces):
            steps = reading.blaming_line(lines, self._converted)
            steps[REWARD] = values
            self.pulls += np.bincount(steps[ARM][:, 0], minlength=len(self.pulls))
            self.exploration.update(map(_sampling, lines))
            records = np.empty(len(lines), LEARNT)
            records["hash"], records["reward"] = decision_hashes(lines), values
            at = np.searchsorted(known_hashes, records["hash"])
            is_new = at == np.searchsorted(known_hashes, records["hash"], side="right")
            changed += int((learnt["reward"][at[~is_new]] != records["reward"][~is_new]).sum())
            scratch.write(steps[is_new].tobytes())
            parts.append(records[is_new])
        if changed:
            raise InputError(
                f"{changed:,} decisions have other rewards than when the run learnt from them, and it cannot unlearn. "
                "To count late rewards, train on all the logs again, with --force in place of --resume."
            )
        self.decisions = np.concatenate(parts)
        self.known = self.counts.used - len(self.decisions)

    def batches(self, size: int, total: int) -> Iterator[dict[str, Array]]:
        """Yields `total` steps in log order, repeating the log as needed. The last batch may be short."""
        self._scratch.seek(0)
        for done in range(0, total, size):
            data, wanted = b"", min(size, total - done) * self._dtype.itemsize
            while len(data := data + self._scratch.read(wanted - len(data))) < wanted:
                self._scratch.seek(0)
            steps = np.frombuffer(data, self._dtype)
            yield {name: steps[name].copy() for name in self._dtype.names or ()}

    def _converted(self, lines: Sequence[Line]) -> Array:
        steps, (observations, (action,)) = (
            np.zeros(len(lines), self._dtype),
            (self._spaces.observations, self._spaces.actions),
        )
        for entry, values in zip(observations, reading.observations(observations, lines), strict=True):
            steps[OBSERVATION + entry.tensor] = values
        steps[ARM] = reading.actions([action], lines)[0].reshape(-1, 1) - np.array(action.start)
        return steps


def _sampling(line: Line) -> tuple[float, ...]:
    values = (line.record.get(name) for name in ("epsilon", "temperature"))
    return tuple(value if isinstance(value, int | float) else 0.0 for value in values)
