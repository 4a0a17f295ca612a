"""Converts another tool's SavedModel to ONNX, and keeps its TensorFlow session to check the conversion.

It is read as a plain graph. `tf.saved_model.load` would need the libraries that wrote it.
"""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import struct_pb2

from rlserve_exporters.adoption.analyse.probe import Probe, RunError
from rlserve_exporters.adoption.families import tensorforce, tf_agents
from rlserve_exporters.adoption.original import Family, Original
from rlserve_exporters.adoption.read.onnx_file import read_onnx
from rlserve_exporters.from_tensorflow.to_onnx import convert_session, quiet
from rlserve_runtime.engines.tensorflow.engine import readable
from rlserve_runtime.engines.tensorflow.op_screen import TAG, checked_meta_graph
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.onnx_proto import readers
from rlserve_runtime.support.arrays import Array


def read_saved_model(folder: Path) -> Original:
    meta_graph = checked_meta_graph(folder)
    is_tf_agents = {"action", "get_initial_state"} <= meta_graph.signature_def.keys()
    signature = _signature(meta_graph, "action" if is_tf_agents else "serving_default", folder)
    inputs = {key: each.name for key, each in sorted(signature.inputs.items())}
    outputs = {key: each.name for key, each in sorted(signature.outputs.items())}
    session = tf.compat.v1.Session(graph=tf.Graph(), config=tf.compat.v1.ConfigProto(device_count={"GPU": 0}))
    try:
        with readable(folder) as safe, quiet(), session.graph.as_default():
            tf.compat.v1.saved_model.load(session, [TAG], str(safe))
    except (tf.errors.OpError, OSError, ValueError, IndexError) as error:
        reason = str(error).strip().splitlines()[:4]
        raise InvalidModelError(
            f"TensorFlow cannot load {folder}: {' '.join(reason)} Copy the whole folder."
        ) from error
    model = convert_session(session, list(inputs.values()), list(outputs.values()))
    _use_keys_as_names(model.graph, list(inputs), list(outputs))

    def framework_run(feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            return {
                key: np.asarray(each)
                for key, each in session.run(outputs, {inputs[k]: feeds[k] for k in feeds}).items()
            }
        except tf.errors.OpError as error:
            raise RunError(" ".join(error.message.split())[-300:]) from error

    family: Callable[[Probe], Family] | None = None
    if is_tf_agents:
        family = functools.partial(tf_agents.describe, bounds=_tf_agents_bounds(folder / "policy_specs.pbtxt"))
    elif "deterministic" in inputs and any(node.name.startswith("agent/") for node in meta_graph.graph_def.node):
        family = tensorforce.describe
    return Original(
        name=str(folder),
        model=read_onnx(model.SerializeToString(), str(folder)).model,
        files=tuple(path for path in folder.rglob("*") if path.is_file()),
        changes=("Converted the SavedModel to ONNX.",),
        family=family,
        framework_run=framework_run,
    )


def _signature(meta_graph: Any, key: str, folder: Path) -> Any:
    known = sorted(name for name in meta_graph.signature_def if not name.startswith("__"))
    if not known:
        raise InvalidModelError(
            f"{folder} was saved with no signature, so nothing in it can be called, and no spec can help. Tensorforce "
            "does that for an agent with internals. Save it again, with one step of the policy as 'serving_default'."
        )
    if key not in known and len(known) != 1:
        raise InvalidModelError(
            f"{folder} has no signature {key!r}, only {known}. Save it again, with one step of the policy as that."
        )
    return meta_graph.signature_def[key if key in known else known[0]]


def _use_keys_as_names(graph: onnx.GraphProto, inputs: list[str], outputs: list[str]) -> None:
    """Renames the graph's inputs and outputs to the signature's keys, so that a spec can use those names."""
    keys = {value.name: key for value, key in zip(graph.input, inputs, strict=True)}
    results = [value.name for value in graph.output]
    for value in graph.input:
        value.name = keys[value.name]
    for reader in (reader for node in graph.node for reader in readers(node)):
        reader.input[:] = [keys.get(name, name) for name in reader.input]
    del graph.output[:]
    for key, tensor in zip(outputs, results, strict=True):
        name = f"{key}_out" if key in inputs else key
        graph.node.append(onnx.helper.make_node("Identity", [keys.get(tensor, tensor)], [name]))
        graph.output.append(onnx.ValueInfoProto(name=name))


def _tf_agents_bounds(path: Path) -> tf_agents.Bounds:
    """Returns the bounds of each bounded TF-Agents spec, keyed by its path, such as "action/steer"."""

    def walk(value: Any, place: str) -> tf_agents.Bounds:
        if value.HasField("bounded_tensor_spec_value"):
            leaf = value.bounded_tensor_spec_value
            return {place: (tf.make_ndarray(leaf.minimum), tf.make_ndarray(leaf.maximum))}
        children = {each.key: each.value for each in value.named_tuple_value.values} | dict(value.dict_value.fields)
        children |= {str(i): each for i, each in enumerate([*value.list_value.values, *value.tuple_value.values])}
        return {k: v for key, child in children.items() for k, v in walk(child, f"{place}/{key}".lstrip("/")).items()}

    if not path.is_file():  # Older releases wrote none.
        return {}
    try:
        specs = text_format.Parse(path.read_bytes(), struct_pb2.StructuredValue())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise InvalidModelError(f"{path} is damaged: {error}. Copy it again.") from None
    return walk(specs.dict_value.fields["collect_data_spec"], "")
