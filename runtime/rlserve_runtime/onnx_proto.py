"""The few ONNX fields that loading needs. Importing `onnx` would take longer than all the rest of a load.

Protobuf keeps the fields that are not declared here, so a parsed model can be edited and written back.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Field names and numbers are those of onnx.proto; `*` marks a repeated field.
_MESSAGES = {
    "Model": {"producer_name": (2, "bytes"), "graph": (7, "Graph"), "metadata_props": (14, "*Pair")},
    "Pair": {"key": (1, "bytes"), "value": (2, "bytes")},
    "Graph": {
        "node": (1, "*Node"),
        "initializer": (5, "*Tensor"),
        "input": (11, "*Value"),
        "output": (12, "*Value"),
        "value_info": (13, "*Value"),
    },
    "Node": {
        "input": (1, "*string"),
        "output": (2, "*string"),
        "op_type": (4, "string"),
        "attribute": (5, "*Attribute"),
    },
    "Attribute": {"g": (6, "Graph"), "graphs": (11, "*Graph")},
    "Tensor": {"name": (8, "string"), "external_data": (13, "*Pair")},
    "Value": {"name": (1, "string"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType")},
    "TensorType": {"elem_type": (1, "int32"), "shape": (2, "Shape")},
    "Shape": {"dim": (1, "*Dimension")},
    "Dimension": {"dim_value": (1, "int64")},
}

FLOAT = 1
DTYPES = {FLOAT: "float32", 2: "uint8", 6: "int32", 7: "int64", 9: "bool", 10: "float16", 11: "float64"}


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


def subgraphs(node: Any) -> list[Any]:
    """The bodies of an If, Loop or Scan node. Works on `onnx`'s own classes too."""
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def readers(node: Any) -> list[Any]:
    """The node and all that are nested in it, since a subgraph may read any outer tensor by name."""
    return [node, *(inner for graph in subgraphs(node) for each in graph.node for inner in readers(each))]


def drop_dead_nodes(nodes: Any, outputs: set[str]) -> set[str]:
    """Deletes the nodes that `outputs` do not depend on. Returns the tensors that they do depend on."""
    needed = set(outputs)
    for index in reversed(range(len(nodes))):  # ONNX lists a node after those that it reads.
        if needed.isdisjoint(nodes[index].output):
            del nodes[index]
        else:
            needed.update(name for reader in readers(nodes[index]) for name in reader.input if name)
    return needed
