"""Networks are plain functions that ask for their weights by name.

So one definition serves for making the variables, for learning, for a target network, and for acting with
the weights as graph inputs.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping

import numpy as np
import tensorflow as tf

from rlserve.training.nn.compiled import compiled
from rlserve_exporters.sampling.tensorflow.distributions import Tensor
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array

Shape = tuple[int, ...]
Init = Callable[[np.random.Generator, Shape], Array]
Weights = Callable[[str, Shape, Init], Tensor]
"""Returns the weight with the given name. The shape and the initialiser are used only when it is created."""

Variables = dict[str, Tensor]

STATISTIC = "stats_"
"""The prefix of weights that hold statistics, and are not trained by gradient descent."""


def lookup(values: Mapping[str, Tensor]) -> Weights:
    return lambda name, shape, init: values[name]


def create(use: Callable[[Weights], object], seed: int, beside: Container[str] = ()) -> Variables:
    """Runs `use` once, and returns a new variable for each weight that it asks for, except those in `beside`."""
    rng = np.random.default_rng(seed)
    variables: Variables = {}
    size = 0

    def weights(name: str, shape: Shape, init: Init) -> Tensor:
        nonlocal size
        if name not in variables:
            size += 4 * limits.size_of(shape)
            limits.MODEL.check(size, f"With its weights {name} of shape {list(shape)}, the network")
            value = init(rng, shape).astype(np.float32)
            variables[name] = tf.Variable(value, trainable=not name.startswith(STATISTIC), name=name)
        return variables[name]

    use(weights)
    return {name: variable for name, variable in variables.items() if name not in beside}


def joined(tensors: Iterable[Tensor]) -> Tensor:
    """Returns all the values as one vector."""
    return tf.concat([tf.reshape(each, [-1]) for each in tensors], axis=0)


def split_like(vector: Tensor, variables: Variables) -> dict[str, Tensor]:
    """Undoes `joined`."""
    parts = tf.split(vector, [math.prod(each.shape) for each in variables.values()])
    return {name: tf.reshape(part, each.shape) for part, (name, each) in zip(parts, variables.items(), strict=True)}


def reader(variables: Variables) -> Callable[[], dict[str, Array]]:
    """Returns a function that reads every variable's value in a single call into TensorFlow."""
    read = compiled(lambda _: {"all": joined(variables.values())})
    shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
    ends = [0, *itertools.accumulate(map(math.prod, shapes.values()))]

    def values() -> dict[str, Array]:
        vector = read({})["all"]
        return {name: vector[ends[i] : ends[i + 1]].reshape(shape) for i, (name, shape) in enumerate(shapes.items())}

    return values


def constant(value: float | Array) -> Init:
    return lambda rng, shape: np.full(shape, value)


def orthogonal(gain: float) -> Init:
    """Returns an initialiser that is orthogonal between the last axis and all the others (Saxe et al., 2014)."""

    def init(rng: np.random.Generator, shape: Shape) -> Array:
        rows, columns = int(np.prod(shape[:-1])), shape[-1]
        q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        q = q * np.sign(np.diag(r))
        return np.reshape(gain * (q if rows >= columns else q.T), shape)

    return init
