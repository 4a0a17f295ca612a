"""The values that a policy derives from its readings and its state, such as gravity and a gait clock."""

import math
from fractions import Fraction

import numpy as np

from rlserve_exporters.description.ops import Ops, Tensor, float_bounds
from rlserve_runtime.format.manifest import Observation

_MOST_TICKS = 2**22  # Twice this is still exact in float32.


def within_bounds(ops: Ops, entry: Observation, value: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Applies `outside = "clip"`."""
    for op, bounds, open_end in (("Max", entry.low, -1), ("Min", entry.high, 1)):
        if entry.outside == "clip" and bounds:
            value = ops(op, value, float_bounds(bounds, open_end, shape))
    return value


def projected_gravity(ops: Ops, quat: Tensor) -> Tensor:
    """Rotates (0, 0, -1) by the inverse of each (w, x, y, z). Any length will do except 0, which gives NaN."""
    w, x, y, z = (ops.columns(quat, i, 1, 4) for i in range(4))
    level, tilted = (ops("Add", ops("Mul", a, a), ops("Mul", b, b)) for a, b in ((w, z), (x, y)))
    rotated = [
        ops("Mul", ops("Sub", ops("Mul", w, y), ops("Mul", x, z)), 2.0),
        ops("Mul", ops("Add", ops("Mul", w, x), ops("Mul", y, z)), -2.0),
        ops("Sub", tilted, level),
    ]
    return ops("Div", ops.concat(rotated), ops("Add", level, tilted))


def clock(ops: Ops, ticks: Tensor, cycles_per_step: float) -> tuple[Tensor, Tensor]:
    """Advances a clock by one step, and returns the sine and cosine of its phase, and its new ticks.

    It counts whole ticks, so that it does not drift as a sum of float32 phases would.
    """
    step, cycle = Fraction(cycles_per_step % 1).limit_denominator(_MOST_TICKS).as_integer_ratio()
    ticks = ops("Add", ticks, float(step))
    ticks = ops("Where", ops("Greater", ticks, cycle - 0.5), ops("Sub", ticks, float(cycle)), ticks)
    angle = ops("Mul", ticks, np.float32(2 * math.pi / cycle))
    return ops.concat([ops("Sin", angle), ops("Cos", angle)]), ticks


def unless_standing(ops: Ops, value: Tensor, command: Tensor, threshold: float) -> Tensor:
    """Returns zeros in the rows where the command's length is below the threshold."""
    length = ops.reshape(ops("Sqrt", ops.sum(ops("Mul", command, command))), 1)
    return ops("Where", ops("Greater", np.float32(threshold), length), np.float32(0), value)
