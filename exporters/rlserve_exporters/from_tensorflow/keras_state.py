"""Turns the internal state of a Keras model's recurrent layers into inputs and outputs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlserve_exporters.sampling.tensorflow.distributions import Tensor
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.processing import StateSpec


class LayerStates:
    """Exposes the state of stateful layers, and of layers that get one step of a sequence and no initial state.

    Otherwise a stateful layer would write to its own variables, and the others would start from zeros at every step.

    Attributes:
        specs: The state entries that the last run found.
        next: Their next values in that run, by key.
    """

    def __init__(self, model: Any) -> None:
        layers = list(_layers(model))
        # A Bidirectional layer reads later steps, so its input must be a window and it has no state to keep.
        windows = [inner for each in layers if isinstance(each, keras.layers.Bidirectional) for inner in _layers(each)]
        self._layers = [each for each in layers if isinstance(each, keras.layers.RNN) and each not in windows]
        self.specs: list[StateSpec] = []
        self.next: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def starting_from(self, given: Mapping[str, Tensor]) -> Iterator[None]:
        """Makes the layers start from the `given` states. A missing state starts as zeros."""
        self.specs, self.next = [], {}
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(_patched(layer, call=functools.partial(self._call, layer, given)))
            yield

    def require_same_by_steps(
        self, model: Callable[[dict[str, Tensor]], dict[str, Tensor]], inputs: Mapping[str, Any], sequences: list[str]
    ) -> None:
        """Refuses a model that remembers earlier steps in another way, such as a convolution over time.

        Args:
            inputs: A `tf.TensorSpec` for each input, for one step.
            sequences: The inputs that were built for any number of steps.
        """
        rng, steps = np.random.default_rng(0), 4
        whole = {
            key: tf.cast(
                2 * rng.random((1, steps, *each.shape[2:]) if key in sequences else (1, *each.shape[1:])), each.dtype
            )
            for key, each in inputs.items()
        }
        with self.starting_from({}):
            expected = model(whole)
        self.next = {}
        for t in range(steps):
            with self.starting_from(self.next):
                found = model(whole | {key: whole[key][:, t : t + 1] for key in sequences})
        for key, last in found.items():
            theirs = expected[key] if expected[key].shape == last.shape else expected[key][:, -1:]
            if theirs.shape != last.shape or not np.allclose(last, theirs, rtol=1e-3, atol=1e-4):
                raise InvalidModelError(
                    f"The model's output {key!r} differs when it gets a sequence one step at a time, so the policy "
                    "would forget earlier steps. Only forward recurrent layers can keep state. Give the observation a "
                    "`history` or a whole window's shape, or build the model with a sequence length of 1."
                )

    def _call(
        self, layer: Any, given: Mapping[str, Tensor], sequences: Tensor, initial_state: Any = None, **options: Any
    ) -> Any:
        call = functools.partial(type(layer).call, layer, sequences)
        is_one_step = sequences.shape[1] == 1 and _declared_length(layer) != 1
        if initial_state is not None or not (layer.stateful or is_one_step):
            return call(initial_state, **options)
        zeros = layer.get_initial_state(batch_size=keras.ops.shape(sequences)[0])
        flat = keras.tree.flatten(zeros)
        name = f"memory_{len(self.specs) + 1}" if self.specs else "memory"
        keys = tuple(f"{name}/{index}" for index in range(len(flat)))
        shapes = [tuple(each.shape[1:]) for each in flat]
        if len(set(shapes)) == 1:
            self.specs.append(StateSpec(name=name, source=keys, next=keys, shape=shapes[0]))
        else:
            self.specs += [
                StateSpec(name=k, source=(k,), next=(k,), shape=s) for k, s in zip(keys, shapes, strict=True)
            ]
        start = keras.tree.pack_sequence_as(zeros, list(map(given.get, keys, flat)))
        with _patched(layer, stateful=False, unroll=True, return_state=True):
            output, *states = call(start, **options)
        self.next |= dict(zip(keys, keras.tree.flatten(states), strict=True))
        return (output, *states) if layer.return_state else output


@contextlib.contextmanager
def _patched(layer: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes temporarily. It bypasses Keras's __setattr__, which would track them."""
    before = {name: vars(layer)[name] for name in attributes if name in vars(layer)}
    vars(layer).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(layer)[name]
        vars(layer).update(before)


def _layers(model: Any) -> Iterator[Any]:
    """Every Keras layer in a model, or among a tf.Module's attributes."""
    if isinstance(model, keras.Layer):
        yield from model._flatten_layers()
    elif isinstance(model, tf.Module):
        for layer in model._flatten(predicate=lambda each: isinstance(each, keras.Layer)):
            yield from layer._flatten_layers()


def _declared_length(layer: Any) -> int | None:
    """Returns the declared sequence length, or None. A layer declared with length 1 was trained with no memory."""
    try:
        return int(keras.tree.flatten(layer.input)[0].shape[1])
    except (AttributeError, TypeError, ValueError):
        return None
