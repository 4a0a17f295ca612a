"""The doubly robust estimator's reward model: a ridge regression on the observation for each choice.

The estimator is unbiased with any model that has not seen the row that it predicts. A better one only narrows the
interval, so this one is built to be cheap, and to do no harm where the observation says little.
"""

import math

import numpy as np

from rlserve_runtime.support.arrays import Array

_FOLDS = 4
_MOST_FEATURES, _MOST_ENTRIES = 64, 2**17
_MOST_DEVIATIONS = 5


class RewardModel:
    """Predicts each batch by cross-fitting: a fold's model is fitted on the other folds, and on all earlier batches."""

    def __init__(self, features: Array, choices: int) -> None:
        """Takes the first batch's features [B, F], which fix their scale, and the number of choices in all branches."""
        self._centre, spread = features.mean(axis=0, dtype=np.float64), features.std(axis=0, dtype=np.float64)
        self._spread = np.where(spread > 0, spread, 1)
        self._width = min(features.shape[1], _MOST_FEATURES, math.isqrt(_MOST_ENTRIES // choices) or 1)
        self._origin: float | None = None
        self._gram = np.zeros((choices, self._width + 2, self._width + 2))  # Of (1, features, reward - origin).

    def cross_fit(self, features: Array, taken: Array, rewards: Array) -> Array:
        """Returns each choice's predicted reward [B, A], and learns from the choices `taken` [B, branches]."""
        if self._origin is None:  # Subtracting it keeps the digits of rewards that are large and close together.
            self._origin = float(np.median(rewards))
        rows = np.column_stack([np.ones(len(rewards)), self._scaled(features), rewards - self._origin])
        folds = [slice(start, None, _FOLDS) for start in range(_FOLDS)]
        grams = [self._gram_of(rows[fold], taken[fold]) for fold in folds]
        predictions = np.empty((len(rows), len(self._gram)))
        for fold, own in zip(folds, grams, strict=True):
            others = sum((gram for gram in grams if gram is not own), self._gram)
            predictions[fold] = rows[fold, :-1] @ _coefficients(others).T
        self._gram += sum(grams)
        return predictions + self._origin

    def _scaled(self, features: Array) -> Array:
        """Standardises the features, and averages neighbours where there are too many."""
        scaled = np.clip((features - self._centre) / self._spread, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        edges = np.linspace(0, features.shape[1], self._width + 1).astype(np.int64)
        return np.add.reduceat(scaled, edges[:-1], axis=1) / np.sqrt(np.diff(edges))

    def _gram_of(self, rows: Array, taken: Array) -> Array:
        gram = np.zeros_like(self._gram)
        for branch in taken.T:
            for choice in np.unique(branch):
                own = rows[branch == choice]
                gram[choice] = own.T @ own
        return gram


def _coefficients(gram: Array) -> Array:
    """Returns each choice's intercept and slopes [A, 1 + F], from the Gram matrices of (1, features, reward).

    The slopes are shrunk by the positive-part James-Stein factor, so that those which fit only noise vanish.
    """
    counts, sums = gram[:, 0, 0], gram[:, 0, 1:]
    means = sums / np.maximum(counts, 1)[:, None]
    scatter = gram[:, 1:, 1:] - sums[:, :, None] * means[:, None]
    xx, xy, yy = scatter[:, :-1, :-1], scatter[:, :-1, -1], scatter[:, -1, -1]
    inverse = np.linalg.inv(xx + np.eye(xx.shape[1]))
    slopes, freedom = np.einsum("aij,aj->ai", inverse, xy), np.einsum("aij,aji->a", inverse, xx)
    explained, spare = (slopes * xy).sum(axis=1), counts - 1 - freedom
    by_chance = freedom * (yy - explained) / np.maximum(spare, 1)
    useful = (spare > freedom) & (explained > np.maximum(by_chance, 0))
    slopes *= np.where(useful, 1 - by_chance / np.where(useful, explained, 1), 0)[:, None]
    overall = sums[:, -1].sum() / max(counts.sum(), 1)  # It counts as one more reward, so an unseen choice has a mean.
    intercepts = (sums[:, -1] + overall) / (counts + 1) - (slopes * means[:, :-1]).sum(axis=1)
    return np.column_stack([intercepts, slopes])
