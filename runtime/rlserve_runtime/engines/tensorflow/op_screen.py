"""Reads a SavedModel's graph without loading it, and refuses ops that would reach outside the graph."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.policy_file import refuse_placeholder
from rlserve_runtime.support import limits

TAG = "serve"

# An op with side effects needs a string to name a file or a host. These use strings otherwise, or only read.
_HARMLESS = re.compile(
    "Var.*|TemporaryVariable|RestoreV2|StatefulPartitionedCall|CheckNumerics.*|DeviceIndex|TensorArray.*|Stack.*|"
    "Mutex.*|Cudnn.*|.*Table.*|Print(V2)?|ResourceScatter.*"
)
_SAVING = {"SaveV2", "MergeV2Checkpoints"}  # Every SavedModel has them, in a part that loading never runs.
_CONSOLE = (b"", b"stdout", b"stderr", b"log(info)", b"log(warning)", b"log(error)")


def checked_meta_graph(folder: Path) -> Any:
    data = limits.read_file(folder / "saved_model.pb", limits.MODEL, InvalidModelError)
    refuse_placeholder(data, str(folder / "saved_model.pb"))
    try:
        graphs = saved_model_pb2.SavedModel.FromString(data).meta_graphs
    except DecodeError:
        graphs = []
    meta_graph = next((each for each in graphs if list(each.meta_info_def.tags) == [TAG]), None)
    if meta_graph is None:
        raise InvalidModelError(f"{folder} is damaged, or has no graph tagged {TAG!r}. Copy or save it again.")
    functions = {each.signature.name: each.node_def for each in meta_graph.graph_def.library.function}
    nodes = [node for body in (meta_graph.graph_def.node, *functions.values()) for node in body]
    limits.NODES.check(len(nodes), str(folder), InvalidModelError)
    risky = {node.op for node in nodes if node.op not in functions and _reaches_outside(node)}
    risky |= _SAVING & _ops_that_may_run(meta_graph, functions)
    if risky:
        raise InvalidModelError(
            f"{folder} has ops that are not TensorFlow's own, or that reach outside the graph: "
            f"{', '.join(sorted(risky))}. rlserve will not run them. Save the policy without them."
        )
    return meta_graph


def _ops_that_may_run(meta_graph: Any, functions: Mapping[str, Any]) -> set[str]:
    """Returns the ops that are reachable from the signatures, initialisation, restoring, and object functions."""
    tensors = [each.name for signature in meta_graph.signature_def.values() for each in signature.outputs.values()]
    tensors += [name for each in meta_graph.collection_def.values() for name in each.node_list.value]
    tensors.append(meta_graph.saver_def.restore_op_name)
    waiting, reached = {node.name: node for node in meta_graph.graph_def.node}, []
    for tensor in tensors:
        if node := waiting.pop(tensor.lstrip("^").partition(":")[0], None):
            reached.append(node)
            tensors += node.input
    called = [*meta_graph.object_graph_def.concrete_functions, *(name for node in reached for name in _callees(node))]
    uncalled = dict(functions)
    for name in called:
        body = uncalled.pop(name, ())
        reached += body
        called += [callee for node in body for callee in _callees(node)]
    return {node.op for node in reached}


def _callees(node: Any) -> set[str]:
    return {node.op, *(called.name for each in node.attr.values() for called in (each.func, *each.list.func))}


def _reaches_outside(node: Any) -> bool:
    if node.op == "PrintV2" and node.attr["output_stream"].s not in _CONSOLE:
        return True
    return node.op not in _SAVING and not _is_harmless(node.op)


@functools.lru_cache(maxsize=4096)
def _is_harmless(op: str) -> bool:
    try:
        described = tf.Graph().op_def_for_type(op)
    except tf.errors.NotFoundError:
        return False
    if re.search("PyFunc|Files?$|^Debug|Immutable", op):
        return False
    takes_text = any(each.type == tf.string.as_datatype_enum for each in described.input_arg) or any(
        "string" in each.type for each in described.attr
    )
    return not (described.is_stateful and takes_text) or bool(_HARMLESS.fullmatch(op))
