"""Writes a policy as a SavedModel that TensorFlow alone can load and run."""

import contextlib
import dataclasses
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from rlserve_exporters.from_tensorflow.tracing import Traced, variables_of
from rlserve_exporters.sampling.tensorflow.distributions import Tensor
from rlserve_runtime.errors import Error, InvalidModelError
from rlserve_runtime.format import checksum
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.format.policy_file import MANIFEST_ASSET
from rlserve_runtime.format.versions import version_values


def version_variables(trainer_version: str) -> dict[str, Tensor]:
    """The four version variables, to attach at the root of a checkpoint or SavedModel."""
    values = version_values(trainer_version)
    return {name: tf.Variable(value, trainable=False, name=name) for name, value in values.items()}


@contextlib.contextmanager
def file_errors(staged: Path) -> Iterator[None]:
    """Turns a TensorFlow error back into the `OSError` that it wraps, such as a full disk."""
    if re.search("[\ud800-\udfff]", str(staged)):
        raise Error(f"TensorFlow takes only paths that are UTF-8, and {staged.parents[1]} is not. Rename it.")
    try:
        yield
    except tf.errors.OpError as error:
        for number in errno.errorcode:
            if f"; {os.strerror(number)}" in error.message:
                raise OSError(number, os.strerror(number)) from error
        raise OSError(" ".join(error.message.split())) from error


def write_saved_model(policy: Traced, manifest: Manifest, folder: Path) -> None:
    root = tf.Module()
    root.weights = variables_of(policy)
    versions = version_variables(manifest.trainer_version)
    for name, variable in versions.items():
        setattr(root, name, variable)

    def serve(**inputs: Tensor) -> dict[str, Tensor]:
        return {**policy(inputs), **{name: variable.read_value() for name, variable in versions.items()}}

    signature = tf.function(serve, autograph=False).get_concrete_function(**policy.input_signature[0])
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        with file_errors(folder):
            tf.saved_model.save(root, str(folder), signatures={"serving_default": signature}, options=options)
    except (AssertionError, ValueError) as error:
        raise InvalidModelError(f"TensorFlow could not save the model: {error}") from error
    (folder / "fingerprint.pb").unlink(missing_ok=True)  # It is optional, and differs on every save.
    asset = folder / MANIFEST_ASSET
    asset.parent.mkdir()
    asset.write_bytes(manifest.to_json().encode())
    sha256 = checksum.digest(checksum.saved_model_parts(folder))
    asset.write_bytes(dataclasses.replace(manifest, sha256=sha256).to_json().encode())
