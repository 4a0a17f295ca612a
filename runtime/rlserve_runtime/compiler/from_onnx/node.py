"""Wraps an ONNX node for the op functions, and decodes the tensors stored in a file."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.builder import Value, as_constant
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.support.arrays import Array

# By AttributeProto.type.
_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings"}


class OnnxNode:
    """An ONNX node with its input values. `inputs` has None for an optional input that is omitted."""

    def __init__(self, proto: Any, inputs: Sequence[Any], opset: int) -> None:
        self.op, self.inputs, self.outputs, self.opset = proto.op_type, inputs, len(proto.output), opset
        self.attributes = {each.name: getattr(each, _FIELDS[each.type]) for each in proto.attribute}

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def optional(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def integers(self, name: str, position: int) -> list[int] | None:
        """Returns a list of integers that older opsets give as an attribute, and newer ones as an input."""
        given = self.optional(position)
        if given is None:
            return list(self.attributes[name]) if name in self.attributes else None
        return list(as_constant(given).ravel().tolist())


Op: TypeAlias = Callable[[OnnxNode], Value | list[Value]]


def dtype_of(code: int) -> np.dtype[Any]:
    if code == onnx_proto.CODES["int8"]:
        return np.dtype(np.int8)
    if code not in onnx_proto.DTYPES or onnx_proto.DTYPES[code] == "float16":
        raise UnsupportedError(f"it has a tensor of type {onnx_proto.DTYPES.get(code, f'number {code}')}")
    return np.dtype(onnx_proto.DTYPES[code])


def array_of(tensor: Any) -> Array:
    dtype_of(tensor.data_type)
    return onnx_proto.array_of(tensor)
