"""Presents a user's own Keras model or tf.Module as a network, as its spec describes it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlserve_exporters.description import io_map, io_ops
from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.from_tensorflow.keras_state import LayerStates
from rlserve_exporters.from_tensorflow.tf_ops import TENSORFLOW
from rlserve_exporters.from_tensorflow.tracing import MODEL_SCOPE, NetworkStep, batched_specs
from rlserve_exporters.sampling.tensorflow.distributions import Tensor
from rlserve_runtime.errors import Error, InputError, InvalidModelError
from rlserve_runtime.format.manifest import OBSERVATION, STATE, TensorType
from rlserve_runtime.format.processing import ENCODER
from rlserve_runtime.format.spec import Spec


def load_keras(path: Path) -> Any:
    """Loads a `.keras` file that has only Keras's own layers. Safe mode refuses one that holds code."""
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Each layer raises what it likes for a config that it cannot use.
        raise InvalidModelError(
            f"Keras cannot load {path} without running code: {str(error).strip()[:200]} If it has a Lambda or a "
            "layer of your own, load it yourself and pass the model to rlserve.export in Python."
        ) from error


def describe(model: Any, spec: Spec) -> tuple[NetworkStep, Blueprint]:
    """Returns the model's step function, with rlserve's tensor names, and its blueprint."""
    if isinstance(model, keras.Layer) and not model.built:
        raise InputError("The model has not been built, so it has no weights. Build it, and then load or train them.")
    if spec.noise or any(each.mask for each in spec.actions):
        raise InputError(
            "The spec's `noise` and `mask` keys are for adopting a finished graph. Have your model return the "
            "distribution's parameters, unmasked: rlserve adds the sampler."
        )
    if any(each.distribution == "implicit" for each in spec.actions):
        raise InputError("An implicit action is for adopting. Save the model with its noise as an input, and adopt it.")
    if any(each.from_ == ENCODER for each in spec.observations):
        raise InputError("from = 'encoder' is for adopting two files. Have your model call its encoder.")
    declared = _declared_inputs(model, spec)
    shapes = {key: tuple(each.shape[1:]) for key, each in declared.items() if None not in each.shape[1:]}
    layer_states = LayerStates(model)
    fed: dict[str, Any] = {}

    def run(inputs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns the model's outputs, and the part of the next state that the model does not compute."""
        theirs, kept = io_ops.model_inputs(TENSORFLOW, into, inputs, shapes)
        states = {key: theirs.pop(key) for key in layer_states.next if key in theirs}
        theirs |= _constants(spec, shapes, next(iter(theirs.values())))
        conformed = _conform(theirs, declared)
        fed.update({key: tf.TensorSpec.from_tensor(each) for key, each in conformed.items()})
        with tf.name_scope(MODEL_SCOPE), layer_states.starting_from(states):
            return _call(model, conformed, spec) | layer_states.next, kept

    def trace() -> Any:
        types = {OBSERVATION + entry.tensor: entry.tensor_type for entry in into.observations}
        types |= {STATE + entry.tensor: TensorType("float32", entry.shape) for entry in into.state}
        return tf.function(lambda inputs: run(inputs), autograph=False).get_concrete_function(batched_specs(types))

    into = io_map.plan_inputs(spec, shapes)
    traced = trace()
    sequences = [key for key, each in declared.items() if tuple(each.shape[1:2]) == (None,) and fed[key].shape[1] == 1]
    if sequences and not spec.state:
        layer_states.require_same_by_steps(lambda inputs: _call(model, inputs, spec), fed, sequences)
    if layer_states.specs:
        spec = dataclasses.replace(spec, state=(*spec.state, *layer_states.specs))
        shapes |= {key: each.shape or () for each in layer_states.specs for key in each.source if shapes}
        into = io_map.plan_inputs(spec, shapes)
        traced = trace()
    outputs = _output_shapes(traced.structured_outputs[0])
    wanted = {*spec.extras, *spec.extra_sources.values(), *(each.source or each.name for each in spec.actions)}
    wanted |= {key for each in spec.state for key in each.next}
    for key in traced.structured_outputs[0].keys() - outputs.keys():
        if key in wanted or not outputs:
            raise InvalidModelError(
                f"The model's output {key!r} has no fixed shape beyond its batch axis. "
                "Give tf.squeeze an axis, or state the shape with tf.ensure_shape."
            )
    out_of = io_map.plan_outputs(into, outputs)

    def step(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        theirs, kept = run(inputs)
        # A stddev may be a variable that does not depend on the observation, and so has no batch axis.
        unbatched = {
            spread
            for output_slice in out_of.slices
            if isinstance(spread := output_slice.spec.stddev or output_slice.spec.log_stddev, str)
            and theirs[io_map.require_key("output", spread, theirs)].shape in ([], [output_slice.head.width])
        }
        return kept | io_ops.network_outputs(TENSORFLOW, into, out_of, inputs, theirs, unbatched)

    return step, io_map.blueprint_of(into, out_of)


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


def _constants(spec: Spec, shapes: io_map.Shapes, batched: Tensor) -> dict[str, Tensor]:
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
        io_map.require_key("input", key, declared)
    conformed = {}
    for key, wanted in declared.items():
        if key not in tensors:
            raise io_map.unfed(key)
        tensor, shape = tf.cast(tensors[key], wanted.dtype), tuple(wanted.shape[1:])
        given = tuple(tensor.shape[1:])
        if None not in shape and shape != given:
            io_map.require_fit(key, shape, given)
            tensor = tf.reshape(tensor, [-1, *shape])
        elif shape[:1] == (None,) and len(shape) == len(given) + 1:  # One step of a sequence.
            tensor = tf.reshape(tensor, [-1, 1, *given])
        conformed[key] = tensor
    return conformed


def _call(model: Any, tensors: dict[str, Tensor], spec: Spec) -> dict[str, Tensor]:
    structure, values = _input_structure(model), list(tensors.values())
    if structure is not None:
        is_list = isinstance(structure, list | tuple)
        forms = [tensors if isinstance(structure, Mapping) else values if is_list else values[0]]
    else:  # A model with one undeclared input may take a plain tensor or a dict, so both are tried.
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
            return {f"output_{i}": each for i, each in enumerate(tf.nest.flatten(result))}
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


def _flat(tensor: Tensor) -> Tensor:
    tensor = tf.cast(tensor, tf.float32)
    return tensor if tensor.shape.rank == 2 else tf.reshape(tensor, [-1, math.prod(tensor.shape[1:])])
