"""Turns a network's chunk of future actions into one action a step.

A chunk is flat, `[B, steps * size]`, with the earliest step first. The state holds the steps that are still to come.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rlserve_exporters.description.ops import Ops, Tensor
from rlserve_runtime.format.manifest import NEXT_STATE, QUEUED, STATE, Action, State

_LEFT = "chunk_steps_left"
_WEIGHTS = "chunk_weights"


def state_of(actions: Sequence[Action]) -> list[State]:
    """Returns the state for these actions' chunks, which all have the same number of steps."""
    if not (later := _steps(actions[0]) - 1):
        return []
    shapes = {_key(action): (later * action.size,) for action in actions}
    shapes |= {QUEUED: (1,), _LEFT: (1,)} if actions[0].ensemble is None else {_WEIGHTS: (later,)}
    return [State(name=key, tensor=key, shape=shape) for key, shape in shapes.items()]


def next_actions(
    ops: Ops, actions: Sequence[Action], chunks: Sequence[Tensor], ours: Mapping[str, Tensor]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Returns this step's value of each action, and the next state."""
    if _steps(actions[0]) == 1:
        return [_first(ops, action, chunk, 1) for action, chunk in zip(actions, chunks, strict=True)], {}
    return (_from_queue if actions[0].ensemble is None else _ensembled)(ops, actions, chunks, ours)


def unless_queued(ops: Ops, ours: Mapping[str, Tensor], fresh: Tensor, kept: Tensor, rank: int = 1) -> Tensor:
    """Returns `kept` in the rows that have actions queued. If all rows have, a host can skip what makes `fresh`."""
    is_queued = ops("Greater", ops.reshape(ours[STATE + QUEUED], *[1] * rank), 0.5)
    return ops.shortcut(ops("Where", is_queued, kept, fresh), kept, {STATE + QUEUED: 1.0})


def _from_queue(
    ops: Ops, actions: Sequence[Action], chunks: Sequence[Tensor], ours: Mapping[str, Tensor]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    steps = _steps(actions[0])
    left = unless_queued(ops, ours, np.float32(steps - 1), ops("Sub", ours[STATE + _LEFT], 1.0))
    now, state = [], {NEXT_STATE + _LEFT: left, NEXT_STATE + QUEUED: ops("Min", left, 1.0)}
    for action, chunk in zip(actions, chunks, strict=True):
        queue = _padded(ops, ours[STATE + _key(action)], action.size, steps)
        plan = unless_queued(ops, ours, _first(ops, action, chunk, steps), queue)
        now.append(ops.columns(plan, 0, action.size, steps * action.size))
        state[NEXT_STATE + _key(action)] = _rest(ops, plan, action.size, steps)
    return now, state


def _ensembled(
    ops: Ops, actions: Sequence[Action], chunks: Sequence[Tensor], ours: Mapping[str, Tensor]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Averages all predictions for a step, with the weight exp(-m i) for the i-th oldest (Zhao et al., 2023).

    The state has each step's weighted sum and total weight. The weights are a geometric series, so the next one follows
    from their total: 1 + (exp(-m) - 1) * total.
    """
    steps, rate = _steps(actions[0]), actions[0].ensemble or 0.0
    totals = _padded(ops, ours[STATE + _WEIGHTS], 1, steps)
    weights = ops("Add", ops("Mul", totals, np.float32(math.expm1(-rate))), 1.0)
    totals = ops("Add", totals, weights)
    now, state = [], {NEXT_STATE + _WEIGHTS: _rest(ops, totals, 1, steps)}
    for action, chunk in zip(actions, chunks, strict=True):
        size = action.size
        weighted = ops(
            "Mul", ops.reshape(_first(ops, action, chunk, steps), steps, size), ops.reshape(weights, steps, 1)
        )
        sums = ops("Add", _padded(ops, ours[STATE + _key(action)], size, steps), ops.reshape(weighted, steps * size))
        now.append(ops("Div", ops.columns(sums, 0, size, steps * size), ops.columns(totals, 0, 1, steps)))
        state[NEXT_STATE + _key(action)] = _rest(ops, sums, size, steps)
    return now, state


def _steps(action: Action) -> int:
    return action.execute or action.chunk or 1


def _key(action: Action) -> str:
    return f"{action.tensor}_chunk"


def _first(ops: Ops, action: Action, chunk: Tensor, steps: int) -> Tensor:
    return ops.columns(chunk, 0, steps * action.size, (action.chunk or 1) * action.size)


def _rest(ops: Ops, whole: Tensor, size: int, steps: int) -> Tensor:
    return ops.columns(whole, size, (steps - 1) * size, steps * size)


def _padded(ops: Ops, later: Tensor, size: int, steps: int) -> Tensor:
    """Appends a step of zeros to the state's `steps - 1`."""
    return ops.concat([later, ops("Clip", ops.columns(later, 0, size, (steps - 1) * size), 0.0, 0.0)])
