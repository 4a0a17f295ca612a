"""MuJoCo Playground: Brax's PPO actor, which splits its last layer into a mean and a scale, and gives tanh(mean)."""

import numpy as np

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.heads.units import final_steps, units_of
from rlserve_exporters.adoption.original import Family
from rlserve_runtime.format.manifest import Defaults
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec, Spec

_CONVERTERS = ("tf2onnx", "jax2onnx")
_LEAST_STDDEV = np.float32(0.001)


def recognise(probe: Probe) -> Family | None:
    if probe.model.producer_name not in _CONVERTERS or not len(probe.inputs) == len(probe.outputs) == 1:
        return None
    steps, start = final_steps(probe, probe.outputs[0])
    split, size = probe.made_by(start, "Split"), probe.row_size(probe.outputs[0])
    is_squashed = steps and steps[0].op_type == "Tanh" and units_of(probe, steps[1:], size)
    if not (is_squashed and split and len(split.output) == 2 and _uses_swish(probe)):
        return None
    mean, scale = split.output
    if mean != start or probe.row_size(mean) != probe.row_size(scale):
        return None
    stddev = probe.add("brax_stddev", "Add", probe.add("brax_softplus", "Softplus", scale), _LEAST_STDDEV)
    spec = Spec(
        observations=(ObservationSpec(source=probe.inputs[0]),),
        actions=(ActionSpec(source=probe.outputs[0], distribution="tanh_gaussian", stddev=stddev),),
        defaults=Defaults(temperature=0.0),
    )
    note = (
        "The action is tanh(mean), as in the original. With a temperature it is sampled, and the stddev is taken to "
        "be Brax's: softplus of the last layer's second half, plus 0.001."
    )
    return Family(title="MuJoCo Playground or Brax", spec=spec, source={"trainer": "brax"}, notes=(note,))


def _uses_swish(probe: Probe) -> bool:
    gates = (node for node in probe.model.graph.node if node.op_type == "Sigmoid")
    return any(gate.input[0] in each.input for gate in gates for each in probe.consumers(gate.output[0], "Mul"))
