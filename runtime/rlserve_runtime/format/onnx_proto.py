"""The few ONNX fields that loading needs. Importing `onnx` would take longer than all the rest of a load.

Protobuf keeps the fields that are not declared here, so a parsed model can be edited and written back.
"""

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from rlserve_runtime.format.manifest import TensorType
from rlserve_runtime.support.arrays import Array

# Field names and numbers are those of onnx.proto; `*` marks a repeated field.
_MESSAGES = {
    "Model": {
        "ir_version": (1, "int64"),
        "producer_name": (2, "bytes"),
        "graph": (7, "Graph"),
        "opset_import": (8, "*Opset"),
        "metadata_props": (14, "*Pair"),
        "functions": (25, "*Function"),
    },
    "Function": {"name": (1, "string"), "node": (7, "*Node"), "domain": (10, "string"), "overload": (13, "string")},
    "Opset": {"domain": (1, "string"), "version": (2, "int64")},
    "Pair": {"key": (1, "bytes"), "value": (2, "bytes")},
    "Graph": {
        "node": (1, "*Node"),
        "initializer": (5, "*Tensor"),
        "input": (11, "*Value"),
        "output": (12, "*Value"),
        "value_info": (13, "*Value"),
        "sparse_initializer": (15, "*Sparse"),
    },
    "Node": {
        "input": (1, "*string"),
        "output": (2, "*string"),
        "op_type": (4, "string"),
        "attribute": (5, "*Attribute"),
        "domain": (7, "string"),
        "overload": (8, "string"),
    },
    "Attribute": {
        "name": (1, "string"),
        "f": (2, "float"),
        "i": (3, "int64"),
        "s": (4, "bytes"),
        "t": (5, "Tensor"),
        "g": (6, "Graph"),
        "floats": (7, "*float"),
        "ints": (8, "*int64"),
        "strings": (9, "*bytes"),
        "graphs": (11, "*Graph"),
        "type": (20, "int32"),
        "sparse_tensor": (22, "Sparse"),
    },
    "Sparse": {"values": (1, "Tensor"), "indices": (2, "Tensor"), "dims": (3, "*int64")},
    "Tensor": {
        "dims": (1, "*int64"),
        "data_type": (2, "int32"),
        "float_data": (4, "*float"),
        "int32_data": (5, "*int32"),
        "int64_data": (7, "*int64"),
        "name": (8, "string"),
        "raw_data": (9, "bytes"),
        "double_data": (10, "*double"),
        "uint64_data": (11, "*uint64"),
        "external_data": (13, "*Pair"),
    },
    "Value": {"name": (1, "string"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType"), "sequence_type": (4, "SequenceType")},
    "SequenceType": {"elem_type": (1, "Type")},
    "TensorType": {"elem_type": (1, "int32"), "shape": (2, "Shape")},
    "Shape": {"dim": (1, "*Dimension")},
    "Dimension": {"dim_value": (1, "int64")},
}

IR_VERSION = 10
FLOAT = 1
DTYPES = {FLOAT: "float32", 2: "uint8", 6: "int32", 7: "int64", 9: "bool", 10: "float16", 11: "float64"}
"""The dtypes that a policy's inputs and outputs may have."""

_ALL_DTYPES = DTYPES | {3: "int8", 4: "uint16", 5: "int16", 12: "uint32", 13: "uint64"}
CODES = {name: code for code, name in _ALL_DTYPES.items()}
_LISTS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"}
_LISTS |= {"uint32": "uint64_data", "uint64": "uint64_data"}


def _model_class() -> Any:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="rlserve_onnx.proto", package="rlserve")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            label = field_type.LABEL_REPEATED if kind.startswith("*") else field_type.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            kind = kind.removeprefix("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".rlserve.{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("rlserve.Model"))


Model = _model_class()


def metadata(model: Any, key: str) -> bytes | None:
    return next((pair.value for pair in model.metadata_props if pair.key == key.encode()), None)


def array_of(tensor: Any) -> Array:
    """Returns a tensor as an array.

    Raises KeyError for a type that numpy lacks, and ValueError if the data do not fill the shape.
    """
    dtype = np.dtype(_ALL_DTYPES[tensor.data_type])
    if raw := tensor.raw_data:
        flat = np.frombuffer(raw, dtype.newbyteorder("<")).astype(dtype, copy=False)
    else:
        listed = np.array(getattr(tensor, _LISTS.get(dtype.name, "int32_data")))
        flat = listed.astype(np.uint16).view(dtype) if dtype == np.float16 else listed.astype(dtype)
    return flat.reshape(tuple(tensor.dims))


def add_initializer(graph: Any, name: str, value: Array) -> None:
    data = value.astype(value.dtype.newbyteorder("<")).tobytes()
    graph.initializer.add(name=name, data_type=CODES[value.dtype.name], dims=value.shape, raw_data=data)


def batched_types(values: Any) -> dict[str, TensorType]:
    """Returns the types of the graph inputs or outputs that have a batch axis."""
    tensors = {value.name: value.type.tensor_type for value in values}
    return {
        name: TensorType(
            DTYPES.get(tensor.elem_type, "unsupported"),
            tuple(dimension.dim_value for dimension in tensor.shape.dim[1:]),
        )
        for name, tensor in tensors.items()
        if tensor.shape.dim
    }


def subgraphs(node: Any) -> list[Any]:
    """Returns the bodies of an If, Loop or Scan node. It also accepts the `onnx` package's classes."""
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def readers(node: Any) -> list[Any]:
    """Returns the node and all nodes nested in it, because a subgraph may read any outer tensor by name."""
    return [node, *(inner for graph in subgraphs(node) for each in graph.node for inner in readers(each))]


def graphs(model: Any) -> list[Any]:
    """Returns the main graph, the local functions, and all subgraphs nested in them."""
    found = [model.graph, *model.functions]
    for graph in found:
        found += [body for node in graph.node for body in subgraphs(node)]
    return found


def sparse_tensors(model: Any) -> list[Any]:
    listed = [sparse for graph in graphs(model) for sparse in getattr(graph, "sparse_initializer", ())]
    return listed + _attributes(model, "sparse_tensor")


def stored_tensors(model: Any) -> list[Any]:
    """Returns all tensors stored anywhere in the model. Any of them can point to an external file."""
    listed = [tensor for graph in graphs(model) for tensor in getattr(graph, "initializer", ())]
    parts = [tensor for sparse in sparse_tensors(model) for tensor in (sparse.values, sparse.indices)]
    return listed + parts + _attributes(model, "t")


def _attributes(model: Any, field: str) -> list[Any]:
    attributes = (each for graph in graphs(model) for node in graph.node for each in node.attribute)
    return [getattr(each, field) for each in attributes if each.HasField(field)]


def drop_dead_nodes(nodes: Any, outputs: set[str]) -> set[str]:
    """Deletes the nodes that `outputs` do not depend on. Returns the tensors that they do depend on."""
    needed = set(outputs)
    for index in reversed(range(len(nodes))):  # ONNX lists a node after those that it reads.
        if needed.isdisjoint(nodes[index].output):
            del nodes[index]
        else:
            needed.update(name for reader in readers(nodes[index]) for name in reader.input if name)
    return needed
