"""CUDA without a GPU. Nothing here says anything about the values that a card computes."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime as ort

from rlserve_runtime.engines.gpu.providers.cuda import Cuda
from rlserve_runtime.support.dlpack import Borrowed, DeviceArray

SOURCE = Path(__file__).with_name("stand_in.c").read_text()
LIBRARIES = ("libcuda.so.1", "libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10")


def build(folder, provider=None):
    """The driver or, for onnxruntime's CUDA `provider`, all that it links to. Other functions do nothing."""
    needed = {"cuInit", "cuDeviceGet", "cuModuleLoadData", "cuModuleGetFunction"}
    if provider:
        needed |= set(re.findall(r" U ((?:__)?cu\w+)", subprocess.check_output(["nm", "-Du", provider], text=True)))
    idle = "".join(f"long {name}() {{ return 0; }}\n" for name in needed if f" {name}(" not in SOURCE)
    for name in LIBRARIES if provider else LIBRARIES[:1]:
        link = f"-Wl,-soname,{name},--default-symver,-Bsymbolic"
        command = ["cc", "-xc", "-", "-shared", "-fPIC", link, "-o", folder / name]
        subprocess.run(command, input=SOURCE + idle, text=True, check=True)
    return folder


def take_calls(log):
    """The `(name, bytes, stream)` of each call since the last time."""
    lines = log.read_text().splitlines() if log.exists() else []
    log.write_text("")
    return [(name, int(size), int(stream)) for name, size, stream in map(str.split, lines)]


class CudaOnCpu(Cuda):
    """The stand-in driver's memory is the host's, so the CPU provider can compute in it."""

    provider, memory_kind = "CPUExecutionProvider", "cpu"

    def session(self, model, options, *, capture, tf32):
        plain = ort.SessionOptions()
        plain.intra_op_num_threads, plain.log_severity_level = 1, 4
        return ort.InferenceSession(model, plain, providers=[self.provider])


class OnDevice(DeviceArray):
    """A numpy array that says it is on a CUDA device, and notes the streams that it is told to order."""

    def __init__(self, array, index=0):
        array = np.asarray(array)
        super().__init__(Borrowed(array.ctypes.data, array.shape, array.dtype.name, array.strides, array), index)
        self.streams = []

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        return super().__dlpack__()

    def __array__(self, *_, **__):
        raise TypeError("It is on a device.")
