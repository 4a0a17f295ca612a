"""Lists the adapters that Vulkan can use. onnxruntime lists a machine's GPUs even if they have no driver."""

import ctypes
import struct
from dataclasses import dataclass

from rlserve_runtime.errors import DeviceError

_INSTANCE_CREATE_INFO, _SOFTWARE = 1, 4
_MOST_ADAPTERS = 32


@dataclass(frozen=True)
class Adapter:
    name: str
    software: bool


def adapters() -> list[Adapter]:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        raise DeviceError("Vulkan's loader is missing. Install it: apt-get install libvulkan1.") from None
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(_MOST_ADAPTERS)
    if vulkan.vkCreateInstance(struct.pack("i60x", _INSTANCE_CREATE_INFO), None, ctypes.byref(instance)):
        return []
    handles, found = (ctypes.c_void_p * _MOST_ADAPTERS)(), []
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) >= 0:
        for handle in handles[: count.value]:
            properties = ctypes.create_string_buffer(2048)  # VkPhysicalDeviceProperties takes 824 bytes.
            vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
            kind, name = struct.unpack_from("16xi256s", properties)
            found.append(Adapter(name.partition(b"\0")[0].decode(errors="replace"), kind == _SOFTWARE))
    vulkan.vkDestroyInstance(instance, None)
    return found
