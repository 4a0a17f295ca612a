"""Layers, written with only the ops that every onnxruntime provider runs."""

import math

import numpy as np
import tensorflow as tf

from rlserve.training.config import Config
from rlserve.training.nn.weights import Weights, constant, orthogonal
from rlserve_exporters.sampling.tensorflow.distributions import Tensor

LAYER_NORM = "_norm_"
"""A substring of the name of every layer normalisation variable."""

_ACTIVATIONS = {"tanh": tf.tanh, "relu": tf.nn.relu, "elu": tf.nn.elu, "silu": lambda x: x * tf.sigmoid(x)}


def dense(w: Weights, name: str, x: Tensor, units: int, gain: float = math.sqrt(2)) -> Tensor:
    kernel = w(f"{name}_kernel", (x.shape[-1], units), orthogonal(gain))
    return x @ kernel + w(f"{name}_bias", (units,), constant(0))


def layer_norm(w: Weights, name: str, x: Tensor) -> Tensor:
    centred = x - tf.reduce_mean(x, axis=-1, keepdims=True)
    unit = centred / tf.sqrt(tf.reduce_mean(centred * centred, axis=-1, keepdims=True) + 1e-5)
    shape = (x.shape[-1],)
    return unit * w(f"{name}{LAYER_NORM}gain", shape, constant(1)) + w(f"{name}{LAYER_NORM}bias", shape, constant(0))


def mlp(w: Weights, name: str, x: Tensor, config: Config) -> Tensor:
    for index, units in enumerate(config.hidden):
        x = dense(w, f"{name}_{index}", x, units)
        if config.layer_norm:
            x = layer_norm(w, f"{name}_{index}", x)
        x = _ACTIVATIONS[config.activation](x)
    return x


def cnn(w: Weights, name: str, image: Tensor) -> Tensor:
    """Encodes images `[B, H, W, C]` with the Atari network of Mnih et al. (2015), or a smaller one."""
    large = min(image.shape[1:3]) >= 36
    layers = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 2), (32, 3, 2)]
    for index, (filters, size, stride) in enumerate(layers):
        shape = (size, size, image.shape[-1], filters)
        kernel = w(f"{name}_conv_{index}_kernel", shape, orthogonal(math.sqrt(2)))
        image = tf.nn.conv2d(image, kernel, stride, "VALID" if large else "SAME")
        image = tf.nn.relu(tf.nn.bias_add(image, w(f"{name}_conv_{index}_bias", (filters,), constant(0))))
    return tf.nn.relu(dense(w, f"{name}_dense", flatten(image), 512 if large else 64))


def state_shape(cell: str, size: int) -> tuple[int, ...]:
    return (2, size) if cell == "lstm" else (size,)


def recurrent_step(w: Weights, name: str, cell: str, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the cell's output and next state. An LSTM's state is `[B, 2, H]`, h then c; a GRU's is `[B, H]`."""
    size = state.shape[-1]
    gates = 4 if cell == "lstm" else 3
    # An LSTM starts with its forget gate mostly open, so that early gradients reach back in time.
    bias = np.repeat([0, 1, 0, 0], size) if cell == "lstm" else 0.0
    from_input = x @ w(f"{name}_input_kernel", (x.shape[-1], gates * size), orthogonal(math.sqrt(gates)))
    from_input += w(f"{name}_bias", (gates * size,), constant(bias))
    kernel = w(f"{name}_state_kernel", (size, gates * size), orthogonal(1))
    if cell == "gru":
        (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = (tf.split(y, 3, 1) for y in (from_input, state @ kernel))
        new = tf.tanh(new_x + tf.sigmoid(reset_x + reset_h) * new_h)
        h = new + tf.sigmoid(keep_x + keep_h) * (state - new)
        return h, h
    h, c = tf.split(tf.reshape(state, [-1, 2 * size]), 2, axis=1)
    write, keep, new, show = tf.split(from_input + h @ kernel, 4, axis=1)
    c = tf.sigmoid(keep) * c + tf.sigmoid(write) * tf.tanh(new)
    h = tf.sigmoid(show) * tf.tanh(c)
    return h, tf.stack([h, c], axis=1)


def recurrent_scan(w: Weights, name: str, cell: str, xs: Tensor, state: Tensor, starts: Tensor = None) -> Tensor:
    """Returns the cell's outputs `[B, L, H]` for `xs` `[B, L, F]`. The state resets where `starts` `[B, L]` is 1.

    This is a graph loop, for learning: unrolled, XLA would take half a minute to compile it.
    """
    keeps = 1 - (tf.zeros_like(xs[:, :, 0]) if starts is None else starts)

    def advance(carry: tuple[Tensor, Tensor], item: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        x, keep = item
        return recurrent_step(w, name, cell, x, carry[1] * tf.reshape(keep, [-1] + [1] * (state.shape.rank - 1)))

    first = (tf.zeros_like(state[:, 0] if cell == "lstm" else state), state)
    outputs, _ = tf.scan(advance, (tf.transpose(xs, [1, 0, 2]), tf.transpose(keeps)), first)
    return tf.transpose(outputs, [1, 0, 2])


def flatten(x: Tensor) -> Tensor:
    return x if x.shape.rank == 2 else tf.reshape(x, [-1, math.prod(x.shape[1:])])
