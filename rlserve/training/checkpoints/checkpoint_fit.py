"""Checks that a checkpoint fits the live objects before restoring. TensorFlow would silently skip a mismatch."""

import re
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from rlserve_runtime.errors import IncompatibleModelError

_TRAINING_ONLY = re.compile("optimizer|metric|loss")  # What a compiled Keras model has, and a bare one may lack.


def require_fit(root: Any, reader: Any, prefix: Path, skip: Collection[str], newer: Collection[str]) -> None:
    """Raises unless every live variable has a stored value of the same shape and dtype.

    A stored value needs a live variable only inside a Keras object. Elsewhere TensorFlow restores a variable
    when it is made, but Keras 3 would give it fresh weights.

    Args:
        skip: Children of the root to leave out.
        newer: A variable whose path has one of these in it may lack a stored value.
    """
    nodes = TrackableObjectGraph.FromString(reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")).nodes
    matched: dict[int, int] = {}  # From a live object's id to its node.
    unmatched: dict[int, str] = {}
    orphans: list[int] = []
    queue: deque[tuple[str, Any, int | None, bool]] = deque([("", root, 0, False)])
    visited = []  # Keeps the objects alive, so that their ids stay distinct.
    while queue:
        path, live, node, in_keras = queue.popleft()
        if id(live) in matched or (node is None and id(live) in unmatched):
            continue
        visited.append(live)
        is_variable = hasattr(live, "assign") and hasattr(live, "shape")
        stored = {} if node is None else {child.local_name: child.node_id for child in nodes[node].children}
        if node is None:
            unmatched[id(live)] = path if is_variable and not any(each in path for each in newer) else ""
        else:
            matched[id(live)] = node
            if is_variable and nodes[node].attributes:
                _require_same_type(live, reader.get_tensor(nodes[node].attributes[0].checkpoint_key), path, prefix)
        in_keras = in_keras or hasattr(live, "built")
        for name, child in tf.train.TrackableView.children(live).items():
            if path or name not in skip:
                queue.append((f"{path}/{name}".lstrip("/"), child, stored.pop(name, None), in_keras))
        orphans += [child for name, child in stored.items() if in_keras and not _TRAINING_ONLY.search(name)]

    advice = "Build the model and its optimiser as they were when saved, under the same names, before restoring."
    if missing := [path for key, path in unmatched.items() if path and key not in matched]:
        more = f", nor for {len(missing) - 1} more" if missing[1:] else ""
        raise IncompatibleModelError(f"{prefix} has no value for the variable {missing[0]}{more}. {advice}")
    seen = set(matched.values())
    for node in orphans:  # The list grows during the loop.
        if node not in seen:
            seen.add(node)
            for attribute in nodes[node].attributes:
                path = attribute.checkpoint_key.partition("/.ATTRIBUTES")[0]
                if attribute.name == "VARIABLE_VALUE" and not _TRAINING_ONLY.search(path.partition("/")[2]):
                    raise IncompatibleModelError(f"{prefix} has the variable {path}, which the model lacks. {advice}")
            orphans += [child.node_id for child in nodes[node].children]


def _require_same_type(variable: Any, value: Any, path: str, prefix: Path) -> None:
    stored = tf.convert_to_tensor(value)
    dtype, shape = tf.as_dtype(variable.dtype), tf.TensorShape(variable.shape)
    if stored.dtype != dtype or not shape.is_compatible_with(stored.shape):
        raise IncompatibleModelError(
            f"The variable {path} is {dtype.name} {shape}, but {prefix} holds {stored.dtype.name} "
            f"{stored.shape}. Use the network settings that it was trained with."
        )
