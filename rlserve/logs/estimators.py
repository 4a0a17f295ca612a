"""Off-policy estimators of a one-step policy's mean reward, over batches of arrays.

With `w = new(action | obs) / logged(action | obs)`, the inverse propensity score is `mean(w r)`, which is unbiased,
and its self-normalised form is `mean(w r) / mean(w)`, which trades a small bias for less variance. With a model `q` of
the reward, the doubly robust estimate is `mean(E_new[q] + w (r - q))` (Dudík, Langford and Li, 2011).
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlserve.logs.intervals import Interval, Moments
from rlserve.logs.reward_model import RewardModel
from rlserve_runtime.support.arrays import Array

LEAST_EFFECTIVE = 100
"""Below this effective sample size, a confidence interval is unreliable."""

_LEAST_UNUSUAL = 10  # The textbook's least number of successes for an interval of a proportion.
_MOST_UNSEEN = 0.01
_STANDARD_ERRORS = 4
_ROUNDING = 1e-6  # Probabilities are float32.
_COUNTED_REWARDS = 16


class Batch(NamedTuple):
    """B logged decisions. The choices of all discrete branches lie side by side in A columns.

    Attributes:
        features: [B, F], the observations.
        taken: [B, branches], the column of each logged choice.
        propensities: [B], the probability with which the logged action was taken.
        explored: [B], False where no other action had a chance.
        probs: [B, policies, A], the probabilities of the policies that are being judged.
    """

    features: Array
    taken: Array
    propensities: Array
    explored: Array
    rewards: Array
    probs: Array


@dataclass(frozen=True)
class Estimate:
    """The off-policy estimates of a policy's mean reward.

    Attributes:
        snips, gain: None if the policy would take none of the logged actions. `gain` is `snips` minus `logged`.
        dr, dr_gain: The doubly robust estimate, and that minus `logged`.
        logged: The mean reward that the log's own decisions got.
        mean_weight: Near 1 if the log covers every action that the policy would take.
        doubts: The reasons why the estimate is unreliable. Empty if there are none.
    """

    ips: Interval
    snips: Interval | None
    dr: Interval
    logged: Interval
    gain: Interval | None
    dr_gain: Interval
    effective_sample_size: float
    mean_weight: float
    max_weight: float
    doubts: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    """Two policies on the same decisions.

    Attributes:
        gain: The doubly robust estimate of the new policy's mean reward minus the older one's.
        same: Whether they gave every action the same probability in every decision. The gain is then 0.
    """

    old: Estimate
    new: Estimate
    gain: Interval
    same: bool

    @property
    def worse(self) -> bool:
        """Whether the new policy earns significantly less. Of those that earn the same, 2.5% seem to."""
        return self.gain.high < 0


def estimate(batches: Iterable[Batch]) -> Estimate:
    """Estimates the value of the batches' only policy."""
    estimator = _Estimator()
    for batch, predictions in _with_predictions(batches):
        estimator.add(batch, batch.probs[:, 0], predictions)
    return estimator.estimate()


def compare(batches: Iterable[Batch]) -> Comparison:
    """Compares the batches' two policies, the older one first. Pairing cancels the noise where they agree."""
    old, new, gains, same = _Estimator(), _Estimator(), Moments(1), True
    for batch, predictions in _with_predictions(batches):
        before, after = batch.probs[:, 0], batch.probs[:, 1]
        differ = np.abs(after - before).max(axis=1) > _ROUNDING
        gains.add(np.where(differ, new.add(batch, after, predictions) - old.add(batch, before, predictions), 0))
        same &= not differ.any()
    return Comparison(old.estimate(), new.estimate(), gains.interval(float(gains.mean[0]), [1]), same)


def _with_predictions(batches: Iterable[Batch]) -> Iterator[tuple[Batch, Array]]:
    model = None
    for batch in batches:
        model = model or RewardModel(batch.features, batch.probs.shape[2])
        yield batch, model.cross_fit(batch.features, batch.taken, batch.rewards)


