"""Ctrl-C, held back until a moment at which a run can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Stopped(KeyboardInterrupt):
    """The user asked the run to stop, and it did so in good order."""


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Yields a function that raises `Stopped` once Ctrl-C has been pressed. A second press does not wait."""
    asked = threading.Event()

    def stop_if_asked() -> None:
        if asked.is_set():
            raise Stopped

    def handle(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    if threading.current_thread() is not threading.main_thread():  # Only the main thread gets signals.
        yield stop_if_asked
        return
    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield stop_if_asked
    finally:
        signal.signal(signal.SIGINT, previous)
