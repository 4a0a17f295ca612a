"""The checks on a step's inputs and results, as steps of its plan. They raise an alarm; inputs.py words the error."""

from collections.abc import Mapping

import numpy as np

from rlserve_runtime.compiler import builder as v
from rlserve_runtime.compiler.builder import FLOAT, Value, Varying
from rlserve_runtime.compiler.targets.bytecode import ALARM_CHECK, Plan
from rlserve_runtime.format.manifest import MASK, OBSERVATION, Manifest


def integer_limits(manifest: Manifest) -> dict[str, tuple[int, int]]:
    """The least and the greatest value of each discrete observation."""
    return {
        OBSERVATION + entry.tensor: (min(entry.start), max(map(sum, zip(entry.start, entry.sizes, strict=True))) - 1)
        for entry in manifest.observations
        if entry.sizes and entry.start
    }


def add_guards(plan: Plan, manifest: Manifest, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> None:
    for entry in manifest.observations:
        x = v.reshaped(inputs[OBSERVATION + entry.tensor], [-1])
        if entry.sizes:
            x, low = v.relabelled(x, FLOAT), np.array(entry.start)
            inside = v.clipped(x, low.astype(FLOAT), (low + entry.sizes - 1).astype(FLOAT))
            v.check("require", v.equal(inside, x), ALARM_CHECK, plan)
        elif x.dtype == FLOAT:
            v.check("finite", x, ALARM_CHECK, plan)
    for action in manifest.actions:
        mask = inputs.get(MASK + action.tensor)
        if isinstance(mask, Varying) and action.sizes:
            v.check("require", v.equal(v.mul(mask, v.sub(mask, 1)), 0), ALARM_CHECK, plan)
            for size in set(action.sizes):
                starts = np.array(action.branch_starts)[np.equal(action.sizes, size)]
                branches = v.part(mask, (0, starts + np.arange(size)[:, None]))
                v.check("require", v.folded("sum", branches, [0]), ALARM_CHECK, plan)
    for value in outputs.values():
        if value.dtype == FLOAT:
            v.check("finite", value, ALARM_CHECK, plan)
