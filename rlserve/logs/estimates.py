"""Estimates a one-step policy's value from another policy's logged decisions, by importance weighting.

With `w = new(action | obs) / logged(action | obs)`, the inverse propensity score is `mean(w r)`, which is unbiased,
and its self-normalised form is `mean(w r) / mean(w)`, which trades a small bias for less variance.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from rlserve.logs import reading
from rlserve.logs.reading import Line
from rlserve_runtime.acting.batch import BatchInputs, BatchRunner
from rlserve_runtime.engines.options import Sampling, resolve
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import PROBS, Manifest
from rlserve_runtime.format.snapshot import RequestedOptions
from rlserve_runtime.support.arrays import Array

LEAST_EFFECTIVE = 100
"""Below this effective sample size, a normal confidence interval is unreliable."""

_MOST_UNSEEN = 0.01
_STANDARD_ERRORS = 4
_Z = NormalDist().inv_cdf(0.975)
_LEAST_LOG_PROB = -100.0  # No float32 probability is much smaller than this, and squared weights must stay finite.


@dataclass(frozen=True)
class Interval:
    """An estimate, and the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    """The off-policy estimates of a policy's mean reward.

    Attributes:
        snips, gain: None if the policy would take none of the logged actions. `gain` is `snips` minus `logged`.
        logged: The mean reward that the log's own decisions got.
        mean_weight: Near 1 if the log covers every action that the policy would take.
        doubts: The reasons why the estimate is unreliable. Empty if there are none.
    """

    ips: Interval
    snips: Interval | None
    logged: Interval
    gain: Interval | None
    effective_sample_size: float
    mean_weight: float
    max_weight: float
    doubts: tuple[str, ...]


class Moments:
    """The mean and covariance of `(w, w r, r)`, merged a chunk at a time (Chan et al., 1979)."""

    def __init__(self) -> None:
        self.count, self.mean, self._scatter = 0, np.zeros(3), np.zeros((3, 3))
        self.max_weight = self.unseen = 0.0

    def add(self, weights: Array, rewards: Array, unseen: float = 0.0) -> None:
        rows = np.stack([weights, weights * rewards, rewards], axis=1)
        mean, total = rows.mean(axis=0), self.count + len(rows)
        shift, centred = mean - self.mean, rows - mean
        self._scatter += centred.T @ centred + np.outer(shift, shift) * (self.count * len(rows) / total)
        self.count, self.mean = total, self.mean + shift * (len(rows) / total)
        self.max_weight, self.unseen = max(self.max_weight, float(weights.max())), self.unseen + unseen

    def error(self, gradient: Sequence[float]) -> float:
        """Returns the standard error of a function of the means with this gradient, by the delta method."""
        variance = float(np.dot(gradient, self._scatter @ gradient)) / max(1, self.count - 1)
        return math.sqrt(max(0.0, variance) / self.count)

    def estimate(self) -> Estimate:
        weight, ips, logged = self.mean.tolist()
        snips = gain = None
        effective = 0.0
        if weight > 1e-100:
            ratio = ips / weight
            snips = self._interval(ratio, [-ratio / weight, 1 / weight, 0])
            gain = self._interval(ratio - logged, [-ratio / weight, 1 / weight, -1])
            effective = self.count / (1 + float(self._scatter[0, 0]) / self.count / weight**2)
        return Estimate(
            ips=self._interval(ips, [0, 1, 0]),
            snips=snips,
            logged=self._interval(logged, [0, 0, 1]),
            gain=gain,
            effective_sample_size=effective,
            mean_weight=weight,
            max_weight=self.max_weight,
            doubts=tuple(self._doubts(weight, effective)),
        )

    def _interval(self, value: float, gradient: Sequence[float]) -> Interval:
        margin = _Z * self.error(gradient)
        return Interval(value, value - margin, value + margin)

    def _doubts(self, weight: float, effective: float) -> Iterable[str]:
        if self.unseen > _MOST_UNSEEN * self.count:
            yield (
                f"{self.unseen / self.count:.0%} of this policy's choices had no chance of being logged, as those "
                "decisions were made without exploration. Log with an epsilon or a temperature above 0."
            )
        elif abs(weight - 1) > max(_MOST_UNSEEN, _STANDARD_ERRORS * self.error([1, 0, 0])):
            yield (
                f"The weights average {weight:.3g}, not 1. Either the log rarely has the actions of this policy, or "
                "only some actions got rewards. Log with a higher epsilon, or pass --missing-reward."
            )
        if effective < LEAST_EFFECTIVE:
            yield (
                f"The effective sample size is {effective:.3g}, below {LEAST_EFFECTIVE}. "
                "Log more decisions, or log with a higher epsilon."
            )


def estimate(
    verified: VerifiedPolicy, requested: RequestedOptions, chunks: Iterable[tuple[list[Line], Array]]
) -> Estimate:
    """Estimates the policy's value at the requested temperature and epsilon, with each decision's logged mask."""
    manifest, name = verified.manifest, verified.file.name
    extras = tuple(PROBS + action.tensor for action in manifest.actions)
    if manifest.state:
        raise InputError(f"{name} is recurrent, and a log can judge only a one-step policy. Evaluate it with --env.")
    if not set(extras) <= set(manifest.extras):
        raise InputError(
            f"{name} has a continuous action, and does not give the density of one that it did not choose. "
            "A log can judge only discrete actions. Evaluate it with --env."
        )
    chances = functools.partial(
        _chances, manifest, BatchRunner(verified, extras), resolve(verified.manifest, requested).sampling
    )
    moments = Moments()
    for lines, rewards in chunks:
        new, log_probs = reading.blaming_line(lines, chances), np.array(reading.column("log_prob", lines), np.float64)
        for row in np.flatnonzero(~((log_probs <= 1e-4) & (log_probs >= _LEAST_LOG_PROB)))[:1].tolist():
            raise InputError(f"In {lines[row].place}, log_prob is {log_probs[row]}, which no discrete choice has.")
        certain = [line.record.get("temperature", 0) == line.record.get("epsilon", 0) == 0 for line in lines]
        moments.add(new * np.exp(-log_probs), rewards, float((1 - new)[certain].sum()))
    return moments.estimate()


def _chances(manifest: Manifest, runner: BatchRunner, sampling: Sampling, lines: Sequence[Line]) -> Array:
    """Returns the probability of each logged action under the new policy."""
    zeros, obs = [0] * len(lines), reading.observations(manifest.observations, lines)
    probs = runner.decide(
        BatchInputs(zeros, zeros, zeros, sampling, [], obs, reading.masks(manifest.actions, lines))
    ).extras
    chances = np.ones(len(lines))
    for action, taken in zip(manifest.actions, reading.actions(manifest.actions, lines), strict=True):
        columns = taken.reshape(len(lines), -1) - np.array(action.start) + action.branch_starts
        chances *= np.take_along_axis(probs[PROBS + action.tensor], columns, axis=1).prod(axis=1, dtype=np.float64)
    return chances
