"""Encodes raw observations of any supported space as one vector of features."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from rlserve.training.config import Config, SequenceEncoder
from rlserve.training.nn import layers
from rlserve.training.nn.normalizer import normalize
from rlserve.training.nn.weights import Weights
from rlserve_exporters.sampling.tensorflow.distributions import Tensor, one_hot
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import OBSERVATION, Entry
from rlserve_runtime.support.messages import suggest


def encode(
    w: Weights,
    config: Config,
    entries: Sequence[Entry],
    inputs: Mapping[str, Tensor],
    *,
    learning: bool = False,
    scope: str = "encoder",
) -> Tensor:
    """Returns the features `[B, F]`.

    Args:
        learning: Read sequences with a graph loop. Otherwise they are unrolled, as ONNX devices need.
        scope: Encoders with different scopes have their own layers, and share the normalisers.
    """
    parts = []
    for entry in entries:
        name, x = f"{scope}_{entry.tensor}", tf.cast(inputs[OBSERVATION + entry.tensor], tf.float32)
        if entry.sizes:
            x = one_hot(layers.flatten(x), entry.sizes, entry.start or ())
        elif entry.dtype == "uint8":
            x *= 1 / 255
        elif config.normalize:
            x = normalize(w, OBSERVATION + entry.tensor, x)
        if entry.name in config.sequences:
            steps = tf.reshape(x, [-1, entry.shape[0], (entry.choices or entry.size) // entry.shape[0]])
            x = _read_sequence(w, name, config.sequences[entry.name], steps, learning)
        elif is_image(entry):
            x = layers.cnn(w, name, _channels_last(x))
        parts.append(layers.flatten(x))
    return parts[0] if len(parts) == 1 else tf.concat(parts, axis=1)


def check_sequences(config: Config, entries: Sequence[Entry]) -> None:
    by_name = {entry.name: entry for entry in entries}
    for name in config.sequences:
        if name not in by_name:
            raise InputError(f"sequences names {name!r}, which is not an observation. {suggest(name, by_name)}")
        entry = by_name[name]
        sizes = np.reshape(entry.sizes, entry.shape) if entry.sizes else np.zeros(entry.shape)
        if not entry.shape or (sizes != sizes[0]).any():
            raise InputError(
                f"Observation {name!r} is not a sequence. Its first axis must be time, with one space at every step."
            )


def is_image(entry: Entry) -> bool:
    return entry.dtype == "uint8" and not entry.sizes and len(entry.shape) in (2, 3)


def _channels_last(image: Tensor) -> Tensor:
    if image.shape.rank == 3:
        return tf.reshape(image, [-1, *image.shape[1:], 1])
    # The channels are the shorter of the outer axes, as in stacked frames `[4, 84, 84]`.
    return tf.transpose(image, [0, 2, 3, 1]) if image.shape[1] < image.shape[3] else image


def _read_sequence(w: Weights, name: str, encoder: SequenceEncoder, steps: Tensor, learning: bool) -> Tensor:
    shape = layers.state_shape(encoder.cell, encoder.size)
    # Zeros with a batch axis, made without Shape ops, which would run on the CPU.
    state = tf.reshape(layers.flatten(steps)[:, :1] @ np.zeros((1, np.prod(shape)), np.float32), [-1, *shape])
    if learning:
        outputs = layers.recurrent_scan(w, name, encoder.cell, steps, state)
        return outputs if encoder.outputs == "all" else outputs[:, -1]
    each_output = []
    for x in tf.split(layers.flatten(steps), steps.shape[1], axis=1):
        output, state = layers.recurrent_step(w, name, encoder.cell, x, state)
        each_output.append(output)
    return tf.concat(each_output, axis=1) if encoder.outputs == "all" else each_output[-1]
