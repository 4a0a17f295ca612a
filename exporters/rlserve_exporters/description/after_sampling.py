"""The processing that follows the sampler: relative actions, smoothing, step limits and refused observations."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlserve_exporters.description import derived
from rlserve_exporters.description.blueprint import STARTED, Blueprint, Head
from rlserve_exporters.description.ops import Ops, Tensor, float_bounds, per_element
from rlserve_runtime.format.manifest import ACTION, NEXT_STATE, OBSERVATION, STATE, Action, Observation, State
from rlserve_runtime.format.processing import positions_of


def state_of(actions: Sequence[Action]) -> list[State]:
    return [State(name=_key(each), tensor=_key(each), shape=(each.size,)) for each in actions if each.is_filtered]


def finish(
    ops: Ops, blueprint: Blueprint, ours: Mapping[str, Tensor], sampled: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Returns the sampler's outputs with the final actions, and the state that keeps them."""
    outputs, observations = dict(sampled), {entry.name: entry for entry in blueprint.observations}
    for head in blueprint.heads:
        action = head.action
        if not (action.relative_to or action.is_filtered):
            continue
        value, rest = ops.reshape(outputs[ACTION + action.tensor], action.size), head.affine[1]
        if action.relative_to:
            origin = _reading(ops, observations[action.relative_to], action, ours)
            value, rest = ops("Add", value, origin), ops("Add", origin, rest)
        if action.is_filtered:
            # An episode starts as if the last action had been the one for an output of 0.
            has_started = ops("Greater", ours[STATE + STARTED.tensor], 0.5)
            previous = _bounded(ops, head, ops("Where", has_started, ours[STATE + _key(action)], rest))
            value = _filtered(ops, action, _bounded(ops, head, value), previous)
        value = _bounded(ops, head, value)
        outputs[ACTION + action.tensor] = ops.reshape(value, *action.shape)
        outputs |= {NEXT_STATE + _key(action): value} if action.is_filtered else {}
    for nan_if_refused in _refusals(ops, blueprint, ours):
        outputs["log_prob"] = ops("Add", outputs["log_prob"], nan_if_refused)
    return outputs


def _key(action: Action) -> str:
    return f"{action.tensor}_previous"


def _reading(ops: Ops, entry: Observation, action: Action, ours: Mapping[str, Tensor]) -> Tensor:
    value = ops.to_float(ops.reshape(ours[OBSERVATION + entry.tensor], entry.size))
    value = derived.within_bounds(ops, entry, value, (entry.size,))
    by_label = entry.labels and action.labels and entry.labels != action.labels
    return ops.take(value, positions_of(action.labels or (), entry.labels or ())) if by_label else value


def _filtered(ops: Ops, action: Action, value: Tensor, previous: Tensor) -> Tensor:
    change = ops("Sub", value, previous)
    if action.smoothing:
        change = ops("Mul", change, 1 - per_element(action.smoothing, (action.size,)))
    if action.max_step:
        most = per_element(action.max_step, (action.size,))
        change = ops("Min", ops("Max", change, -most), most)
    return ops("Add", previous, change)


def _bounded(ops: Ops, head: Head, value: Tensor) -> Tensor:
    for op, bound in zip(("Max", "Min"), head.final_bounds, strict=True):
        value = ops(op, value, np.nan_to_num(bound)) if np.isfinite(bound).any() else value
    return value


def _refusals(ops: Ops, blueprint: Blueprint, ours: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """Yields `[B]` of 0, or of NaN for a refused observation. Every host refuses a step whose `log_prob` is NaN.

    A NaN inside the network would not do, since a clip or an LSTM can turn it into a plausible number.
    """
    for entry in blueprint.observations:
        if entry.outside == "refuse":
            value = ops.to_float(ops.reshape(ours[OBSERVATION + entry.tensor], entry.size))
            low, high = (
                float_bounds(bounds or [None], sign, (entry.size,))
                for bounds, sign in ((entry.low, -1), (entry.high, 1))
            )
            is_outside = (ops("Greater", low, value), ops("Greater", value, high))
            count = ops("Add", *(ops.sum(ops.to_float(each)) for each in is_outside))
            yield ops("Sqrt", ops("Sub", 0.0, count))
        if entry.signal == "base_quat":  # An IMU that has not started sends zeros.
            quat = ours[OBSERVATION + entry.tensor]
            length = ops.sum(ops("Mul", quat, quat))
            yield ops("Sub", ops("Div", length, length), 1.0)
