"""The errors that rlserve raises. A message says what was found, what was expected and what to do."""

from collections.abc import Iterable


class Error(Exception):
    """The base of every error that rlserve raises on purpose."""


class InvalidModelError(Error):
    """A policy file, checkpoint or model is damaged, or is not what it claims to be."""


class IncompatibleModelError(Error):
    """A policy file or checkpoint is intact, but does not fit this runtime or its caller."""


class DeviceError(Error):
    """The device or engine that was asked for cannot run the policy."""


class InputError(Error):
    """An argument, observation, mask, config or spec is wrong. Nothing was changed.

    Attributes:
        ids: The agents whose rows were at fault; empty when no row is to blame.
    """

    def __init__(self, message: str, ids: Iterable[int | str] = ()) -> None:
        super().__init__(message)
        self.ids = tuple(ids)


class VersionWarning(UserWarning):
    """A checkpoint was written by another trainer release than the one that loads it."""
