"""Runs the target policies, which a log is to judge, on its decisions, and makes the estimators' batches."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rlserve.logs import reading
from rlserve.logs.estimators import Batch
from rlserve.logs.reading import Line
from rlserve.logs.training_sample import decision_hashes, read_sample
from rlserve_runtime.acting.batch import BatchInputs, BatchRunner
from rlserve_runtime.engines.options import resolve
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import PROBS, Entry
from rlserve_runtime.format.policy_file import PolicyFile
from rlserve_runtime.format.snapshot import RequestedOptions
from rlserve_runtime.support.arrays import Array

_LEAST_LOG_PROB = -100.0  # No float32 probability is much smaller than this.
_LEAST_PROPENSITY = 1e-30  # No log is long enough to have a rarer action, and the fourth power of w r must be finite.
_ENOUGH_ROWS, _ENOUGH_BYTES = 1024, 2**22
_MOST_ONE_HOT = 64


def unsuitable(file: PolicyFile) -> str | None:
    """Returns the reason why no log can judge this policy, if there is one."""
    if file.manifest.state:
        return f"{file.name} is recurrent, and a log can judge only a one-step policy. Evaluate it with --env."
    if any(PROBS + action.tensor not in file.manifest.extras for action in file.manifest.actions):
        return (
            f"{file.name} has a continuous action, and does not give the density of one that it did not choose. "
            "A log can judge only discrete actions. Evaluate it with --env."
        )
    return None


class Target:
    """A policy at the temperature and epsilon that it would be served with.

    Attributes:
        last_made: The last line read that this policy wrote.
    """

    def __init__(self, verified: VerifiedPolicy, requested: RequestedOptions) -> None:
        if reason := unsuitable(verified.file):
            raise InputError(reason)
        self.manifest, self.sampling = verified.manifest, resolve(verified.manifest, requested).sampling
        self.last_made: Line | None = None
        self._extras = tuple(PROBS + action.tensor for action in self.manifest.actions)
        self._runner = BatchRunner(verified, self._extras)
        self._training_sample = read_sample(verified.file)
        self._last_learnt: Line | None = None

    @property
    def settings(self) -> str:
        return " and ".join(f"{name} {value:g}" for name, value in self.sampling.items())

    @property
    def doubts(self) -> tuple[str, ...]:
        if self._last_learnt is None:
            return ()
        return (
            f"It was trained on decisions of this log, such as {self._last_learnt.place}, so its estimate is too high. "
            "Use decisions that were logged later, or held out.",
        )

    def probs(self, obs: list[Array], lines: Sequence[Line]) -> Array:
        """Returns the probabilities [B, A] of all branches' choices, under each decision's logged mask."""
        zeros, masks = [0] * len(lines), reading.masks(self.manifest.actions, lines)
        extras = self._runner.decide(BatchInputs(zeros, zeros, zeros, self.sampling, [], obs, masks)).extras
        return np.hstack([extras[name] for name in self._extras])

    def recognise(self, lines: Sequence[Line]) -> None:
        """Notes the lines that the policy wrote, or was trained on."""
        made = (line for line in reversed(lines) if line.record["policy_id"] == self.manifest.id)
        self.last_made = next(made, self.last_made)
        if self._training_sample.size:
            for row in np.flatnonzero(np.isin(decision_hashes(lines), self._training_sample))[-1:].tolist():
                self._last_learnt = lines[row]


def batches(targets: Sequence[Target], chunks: Iterable[tuple[list[Line], Array]]) -> Iterator[Batch]:
    """Yields the chunks as batches. Short ones are merged, so that the reward model starts with enough rows."""
    parts: list[Batch] = []
    rows = 0
    for lines, rewards in chunks:
        parts.append(_batch(targets, lines, rewards))
        for target in targets:
            target.recognise(lines)
        rows += len(lines)
        if rows >= _ENOUGH_ROWS or rows * parts[0].features[0].nbytes >= _ENOUGH_BYTES:
            yield _merged(parts)
            parts, rows = [], 0
    if parts:
        yield _merged(parts)


def _merged(parts: Sequence[Batch]) -> Batch:
    return Batch(*map(np.concatenate, zip(*parts, strict=True)))


def _batch(targets: Sequence[Target], lines: Sequence[Line], rewards: Array) -> Batch:
    features, taken, probs = reading.blaming_line(lines, functools.partial(_arrays, targets))
    log_probs = np.array(reading.column("log_prob", lines), np.float64)
    for row in np.flatnonzero(~((log_probs <= 1e-4) & (log_probs >= _LEAST_LOG_PROB)))[:1].tolist():
        raise InputError(f"In {lines[row].place}, log_prob is {log_probs[row]}, which no discrete choice has.")
    certain = np.array([line.record.get("temperature", 0) == line.record.get("epsilon", 0) == 0 for line in lines])
    return Batch(features, taken, np.maximum(np.exp(log_probs), _LEAST_PROPENSITY), ~certain, rewards, probs)


def _arrays(targets: Sequence[Target], lines: Sequence[Line]) -> tuple[Array, Array, Array]:
    """Returns a batch's `features`, `taken` and `probs`. The targets have the same spaces."""
    manifest = targets[0].manifest
    obs = reading.observations(manifest.observations, lines)
    probs = np.stack([target.probs(obs, lines) for target in targets], axis=1)
    columns, first = [], 0
    for action, taken in zip(manifest.actions, reading.actions(manifest.actions, lines), strict=True):
        columns.append(taken.reshape(len(lines), -1) - np.array(action.start) + action.branch_starts + first)
        first += action.choices
    return np.hstack(list(map(_features, manifest.observations, obs))), np.hstack(columns), probs


def _features(entry: Entry, values: Array) -> Array:
    """Flattens an observation. A discrete one is one-hot, and shares the columns if it has too many values."""
    flat = values.reshape(len(values), -1)
    if not entry.sizes:
        return np.nan_to_num(flat.astype(np.float32), posinf=0, neginf=0)
    one_hot = np.zeros((len(flat), min(entry.choices, _MOST_ONE_HOT)), np.float32)
    np.put_along_axis(one_hot, (flat - np.array(entry.start) + entry.branch_starts) % _MOST_ONE_HOT, 1, axis=1)
    return one_hot
