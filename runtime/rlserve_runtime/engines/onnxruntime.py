"""Runs an ONNX policy on onnxruntime's CPU provider."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnxruntime as ort

from rlserve_runtime import onnx_proto
from rlserve_runtime.arrays import Array
from rlserve_runtime.manifest import TensorType
from rlserve_runtime.pruning import prune, split_off_noise

_FATAL_ONLY = 4  # Failures reach the caller as exceptions, so onnxruntime need not log them too.


class OnnxRuntimeEngine:
    name = "onnxruntime"
    device = "cpu"

    def __init__(self, data: bytes, threads: int) -> None:
        self._data, self._threads = data, threads
        graph = onnx_proto.Model.FromString(data).graph
        self.inputs: Mapping[str, TensorType] = _batched_types(graph.input)
        self.outputs: Mapping[str, TensorType] = _batched_types(graph.output)

    def prepare(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> "_Program":
        model = prune(self._data, fixed, outputs)
        early = split_off_noise(model)
        # onnxruntime keeps a memory plan for every batch size, and blocks of noise come in any size.
        noise_session = None if early is None else _session(early, 1, plan_memory=False)
        return _Program(_session(model, self._threads), noise_session)


class _Program:
    def __init__(self, session: Any, noise_session: Any) -> None:
        self._session, self._noise_session = session, noise_session
        self.inputs: Sequence[str] = [value.name for value in session.get_inputs()]
        self.outputs: Sequence[str] = [value.name for value in session.get_outputs()]
        self._from_noise = [value.name for value in noise_session.get_outputs()] if noise_session else []

    def noise_inputs(self, noise: Array) -> dict[str, Array]:
        if self._noise_session is None:
            return {"noise": noise} if "noise" in self.inputs else {}
        values = self._noise_session.run(self._from_noise, {"noise": noise})
        return dict(zip(self._from_noise, values, strict=True))

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        binding = self._session.io_binding()
        for names, bind in ((self.inputs, binding.bind_input), (self.outputs, binding.bind_output)):
            for name in names:
                array = arrays[name]
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        binding.arrays = dict(arrays)  # onnxruntime holds bare addresses, so the binding keeps them alive.
        # onnxruntime would build new run options for every call, and is slow to find this entry missing.
        options = ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", "-1")
        options.log_severity_level = _FATAL_ONLY
        return functools.partial(self._session.run_with_iobinding, binding, options)


def _session(model: Any, threads: int, *, plan_memory: bool = True) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    # A waiting pool thread would otherwise burn a whole core between the frames of a game.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = plan_memory
    providers = ["CPUExecutionProvider"]
    return ort.InferenceSession(model.SerializeToString(), options, providers=providers, enable_fallback=False)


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
