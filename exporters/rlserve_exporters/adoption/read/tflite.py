"""Converts a TensorFlow Lite file with tf2onnx, and keeps its interpreter to check the conversion."""

import dataclasses
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from rlserve_exporters.adoption.analyse.probe import RunError
from rlserve_exporters.adoption.original import Original
from rlserve_exporters.adoption.read.onnx_file import read_onnx
from rlserve_exporters.from_tensorflow.to_onnx import convert_tflite
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.support.arrays import Array

_QUANTISED_TOLERANCE = 4 / 127  # Four steps of 8 bits. In each layer, a value may round the other way than in ONNX.


def read_tflite(data: bytes, name: str) -> Original:
    # The reference kernels compute what the file says. The others round as each processor's library does.
    kernels = tf.lite.experimental.OpResolverType.BUILTIN_REF
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TensorFlow says that the interpreter has moved to another package.
            interpreter = tf.lite.Interpreter(model_content=data, experimental_op_resolver_type=kernels)
        interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise InvalidModelError(f"TensorFlow Lite cannot load {name}: {str(error).strip()[:300]}") from error
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.tflite")).write_bytes(data)
        model = convert_tflite(path)
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def framework_run(feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            for each in inputs:
                interpreter.set_tensor(each["index"], feeds[each["name"]])
            interpreter.invoke()
        except (ValueError, RuntimeError) as error:
            raise RunError(str(error)) from error
        return {each["name"]: interpreter.get_tensor(each["index"]) for each in outputs}

    original = read_onnx(model.SerializeToString(), name)
    changes = ("Converted the TensorFlow Lite model to ONNX.", *original.changes)
    original = dataclasses.replace(original, changes=changes, framework_run=framework_run)
    if not any(each["quantization_parameters"]["scales"].size for each in interpreter.get_tensor_details()):
        return original
    change = f"It is quantised. TensorFlow Lite's own results are within {_QUANTISED_TOLERANCE:.0%} of their size."
    return dataclasses.replace(original, changes=(*changes, change), framework_tolerance=_QUANTISED_TOLERANCE)
