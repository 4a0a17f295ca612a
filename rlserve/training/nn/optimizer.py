"""Adam with gradient clipping, schedules, and the loop that runs many updates in one call."""

import math
from collections.abc import Callable, Mapping

import tensorflow as tf

from rlserve.training.config import Schedule
from rlserve.training.nn.weights import Variables
from rlserve_exporters.sampling.tensorflow.distributions import Tensor

Metrics = dict[str, Tensor]
"""Scalars by statistics tag. The one under `LOSS` is minimised."""

LOSS = "Losses/Loss"

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-5


def scheduled(value: float, schedule: Schedule, progress: float) -> float:
    """Returns the scheduled value: `value` at the start, falling to 0 at the end unless the schedule is constant."""
    progress = min(progress, 1.0)
    return value * {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]


class Adam(tf.Module):  # type: ignore[misc]
    """TensorFlow's fused Adam op, with its moments kept under the names of their variables."""

    def __init__(self, variables: Variables, max_grad_norm: float) -> None:
        super().__init__()
        learnt = {name: variable for name, variable in variables.items() if variable.trainable}
        self._learnt: Callable[[], Variables] = lambda: learnt  # The closure hides them from the checkpoint.
        self._max_grad_norm = max_grad_norm
        self.updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.first = {name: tf.Variable(tf.zeros_like(v), trainable=False) for name, v in learnt.items()}
        self.second = {name: tf.Variable(tf.zeros_like(v), trainable=False) for name, v in learnt.items()}

    def minimize(self, objective: Callable[[Tensor], Metrics], count: int, learning_rate: Tensor) -> Metrics:
        """Takes a step on each of `objective(0)` to `objective(count - 1)`, and returns the mean metrics.

        Call it inside a `tf.function`. The loop stays in the graph, as a call costs more than a small update.
        """
        tags: list[str] = []

        def update(index: Tensor) -> Tensor:
            with tf.GradientTape() as tape:
                metrics = objective(index)
            self._apply(tape.gradient(metrics[LOSS], self._learnt()), learning_rate)
            tags[:] = metrics
            return tf.stack(list(metrics.values()))

        each = tf.map_fn(update, tf.range(count), fn_output_signature=tf.float32, parallel_iterations=1)
        return dict(zip(tags, tf.unstack(tf.reduce_mean(each, axis=0), len(tags)), strict=True))

    def _apply(self, gradients: Mapping[str, Tensor], learning_rate: Tensor) -> None:
        names = [name for name, gradient in gradients.items() if gradient is not None]
        clipped, _ = tf.clip_by_global_norm([gradients[name] for name in names], self._max_grad_norm)
        updates = tf.cast(self.updates.assign_add(1), tf.float32)
        for name, gradient in zip(names, clipped, strict=True):
            tf.raw_ops.ResourceApplyAdam(
                var=self._learnt()[name].handle,
                m=self.first[name].handle,
                v=self.second[name].handle,
                beta1_power=_BETA_1**updates,
                beta2_power=_BETA_2**updates,
                lr=learning_rate,
                beta1=_BETA_1,
                beta2=_BETA_2,
                epsilon=_EPSILON,
                grad=gradient,
            )
