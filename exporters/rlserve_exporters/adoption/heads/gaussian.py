"""Recovers the mean and stddev behind a continuous output, and what the graph does to the draw."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx

from rlserve_exporters.adoption.analyse.probe import Probe, attribute
from rlserve_exporters.adoption.analyse.straighten import DRAWN
from rlserve_exporters.adoption.heads.recovered import Recovered
from rlserve_exporters.verification.trajectory import TOLERANCE
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.spec import ActionSpec
from rlserve_runtime.support.arrays import Array

_AFFINE = ("Add", "Sub", "Mul", "Div")
_AFTER_THE_DRAW = ("Tanh", "Clip", "Min", "Max", *_AFFINE)


@dataclass(frozen=True)
class _Units:
    """`clip(x * scale + offset, low, high)`, to which any chain of clips and affine steps reduces."""

    scale: Array
    offset: Array
    low: Array
    high: Array

    def moved(self, scale: Array | float, offset: Array | float) -> "_Units":
        ends = np.sort([self.low * scale + offset, self.high * scale + offset], axis=0)
        return _Units(self.scale * scale, self.offset * scale + offset, *ends)

    def clipped(self, low: Array | float, high: Array | float) -> "_Units":
        return _Units(self.scale, self.offset, self.low.clip(low, high), self.high.clip(low, high))


def from_sample(probe: Probe, action: ActionSpec, source: str, fed_back: bool) -> Recovered | None:
    """Recovers the parameters of an output `mean + stddev * normal`, which may then be squashed, clipped and scaled."""
    steps, draw = _steps_after_the_draw(probe, source)
    squashed = bool(steps) and steps[0].op_type == "Tanh"
    parameters, units = _parameters(probe, draw), _units(probe, steps[squashed:], probe.row_size(source))
    if parameters is None or units is None:
        return None
    mean, stddev = parameters
    distribution: Literal["gaussian", "tanh_gaussian"] = "tanh_gaussian" if squashed else "gaussian"
    if action.sizes or action.stddev or action.log_stddev or action.distribution not in (None, distribution):
        raise InputError(
            f"The output {source!r} is a draw from a {distribution} whose parameters are in the graph. "
            "Remove the action's sizes, distribution and stddev from the spec."
        )
    spread = stddev if probe.origins(stddev) else tuple(_row(probe, stddev, probe.row_size(mean)).tolist())
    spec = dataclasses.replace(action, source=mean, distribution=distribution, stddev=spread)
    spec = dataclasses.replace(spec, shape=action.shape or probe.row_shape(source))
    if steps[squashed:]:
        if fed_back:
            raise InputError(
                f"The graph scales or clips {source!r} after its draw, so rlserve cannot feed it back. "
                "Pass the previous action as an ordinary observation."
            )
        spec = _in_units(spec, units)

    def holds(values: Mapping[str, Array], mask: Array) -> bool:
        drawn = values[mean] + DRAWN * (values[spread] if isinstance(spread, str) else np.array(spread))
        ours = np.clip((np.tanh(drawn) if squashed else drawn) * units.scale + units.offset, units.low, units.high)
        return np.allclose(values[source], ours, rtol=TOLERANCE, atol=TOLERANCE)

    change = f"Cut the random draw behind {source!r}, and attached rlserve's sampler to its {distribution}."
    return Recovered(spec, change, True, (source, mean, *([spread] if isinstance(spread, str) else [])), holds)


def from_mode(probe: Probe, action: ActionSpec, source: str) -> Recovered | None:
    """Recovers the mean of a tanh_gaussian whose source is already squashed, as in deterministic exports."""
    node = probe.made_by(probe.behind_views(source), "Tanh")
    if node is None or action.distribution != "tanh_gaussian" or (action.stddev or action.log_stddev) in (None, source):
        return None
    spec = dataclasses.replace(action, source=node.input[0], shape=action.shape or probe.row_shape(source))
    return Recovered(spec, f"Attached rlserve's sampler before the tanh behind {source!r}.", sampled=False)


def _steps_after_the_draw(probe: Probe, tensor: str) -> tuple[list[onnx.NodeProto], str]:
    steps: list[onnx.NodeProto] = []
    while node := probe.made_by(tensor := probe.behind_views(tensor), *_AFTER_THE_DRAW):
        varying = [name for name in node.input if probe.origins(name)]
        if len(varying) != 1 or (node.op_type in ("Sub", "Div", "Clip") and varying[0] != node.input[0]):
            break
        steps.insert(0, node)
        tensor = varying[0]
    return steps, tensor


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
    steps, draw = _steps_after_the_draw(probe, noise)
    return (
        probe.draws.get(draw) == "normal"
        and all(node.op_type in _AFFINE for node in steps)
        and all(np.allclose(probe.values[name], DRAWN) for name in (draw, *(node.output[0] for node in steps)))
    )


def _row(probe: Probe, constant: str, size: int) -> Array:
    """Returns a constant's value for each element of one row."""
    return np.resize(probe.values[constant].astype(np.float64).ravel(), size)


def _units(probe: Probe, steps: list[onnx.NodeProto], size: int) -> _Units | None:
    units = _Units(np.ones(size), np.zeros(size), np.full(size, -np.inf), np.full(size, np.inf))
    for node in steps:
        op, others = node.op_type, [_row(probe, name, size) for name in node.input if name and not probe.origins(name)]
        if op == "Tanh" or (op in ("Mul", "Div") and not others[0].all()):
            return None
        if op == "Clip":
            low, high = [*node.input[1:], "", ""][:2]
            units = units.clipped(
                _row(probe, low, size) if low else attribute(node, "min", -np.inf),
                _row(probe, high, size) if high else attribute(node, "max", np.inf),
            )
        elif op in ("Min", "Max"):
            units = units.clipped(-np.inf, others[0]) if op == "Min" else units.clipped(others[0], np.inf)
        elif op in ("Add", "Sub"):
            units = units.moved(1.0, others[0] if op == "Add" else -others[0])
        else:
            units = units.moved(others[0] if op == "Mul" else 1 / others[0], 0.0)
    return units


def _in_units(spec: ActionSpec, units: _Units) -> ActionSpec:
    """Combines the graph's own scaling and clipping with the spec's, which come afterwards."""
    size = len(units.scale)

    def given(key: str, default: float) -> Array:
        values = getattr(spec, key) or (default,)
        if len(values) not in (1, size):
            raise InputError(f"In the spec, {key} has {len(values)} values. Give one, or one for each of {size}.")
        return np.array([default if value is None else value for value in values])

    limit = spec.clip or np.inf
    units = units.clipped(-limit, limit).moved(given("scale", 1.0), given("offset", 0.0))
    units = units.clipped(given("low", -np.inf), given("high", np.inf))
    keys: dict[str, Any] = {key: tuple(value.tolist()) for key, value in vars(units).items()}
    return dataclasses.replace(spec, clip=None, **keys)
