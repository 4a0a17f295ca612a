"""Finds from the graph alone which inputs are state, which are unused, and what values they expect."""

import math

import numpy as np

from rlserve_exporters.adoption.analyse.probe import Probe, RunError, attribute
from rlserve_runtime.format.processing import StateSpec
from rlserve_runtime.support.arrays import Array

RECURRENT_OPS = ("LSTM", "GRU", "RNN")
_MOVING_OPS = ("Concat", "Slice", "Split", "Gather", "Transpose")


def recurrent_state(probe: Probe) -> tuple[StateSpec, ...]:
    """Pairs each recurrent layer's initial-state inputs with its final-state outputs, whatever their names."""
    entries: dict[tuple[str, ...], StateSpec] = {}
    for node in (each for each in probe.model.graph.node if each.op_type in RECURRENT_OPS):
        pairs = {}
        for start, ends in zip(node.input[5:7], [node.output[:2], node.output[2:]], strict=False):
            sources = [name for name in _moved_from(probe, start) if name in probe.inputs]
            for end in reversed(ends):  # The last state, or else the sequence, which after one step is the same.
                nexts = [name for name in probe.outputs if end and end in _moved_from(probe, name)]
                if len(sources) == len(nexts) == 1 and probe.row_size(sources[0]) == probe.row_size(nexts[0]):
                    pairs[sources[0]] = nexts[0]
                    break
        if pairs and tuple(pairs) not in entries:
            name = f"memory_{len(entries) + 1}" if entries else "memory"
            entries[tuple(pairs)] = StateSpec(name=name, source=tuple(pairs), next=tuple(pairs.values()))
    return tuple(entries.values())


def idle_inputs(probe: Probe) -> list[str]:
    """Returns the inputs that no output depends on. This includes an input that is only copied to an output."""
    outputs = working_outputs(probe)
    read = probe.origins(*outputs)
    return [name for name in probe.inputs if name not in read and not has_effect(probe, name, outputs)]


def has_effect(probe: Probe, name: str, tensors: list[str]) -> bool:
    """Whether changing the input changes `tensors`. It runs the graph, so a tracing bug cannot drop a needed input."""
    example = probe.examples[name]
    varied = np.asarray(~example if example.dtype == np.bool_ else example + 1, example.dtype)
    try:
        results = probe.runner(tensors)(probe.examples | {name: varied}) if tensors else {}
    except RunError:
        return True
    return not all(np.array_equal(value, probe.values[key], equal_nan=True) for key, value in results.items())


def table_sizes(probe: Probe, name: str) -> tuple[int, ...] | None:
    """If the input indexes a constant table (such as an embedding), returns each element's number of choices."""
    sizes = [
        probe.values[node.input[0]].shape[attribute(node, "axis", 0)]
        for node in probe.model.graph.node
        if node.op_type == "Gather" and not probe.origins(node.input[0]) and probe.behind_views(node.input[1]) == name
    ]
    return (min(sizes),) * probe.row_size(name) if sizes else None


def working_outputs(probe: Probe) -> list[str]:
    """Returns the outputs that are neither constants nor copies of an input."""
    return [name for name in probe.outputs if probe.origins(name) and probe.behind_views(name) not in probe.examples]


def normaliser(probe: Probe, name: str) -> tuple[Array, Array] | None:
    """Returns the mean and stddev with which the graph normalises this input, or None if it does not."""
    size = probe.row_size(name)
    for shift in probe.model.graph.node:
        if shift.op_type != "Sub" or probe.behind_views(shift.input[0]) != name or probe.origins(shift.input[1]):
            continue
        for scale in probe.consumers(shift.output[0], "Div", "Mul"):
            mean, factor = probe.values[shift.input[1]], probe.values[scale.input[1]]
            if not probe.origins(scale.input[1]) and {mean.size, factor.size} <= {1, size} and factor.all():
                return mean, np.abs(factor if scale.op_type == "Div" else 1 / factor)
    return None


def state_shape(probe: Probe, name: str) -> tuple[int, ...]:
    """Returns the shape of one row without its axes of size 1, such as those for one layer or one step."""
    shape = probe.row_shape(name)
    return tuple(size for size in shape if size > 1) or (math.prod(shape),)


def _moved_from(probe: Probe, tensor: str) -> set[str]:
    """Returns the tensors whose elements are copied unchanged into `tensor`."""
    tensor = probe.behind_views(tensor)
    node = probe.made_by(tensor, *_MOVING_OPS)
    if node is None:
        return {tensor}
    return {found for name in node.input if probe.origins(name) for found in _moved_from(probe, name)}
