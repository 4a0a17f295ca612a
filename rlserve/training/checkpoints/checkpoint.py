"""`rlserve.Checkpoint`: a TensorFlow checkpoint that knows which trainer release wrote it."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from rlserve.training.checkpoints.checkpoint_fit import require_fit
from rlserve.training.checkpoints.run_folder import files_of
from rlserve_exporters.from_tensorflow.saved_model import version_variables
from rlserve_runtime.engines.tensorflow.engine import readable
from rlserve_runtime.errors import InputError, InvalidModelError, VersionWarning
from rlserve_runtime.format.versions import (
    TRAINER_VARIABLES,
    UNKNOWN_TRAINER_VERSION,
    VERSION_VARIABLES,
    release_of,
    version_values,
)

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_BOOKKEEPING = (*VERSION_VARIABLES, "trainer", "save_counter")


class Checkpoint(tf.train.Checkpoint):  # type: ignore[misc]
    """A `tf.train.Checkpoint` with rlserve's four version variables at its root.

    Restoring what another release wrote gives a `VersionWarning`, and then tries. Weights that are
    missing or do not fit are an error that names the variable, and nothing is restored.

    Args:
        trainer: The name of your training code. Versions compare only within one name.
        version: Its release. Of `1.2.3.dev4`, the file keeps 1, 2 and 3.
        objects: What to save, as for `tf.train.Checkpoint`.
    """

    _newer_variables: tuple[str, ...] = ()

    def __init__(self, *, trainer: str, version: str = UNKNOWN_TRAINER_VERSION, **objects: Any) -> None:
        if taken := sorted(objects.keys() & set(_BOOKKEEPING)):
            raise InputError(f"The checkpoint keeps {taken[0]} itself. Save your object under another name.")
        release = release_of(version)
        name = tf.Variable(trainer, trainable=False, name="trainer")
        super().__init__(trainer=name, **version_variables(release), **objects)
        self._current = Release(trainer, release)
        self._restored: Release | None = None
        self._saves_when_restored = 0

    @property
    def trained_by(self) -> tuple[str, str]:
        """The trainer and version that produced the weights. After a restore it is the stored pair, until a save."""
        unsaved = int(self.save_counter) == self._saves_when_restored
        release = self._restored if self._restored and unsaved else self._current
        return release.trainer, release.version

    def write(self, file_prefix: Any, options: Any = None) -> Any:
        self._restored = None
        return super().write(file_prefix, options)

    def restore(self, save_path: Any, options: Any = None) -> Any:
        status = super().restore(save_path, options)  # It calls `read`, and then restores the save counter.
        self._saves_when_restored = int(self.save_counter)
        return status

    def read(self, save_path: Any, options: Any = None) -> Any:
        if save_path is None:  # As when a CheckpointManager has nothing yet.
            return super().read(save_path, options)
        prefix = Path(os.fspath(save_path))
        # Reading the counter creates it, so that it is restored too.
        self._saves_when_restored = int(self.save_counter)
        with opened(prefix) as (safe_prefix, reader):
            stored = stored_release(reader)
            if str(stored) != str(self._current):
                message = f"{prefix} was written by {stored}, but this is {self._current}. Trying to load it."
                warnings.warn(message, VersionWarning, stacklevel=3)
            require_fit(self, reader, prefix, skip=_BOOKKEEPING, newer=self._newer_variables)
            status = super().read(str(safe_prefix), options)
        # Restoring overwrote these, and the next save must name the release that makes it.
        self.trainer.assign(self._current.trainer)
        for name, value in version_values(self._current.version).items():
            getattr(self, name).assign(value)
        self._restored, self._saves_when_restored = stored, int(self.save_counter)
        return status


class Release:
    """A trainer's name and version. It is not a tuple or dataclass, which the checkpoint would try to save."""

    def __init__(self, trainer: str, version: str) -> None:
        self.trainer, self.version = trainer, version

    def __str__(self) -> str:
        return f"{self.trainer} {self.version}"


@contextlib.contextmanager
def opened(prefix: Path) -> Iterator[tuple[Path, Any]]:
    """Yields a prefix that TensorFlow can open, and its reader.

    Damage found in the block raises `InvalidModelError`.
    """
    if not prefix.with_name(f"{prefix.name}.index").is_file():
        raise InputError(f"There is no checkpoint at {prefix}. Pass its prefix, without .index.")
    try:
        with readable(prefix, files_of(prefix)) as safe:
            yield safe, tf.train.load_checkpoint(str(safe))
    except (tf.errors.OpError, IndexError, RuntimeError) as error:  # A truncated data file gives IndexError.
        raise InvalidModelError(
            f"The checkpoint {prefix} is damaged: {getattr(error, 'message', error)}. "
            "Copy it again, or delete its files to fall back on an earlier one."
        ) from error


def stored_release(reader: Any) -> Release:
    parts = [stored_value(reader, name) for name in TRAINER_VARIABLES]
    trainer = stored_value(reader, "trainer")
    name = trainer.decode(errors="replace") if isinstance(trainer, bytes) else "unknown"
    return Release(name, UNKNOWN_TRAINER_VERSION if None in parts else ".".join(map(str, parts)))


def stored_value(reader: Any, name: str) -> Any:
    """Returns the value of a variable at the checkpoint's root, or None."""
    return reader.get_tensor(name + _VALUE) if reader.has_tensor(name + _VALUE) else None
