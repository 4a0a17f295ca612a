"""Calls into TensorFlow from a numpy training loop, as cheaply as its public API allows."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from rlserve_runtime.support.arrays import Array


def compiled(function: Callable[[dict[str, Any]], Mapping[str, Any] | None]) -> Callable[[Mapping[str, Any]], Any]:
    """Wraps `function` as a graph from numpy arrays to numpy arrays, by name. Names and shapes must not change.

    The graph is a concrete function of a flat list, since `tf.function`'s dispatch costs more than a small update.
    """
    concrete: Any = None
    inputs: list[str] = []
    outputs: list[str] = []

    def flat(*tensors: Any) -> list[Any]:
        results = function(dict(zip(inputs, tensors, strict=True))) or {}
        outputs[:] = results
        return list(results.values())

    def call(arrays: Mapping[str, Any]) -> dict[str, Array]:
        nonlocal concrete
        if concrete is None:
            inputs[:] = arrays
        tensors = [tf.constant(arrays[name]) for name in inputs]
        if concrete is None:
            concrete = tf.function(flat, autograph=False).get_concrete_function(*tensors)
        return {name: x.numpy() for name, x in zip(outputs, concrete(*tensors), strict=True)}

    return call
