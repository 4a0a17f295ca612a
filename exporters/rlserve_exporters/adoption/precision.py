"""Handles originals that compute more coarsely than float32, so that each is verified at the precision that it has.

A float16 graph is widened, which every engine can run, and the oracle compares the two. A quantised graph keeps its
rounding. Any engine may round a value on the edge of a step the other way, so its tolerance is one step.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.original import Original
from rlserve_runtime.format.onnx_proto import graphs, stored_tensors

HALF_TOLERANCE = 1e-2
"""Relative to a tensor's magnitude. It is ten units in float16's last place, since each layer rounds again."""

_HALF, _FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearMatMul", "QLinearConv")
_STEPS_OF_INT8 = 127


def widened(original: Original) -> Original:
    """Returns the original in float32, with its own graph as `in_float16`. One with no float16 is returned as it is."""
    if not _half_fields(original.model):
        return original
    model = onnx.ModelProto()
    model.CopyFrom(original.model)
    for message, field in _half_fields(model):
        if isinstance(message, onnx.TensorProto):
            message.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(message).astype(np.float32), message.name))
        else:
            setattr(message, field, _FLOAT)
    change = f"Widened float16 to float32. The original's own results are within {HALF_TOLERANCE:.0%} of their size."
    return dataclasses.replace(original, model=model, in_float16=original.model, changes=(*original.changes, change))


def _half_fields(model: onnx.ModelProto) -> list[tuple[object, str]]:
    """Returns each message and field that says float16."""
    values = [value for graph in graphs(model) for value in (*graph.input, *graph.output, *graph.value_info)]
    attributes = [each for graph in graphs(model) for node in graph.node for each in node.attribute]
    fields = [(tensor, "data_type") for tensor in stored_tensors(model)]
    fields += [(value.type.tensor_type, "elem_type") for value in values]
    fields += [(each, "i") for each in attributes if each.name in ("to", "dtype")]
    return [(message, field) for message, field in fields if getattr(message, field) == _HALF]


def quantisation_step(probe: Probe, tensors: Sequence[str]) -> float:
    """Returns the largest step of these tensors, or 0 if nothing before them is quantised.

    A tensor that is only computed from quantised ones counts as having 8 bits over its range.
    """

    def step(tensor: str) -> float:
        if not any(node.op_type in _QUANTISERS for node in probe.upstream([tensor])):
            return 0.0
        if node := probe.made_by(probe.behind_views(tensor), "DequantizeLinear"):
            return float(np.abs(probe.values[node.input[1]]).max())
        return float(np.abs(probe.values[tensor]).max(initial=1)) / _STEPS_OF_INT8

    return max(map(step, tensors))
