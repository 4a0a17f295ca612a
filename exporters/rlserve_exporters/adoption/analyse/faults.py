"""Finds what is wrong with an export itself, which no spec can mend."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx

from rlserve_exporters.adoption.analyse.input_roles import RECURRENT_OPS
from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.support.arrays import Array


def refuse_constant_graph(probe: Probe, name: str) -> None:
    if not probe.origins(*probe.outputs):
        raise InvalidModelError(
            f"{name} is a faulty export: no output depends on any input. This happens when a model computes outside "
            "its framework, as with numpy() or item(), so that a trace records one result. Export it without that."
        )


def refuse_faulty_export(probe: Probe, tensors: Iterable[str], name: str) -> None:
    """Raises for a graph that runs, but is not the policy that was trained."""
    for node in probe.upstream(tensors):
        for weight in (each for each in node.input if each and not probe.origins(each)):
            if _has_nan(probe.values[weight]):
                raise InvalidModelError(
                    f"{name} is a faulty export: its weight {weight!r} holds NaN, as after training that diverged. "
                    "Take an earlier checkpoint."
                )
        if _has_frozen_state(probe, node):
            raise InvalidModelError(
                f"{name} is a faulty export: its {node.op_type} starts every step from constants, and not from "
                "inputs, so the policy runs but remembers nothing. This happens when a module keeps its state in "
                "an attribute or buffer. Export it again, with the state as an argument and a result of forward()."
            )
        if node.op_type == "BatchNormalization" and len(node.output) > 1:  # Only training updates the statistics.
            raise InvalidModelError(
                f"{name} is a faulty export: its batch normalisation is in training mode, so it uses the statistics "
                "of each batch, and not those that it learned. Call eval() on the model, and export it again."
            )


def _has_frozen_state(probe: Probe, node: onnx.NodeProto) -> bool:
    """Whether a recurrent layer takes one step from a constant state. Over a window of steps, that is allowed."""
    if node.op_type not in RECURRENT_OPS or len(probe.values[node.input[0]]) > 1:
        return False
    starts = [*node.input[5:7], "", ""][: 2 if node.op_type == "LSTM" else 1]
    return not all(probe.origins(start) for start in starts)


def why_nan(probe: Probe, feeds: Mapping[str, Array], tensor: str, name: str) -> str:
    """Returns an error message that names the first op to give NaN for these inputs."""
    nodes = probe.upstream([tensor])
    values = probe.runner([node.output[0] for node in nodes if node.output[0]])(feeds)
    op = next((f", first in its {node.op_type}" for node in nodes if _has_nan(values.get(node.output[0]))), "")
    return (
        f"{name} itself gives NaN or infinity in {tensor!r} for ordinary observations{op}. If it takes only certain "
        "values, give the observation's low and high in a spec. Otherwise the export is faulty."
    )


def _has_nan(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and bool(np.isnan(value.max(initial=0)))
