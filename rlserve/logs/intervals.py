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
    """The joint moments of a few columns, up to the third."""

    def __init__(self, columns: int) -> None:
        self.count = 0
        self._origin = np.zeros(columns)  # Powers are taken about the first rows' mean, so an offset costs no digits.
        self._sums = np.zeros((columns + 1,) * 3)  # Of the products of three entries of (1, row - origin).

    def add(self, *columns: Array) -> None:
        rows = np.stack(columns, axis=1)
        if not self.count:
            self._origin = rows.mean(axis=0)
        terms = np.column_stack([np.ones(len(rows)), rows - self._origin])
        self._sums += (terms.T[:, None] * terms.T) @ terms
        self.count += len(rows)

    @property
    def mean(self) -> Array:
        return self._origin + self._sums[0, 0, 1:] / self.count

    def central(self, gradient: Sequence[float]) -> tuple[float, float]:
        """Returns the second and third central moments of `row @ gradient`."""
        centred = np.array([-np.dot(gradient, self._sums[0, 0, 1:]) / self.count, *gradient])
        squares = self._sums @ centred @ centred / self.count
        return max(0.0, float(squares[0])), float(squares @ centred)

    def error(self, gradient: Sequence[float]) -> float:
        """Returns the standard error of a function of the means with this gradient, by the delta method."""
        return math.sqrt(self.central(gradient)[0] / max(1, self.count - 1))

    def interval(self, value: float, gradient: Sequence[float]) -> Interval:
        """Returns the score interval of a function of the means, which has this value and gradient.

        A sample that lacks its share of rare, large terms has both a low mean and a low variance, so `value ± z error`
        misses on that side. Like Wilson's, this interval tests each candidate `m` with the variance that the terms
        would have if `m` were true. Tilting the sample to that mean gives `second + (m - value) third / second`.
        """
        second, third = self.central(gradient)
        shift = _Z**2 * third / (2 * second * self.count) if second else 0.0
        margin = math.hypot(_Z * self.error(gradient), shift)
        return Interval(value, value + shift - margin, value + shift + margin)
