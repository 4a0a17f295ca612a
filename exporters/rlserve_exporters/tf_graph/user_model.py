"""Presents a user's own Keras model or tf.Module as a network, as its spec describes it."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlserve_exporters import wiring
from rlserve_exporters.annotation import with_policy_keys
from rlserve_exporters.blueprint import Blueprint
from rlserve_exporters.tf_graph.distributions import Tensor
from rlserve_exporters.tf_graph.tracing import NetworkStep, batched_specs
from rlserve_runtime.errors import Error, InputError, InvalidModelError
from rlserve_runtime.manifest import NEXT_STATE, OBSERVATION, STATE, State, TensorType, tensor_keys
from rlserve_runtime.schema import SchemaError
from rlserve_runtime.spec import Spec
from rlserve_runtime.versions import VERSION_VARIABLES

_RESERVED = ("log_prob", "noise", "temperature", "epsilon", *VERSION_VARIABLES)


def describe(model: Any, spec: Spec) -> tuple[NetworkStep, Blueprint]:
    """The model's step with rlserve's tensor names, and its blueprint."""
    if isinstance(model, keras.Layer) and not model.built:
        raise InputError("The model has not been built, so it has no weights. Build it, and then load or train them.")
    declared = _declared_inputs(model, spec)
    shapes = {key: tuple(each.shape[1:]) for key, each in declared.items() if None not in each.shape[1:]}
    feeds = wiring.plan_feeds(spec, shapes)
    memory = _memory(spec, shapes)
    state = [*memory, *(feed.earlier for feed in feeds if feed.earlier)]
    state += [State(name=f.entry.name, tensor=f.entry.tensor, shape=(f.entry.size,)) for f in feeds if f.spec.feedback]
    observations = tuple(feed.entry for feed in feeds if not feed.spec.feedback)
    types = {OBSERVATION + entry.tensor: entry.tensor_type for entry in observations}
    types |= {STATE + entry.tensor: TensorType("float32", entry.shape) for entry in state}

    def run(inputs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The model's outputs, and the next state of each history."""
        theirs, histories = _observations(feeds, inputs)
        theirs |= {each.source: inputs[STATE + entry.tensor] for each, entry in zip(spec.state, memory, strict=True)}
        theirs |= _constants(spec, shapes, next(iter(theirs.values())))
        return _call(model, _conform(theirs, declared), spec), histories

    traced = tf.function(run, autograph=False).get_concrete_function(batched_specs(types))
    outputs = _output_shapes(traced.structured_outputs[0])
    wanted = {*spec.extras, *(each.next for each in spec.state), *(each.source or each.name for each in spec.actions)}
    for key in traced.structured_outputs[0].keys() - outputs.keys():
        if key in wanted or not outputs:
            raise InvalidModelError(
                f"The model's output {key!r} has no fixed shape beyond its batch axis. "
                "Give tf.squeeze an axis, or state the shape with tf.ensure_shape."
            )
    taps = wiring.plan_taps(spec, feeds, outputs)
    extras = {name: outputs[wiring.require_key("output", name, outputs)] for name in spec.extras if _is_own(name)}

    def step(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        theirs, ours = run(inputs)
        for each, entry in zip(spec.state, memory, strict=True):
            ours[NEXT_STATE + entry.tensor] = _sized(theirs, each.next, entry.shape, f"state {each.name!r}")
        for tap in taps:
            ours |= dict(zip(tap.head.parameters, _parameters(tap, theirs), strict=True))
        return ours | {name: _sized(theirs, name, _extra_shape(shape), name) for name, shape in extras.items()}

    blueprint = Blueprint(
        observations=observations,
        heads=tuple(tap.head for tap in taps),
        state=tuple(state),
        extras={name: TensorType("float32", _extra_shape(shape)) for name, shape in extras.items()},
        typical={f.entry.name: (np.array(f.spec.mean or 0.0), np.array(f.spec.stddev or 1.0)) for f in feeds},
    )
    try:
        return step, with_policy_keys(blueprint, spec)
    except SchemaError as error:
        raise InputError(f"In the spec, {error}") from None


def _declared_inputs(model: Any, spec: Spec) -> dict[str, Any]:
    """The inputs that a Keras model or an input signature states, by the names that the spec uses."""
    structure = _input_structure(model)
    if structure is None or isinstance(structure, Mapping):
        return dict(structure or {})
    if isinstance(structure, list | tuple):
        return {each.name: each for each in structure}
    return {next((each.source for each in spec.observations if each.source), "obs"): structure}


def _input_structure(model: Any) -> Any:
    if isinstance(model, keras.Model):
        if keras.backend.backend() != "tensorflow":
            raise InputError(f"Keras is running on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
        inputs = getattr(model, "inputs", None)
        if not inputs:
            return None
        return inputs[0] if isinstance(model, keras.Sequential) else model.input
    signature = getattr(model, "input_signature", None) or getattr(model.__call__, "input_signature", None)
    return signature[0] if signature and len(signature) == 1 else None


def _memory(spec: Spec, shapes: wiring.Shapes) -> list[State]:
    entries = []
    for each, key in zip(spec.state, tensor_keys(each.name for each in spec.state), strict=True):
        if shapes:
            wiring.require_key("input", each.source, shapes)
        shape = shapes.get(each.source) if each.shape is None else each.shape
        if shape is None:
            raise InputError(f"The spec must give the shape of state {each.name!r}, such as shape = [64].")
        entries.append(State(name=each.name, tensor=key, shape=shape))
    return entries


def _observations(
    feeds: Sequence[wiring.Feed], inputs: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    parts: dict[str, list[Tensor]] = {}
    histories = {}
    for feed in feeds:
        spec, shape = feed.spec, feed.entry.shape
        value = inputs[(STATE if spec.feedback else OBSERVATION) + feed.entry.tensor]
        value = tf.reshape(value, [-1, *shape]) if spec.feedback else value
        if spec.mean or spec.stddev or spec.clip or feed.earlier:
            value = tf.cast(value, tf.float32)
        if spec.mean:
            value -= _per_element(spec.mean, shape)
        if spec.stddev:
            value /= _per_element(spec.stddev, shape)
        if spec.clip:
            value = tf.clip_by_value(value, -spec.clip, spec.clip)
        if feed.earlier:
            frames = tf.concat([inputs[STATE + feed.earlier.tensor], tf.expand_dims(value, 1)], axis=1)
            histories[NEXT_STATE + feed.earlier.tensor] = frames[:, 1:]
            # Oldest first along the last axis: one long vector, or an image's channels.
            value = tf.concat(tf.unstack(frames, axis=1), axis=-1) if shape else frames
        parts.setdefault(feed.source, []).append(value)
    joined = {
        source: values[0] if len(values) == 1 else tf.concat([_flat(value) for value in values], axis=1)
        for source, values in parts.items()
    }
    return joined, histories


def _constants(spec: Spec, shapes: wiring.Shapes, batched: Tensor) -> dict[str, Tensor]:
    zeros = 0.0 * _flat(batched)[:, :1]  # Gives the batch size without Shape ops, which leave the GPU.
    return {
        key: tf.reshape(zeros + np.full(math.prod(shapes.get(key, ())), value, "f"), [-1, *shapes.get(key, ())])
        for key, value in spec.constants.items()
    }


def _conform(tensors: Mapping[str, Tensor], declared: Mapping[str, Any]) -> dict[str, Tensor]:
    """Gives each tensor the dtype and shape that the model declares for it, where it declares any."""
    if not declared:
        return dict(tensors)
    for key in tensors:
        wiring.require_key("input", key, declared)
    conformed = {}
    for key, wanted in declared.items():
        if key not in tensors:
            raise InputError(
                f"Nothing in the spec feeds the model's input {key!r}. "
                "Name it as the source of an observation or state, or under constants."
            )
        tensor, shape = tf.cast(tensors[key], wanted.dtype), tuple(wanted.shape[1:])
        given = tuple(tensor.shape[1:])
        if None not in shape and shape != given:
            # Only a flat vector is folded. Any other change of shape would be a guess at the layout.
            if math.prod(shape) != math.prod(given) or sum(size > 1 for size in given) > 1:
                raise InputError(
                    f"The model's input {key!r} has shape {list(shape)}, but the spec gives it {list(given)}. "
                    "Correct the shapes of the entries with that source."
                )
            tensor = tf.reshape(tensor, [-1, *shape])
        conformed[key] = tensor
    return conformed


def _call(model: Any, tensors: dict[str, Tensor], spec: Spec) -> dict[str, Tensor]:
    structure, values = _input_structure(model), list(tensors.values())
    if structure is not None:
        is_list = isinstance(structure, list | tuple)
        forms = [tensors if isinstance(structure, Mapping) else values if is_list else values[0]]
    else:  # Nothing says whether a model with one input wants it bare or in a dict.
        forms = [values[0], tensors] if len(values) == 1 else [tensors]
    call: Callable[[Any], Any] = model
    if isinstance(model, keras.Layer):
        call = lambda inputs: model(inputs, training=False)  # noqa: E731
    failures = []
    for form in forms:
        try:
            result = call(form)
        except Error:
            raise
        except Exception as error:  # The user's code can raise anything.
            failures.append(error)
            continue
        if isinstance(result, Mapping):
            return dict(result)
        if isinstance(result, list | tuple):
            raise InputError("The model returns a list. Return one tensor, or a dict whose keys the spec names.")
        return {next((each.source for each in spec.actions if each.source), "action"): result}
    cause = failures[-1] if any(each.source for each in spec.observations) else failures[0]
    given = ", ".join(f"{key}: {each.dtype.name} {each.shape}" for key, each in tensors.items())
    raise InvalidModelError(
        f"The model failed on the inputs that the spec describes ({given}): {type(cause).__name__}: {cause}"
    ) from cause


def _output_shapes(outputs: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The outputs that are tensors with a known shape beyond the batch axis."""
    shapes = {key: getattr(value, "shape", None) for key, value in outputs.items()}
    return {key: tuple(s[1:]) for key, s in shapes.items() if s is not None and s.rank and None not in s[1:]}


def _parameters(tap: wiring.Tap, outputs: Mapping[str, Tensor]) -> list[Tensor]:
    width, whole = tap.head.width, _flat(outputs[tap.source])
    columns = whole if tap.count == whole.shape[1] else whole[:, tap.start : tap.start + tap.count]
    if tap.spec.probabilities:
        return [tf.math.log(tf.maximum(columns, 1e-30))]
    if tap.count == 2 * width:
        return [columns[:, :width], columns[:, width:]]
    spread = tap.spec.stddev or tap.spec.log_stddev
    if spread is None:
        return [columns]
    if not isinstance(spread, str):
        values = tf.constant(np.broadcast_to(spread, width), tf.float32)
    elif outputs[wiring.require_key("output", spread, outputs)].shape in ([], [width], [1, width]):
        values = tf.cast(outputs[spread], tf.float32)  # A variable that does not depend on the observation.
    else:
        values = _sized(outputs, spread, (width,), f"the stddev of {tap.head.action.name!r}")
    return [columns, values if tap.spec.stddev else tf.exp(values)]


def _sized(outputs: Mapping[str, Tensor], key: str, shape: tuple[int, ...], role: str) -> Tensor:
    shapes = _output_shapes(outputs)
    given = shapes[wiring.require_key("output", key, shapes)]
    if math.prod(given) != math.prod(shape):
        raise InputError(f"The model's output {key!r} has shape {list(given)}, but {role} needs {list(shape)}.")
    tensor = tf.cast(outputs[key], tf.float32)
    return tensor if given == shape else tf.reshape(tensor, [-1, *shape])


def _is_own(extra: str) -> bool:
    """Whether the model supplies this extra. The sampler always offers `params__X` and `probs__X`."""
    if extra.startswith(("params__", "probs__")):
        return False
    if extra in _RESERVED or "__" in extra or not re.fullmatch("[a-z0-9_]+", extra):
        raise InputError(
            f"An extra cannot be named {extra!r}. Spell the model's output in [a-z0-9_], with no double "
            f"underscore, and avoid {', '.join(_RESERVED[:4])}."
        )
    return True


def _extra_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A `Dense(1)` value head gives `[B, 1]`; one number for each row is `[B]` in every policy."""
    return () if shape == (1,) else shape


def _per_element(values: tuple[float, ...], shape: tuple[int, ...]) -> Any:
    return np.array(values, np.float32).reshape(shape if len(values) > 1 else ())


def _flat(tensor: Tensor) -> Tensor:
    tensor = tf.cast(tensor, tf.float32)
    return tensor if tensor.shape.rank == 2 else tf.reshape(tensor, [-1, math.prod(tensor.shape[1:])])
