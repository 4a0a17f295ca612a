"""Confidence intervals for means of skewed terms, from moments that are gathered in one pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from rlserve_runtime.support.arrays import Array

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Interval:
    """An estimate, and the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float


class Moments:
    """The joint moments of a few columns, up to the fourth."""

    def __init__(self, columns: int) -> None:
        self.count = 0
        self._origin = np.zeros(columns)  # Powers are taken about the first rows' mean, so an offset costs no digits.
        self._sums = np.zeros((columns + 1,) * 4)  # Of the products of four entries of (1, row - origin).

    def add(self, *columns: Array) -> None:
        rows = np.stack(columns)
        if not self.count:
            self._origin = rows.mean(axis=1)
        entries = np.vstack([np.ones(rows.shape[1]), rows - self._origin[:, None]])
        pairs = (entries[:, None] * entries).reshape(-1, rows.shape[1])
        self._sums += (pairs @ pairs.T).reshape(self._sums.shape)
        self.count += rows.shape[1]

    @property
    def mean(self) -> Array:
        return self._origin + self._sums[0, 0, 0, 1:] / self.count

    def variance(self, gradient: Sequence[float]) -> float:
        """Returns the variance of `row @ gradient`."""
        centred = self._centred(gradient)
        return max(0.0, float(self._sums[0, 0] @ centred @ centred) / self.count)

    def error(self, gradient: Sequence[float]) -> float:
        """Returns the standard error of a function of the means with this gradient, by the delta method."""
        return math.sqrt(self.variance(gradient) / max(1, self.count - 1))

    def interval(self, value: float, gradient: Sequence[float]) -> Interval:
        """Returns the interval of a function of the means, which has this value and gradient.

        A sample that lacks its share of rare, large terms has both a low mean and a low variance, so `value ± z error`
        misses on that side. This takes the t statistic's quantiles from their Cornish-Fisher expansion, to order 1/n
        (Hall, The Bootstrap and Edgeworth Expansion, 1992). A bootstrap-t would find about the same ones by resampling.
        With no skewness or excess kurtosis, they are Student's.
        """
        n, error = self.count, self.error(gradient)
        if not error:
            return Interval(value, value, value)
        standard = self._centred(gradient) / math.sqrt(self.variance(gradient))
        cubes = self._sums @ standard @ standard @ standard / n
        # No sample passes these bounds, but rounding can where the terms hardly vary.
        skewness = float(np.clip(cubes[0], -math.sqrt(n), math.sqrt(n)))
        kurtosis = float(np.clip(cubes @ standard, 1, n)) - 3
        shift = skewness * (2 * _Z**2 + 1) / (6 * math.sqrt(n))
        stretch = (5 * skewness**2 * (4 * _Z**2 - 1) / 72 - kurtosis * (_Z**2 - 3) / 12 + (_Z**2 + 1) / 4) / n
        margin = _Z * (1 + stretch)
        return Interval(value, value + (shift - margin) * error, value + (shift + margin) * error)

    def _centred(self, gradient: Sequence[float]) -> Array:
        """Returns the vector whose product with (1, row - origin) is `(row - mean) @ gradient`."""
        return np.array([-np.dot(gradient, self._sums[0, 0, 0, 1:]) / self.count, *gradient])
