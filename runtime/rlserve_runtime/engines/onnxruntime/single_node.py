"""One ONNX node in a session of its own, which knows the shapes of its results before it computes them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from rlserve_runtime.engines.onnxruntime.engine import cpu_session, session_options
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.support.arrays import Array

_SHAPE_SIZED = 64  # The most values in an input that determines a result's shape: two pads for each axis.
# Ops whose results are never larger than their inputs together.
_NEVER_LARGER = re.compile("Slice|Reshape|Squeeze|Unsqueeze|Split|Sequence")
_KEPT_SESSIONS = 512


@dataclass(frozen=True, eq=False)
class Tensors:
    """An ONNX sequence, with enough of an array's attributes to be counted as one."""

    items: list[Array]
    dtype: np.dtype[Any]
    size: int
    shape: None = None


Value = Array | Tensors


@dataclass(frozen=True)
class Ready:
    """A node with its inputs. `shapes` has None for a result whose shape is known only after running."""

    session: Any
    shapes: list[list[int] | None]
    feeds: Mapping[str, Value]

    def run(self) -> list[Value | None]:
        feeds = {name: each.items if isinstance(each, Tensors) else each for name, each in self.feeds.items()}
        outputs = self.session.get_outputs()[: len(self.shapes)]
        try:
            results = self.session.run([each.name for each in outputs], feeds)
        except Exception as error:  # onnxruntime's errors share no base class but this one.
            raise ValueError(error) from error
        return [_value(result, output.type) for result, output in zip(results, outputs, strict=True)]


class Sessions:
    """Nodes that are alike share a session. A node that onnxruntime refuses raises ValueError."""

    def __init__(self, opsets: Any) -> None:
        self._opsets = opsets
        self._opened: dict[Any, tuple[Any, list[list[int] | None]]] = {}

    def ready(self, node: Any, given: Sequence[Value | None]) -> Ready:
        feeds = {f"in{i}": value for i, value in enumerate(given) if value is not None}
        session, shapes = self._session(node, feeds, {})
        if None in shapes and not _NEVER_LARGER.search(node.op_type):  # Shapes are inferred from constants alone.
            small = {k: v for k, v in feeds.items() if isinstance(v, np.ndarray) and v.size <= _SHAPE_SIZED}
            feeds = {name: value for name, value in feeds.items() if name not in small}
            session, shapes = self._session(node, feeds, small)
        return Ready(session, shapes, feeds)

    def _session(self, node: Any, feeds: Mapping[str, Value], constants: Mapping[str, Array]) -> tuple[Any, Any]:
        key = (
            node.op_type,
            tuple(map(bool, node.output)),
            tuple(each.SerializeToString() for each in node.attribute),
            tuple((name, each.dtype, each.shape) for name, each in feeds.items()),
            tuple((name, each.dtype, each.shape, each.tobytes()) for name, each in constants.items()),
        )
        if key not in self._opened:
            if len(self._opened) == _KEPT_SESSIONS:
                self._opened.clear()
            self._opened[key] = _with_shapes(_model_of(node, feeds, constants, self._opsets))
        return self._opened[key]


def _model_of(node: Any, feeds: Mapping[str, Value], constants: Mapping[str, Array], opsets: Any) -> Any:
    model = onnx_proto.Model(ir_version=onnx_proto.IR_VERSION)
    for opset in opsets:
        model.opset_import.add(domain=opset.domain, version=opset.version)
    graph = model.graph
    own = graph.node.add()
    own.ParseFromString(node.SerializeToString())
    own.input[:] = [name and f"in{i}" for i, name in enumerate(node.input)]
    own.output[:] = [name and f"out{i}" for i, name in enumerate(node.output)]
    for name, value in feeds.items():
        declared = graph.input.add(name=name).type
        tensor = (declared.sequence_type.elem_type if value.shape is None else declared).tensor_type
        tensor.elem_type = onnx_proto.CODES[value.dtype.name]
        if value.shape is not None:
            tensor.shape.SetInParent()
            for length in value.shape:
                tensor.shape.dim.add(dim_value=length)
    for name, array in constants.items():
        onnx_proto.add_initializer(graph, name, array)
    for name in filter(None, own.output):
        graph.output.add(name=name)
    return model


def _with_shapes(model: Any) -> tuple[Any, list[list[int] | None]]:
    session = _open(model)
    outputs = session.get_outputs()
    shapes = [each.shape if each.shape and all(type(n) is int for n in each.shape) else None for each in outputs]
    # A scalar and a tensor of unknown rank are both reported as []. The shape of their shape tells them apart.
    if doubtful := [i for i, each in enumerate(outputs) if not each.shape and each.type.startswith("tensor")]:
        for i in doubtful:
            model.graph.node.add(op_type="Shape", input=[outputs[i].name], output=[f"shape{i}"])
            model.graph.output.add(name=f"shape{i}")
        for i, rank in zip(doubtful, _open(model).get_outputs()[len(outputs) :], strict=True):
            shapes[i] = [] if rank.shape == [0] else None
    return session, shapes


def _open(model: Any) -> Any:
    options = session_options(1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # Folding would run the node.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    try:
        return cpu_session(model, options)
    except Exception as error:  # onnxruntime's errors share no base class but this one.
        raise ValueError(error) from error


def _value(result: Any, declared: str) -> Value | None:
    if not isinstance(result, list):
        return result if isinstance(result, np.ndarray) else None
    element = declared.removeprefix("seq(tensor(").removesuffix("))")
    return Tensors(result, np.dtype("float32" if element == "float" else element), sum(each.size for each in result))
