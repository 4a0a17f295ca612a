"""Defers Ctrl-C and SIGTERM until the run can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Stopped(BaseException):
    """The run stopped cleanly after a signal. `status` is the shell's exit status for that signal."""

    status: int


class _Interrupted(Stopped, KeyboardInterrupt):
    status = 128 + signal.SIGINT


class _Terminated(Stopped, SystemExit):
    status = 128 + signal.SIGTERM


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Yields a function that raises `Stopped` once either signal has come.

    A second Ctrl-C stops at once. A second SIGTERM does not, since `timeout` signals both the process and its group.
    """
    received: list[int] = []

    def stop_if_asked() -> None:
        if received:
            raise _Interrupted() if received[0] == signal.SIGINT else _Terminated(_Terminated.status)

    def handle(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Only the main thread gets signals.
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield stop_if_asked
