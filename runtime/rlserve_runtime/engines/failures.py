"""Builds the error for a compiled step that set an error flag."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlserve_runtime.engines import Program, Programs, inputs
from rlserve_runtime.engines.inputs import Ids
from rlserve_runtime.format.manifest import STATE
from rlserve_runtime.format.noise import uniforms
from rlserve_runtime.support.arrays import Array


def explain(
    programs: Programs,
    program: Program,
    given: Mapping[str, Any],
    states: Sequence[Array],
    resets: Array | None,
    keys: Array,
    t: Array,
    ids: Ids,
) -> Exception:
    """Runs the step again with its results kept, to see which rows are at fault.

    Args:
        given: The step's observations, masks and sampling settings, by tensor name. They have passed their checks.
        states: The state of the acting rows before the step, and before `resets` is applied.
    """
    manifest = programs.manifest
    arrays = {name: np.ones((len(ids), *kind.shape), kind.dtype) for name, kind in programs.types.items()}
    for name, value in given.items():
        arrays[name][...] = value
    for entry, state in zip(manifest.state, states, strict=True):
        arrays[STATE + entry.tensor][...] = state
        if resets is not None:
            arrays[STATE + entry.tensor][resets] = 0
    try:
        program.bind(arrays | {"noise": uniforms(keys.view(np.uint64), t, manifest.noise)})()
    except IndexError as error:
        return inputs.failed_graph(error, ids)
    finite = [np.isfinite(arrays[name]).reshape(len(ids), -1).all(axis=1) for name in program.outputs]
    started = [arrays[STATE + entry.tensor] for entry in manifest.state]
    return programs.signature.non_finite(~np.all(finite, axis=0), arrays, started, ids)
