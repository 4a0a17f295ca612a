"""Keeps a large network's weights as arrays beside its graph, until the file is written.

Protobuf copies all of a model whenever it is edited, checked or handed to onnxruntime. A graph that only names its
weights is small, and onnxruntime reads them in place if they are passed as inputs.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array

Weights = Mapping[str, Array]

LARGE_NETWORK, LARGE_TENSOR = 2**24, 2**16
"""In values. Tensors of the second size are set aside, in a network of the first."""

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # Field numbers, from onnx.proto.
_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


def set_aside(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Weights]:
    """Takes the large weights out of a large model. The result is a copy, since only that frees their memory."""
    stored, weights = model.graph.initializer, {}
    if sum(limits.size_of(tensor.dims) for tensor in stored) < LARGE_NETWORK:
        return model, {}
    for index in reversed(range(len(stored))):
        if limits.size_of(stored[index].dims) >= LARGE_TENSOR and stored[index].data_type in _TYPES:
            weights[stored[index].name] = numpy_helper.to_array(stored[index])
            del stored[index]
    return onnx.ModelProto.FromString(model.SerializeToString()), weights


def as_inputs(arrays: Weights) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in arrays.items()
    ]


def drop_inputs(graph: onnx.GraphProto, weights: Weights) -> None:
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in weights:
            del graph.input[index]


def serialized(model: onnx.ModelProto, weights: Weights) -> list[Any]:
    """Returns the bytes of the model with these weights as initializers, in parts that share the arrays' memory."""
    if not weights:
        return [model.SerializeToString(deterministic=True)]
    head, graph = onnx.ModelProto(), onnx.GraphProto()
    head.CopyFrom(model)
    graph.CopyFrom(model.graph)
    drop_inputs(graph, weights)
    parts: list[Any] = [graph.SerializeToString(deterministic=True)]
    for name, each in weights.items():
        tensor = onnx.TensorProto(name=name, dims=each.shape, data_type=helper.np_dtype_to_tensor_dtype(each.dtype))
        data = np.ascontiguousarray(each, each.dtype.newbyteorder("<")).data.cast("B")
        parts += _field(_INITIALIZER, [tensor.SerializeToString(), *_field(_RAW_DATA, [data])])
    for field in ("graph", "metadata_props"):
        head.ClearField(field)
    tail = onnx.ModelProto(metadata_props=model.metadata_props)
    return [head.SerializeToString(deterministic=True), *_field(_GRAPH, parts), tail.SerializeToString()]


def _field(number: int, parts: list[Any]) -> list[Any]:
    """Puts protobuf's tag and length before the parts."""
    prefix, length = bytearray([number << 3 | 2]), sum(map(len, parts))
    while length > 127:
        prefix.append(length & 127 | 128)
        length >>= 7
    return [bytes([*prefix, length]), *parts]
