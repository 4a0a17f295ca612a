"""Runs an ONNX policy on onnxruntime's CPU provider."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnxruntime as ort

from rlserve_runtime import onnx_proto
from rlserve_runtime.arrays import Array
from rlserve_runtime.manifest import TensorType
from rlserve_runtime.pruning import prune

_FATAL_ONLY = 4  # Failures reach the caller as exceptions, so onnxruntime need not log them too.


class OnnxRuntimeEngine:
    name = "onnxruntime"
    device = "cpu"

    def __init__(self, data: bytes, threads: int) -> None:
        self._data, self._threads = data, threads
        graph = onnx_proto.Model.FromString(data).graph
        self.inputs: Mapping[str, TensorType] = _batched_types(graph.input)
        self.outputs: Mapping[str, TensorType] = _batched_types(graph.output)

    def prepare(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> "_Session":
        return _Session(prune(self._data, fixed, outputs), self._threads)


class _Session:
    def __init__(self, model: bytes, threads: int) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.inter_op_num_threads = 1
        options.log_severity_level = _FATAL_ONLY
        # A waiting pool thread would otherwise burn a whole core between the frames of a game.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = ort.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
        self.inputs: Sequence[str] = [value.name for value in self._session.get_inputs()]
        self.outputs: Sequence[str] = [value.name for value in self._session.get_outputs()]

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        binding = self._session.io_binding()
        for names, bind in ((self.inputs, binding.bind_input), (self.outputs, binding.bind_output)):
            for name in names:
                array = arrays[name]
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        binding.arrays = dict(arrays)  # onnxruntime holds bare addresses, so the binding keeps them alive.
        return functools.partial(self._session.run_with_iobinding, binding)


def _batched_types(values: Any) -> dict[str, TensorType]:
    tensors = {value.name: value.type.tensor_type for value in values}
    return {
        name: TensorType(
            onnx_proto.DTYPES.get(tensor.elem_type, "unsupported"),
            tuple(dimension.dim_value for dimension in tensor.shape.dim[1:]),
        )
        for name, tensor in tensors.items()
        if tensor.shape.dim
    }
