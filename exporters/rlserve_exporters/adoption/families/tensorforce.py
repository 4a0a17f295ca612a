"""Tensorforce's `saved-model` export: one `act` function, which samples unless its input `deterministic` is set."""

import numpy as np
from onnx import numpy_helper

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.original import Family
from rlserve_runtime.format.manifest import Defaults
from rlserve_runtime.format.onnx_proto import readers, subgraphs
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec, Spec
from rlserve_runtime.support.arrays import Array

_SPAN = 4  # Its `linear_normalization` maps an observation's bounds to ±2.


def describe(probe: Probe) -> Family:
    constants, source = {"deterministic": 1.0}, {"trainer": "tensorforce"}
    masks = [name for name in probe.inputs if "mask" in name]
    states = [name for name in probe.inputs if name not in (*masks, *constants)]
    # The signature does not distinguish several observations from internal state.
    if len(states) > 1 or len(probe.outputs) > 1:
        return Family(title=None, spec=Spec(constants=constants), source=source)
    observation, typical, notes = ObservationSpec(source=states[0]), {}, []
    if bounds := _bounds(probe, states[0]):
        low, high = (tuple(float(f"{x:.6g}") if np.isfinite(x) else None for x in side) for side in bounds)
        observation = ObservationSpec(source=states[0], low=low, high=high)
        start, end = np.nan_to_num(bounds[0], neginf=-8), np.nan_to_num(bounds[1], posinf=8)
        # Stay far inside the bounds, since the original raises an error at their edge.
        typical[states[0]] = (start + end) / 2, (end - start) / 16
        notes.append("The original raises an error for an observation out of bounds. The policy only records them.")
    if probe.values[probe.outputs[0]].dtype.kind == "f":
        action, temperature = ActionSpec(source=probe.outputs[0], distribution="deterministic"), None
        notes.append("The action is the original's deterministic one.")
    else:
        temperature = _temperature(probe)
        action = ActionSpec(source=probe.outputs[0], mask=masks[0] if masks else None, greedy=not temperature)
    spec = Spec(
        observations=(observation,), actions=(action,), constants=constants, defaults=Defaults(temperature=temperature)
    )
    return Family(title="Tensorforce", spec=spec, source=source, notes=tuple(notes), typical=typical)


def _bounds(probe: Probe, name: str) -> tuple[Array, Array] | None:
    for shift in probe.consumers(name, "Sub"):
        for scale in probe.consumers(shift.output[0], "Mul", "Div"):
            if "linear_normalization" in shift.output[0]:
                low, factor = (np.broadcast_to(probe.values[n.input[1]], probe.row_shape(name)) for n in (shift, scale))
                high = low + (_SPAN / factor if scale.op_type == "Mul" else _SPAN * factor)
                # Tensorforce does not normalise an unbounded element.
                free = next((probe.values[each.input[0]] for each in probe.consumers(name, "Where")), False)
                return np.where(free, -np.inf, low).ravel(), np.where(free, np.inf, high).ravel()
    return None


def _temperature(probe: Probe) -> float | None:
    """Returns the number by which the sampling branch divides log-probabilities, or None without that branch."""
    graph = probe.model.graph
    nodes = [reader for node in graph.node for reader in readers(node)]
    weights = [
        tensor for each in (graph, *(body for node in nodes for body in subgraphs(node))) for tensor in each.initializer
    ]
    scalars = {tensor.name: numpy_helper.to_array(tensor) for tensor in weights if not tensor.dims}
    logs = {node.output[0] for node in nodes if node.op_type == "Log"}
    for node in nodes:
        if node.op_type in ("Mul", "Div") and node.input[0] in logs and node.input[1] in scalars:
            factor = float(scalars[node.input[1]])
            # Rounding removes the 1e-6 that Tensorforce adds to avoid division by zero.
            return round(factor if node.op_type == "Div" else 1 / factor, 4)
    return None
