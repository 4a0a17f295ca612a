"""Keeps a program with a pool of threads working in a forked child, which inherits the pool but none of its threads."""

import ctypes
import os
import weakref
from collections.abc import Callable, Mapping

from rlserve_runtime.engines import Program
from rlserve_runtime.support.arrays import Array


class RemadeAfterFork:
    """A `Program` that a forked child rebuilds at its first call.

    The child does not use the parent's program, because a missing thread may hold one of its locks. It does not
    free it either, because joining the missing threads would hang or crash.
    """

    def __init__(self, make: Callable[[], Program]) -> None:
        self._make = make
        self._renew()
        self.inputs, self.outputs = self._program.inputs, self._program.outputs

    def noise_inputs(self, noise: Array) -> dict[str, Array]:
        return self._current().noise_inputs(noise)

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        program, arrays = self._current(), dict(arrays)
        bound = program.bind(arrays)

        def run() -> None:
            nonlocal program, bound
            if (current := self._current()) is not program:
                program, bound = current, current.bind(arrays)
            bound()

        return run

    def _current(self) -> Program:
        if self._pid != os.getpid():  # Python's own fork hooks would miss a server that forks in C.
            self._renew()
        return self._program

    def _renew(self) -> None:
        program, pid = self._make(), os.getpid()
        weakref.finalize(self, _keep_if_inherited, program, pid)
        self._program: Program = program
        self._pid: int = pid


def _keep_if_inherited(program: Program, pid: int) -> None:
    if pid != os.getpid():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(program))  # Leak it: a normal reference is freed at exit.
