"""Running means and variances. They live among the weights, so no checkpoint or export can lose them."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from rlserve.training.nn.weights import STATISTIC, Shape, Variables, Weights, constant
from rlserve_exporters.sampling.tensorflow.distributions import Tensor
from rlserve_runtime.format.manifest import OBSERVATION, Entry
from rlserve_runtime.support.arrays import Array

_CLIP = 10.0  # In standard deviations.


def moments(w: Weights, name: str, shape: Shape) -> tuple[Tensor, Tensor]:
    """Returns the running mean and standard deviation stored under `name`."""
    w(f"{STATISTIC}{name}_count", (), constant(0))
    variance = w(f"{STATISTIC}{name}_variance", shape, constant(1))
    return w(f"{STATISTIC}{name}_mean", shape, constant(0)), tf.sqrt(variance + 1e-8)


def normalize(w: Weights, name: str, x: Tensor) -> Tensor:
    mean, stddev = moments(w, name, tuple(x.shape[1:]))
    return tf.clip_by_value((x - mean) / stddev, -_CLIP, _CLIP)


def magnitude(w: Weights, name: str) -> Tensor:
    """Returns a scalar's running root mean square. Dividing by the stddev alone would inflate a large, steady value."""
    mean, stddev = moments(w, name, ())
    return tf.sqrt(mean * mean + stddev * stddev)


def observe(variables: Variables, name: str, batch: Tensor) -> None:
    """Merges `batch` into the moments stored under `name` (Chan et al., 1979)."""
    stored = [variables[f"{STATISTIC}{name}_{part}"] for part in ("count", "mean", "variance")]
    count, mean, variance = (tf.cast(variable, tf.float64) for variable in stored)
    rows = tf.reshape(tf.cast(batch, tf.float64), [-1, *mean.shape])
    batch_mean, batch_variance = tf.nn.moments(rows, axes=[0])
    share, shift = rows.shape[0] / (count + rows.shape[0]), batch_mean - mean
    variance = (1 - share) * variance + share * batch_variance + share * (1 - share) * shift * shift
    for variable, value in zip(stored, (count + rows.shape[0], mean + share * shift, variance), strict=True):
        variable.assign(tf.cast(value, tf.float32))


def _without_outliers(variables: Variables, name: str, batch: Tensor) -> Tensor:
    """Clips values that lie far outside both the bulk of this batch and the spread of earlier batches.

    Otherwise one reading of 1e6 would make the stddev so large that every ordinary value normalises to 0. The network
    sees such a reading clipped in any case.
    """
    count, variance = (tf.cast(variables[f"{STATISTIC}{name}_{part}"], tf.float64) for part in ("count", "variance"))
    rows = tf.reshape(tf.cast(batch, tf.float64), [-1, *variance.shape])
    if rows.shape[0] < 4:
        return rows
    ignored = rows.shape[0] // 20 + 1  # The number of rows ignored at each end.
    columns = tf.cast(tf.transpose(tf.reshape(rows, [rows.shape[0], -1])), tf.float32)
    high, low = (
        tf.reshape(tf.cast(sign * tf.math.top_k(sign * columns, ignored + 1).values[:, -1], tf.float64), rows.shape[1:])
        for sign in (1.0, -1.0)
    )
    reach = _CLIP * tf.maximum(high - low, tf.sqrt(variance) * tf.sign(count))
    reach = tf.where(reach > 0, reach, tf.cast(_CLIP, tf.float64))  # With no spread yet, use a fixed distance.
    return tf.clip_by_value(rows, low - reach, high + reach)


class OutlierLimit:
    """Ten times the third largest magnitude that each column has had.

    So one or two glitches are past the limit, and a rare large value is within it from its third time on.
    """

    def __init__(self) -> None:
        self.largest: Array = np.empty(0, np.float32)

    def updated(self, rows: Array) -> Array:
        """Takes in these rows, and returns the limit of each column."""
        seen = np.concatenate([self.largest, np.abs(rows)]) if self.largest.size else np.abs(rows)
        self.largest = np.sort(seen, axis=0)[-3:]
        return _CLIP * np.where(self.largest[0] > 0, self.largest[0], 1).astype(np.float64)

    def clipped(self, rewards: Array) -> Array:
        """Takes in rewards of any shape as one column, and clips them."""
        limit = self.updated(rewards.ravel())
        return np.asarray(rewards.clip(-limit, limit), rewards.dtype)


def observe_inputs(variables: Variables, inputs: Mapping[str, Tensor]) -> None:
    """Updates the normaliser of each observation that has one.

    Only observations are clipped here. Rewards pass an `OutlierLimit`, and their scale must cover all that it leaves.
    """
    for name, batch in inputs.items():
        if name.startswith(OBSERVATION) and f"{STATISTIC}{name}_count" in variables:
            observe(variables, name, _without_outliers(variables, name, batch))


def typical_observations(variables: Variables, entries: Sequence[Entry]) -> dict[str, tuple[Array, Array]]:
    stems = {entry.name: f"{STATISTIC}{OBSERVATION}{entry.tensor}" for entry in entries}
    return {
        name: (variables[f"{stem}_mean"].numpy(), np.sqrt(variables[f"{stem}_variance"].numpy()))
        for name, stem in stems.items()
        if f"{stem}_mean" in variables
    }
