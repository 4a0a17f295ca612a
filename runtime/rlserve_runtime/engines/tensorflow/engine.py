"""Runs a SavedModel policy on TensorFlow. It is for interchange: a call costs far more than in ONNX."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from rlserve_runtime.engines import Program, Programs, Stepper
from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.engines.host.stepper import HostStepper
from rlserve_runtime.engines.options import ResolvedOptions
from rlserve_runtime.engines.tensorflow.op_screen import TAG, checked_meta_graph
from rlserve_runtime.errors import DeviceError, Error
from rlserve_runtime.format.manifest import TensorType
from rlserve_runtime.support.arrays import Array

Placement = Callable[[], contextlib.AbstractContextManager[None]]

_SETTINGS = threading.Lock()


class TensorFlowEngine:
    name = "tensorflow"

    def __init__(self, folder: Path, device: str, tf32: bool) -> None:
        _refuse_forked_child()
        self.device = device
        target = "/CPU:0" if device == "cpu" else _gpu_named(device)
        self._place: Placement = (lambda: tf.device(target)) if device == "cpu" else lambda: _strictly_on(target, tf32)
        checked_meta_graph(folder)
        with readable(folder) as safe, tf.device(target):
            self._model = tf.saved_model.load(str(safe), [TAG])  # The signature holds its variables only weakly.
        signature = self._model.signatures["serving_default"]
        self.inputs: Mapping[str, TensorType] = _batched_types(signature.structured_input_signature[1])
        self.outputs: Mapping[str, TensorType] = _batched_types(signature.structured_outputs)

    def prepare(self, fixed: Mapping[str, float], outputs: Sequence[str]) -> "_Signature":
        program = _Signature(self._model, self._place, list(self.inputs), outputs)
        if self.device != "cpu":  # TensorFlow places a graph at its first call.
            program.call({name: np.zeros((1, *kind.shape), kind.dtype) for name, kind in self.inputs.items()})
        return program

    def stepper(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> Stepper:
        return (HostStepper if self.device == "cpu" else _GpuStepper)(programs, options, capacity)


def stored_variables(folder: Path) -> list[Array]:
    """Reads a SavedModel's variables without loading its graph."""
    with readable(folder) as safe:
        reader = tf.train.load_checkpoint(str(safe / "variables" / "variables"))
        return [np.asarray(reader.get_tensor(name)) for name in reader.get_variable_to_shape_map()]


class _GpuStepper(HostStepper):
    """A stepper for TensorFlow on a GPU. Its state and results pass through the host."""

    def act_many(self, *arguments: Any) -> Decision:
        *_, on_device = arguments
        if on_device:
            raise DeviceError("A SavedModel returns numpy arrays only. Leave on_device out, or export as ONNX.")
        return super().act_many(*arguments)


@dataclass
class _Signature(Program):
    model: Any
    place: Placement
    inputs: Sequence[str]
    outputs: Sequence[str]

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        def run() -> None:
            results = self.call(arrays)
            for name in self.outputs:
                arrays[name][...] = results[name].numpy()

        return run

    def call(self, arrays: Mapping[str, Array]) -> Any:
        _refuse_forked_child()
        with self.place():
            signature = self.model.signatures["serving_default"]
            return signature(**{name: tf.constant(arrays[name]) for name in self.inputs})


_first_user = functools.cache(os.getpid)


def _refuse_forked_child() -> None:
    """Raises in a forked child, which has none of TensorFlow's threads and would wait for them for ever."""
    if os.getpid() != _first_user():
        raise DeviceError(
            "This process was forked from one that had loaded a SavedModel, and TensorFlow does not survive that. "
            "Start workers with multiprocessing's 'spawn', or export the policy as ONNX."
        )


def _gpu_named(device: str) -> str:
    if device == "webgpu":
        raise DeviceError("TensorFlow cannot run a SavedModel on 'webgpu'. Export the policy as ONNX.")
    gpus, index = tf.config.list_logical_devices("GPU"), int(device.partition(":")[2])
    if index >= len(gpus):
        raise DeviceError(
            f"Device {device!r} is not available: TensorFlow sees {len(gpus)} GPUs. "
            "It needs an NVIDIA driver and its own CUDA libraries: pip install 'tensorflow[and-cuda]'."
        )
    return str(gpus[index].name)


@contextlib.contextmanager
def _strictly_on(gpu: str, tf32: bool) -> Iterator[None]:
    """Turns off TensorFlow's silent CPU fallback. That and TF32 are process-wide, so they are restored afterwards."""
    config = tf.config
    with _SETTINGS:
        before = config.get_soft_device_placement(), config.experimental.tensor_float_32_execution_enabled()
        config.set_soft_device_placement(False)
        config.experimental.enable_tensor_float_32_execution(tf32)
        try:
            with tf.device(gpu):
                yield
        except (tf.errors.OpError, RuntimeError) as error:
            raise DeviceError(f"The SavedModel cannot run wholly on {gpu}: {error} Load it on 'cpu'.") from error
        finally:
            config.set_soft_device_placement(before[0])
            config.experimental.enable_tensor_float_32_execution(before[1])


@contextlib.contextmanager
def readable(path: Path, files: Iterable[Path] | None = None) -> Iterator[Path]:
    """Yields a path that TensorFlow can read: `path` itself, or a temporary copy under a plain name.

    `path` is a SavedModel's folder, or a checkpoint's prefix with its `files`. TensorFlow treats a path like `run[1]`
    as a glob pattern, and cannot open a path that is not UTF-8.
    """
    if not any(re.search(r"[*?[\]\\\ud800-\udfff]", part) for part in path.parts if part != path.anchor):
        yield path
        return
    with contextlib.ExitStack() as stack:
        try:
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "copy")
            for file in filter(Path.is_file, path.rglob("*") if files is None else files):
                target = copy / file.relative_to(path) if files is None else copy.with_suffix(file.suffix)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
        except OSError as error:
            raise Error(
                f"TensorFlow cannot read a path like {path}, and copying it failed: {error.strerror or error}. "
                "Rename it, or set TMPDIR to a folder with more room."
            ) from error
        yield copy


def _batched_types(specs: Mapping[str, Any]) -> dict[str, TensorType]:
    return {
        name: TensorType(spec.dtype.name, tuple(size or 0 for size in spec.shape[1:]))
        for name, spec in specs.items()
        if spec.shape.rank
    }
