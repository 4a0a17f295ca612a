"""Reads PyTorch's two file formats and safetensors, as nested dicts of numpy arrays."""

import functools
import io
import json
import operator
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from rlserve_exporters.adoption.checkpoints.pickles import STORED, Record, read_pickle
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array

ZIP = b"PK\x03\x04"
LEGACY_TORCH = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19."  # Before PyTorch 1.6, a file began with this pickle.

_BFLOAT16 = "<u2"
_STORAGES = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "BFloat16": _BFLOAT16, "Bool": "?", "Byte": "u1"}
_STORAGES |= {"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1"}
_SAFETENSORS = {"F32": "<f4", "F64": "<f8", "F16": "<f2", "BF16": _BFLOAT16, "BOOL": "?", "U8": "u1"}
_SAFETENSORS |= {"I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1"}

Tensors = dict[str, Array]
"""Every tensor of a file, by its path with dots, such as "model_state_dict.actor.0.weight"."""


def open_archive(data: bytes, name: str) -> zipfile.ZipFile:
    """Opens a zip file in memory. `zipfile` never reads more of a member than its stated size."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    limits.MODEL.check(sum(each.file_size for each in archive.infolist()), f"{name}, unpacked,", InvalidModelError)
    return archive


def is_safetensors(data: bytes) -> bool:
    return data[8:9] == b"{" and 8 + int.from_bytes(data[:8], "little") <= len(data)


def read_safetensors(data: bytes, name: str) -> Tensors:
    start = 8 + int.from_bytes(data[:8], "little")
    limits.DOCUMENT.check(start, f"{name}, in its header,", InvalidModelError)
    body, tensors = memoryview(data)[start:], {}
    for key, entry in json.loads(data[8:start]).items():
        if key != "__metadata__":
            flat = np.frombuffer(body[slice(*entry["data_offsets"])], _SAFETENSORS[entry["dtype"]])
            tensors[key] = flat.reshape(entry["shape"])
    return _finished(tensors, name)


def read_torch(data: bytes, name: str) -> Tensors:
    """Reads what `torch.save` wrote. All that is not a tensor in a dict is left out."""
    root, storage = (_from_archive if data.startswith(ZIP) else _from_stream)(data, name)
    if isinstance(root, Record) and isinstance(root.state, dict) and "_modules" in root.state:
        raise InputError(
            f"{name} holds a whole {root.short_name!r} module, whose forward is code and is not in the file. "
            "Save its state_dict(), or load it yourself and pass it to rlserve.adopt in Python."
        )
    tensors, pending, visits = {}, [("", root)], 0
    while pending:
        path, value = pending.pop()
        limits.NESTING.check(path.count("."), name, InvalidModelError)
        if isinstance(value, dict):
            limits.NODES.check(visits := visits + len(value), name, InvalidModelError)
            pending += [(f"{path}.{key[:200]}", each) for key, each in reversed(value.items())]
        elif (tensor := _tensor(value, storage)) is not None:
            tensors[path[1:].replace("_orig_mod.", "")] = tensor  # torch.compile adds that to every name.
    return _finished(tensors, name)


def _from_archive(data: bytes, name: str) -> tuple[Any, Callable[[str], Any]]:
    archive = open_archive(data, name)
    folder = next(each for each in archive.namelist() if each.endswith("/data.pkl")).removesuffix("data.pkl")
    if f"{folder}byteorder" in archive.namelist() and archive.read(f"{folder}byteorder") != b"little":
        raise InvalidModelError(f"{name} was saved on a big-endian machine. Save it again on another.")
    root = read_pickle(io.BytesIO(archive.read(f"{folder}data.pkl")), name)
    return root, functools.cache(lambda key: archive.read(f"{folder}data/{key}"))


def _from_stream(data: bytes, name: str) -> tuple[Any, Callable[[str], Any]]:
    """The stream has three pickles of header, the object, its storages' keys, and then each storage after its count."""
    file, records = io.BytesIO(data), list[Record]()
    *_, root, keys = (read_pickle(file, name, records) for _ in range(5))
    dtypes, storages, position = dict(map(_storage, records)), {}, file.tell()
    for key in map(str.strip, keys):
        size = int.from_bytes(data[position : position + 8], "little") * np.dtype(dtypes[key]).itemsize
        storages[key], position = memoryview(data)[position + 8 : position + 8 + size], position + 8 + size
    return root, storages.__getitem__


def _storage(record: Any) -> tuple[str, str]:
    """Returns the key and the dtype."""
    match record:
        case Record(name=name, arguments=(("storage", Record(short_name=kind), str(key), *_),)) if name == STORED:
            return key, _STORAGES[kind.removesuffix("Storage")]
    raise ValueError("a tensor has no storage")


def _tensor(value: Any, storage: Callable[[str], Any]) -> Array | None:
    match value:
        case Record(name="torch._utils._rebuild_parameter", arguments=(inner, *_)):
            return _tensor(inner, storage)
        case Record(name="torch._utils._rebuild_tensor_v2", arguments=(stored, offset, shape, strides, *_)):
            key, dtype = _storage(stored)
            flat = np.frombuffer(storage(key), dtype)
            start, *steps = (operator.index(each) * flat.itemsize for each in (offset, *strides))
            sizes = tuple(map(operator.index, shape))
            last = start + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
            if min(start, 0, *steps, *sizes) < 0 or (all(sizes) and last >= flat.nbytes):
                raise ValueError("a tensor reaches outside its storage")
            return np.ndarray(sizes, dtype, flat, start, steps)
    return None


def _finished(tensors: Tensors, name: str) -> Tensors:
    """Checks the size, which is not the file's if tensors overlap. Then widens bfloat16, which numpy lacks."""
    limits.MODEL.check(sum(each.nbytes for each in tensors.values()), f"{name}, in its tensors,", InvalidModelError)
    return {
        key: np.asarray(each.astype(np.uint32) << np.uint32(16)).view(np.float32) if each.dtype == _BFLOAT16 else each
        for key, each in tensors.items()
    }
