"""Tells what a file is from its first bytes, or from the names in it if it is a zip archive."""

import enum
import io
import re
import zipfile

from rlserve_exporters.adoption.checkpoints.by_trainer import reporting_damage
from rlserve_exporters.adoption.checkpoints.tensors import LEGACY_TORCH, ZIP, is_safetensors
from rlserve_runtime.errors import InputError


class Kind(enum.Enum):
    ONNX = enum.auto()
    KINFER = enum.auto()
    TFLITE = enum.auto()
    TORCHSCRIPT = enum.auto()
    WEIGHTS = enum.auto()
    STABLE_BASELINES = enum.auto()


_IN_PYTHON = "Load it yourself, and pass the model to rlserve.adopt in Python."
_KERAS = "Pass it to `rlserve export`, with a spec."

# Patterns for a file's start, and for a member of an archive. Each has its kind, or what to tell the user.
_BY_START: dict[bytes, Kind | str] = {
    rb"\x1f\x8b": Kind.KINFER,
    rb"....TFL3": Kind.TFLITE,
    re.escape(LEGACY_TORCH): Kind.WEIGHTS,
    rb"\x80[\x02-\x05]": "a pickle, and not one of PyTorch's. If it is a VecNormalize, pass it as --vec-normalize. "
    f"If it holds a network: {_IN_PYTHON}",
    rb"\x93NUMPY": "one numpy array, and not a network.",
    rb"\x89HDF": f"an HDF5 file. If it is a Keras model, save it as .keras. {_KERAS}",
    rb"....ORTM": "in onnxruntime's own format. Pass the ONNX file that it was made from.",
    rb"GGUF": "a GGUF file, which holds a language model.",
    rb"\x00asm": "WebAssembly. Pass the ONNX file that it was compiled from.",
}
_BY_MEMBER: dict[str, Kind | str] = {
    r"[^/]*/constants\.pkl": Kind.TORCHSCRIPT,
    r"[^/]*/data\.pkl": Kind.WEIGHTS,
    r"policy\.pth": Kind.STABLE_BASELINES,
    r"parameter_list": "from the first Stable Baselines, on TensorFlow 1. Export it as a SavedModel.",
    r"model\.weights\.(h5|npz)": f"a Keras model. {_KERAS}",
    r".*/(archive_format|serialized_exported_program\.json)": f"a program from torch.export. {_IN_PYTHON}",
    r".*\.npy": "an archive of numpy arrays, which does not say how they form a network. "
    "Save an MLP's state_dict as safetensors, or export it as ONNX.",
    r".*": "a zip archive, but not a checkpoint that rlserve knows. Unpack it, and pass the network inside.",
}


def kind_of(data: bytes, name: str) -> Kind:
    """Raises for a kind that cannot be adopted. ONNX has no mark of its own, so all else is taken for it."""
    if is_safetensors(data):
        return Kind.WEIGHTS
    if data.startswith(ZIP):
        with reporting_damage(name):
            members = zipfile.ZipFile(io.BytesIO(data)).namelist() or [""]
        found = (x for pattern, x in _BY_MEMBER.items() if any(re.fullmatch(pattern, y, re.DOTALL) for y in members))
    else:
        found = (kind for pattern, kind in _BY_START.items() if re.match(pattern, data, re.DOTALL))
    if isinstance(kind := next(found, Kind.ONNX), str):
        raise InputError(f"{name} is {kind}")
    return kind
