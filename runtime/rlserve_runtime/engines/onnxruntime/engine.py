"""Runs an ONNX policy on onnxruntime's CPU provider."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnxruntime as ort

from rlserve_runtime.engines import Program, Programs, Stepper
from rlserve_runtime.engines.host.stepper import HostStepper
from rlserve_runtime.engines.onnxruntime.fork_safety import RemadeAfterFork
from rlserve_runtime.engines.onnxruntime.noise_graph import split_off_noise
from rlserve_runtime.engines.options import ResolvedOptions
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.format.manifest import TensorType
from rlserve_runtime.format.shortcuts import prune
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array

_FATAL_ONLY = 4  # Failures reach the caller as exceptions, so onnxruntime need not log them too.


class OnnxRuntimeEngine:
    name = "onnxruntime"
    device = "cpu"

    def __init__(self, data: bytes, threads: int) -> None:
        self._data, self._threads = data, threads
        graph = onnx_proto.Model.FromString(data).graph
        self.inputs: Mapping[str, TensorType] = onnx_proto.batched_types(graph.input)
        self.outputs: Mapping[str, TensorType] = onnx_proto.batched_types(graph.output)

    def prepare(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> Program:
        make = functools.partial(self._program, dict(fixed), list(outputs))
        return make() if self._threads == 1 else RemadeAfterFork(make)

    def stepper(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> Stepper:
        return HostStepper(programs, options, capacity)

    def _program(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> "_Program":
        model = prune(self._data, fixed, outputs)
        early = split_off_noise(model)
        # onnxruntime keeps a memory plan for every batch size, and blocks of noise come in any size.
        noise_session = None if early is None else _session(early, 1, plan_memory=False)
        return _Program(_session(model, self._threads), noise_session)


class _Program(Program):
    def __init__(self, session: Any, noise_session: Any) -> None:
        self._session, self._noise_session = session, noise_session
        self.inputs: Sequence[str] = [value.name for value in session.get_inputs()]
        self.outputs: Sequence[str] = [value.name for value in session.get_outputs()]
        self._from_noise = [value.name for value in noise_session.get_outputs()] if noise_session else []

    def noise_inputs(self, noise: Array) -> dict[str, Array]:
        if self._noise_session is None:
            return super().noise_inputs(noise)
        values = self._noise_session.run(self._from_noise, {"noise": noise})
        return dict(zip(self._from_noise, values, strict=True))

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        binding = self._session.io_binding()
        for names, bind in ((self.inputs, binding.bind_input), (self.outputs, binding.bind_output)):
            for name in names:
                array = arrays[name]
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        binding.arrays = dict(arrays)  # onnxruntime holds bare addresses, so the binding keeps them alive.
        return functools.partial(self._session.run_with_iobinding, binding, run_options())


def session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    # An idle pool thread would otherwise keep a core busy between the frames of a game.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # The dry run does not enter a branch that is not taken, but constant folding does.
    most_bytes = str(4 * limits.TENSOR.most)
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", most_bytes)
    return options


def run_options() -> Any:
    """Returns options to reuse.

    Without them, onnxruntime builds new ones per call, and looks up the graph id slowly.
    """
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", "-1")
    options.log_severity_level = _FATAL_ONLY
    return options


def cpu_session(model: Any, options: Any) -> Any:
    """Opens a session with fallback off. Otherwise onnxruntime prints a failure and retries the same provider."""
    providers = ["CPUExecutionProvider"]
    return ort.InferenceSession(model.SerializeToString(), options, providers=providers, enable_fallback=False)


def _session(model: Any, threads: int, *, plan_memory: bool = True) -> Any:
    options = session_options(threads)
    options.enable_mem_pattern = plan_memory
    return cpu_session(model, options)
