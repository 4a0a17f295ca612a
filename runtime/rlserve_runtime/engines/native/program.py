"""A variant of a policy, as bytecode in the C extension."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rlserve_runtime.compiler.graph import Port
from rlserve_runtime.compiler.ops import Flag
from rlserve_runtime.engines import Program
from rlserve_runtime.engines.native import _core
from rlserve_runtime.engines.native.bindings import Bindings
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.support.arrays import Array


class NativeProgram(Program):
    def __init__(self, runner: _core.Runner, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self.runner, self._ports = runner, (inputs, outputs)
        self.inputs, self.outputs = [port.name for port in inputs], [port.name for port in outputs]
        self._bindings: dict[bool, Bindings] = {}

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        inputs = tuple(arrays[name] for name in self.inputs)
        outputs = tuple(np.atleast_1d(arrays[name]) for name in self.outputs)  # The versions have no batch axis.

        def run() -> None:
            if self.runner.run(inputs, outputs, len(outputs[0])) & Flag.BAD_INDEX:
                raise IndexError("the indices of a Gather are out of bounds")

        return run

    def act(self, manifest: Manifest, states: Mapping[str, Array], capacity: int, unbatched: bool) -> _core.Act:
        if unbatched not in self._bindings:
            self._bindings[unbatched] = Bindings(manifest, *self._ports, unbatched)
        return self._bindings[unbatched].act(self.runner, states, capacity)