class _Estimator:
    """Gathers one policy's sums."""

    def __init__(self) -> None:
        self._moments = Moments(4)  # Of (w, w (r - origin), r, the doubly robust term).
        self._origin = 0.0  # A typical reward. Without it, large rewards would make w r a near copy of w.
        self._max_weight = self._unseen = 0.0
        self._common_rewards: Counter[float] = Counter()

    def add(self, batch: Batch, probs: Array, predictions: Array) -> Array:
        """Returns each decision's doubly robust term. An action's predicted reward is the mean over its branches."""
        chances = np.take_along_axis(probs, batch.taken, axis=1).prod(axis=1, dtype=np.float64)
        weights, rewards = chances / batch.propensities, batch.rewards
        expected = (probs * predictions).sum(axis=1) / probs.sum(axis=1, dtype=np.float64)
        residuals = rewards - np.take_along_axis(predictions, batch.taken, axis=1).mean(axis=1)
        terms: Array = expected + weights * residuals
        if not self._moments.count:
            self._origin = float(np.median(rewards))
        self._moments.add(weights, weights * (rewards - self._origin), rewards, terms)
        self._max_weight = max(self._max_weight, float(weights.max()))
        self._unseen += float((1 - chances)[~batch.explored].sum())
        self._common_rewards.update(rewards.tolist())
        self._common_rewards = Counter(dict(self._common_rewards.most_common(_COUNTED_REWARDS)))
        return terms

    def estimate(self) -> Estimate:
        moments, origin = self._moments, self._origin
        weight, weighted, logged, dr = moments.mean.tolist()
        snips = gain = None
        effective = 0.0
        if weight > 1e-50:
            ratio = weighted / weight
            snips = moments.interval(origin + ratio, [-ratio / weight, 1 / weight, 0, 0])
            gain = moments.interval(origin + ratio - logged, [-ratio / weight, 1 / weight, -1, 0])
            effective = moments.count / (1 + moments.variance([1, 0, 0, 0]) / weight**2)
        return Estimate(
            ips=moments.interval(origin * weight + weighted, [origin, 1, 0, 0]),
            snips=snips,
            dr=moments.interval(dr, [0, 0, 0, 1]),
            logged=moments.interval(logged, [0, 0, 1, 0]),
            gain=gain,
            dr_gain=moments.interval(dr - logged, [0, 0, -1, 1]),
            effective_sample_size=effective,
            mean_weight=weight,
            max_weight=self._max_weight,
            doubts=tuple(self._doubts(weight, effective)),
        )

    def _doubts(self, weight: float, effective: float) -> Iterator[str]:
        count = self._moments.count
        if self._unseen > _MOST_UNSEEN * count:
            yield (
                f"{self._unseen / count:.0%} of this policy's choices had no chance of being logged, as those "
                "decisions were made without exploration. Log with an epsilon or a temperature above 0."
            )
        elif abs(weight - 1) > max(_MOST_UNSEEN, _STANDARD_ERRORS * self._moments.error([1, 0, 0, 0])):
            yield (
                f"The weights average {weight:.3g}, not 1. Either the log rarely has the actions of this policy, or "
                "only some actions got rewards. Log with a higher epsilon, or pass --missing-reward."
            )
        ((usual, times),) = self._common_rewards.most_common(1)
        if effective < LEAST_EFFECTIVE:
            yield (
                f"The effective sample size is {effective:.3g}, below {LEAST_EFFECTIVE}. "
                "Log more decisions, or log with a higher epsilon."
            )
        elif (unusual := effective * (1 - times / count)) < _LEAST_UNUSUAL:
            yield (
                f"Only {count - times:,} rewards are not {usual:g}. At these weights they count as {unusual:.2g}, "
                f"below {_LEAST_UNUSUAL}. Log more decisions, or log with a higher epsilon."
            )
