"""onnxruntime's CUDA provider, as a `Device`."""

import contextlib
import importlib.util
import io
import math
from typing import Any

import numpy as np
import onnxruntime as ort

from rlserve_runtime.engines.gpu.cuda import Cuda
from rlserve_runtime.engines.gpu.cuda_arrays import DeviceArrays, ResultPool
from rlserve_runtime.engines.gpu.providers.device import Device
from rlserve_runtime.engines.signature import Signature
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.dlpack import Borrowed

_WARNING, _ERROR = 2, 3


class CudaProvider(Device):
    """Runs on rlserve's stream. A caller's device arrays are synchronised with that stream."""

    provider = "CUDAExecutionProvider"
    advice = "onnxruntime-gpu needs a recent driver, and CUDA and cuDNN: pip install 'onnxruntime-gpu[cuda,cudnn]'."
    software = False

    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self.name, self.adapter, self._pool = cuda, cuda.name, cuda.adapter, ResultPool(cuda)
        if importlib.util.find_spec("nvidia"):  # NVIDIA's libraries from pip are not on the search path.
            with contextlib.redirect_stdout(io.StringIO()):
                ort.preload_dlls()

    def current(self) -> Cuda:
        return self._cuda

    def device_arrays(self, signature: Signature, unbatched: bool) -> DeviceArrays:
        return DeviceArrays(self._cuda, self._pool, signature, unbatched)

    def session(self, model: bytes, options: Any, tf32: bool) -> Any:
        settings = {
            "user_compute_stream": str(self._cuda.stream),
            "use_tf32": str(int(tf32)),
            "cudnn_conv_algo_search": "HEURISTIC",  # The default times every algorithm anew for each batch size.
        }
        with contextlib.ExitStack() as stack:
            if self._cuda.index:  # Given any device_id, onnxruntime warns of a plug-in that it does not need.
                settings["device_id"] = str(self._cuda.index)
                ort.set_default_logger_severity(_ERROR)
                stack.callback(ort.set_default_logger_severity, _WARNING)
            return ort.InferenceSession(model, options, providers=[(self.provider, settings)], enable_fallback=False)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Borrowed:
        memory = self._cuda.allocate(math.prod(shape) * np.dtype(dtype).itemsize)
        return Borrowed(memory.address, shape, dtype, None, memory)

    def bind(self, binding: Any, name: str, buffer: Borrowed, *, output: bool) -> None:
        bind = binding.bind_output if output else binding.bind_input
        bind(name, "cuda", self._cuda.index, np.dtype(buffer.dtype), buffer.shape, buffer.address)

    def upload(self, buffer: Borrowed, values: Array) -> None:
        self._cuda.upload(buffer.address, values)

    def download(self, buffer: Borrowed) -> Array:
        return self._cuda.download(buffer.address, buffer.shape, buffer.dtype)
