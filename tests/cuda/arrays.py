"""Arrays on a CUDA device, as other libraries offer them. They need only the driver, so they work over the shim."""

import ctypes

import numpy as np

from rlserve_runtime.engines.gpu.discovery import open_cuda
from rlserve_runtime.support import dlpack
from rlserve_runtime.support.dlpack import Borrowed, DeviceArray


class OnDevice(DeviceArray):
    """A copy of a numpy array with `__dlpack__` alone, as in CuPy and JAX. It notes the streams that it must order."""

    def __init__(self, array, index=0, *, strides=None):
        array, cuda = np.asarray(array), open_cuda(f"cuda:{index}")
        with cuda:
            memory = cuda.allocate(array.nbytes)
            if array.size:
                cuda.upload(memory.address, array)
        super().__init__(Borrowed(memory.address, array.shape, array.dtype.name, strides, memory), index)
        self.streams = []

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        return super().__dlpack__()

    def __array__(self, *_, **__):
        raise TypeError("It is on a device.")


def _describe(array, tensor):
    array.capsule = DeviceArray.__dlpack__(array)
    tensor[0] = dlpack._Tensor.from_address(dlpack._capsule_pointer(array.capsule, b"dltensor"))
    return 0


def _current_stream(kind, index, stream):
    stream[0] = WithExchange.current_stream
    return 0


_FIELDS = dict(dlpack._ExchangeTable._fields_)
_TABLE = dlpack._ExchangeTable(
    major=1, describe=_FIELDS["describe"](_describe), current_stream=_FIELDS["current_stream"](_current_stream)
)
_NAME = b"dlpack_exchange_api"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class WithExchange(OnDevice):
    """It has DLPack's table of C functions too, as in PyTorch."""

    current_stream = 0
    __dlpack_c_exchange_api__ = _new_capsule(ctypes.addressof(_TABLE), _NAME, None)


def on_host(result):
    assert isinstance(result, DeviceArray)
    with (cuda := open_cuda(f"cuda:{result.__dlpack_device__()[1]}")):
        return cuda.download(result._memory.address, result.shape, result.dtype)
