"""Chooses the reader for an original model, from a file's first bytes or a folder's contents."""

import dataclasses
import importlib.util
from collections.abc import Callable
from pathlib import Path

from rlserve_exporters.adoption.checkpoints.by_trainer import read_stable_baselines, read_weights
from rlserve_exporters.adoption.families import kinfer
from rlserve_exporters.adoption.original import Original
from rlserve_exporters.adoption.read.kinds import Kind, kind_of
from rlserve_exporters.adoption.read.onnx_file import read_onnx
from rlserve_runtime.errors import Error, InputError, InvalidModelError
from rlserve_runtime.format.policy_file import MANIFEST_ASSET, folder_size
from rlserve_runtime.format.spec import Spec
from rlserve_runtime.support import limits
from rlserve_runtime.support.extras import prepare_tensorflow


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What some kinds of file need from the user.

    Attributes:
        spec: Gives the inputs' shapes, where a file does not state them.
        trust: Whether a TorchScript file may be loaded.
    """

    spec: Callable[[], Spec] = Spec
    trust: bool = False
    activation: str | None = None
    vec_normalize: Path | None = None

    def check_use(self, kind: Kind | None) -> None:
        """Refuses an option that this kind of original would pass over."""
        if self.activation and kind is not Kind.WEIGHTS:
            raise InputError("--activation is for a checkpoint that holds only weights. This original states its own.")
        if self.vec_normalize and kind is not Kind.STABLE_BASELINES:
            raise InputError("vec_normalize goes with a Stable-Baselines3 model. Give mean and stddev in the spec.")


def read_original(source: Path | bytes, options: ReadOptions) -> Original:
    """Reads a file or a SavedModel."""
    if isinstance(source, bytes):
        data, name, path = source, "The model", None
    elif source.is_dir() or (source.name == "saved_model.pb" and source.is_file()):
        options.check_use(None)
        return _read_saved_model(source if source.is_dir() else source.parent)
    else:
        data, name, path = limits.read_file(source, limits.MODEL, InvalidModelError), str(source), source
    options.check_use(kind := kind_of(data, name))
    match kind:
        case Kind.ONNX:
            return read_onnx(data, name, path)
        case Kind.KINFER:
            return kinfer.read_archive(data, name, path)
        case Kind.TORCHSCRIPT:
            return _read_torchscript(data, name, path, options.spec, options.trust)
        case Kind.WEIGHTS:
            original = read_weights(data, name, options.activation)
        case Kind.STABLE_BASELINES:
            original = read_stable_baselines(data, name, path, options.vec_normalize, options.spec)
        case Kind.TFLITE:
            prepare_tensorflow("Adopting a TensorFlow Lite model", "tensorflow", "tf2onnx")
            from rlserve_exporters.adoption.read.tflite import read_tflite

            original = read_tflite(data, name)
    return dataclasses.replace(original, files=(path, *original.files) if path else original.files)


def _read_torchscript(data: bytes, name: str, path: Path | None, spec: Callable[[], Spec], trust: bool) -> Original:
    if not trust:
        raise InputError(f"{name} is TorchScript, and loading it runs its code. If you trust its author, pass --trust.")
    if not (stated := spec()).observations:
        raise InputError(f"{name} is TorchScript, which does not state its inputs. Pass its --config, or a --spec.")
    if importlib.util.find_spec("torch") is None:
        raise Error(f"Adopting {name} needs PyTorch, which is not installed: pip install torch.")
    from rlserve_exporters.adoption.read.torchscript import read_torchscript

    return read_torchscript(data, name, path, stated)


def _read_saved_model(folder: Path) -> Original:
    if (folder / MANIFEST_ASSET).exists():
        raise InputError(f"{folder} is already an rlserve policy. Load it as it is.")
    limits.MODEL.check(folder_size(folder), str(folder), InvalidModelError)
    prepare_tensorflow("Adopting a SavedModel", "tensorflow", "tf2onnx")
    from rlserve_exporters.adoption.read.saved_model import read_saved_model

    return read_saved_model(folder)
