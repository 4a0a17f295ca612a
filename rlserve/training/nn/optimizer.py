"""Adam with gradient clipping, schedules, and the loop that runs many updates in one call."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rlserve.training.config import Schedule
from rlserve.training.nn.weights import Variables, joined, split_like
from rlserve_exporters.sampling.tensorflow.distributions import Tensor

Metrics = dict[str, Tensor]
"""Scalars by statistics tag. The one under `LOSS` is minimised."""

LOSS, LEARNING_RATE = "Losses/Loss", "Policy/Learning Rate"

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-5


def scheduled(value: float, schedule: Schedule, progress: float) -> float:
    """Returns the scheduled value: `value` at the start, falling to 0 at the end unless the schedule is constant."""
    progress = min(progress, 1.0)
    return value * {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]


class Adam(tf.Module):  # type: ignore[misc]
    """Adam (Kingma and Ba, 2015). Its moments are kept under the names of their variables."""

    def __init__(self, variables: Variables, max_grad_norm: float, jit: bool) -> None:
        super().__init__()
        learnt = {name: variable for name, variable in variables.items() if variable.trainable}
        self._variables: Callable[[], tuple[Variables, Variables]] = lambda: (variables, learnt)  # Not to be saved.
        self._max_grad_norm, self._jit = max_grad_norm, jit
        self.updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.first = {name: tf.Variable(tf.zeros_like(v), trainable=False) for name, v in learnt.items()}
        self.second = {name: tf.Variable(tf.zeros_like(v), trainable=False) for name, v in learnt.items()}

    def minimize_on(self, objective: Callable[[Variables, Variables], Metrics], batches: Variables) -> Metrics:
        """Takes a step on `objective(weights, batch)` for each of `batches`, which also holds the `LEARNING_RATE`."""
        stacked = {name: x for name, x in batches.items() if name != LEARNING_RATE}
        return self.minimize(
            lambda weights, i: objective(weights, {name: x[i] for name, x in stacked.items()}),
            next(iter(stacked.values())).shape[0],
            batches[LEARNING_RATE],
        )

    def minimize(self, objective: Callable[[Variables, Tensor], Metrics], count: int, learning_rate: Tensor) -> Metrics:
        """Takes a step on `objective(weights, i)` for each `i` below `count`, and returns the mean metrics.

        Call it inside a `tf.function`. The loop stays in the graph, as a call costs more than a small update. It
        works on one vector of all the weights, which halves what XLA has to compile.
        """
        variables, learnt = self._variables()
        tags: list[str] = []

        def update(i: Tensor, weights: Tensor, first: Tensor, second: Tensor, results: Any) -> tuple[Any, ...]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(weights)
                metrics = objective(variables | split_like(weights, learnt), i)
            tags[:] = metrics
            gradient = tape.gradient(metrics[LOSS], weights)
            gradient *= self._max_grad_norm / tf.maximum(tf.sqrt(tf.reduce_sum(gradient**2)), self._max_grad_norm)
            first += (1 - _BETA_1) * (gradient - first)
            second += (1 - _BETA_2) * (gradient * gradient - second)
            weights -= rates[i] * first / (tf.sqrt(second) + _EPSILON)
            return i + 1, weights, first, second, results.write(i, tf.stack(list(metrics.values())))

        def loop(*vectors: Tensor) -> tuple[Tensor, ...]:
            start = (0, *vectors, tf.TensorArray(tf.float32, count))
            _, *last, results = tf.while_loop(lambda i, *_: i < count, update, start, parallel_iterations=1)
            return *last, results.stack()

        t = tf.cast(self.updates.assign_add(count) - np.arange(count)[::-1], tf.float32)
        rates = learning_rate * tf.sqrt(1 - _BETA_2**t) / (1 - _BETA_1**t)
        groups = [[group[name] for name in learnt] for group in (learnt, self.first, self.second)]
        run = tf.function(loop, jit_compile=True, autograph=False) if self._jit else loop
        *vectors, results = run(*map(joined, groups))
        for group, vector in zip(groups, vectors, strict=True):
            for variable, value in zip(group, split_like(vector, learnt).values(), strict=True):
                variable.assign(value, read_value=False)
        return dict(zip(tags, tf.unstack(tf.reduce_mean(results, axis=0), len(tags)), strict=True))
