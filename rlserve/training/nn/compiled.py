"""Calls into TensorFlow from a numpy training loop, as cheaply as its public API allows."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def compiled(function: Callable[..., Any], jit: bool) -> Callable[..., Any]:
    """Wraps `function` as a graph that takes and returns numpy arrays. Their shapes must not change between calls."""
    concrete = None

    def call(*arguments: Any) -> Any:
        nonlocal concrete
        tensors = tf.nest.map_structure(tf.constant, arguments)
        if concrete is None:  # Calling the concrete function skips tf.function's slow dispatch.
            concrete = tf.function(function, jit_compile=jit, autograph=False).get_concrete_function(*tensors)
        return tf.nest.map_structure(lambda x: None if x is None else x.numpy(), concrete(*tensors))

    return call
