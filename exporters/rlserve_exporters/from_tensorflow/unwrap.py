"""Folds an environment's wrappers into a network and its heads, so that the policy plays the bare environment."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from rlserve_exporters.description.blueprint import STARTED, Blueprint, Head
from rlserve_exporters.description.unwrapping import Transform, Unwrapping
from rlserve_exporters.from_tensorflow.tracing import NetworkStep
from rlserve_exporters.sampling.tensorflow.distributions import Tensor, one_hot
from rlserve_runtime.format.manifest import NEXT_STATE, OBSERVATION, STATE, Action, State
from rlserve_runtime.support.arrays import Array


def unwrap(step: NetworkStep, blueprint: Blueprint, bare: Unwrapping) -> tuple[NetworkStep, Blueprint]:
    """Returns the policy for the bare environment. `step` gets float32 observations, whatever their spaces' dtypes."""

    def bare_step(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        leaves, frames = _observed(bare, inputs)
        names = [OBSERVATION + entry.tensor for entry in blueprint.observations]
        outputs = step({**inputs, **dict(zip(names, leaves, strict=True))})
        if frames:
            frames[STARTED.tensor] = tf.maximum(inputs[STATE + STARTED.tensor], 1.0)
        return outputs | {NEXT_STATE + key: value for key, value in frames.items()}

    blank = {OBSERVATION + entry.tensor: tf.zeros([1, *entry.shape]) for entry in bare.observations}
    state = [State(name=key, tensor=key, shape=tuple(x.shape[1:])) for key, x in _observed(bare, blank)[1].items()]
    heads = blueprint.heads
    if bare.on_actions:  # Gymnasium's action wrappers take one Box.
        heads = (_acting(heads[0], bare.on_actions, bare.actions[0]),)
    return bare_step, dataclasses.replace(
        blueprint,
        observations=bare.observations,
        heads=heads,
        state=(*blueprint.state, *state, STARTED) if state else blueprint.state,
        wrappers=bare.wrappers,
        source={**blueprint.source, "unwrapped": list(bare.folded)},
        typical={} if bare.on_observations else blueprint.typical,
    )


def _observed(bare: Unwrapping, inputs: Mapping[str, Tensor]) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Returns the leaves of the wrapped observation, and the frames to keep by state key."""
    leaves = [tf.cast(inputs[OBSERVATION + entry.tensor], tf.float32) for entry in bare.observations]
    frames: dict[str, Tensor] = {}
    for each in bare.on_observations:
        x = leaves[0]
        match each.kind:
            case "affine":
                leaves = [x * _shaped(each.scale, x) + _shaped(each.offset, x)]
            case "clip":
                leaves = [tf.minimum(tf.maximum(x, _shaped(each.low, x, -np.inf)), _shaped(each.high, x, np.inf))]
            case "reshape":
                leaves = [tf.reshape(x, [-1, *each.shape])]
            case "select":
                leaves = [leaves[position] for position in each.positions]
            case "flatten":
                rows = [tf.reshape(leaf, [-1, math.prod(leaf.shape[1:])]) for leaf in leaves]
                coded = zip(rows, each.sizes, each.start, strict=True)
                leaves = [tf.concat([one_hot(row, *code) if code[0] else row for row, *code in coded], axis=1)]
            case "stack":
                paddings = each.padding or [()] * len(leaves)
                pairs = zip(leaves, paddings, strict=True)
                leaves = [_stacked(leaf, each.frames, padding, inputs, frames) for leaf, padding in pairs]
    return leaves, frames


def _stacked(
    leaf: Tensor, count: int, padding: Sequence[float], inputs: Mapping[str, Tensor], frames: dict[str, Tensor]
) -> Tensor:
    """Returns the last `count` values of a leaf, oldest first, and adds all but the oldest to `frames`."""
    shape, key = leaf.shape[1:], f"frames_{len(frames)}"
    newest = tf.reshape(leaf, [-1, 1, *shape])
    if count == 1:
        return newest
    earlier = inputs.get(STATE + key, tf.zeros([1, count - 1, *shape]))  # With no state, only the shapes matter.
    fresh = tf.reshape(1 - inputs.get(STATE + STARTED.tensor, 0.0), [-1, 1] + [1] * len(shape))
    stack = tf.concat([earlier + fresh * (_shaped(padding, leaf) if padding else newest), newest], axis=1)
    frames[key] = tf.split(stack, [1, count - 1], axis=1)[1]
    return stack


def _acting(head: Head, transforms: Sequence[Transform], action: Action) -> Head:
    """Returns the head in the bare action's units. Rescaling and clipping in any order are one of each."""
    scale, offset = (each.astype(np.float64) for each in head.affine)
    low, high = (each.astype(np.float64) for each in head.bounds)
    for each in transforms:
        if each.kind == "affine":
            scale = scale * each.scale
            offset, low, high = (x * each.scale + each.offset for x in (offset, low, high))
        else:
            low, high = (x.clip(_numbers(each.low, -np.inf), _numbers(each.high, np.inf)) for x in (low, high))
    action = dataclasses.replace(action, distribution=head.action.distribution)
    least, most = (each.astype(np.float64) for each in Head(action).bounds)
    # Bounds that only rounding sets apart from the bare ones are the bare ones.
    if not np.allclose([low, high], [least, most], rtol=1e-5, atol=1e-5 * np.abs(scale).max()):
        ends = [tuple(x if np.isfinite(x) else None for x in end.clip(least, most).tolist()) for end in (low, high)]
        action = dataclasses.replace(action, low=ends[0], high=ends[1])
    return dataclasses.replace(head, action=action, scale=tuple(scale.tolist()), offset=tuple(offset.tolist()))


def _numbers(values: Sequence[float | None], missing: float = 0.0) -> Array:
    return np.array([missing if value is None else value for value in values])


def _shaped(values: Sequence[float | None], like: Tensor, missing: float = 0.0) -> Array:
    return _numbers(values, missing).astype(np.float32).reshape(like.shape[1:] if len(values) > 1 else ())
