"""Runs a SavedModel policy on TensorFlow. It is for interchange: a call costs far more than in ONNX."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from rlserve_runtime.arrays import Array
from rlserve_runtime.manifest import TensorType


class TensorFlowEngine:
    name = "tensorflow"
    device = "cpu"

    def __init__(self, folder: Path) -> None:
        with readable(folder, folder.iterdir()) as safe, tf.device("/CPU:0"):
            self._model = tf.saved_model.load(str(safe))  # The signature holds its variables only weakly.
        signature = self._model.signatures["serving_default"]
        self.inputs: Mapping[str, TensorType] = _batched_types(signature.structured_input_signature[1])
        self.outputs: Mapping[str, TensorType] = _batched_types(signature.structured_outputs)

    def prepare(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> "_Signature":
        return _Signature(self._model, list(self.inputs), outputs)


@dataclass
class _Signature:
    model: Any
    inputs: Sequence[str]
    outputs: Sequence[str]

    def noise_inputs(self, noise: Array) -> dict[str, Array]:
        return {"noise": noise} if "noise" in self.inputs else {}

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        signature = self.model.signatures["serving_default"]

        def run() -> None:
            with tf.device("/CPU:0"):
                results = signature(**{name: tf.constant(arrays[name]) for name in self.inputs})
            for name in self.outputs:
                arrays[name][...] = results[name].numpy()

        return run


@contextlib.contextmanager
def readable(folder: Path, members: Iterable[Path]) -> Iterator[Path]:
    """`folder`, or a copy of `members` if TensorFlow would take its path, like `run[1]`, for a pattern."""
    if not any(set(part) & set("*?[]\\") for part in folder.parts if part != folder.anchor):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for member in members:
            if member.is_dir():
                shutil.copytree(member, Path(copy, member.name))
            else:
                shutil.copyfile(member, Path(copy, member.name))
        yield Path(copy)


def _batched_types(specs: Mapping[str, Any]) -> dict[str, TensorType]:
    return {
        name: TensorType(spec.dtype.name, tuple(size or 0 for size in spec.shape[1:]))
        for name, spec in specs.items()
        if spec.shape.rank
    }
