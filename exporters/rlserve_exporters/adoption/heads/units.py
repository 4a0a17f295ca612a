"""Follows the ordinary ops at a graph's end: tanh, clips, and scaling by constants."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from rlserve_exporters.adoption.analyse.probe import Probe, attribute
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.spec import ActionSpec
from rlserve_runtime.support.arrays import Array

AFFINE = ("Add", "Sub", "Mul", "Div")
_ORDINARY = ("Tanh", "Sigmoid", "Clip", "Min", "Max", *AFFINE)
_UNBOUNDED = 1e38  # Exporters write the largest float32 for a clip's missing side.
_RANGES = {"Tanh": (-1.0, 1.0), "Sigmoid": (0.0, 1.0)}


@dataclass(frozen=True)
class Units:
    """`clip(x * scale + offset, low, high)`, to which any chain of clips and affine steps reduces."""

    scale: Array
    offset: Array
    low: Array
    high: Array

    def moved(self, scale: Array | float, offset: Array | float) -> "Units":
        ends = np.sort([self.low * scale + offset, self.high * scale + offset], axis=0)
        return Units(self.scale * scale, self.offset * scale + offset, *ends)

    def clipped(self, low: Array | float, high: Array | float) -> "Units":
        return Units(self.scale, self.offset, self.low.clip(low, high), self.high.clip(low, high))


def final_steps(probe: Probe, tensor: str) -> tuple[list[onnx.NodeProto], str]:
    """Returns the ordinary ops that end in this tensor, in order, and the tensor that they start from."""
    steps: list[onnx.NodeProto] = []
    while node := probe.made_by(tensor := probe.behind_views(tensor), *_ORDINARY):
        varying = [name for name in node.input if probe.origins(name)]
        if len(varying) != 1 or (node.op_type in ("Sub", "Div", "Clip") and varying[0] != node.input[0]):
            break
        steps.insert(0, node)
        tensor = varying[0]
    return steps, tensor


def constant_row(probe: Probe, constant: str, size: int) -> Array:
    """Returns a constant's value for each element of one row."""
    return np.resize(probe.values[constant].astype(np.float64).ravel(), size)


def units_of(
    probe: Probe, steps: list[onnx.NodeProto], size: int, within: tuple[float, float] = (-np.inf, np.inf)
) -> Units | None:
    """Returns None unless the steps are clips and affine. `within` is the range of what they start from."""
    units = Units(np.ones(size), np.zeros(size), np.full(size, within[0]), np.full(size, within[1]))
    for node in steps:
        op, others = (
            node.op_type,
            [constant_row(probe, name, size) for name in node.input if name and not probe.origins(name)],
        )
        if op in _RANGES or (op in ("Mul", "Div") and not others[0].all()):
            return None
        if op == "Clip":
            low, high = [*node.input[1:], "", ""][:2]
            units = units.clipped(
                constant_row(probe, low, size) if low else attribute(node, "min", -np.inf),
                constant_row(probe, high, size) if high else attribute(node, "max", np.inf),
            )
        elif op in ("Min", "Max"):
            units = units.clipped(-np.inf, others[0]) if op == "Min" else units.clipped(others[0], np.inf)
        elif op in ("Add", "Sub"):
            units = units.moved(1.0, others[0] if op == "Add" else -others[0])
        else:
            units = units.moved(others[0] if op == "Mul" else 1 / others[0], 0.0)
    return units


def in_units(spec: ActionSpec, units: Units) -> ActionSpec:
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


def reach(probe: Probe, tensor: str) -> Units | None:
    """Returns the bounds that the graph's last ops put on each element, or None if they put none."""
    steps, size = final_steps(probe, tensor)[0], probe.row_size(tensor)
    sizes = [probe.values[name].shape for node in steps for name in node.input if name and probe.values[name].size > 1]
    if any(
        np.prod(shape) not in (size, size * probe.rows) and shape != probe.row_shape(tensor)[-1:] for shape in sizes
    ):
        return None  # A constant that does not line up with the elements.
    last = max((i for i, node in enumerate(steps) if node.op_type in _RANGES), default=-1)
    units = units_of(probe, steps[last + 1 :], size, _RANGES[steps[last].op_type] if last >= 0 else (-np.inf, np.inf))
    if units is None or not (np.abs([units.low, units.high]) < _UNBOUNDED).any():
        return None
    low, high = (np.where(np.abs(x) < _UNBOUNDED, x, np.copysign(np.inf, x)) for x in (units.low, units.high))
    return Units(np.ones(size), np.zeros(size), low, high)


def with_implied_bounds(probe: Probe, action: ActionSpec) -> ActionSpec:
    """Gives an action that is the graph's own output the bounds that the graph keeps it within."""
    is_plain = action.distribution in ("deterministic", "implicit") and not (action.chunk or action.relative_to)
    if not is_plain or action.sizes or (units := reach(probe, action.source or "")) is None:
        return action
    if action.shape is not None and np.prod(action.shape) != len(units.low):
        return action
    bounded = in_units(action, units)
    return dataclasses.replace(action, low=bounded.low, high=bounded.high)
