"""The normal noise that a diffusion or flow network takes, made from the agent's stream of uniforms."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rlserve_exporters.description.blueprint import NOISE_MARGIN, Head
from rlserve_exporters.description.ops import Ops, Tensor


def normal_draws(ops: Ops, heads: Sequence[Head], ours: Mapping[str, Tensor], sizes: Sequence[int]) -> list[Tensor]:
    """Returns `[B, size]` for each size, by Box and Muller's transform, times the temperature.

    One head owns the columns for all draws: first the radii, and then the angles.
    """
    owner = next(position for position, head in enumerate(heads) if head.draws)
    start, total = (sum(head.noise_columns for head in part) for part in (heads[:owner], heads))
    count, low, high = sum(sizes), np.float32(NOISE_MARGIN), np.float32(1 - NOISE_MARGIN)
    noise = ops.shortcut(ops("Clip", ours["noise"], low, high), ours["noise"], {})
    radius, angle = (ops.columns(noise, first, count, total) for first in (start, start + count))
    length = ops("Sqrt", ops("Mul", ops("Log", radius), -2.0))
    normal = ops("Mul", length, ops("Cos", ops("Mul", angle, 2 * math.pi)))
    scaled = ops.shortcut(ops("Mul", normal, ops.reshape(ours["temperature"], 1)), normal, {"temperature": 1.0})
    return [ops.columns(scaled, sum(sizes[:i]), size, count) for i, size in enumerate(sizes)]
