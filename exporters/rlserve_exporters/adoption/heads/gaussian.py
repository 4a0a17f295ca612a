"""Recovers the mean and stddev behind a continuous output, and what the graph does to the draw."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import numpy as np

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.analyse.straighten import DRAWN
from rlserve_exporters.adoption.heads.recovered import Recovered
from rlserve_exporters.adoption.heads.units import AFFINE, constant_row, final_steps, in_units, units_of
from rlserve_exporters.verification.trajectory import TOLERANCE
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.spec import ActionSpec
from rlserve_runtime.support.arrays import Array


def from_sample(probe: Probe, action: ActionSpec, source: str, fed_back: bool) -> Recovered | None:
    """Recovers the parameters of an output `mean + stddev * normal`, which may then be squashed, clipped and scaled."""
    steps, draw = final_steps(probe, source)
    squashed = bool(steps) and steps[0].op_type == "Tanh"
    parameters, units = _parameters(probe, draw), units_of(probe, steps[squashed:], probe.row_size(source))
    if parameters is None or units is None:
        return None
    mean, stddev = parameters
    distribution: Literal["gaussian", "tanh_gaussian"] = "tanh_gaussian" if squashed else "gaussian"
    if action.sizes or action.stddev or action.log_stddev or action.distribution not in (None, distribution):
        raise InputError(
            f"The output {source!r} is a draw from a {distribution} whose parameters are in the graph. "
            "Remove the action's sizes, distribution and stddev from the spec."
        )
    spread = stddev if probe.origins(stddev) else tuple(constant_row(probe, stddev, probe.row_size(mean)).tolist())
    spec = dataclasses.replace(action, source=mean, distribution=distribution, stddev=spread)
    spec = dataclasses.replace(spec, shape=action.shape or probe.row_shape(source))
    if steps[squashed:]:
        _refuse_feedback(source, fed_back)
        spec = in_units(spec, units)

    def holds(values: Mapping[str, Array], mask: Array) -> bool:
        drawn = values[mean] + DRAWN * (values[spread] if isinstance(spread, str) else np.array(spread))
        ours = np.clip((np.tanh(drawn) if squashed else drawn) * units.scale + units.offset, units.low, units.high)
        return np.allclose(values[source], ours, rtol=TOLERANCE, atol=TOLERANCE)

    change = f"Cut the random draw behind {source!r}, and attached rlserve's sampler to its {distribution}."
    return Recovered(spec, change, True, (source, mean, *([spread] if isinstance(spread, str) else [])), holds)


def from_mode(probe: Probe, action: ActionSpec, source: str, fed_back: bool) -> Recovered | None:
    """Recovers the mean of a tanh_gaussian whose source is already squashed, and perhaps scaled and clipped."""
    steps = final_steps(probe, source)[0]
    last = max((i for i, node in enumerate(steps) if node.op_type == "Tanh"), default=None)
    if last is None or action.distribution != "tanh_gaussian" or (action.stddev or action.log_stddev) in (None, source):
        return None
    spec = dataclasses.replace(action, source=steps[last].input[0], shape=action.shape or probe.row_shape(source))
    if later := steps[last + 1 :]:
        if (units := units_of(probe, later, probe.row_size(source))) is None:
            return None
        _refuse_feedback(source, fed_back)
        spec = in_units(spec, units)
    return Recovered(spec, f"Attached rlserve's sampler before the tanh behind {source!r}.", sampled=False)


def _refuse_feedback(source: str, fed_back: bool) -> None:
    if fed_back:
        raise InputError(
            f"The graph scales or clips {source!r} after its draw, so rlserve cannot feed it back. "
            "Pass the previous action as an ordinary observation."
        )


def _parameters(probe: Probe, draw: str) -> tuple[str, str] | None:
    node = probe.made_by(draw, "Add")
    if node is None:
        return None
    mean, spread = sorted(node.input, key=probe.is_random)
    product = probe.made_by(probe.behind_views(spread), "Mul")
    if product is None or probe.is_random(mean):
        return None
    stddev, noise = sorted(product.input, key=probe.is_random)
    if probe.is_random(stddev) or not _is_standard_normal(probe, noise):
        return None
    if probe.row_size(noise) != probe.row_size(mean):
        return None
    if probe.origins(stddev) and probe.row_size(stddev) != probe.row_size(mean):
        stddev = probe.add(f"{stddev}/each", "Add", probe.add(f"{mean}/zeros", "Sub", mean, mean), stddev)
    return mean, stddev


def _is_standard_normal(probe: Probe, noise: str) -> bool:
    """Whether `noise` is an unchanged normal draw.

    The ops are checked too, since a clip may not alter the test value.
    """
    steps, draw = final_steps(probe, noise)
    return (
        probe.draws.get(draw) == "normal"
        and all(node.op_type in AFFINE for node in steps)
        and all(np.allclose(probe.values[name], DRAWN) for name in (draw, *(node.output[0] for node in steps)))
    )
