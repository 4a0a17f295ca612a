"""A variant of a policy, as bytecode in the C extension."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rlserve_runtime.compiler.targets.bytecode import Plan
from rlserve_runtime.engines import Program
from rlserve_runtime.engines.native import _core
from rlserve_runtime.engines.native.bindings import Ties
from rlserve_runtime.format.manifest import Manifest, TensorType
from rlserve_runtime.support.arrays import Array


class NativeProgram(Program):
    def __init__(self, plan: Plan, runner: _core.Runner, types: Mapping[str, TensorType]) -> None:
        self.runner, self._types = runner, types
        self._ties: dict[bool, Ties] = {}
        self.inputs: Sequence[str] = list(plan.inputs)
        self.outputs: Sequence[str] = list(plan.outputs)

    def bind(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        inputs = tuple(arrays[name] for name in self.inputs)
        outputs = tuple(np.atleast_1d(arrays[name]) for name in self.outputs)  # The versions have no batch axis.

        def run() -> None:
            if self.runner.run(inputs, outputs, len(outputs[0])) & _core.ALARM_INDEX:
                raise IndexError("the indices of a Gather are out of bounds")

        return run

    def act(self, manifest: Manifest, states: Mapping[str, Array], capacity: int, lone: bool) -> _core.Act:
        if lone not in self._ties:
            self._ties[lone] = Ties(manifest, self.inputs, {name: self._types[name] for name in self.outputs}, lone)
        return self._ties[lone].act(self.runner, states, capacity)
