"""Continuous sampling as ONNX nodes, in float32 and with only the ops that GPU providers have."""

import math
from dataclasses import dataclass

import numpy as np

from rlserve_exporters.description.blueprint import BETA_COLDEST, BETA_MARGIN, GAMMA_TRIES, Head
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_exporters.sampling.onnx.temperature import PLAIN, Temperature
from rlserve_runtime.support.arrays import Array

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

# log Γ(x) minus Stirling's formula, as a polynomial in 1/x: a least-squares fit, within 2e-7 for x >= 1.
_STIRLING_REMAINDER = (0.083332256, 3.88211768e-05, -0.00305386624, 0.000744445099)


@dataclass(frozen=True)
class Sample:
    """Tensors of shape `[B, n]`.

    Attributes:
        draw: In the distribution's own space, before any tanh.
        unscaled: After tanh and `clip`, before scale and offset.
        log_probs: In the action's units. NaN where the parameters are not finite.
    """

    draw: str
    unscaled: str
    action: str
    log_probs: str


def sample(graph: GraphBuilder, head: Head, parameters: list[str], noise: str) -> Sample:
    scale, offset = head.affine
    if head.action.distribution in ("deterministic", "implicit"):
        draw = value = parameters[0]
        log_probs = graph("Sub", draw, draw)
    elif head.action.distribution == "beta":
        draw, log_probs = _beta(graph, head, *parameters, noise=noise)
        value = draw
    elif head.action.distribution in ("gaussian", "tanh_gaussian"):
        draw, log_probs = _gaussian(graph, head, *parameters, noise=noise)
        value = graph("Tanh", draw) if head.action.distribution == "tanh_gaussian" else draw
    else:
        raise NotImplementedError(f"The ONNX sampler lacks {head.action.distribution}.")
    if head.clip is not None:
        value = graph("Clip", value, -head.clip, head.clip)
    action = value if np.all(scale == 1) else graph("Mul", value, _compact(scale))
    action = graph("Add", action, _compact(offset)) if offset.any() else action
    return Sample(draw, value, _bound(graph, action, *head.bounds), log_probs)


def _gaussian(graph: GraphBuilder, head: Head, mean: str, stddev: str, *, noise: str) -> tuple[str, str]:
    n = head.width
    temperature = Temperature.of_rank(graph, 2)
    stddev = graph.shortcut(graph("Mul", stddev, temperature.value), stddev, PLAIN)
    z = _normal(graph, graph.columns(noise, 0, n, 2 * n), graph.columns(noise, n, n, 2 * n))
    draw = temperature.choose(graph, graph("Add", mean, graph("Mul", z, stddev)), mean)

    # Grouped so that a constant stddev folds into one constant.
    peak = graph("Sub", _compact(-_HALF_LOG_2PI - _log_scale(head)), graph("Log", stddev))
    density = graph("Add", graph("Mul", graph("Mul", z, z), -0.5), peak)
    if head.action.distribution == "tanh_gaussian":
        # log(1 - tanh(x)^2), in a form that stays finite however far out x is.
        tail = graph("Add", draw, graph("Softplus", graph("Mul", draw, -2.0)))
        density = graph("Add", density, graph("Mul", graph("Sub", tail, math.log(2)), 2.0))
    # An infinite mean would be clipped into a plausible action; this makes its log_prob NaN.
    nan_if_invalid = graph("Sub", draw, draw)
    return draw, temperature.choose(graph, graph("Add", density, nan_if_invalid), nan_if_invalid)


def _beta(graph: GraphBuilder, head: Head, alpha: str, beta: str, *, noise: str) -> tuple[str, str]:
    n = head.width
    temperature = Temperature.of_rank(graph, 2)

    def halves(tensor: str) -> tuple[str, str]:
        return graph.columns(tensor, 0, n, 2 * n), graph.columns(tensor, n, n, 2 * n)

    raw = graph.concat([alpha, beta])
    excess = graph("Sub", raw, 1.0)
    shapes = graph("Add", graph("Div", excess, graph("Max", temperature.value, BETA_COLDEST)), 1.0)
    graph.shortcut(shapes, raw, PLAIN)
    gamma_a, gamma_b = halves(_gamma(graph, shapes, noise, 2 * n))
    x = graph("Clip", graph("Div", gamma_a, graph("Add", gamma_a, gamma_b)), BETA_MARGIN, 1 - BETA_MARGIN)

    above_a, above_b = halves(graph("Add", excess, 1e-20))  # So that the flat Beta(1, 1) has its mode at 1/2.
    mode = graph("Div", above_a, graph("Add", above_a, above_b))
    root = graph("Add", graph("Sqrt", above_a), graph("Sqrt", above_b))  # NaN if alpha or beta is below 1.
    nan_if_invalid = graph("Sub", root, root)

    a, b = halves(shapes)
    density = graph("Sub", _beta_log_density(graph, x, a, b), _compact(_log_scale(head)))
    log_probs = temperature.choose(graph, graph("Add", density, nan_if_invalid), nan_if_invalid)
    return temperature.choose(graph, x, mode), log_probs


def _gamma(graph: GraphBuilder, shape: str, noise: str, width: int) -> str:
    """Marsaglia and Tsang's method for shapes `[B, width]` of at least 1, with a fixed number of tries."""
    block = width * GAMMA_TRIES
    radius, angle, test = (
        graph.reshape(graph.columns(noise, i * block, block, 3 * block), width, GAMMA_TRIES) for i in range(3)
    )
    z = _normal(graph, radius, angle)
    d = graph.reshape(graph("Sub", shape, 1 / 3), width, 1)
    t = graph("Add", graph("Div", z, graph("Sqrt", graph("Mul", d, 9.0))), 1.0)
    v = graph("Max", graph("Mul", graph("Mul", t, t), t), 1e-30)  # A negative t fails the test below.
    limit = graph("Add", graph("Mul", graph("Mul", z, z), 0.5), graph("Mul", d, _log_less_line(graph, v)))
    first = graph("ArgMax", graph.to_float(graph("Less", graph("Log", test), limit)), axis=2)
    return graph.reshape(graph("GatherElements", graph("Mul", d, v), first, axis=2), width)


def _beta_log_density(graph: GraphBuilder, x: str, a: str, b: str) -> str:
    """Computes the log-density with Stirling's formula, so that the large terms cancel before float32 rounds them."""
    total = graph("Add", a, b)
    density = graph("Sub", _stirling_remainder(graph, total), _HALF_LOG_2PI)
    density = graph("Sub", density, graph("Mul", graph("Log", total), 0.5))
    for share, shape in ((x, a), (graph("Sub", 1.0, x), b)):
        ratio = graph("Div", graph("Mul", share, total), shape)
        density = graph("Add", density, graph("Mul", shape, _log_less_line(graph, ratio)))
        density = graph("Add", density, graph("Log", graph("Div", graph("Sqrt", shape), share)))
        density = graph("Sub", density, _stirling_remainder(graph, shape))
    return density


def _log_less_line(graph: GraphBuilder, x: str) -> str:
    """log x - (x - 1), in which an error in x cancels to first order."""
    return graph("Sub", graph("Log", x), graph("Sub", x, 1.0))


def _stirling_remainder(graph: GraphBuilder, x: str) -> str:
    result = graph("Div", _STIRLING_REMAINDER[-1], x)
    for coefficient in reversed(_STIRLING_REMAINDER[:-1]):
        result = graph("Div", graph("Add", result, coefficient), x)
    return result


def _normal(graph: GraphBuilder, radius: str, angle: str) -> str:
    """Box and Muller's transform of two uniforms."""
    length = graph("Sqrt", graph("Mul", graph("Log", radius), -2.0))
    return graph("Mul", length, graph("Cos", graph("Mul", angle, 2 * math.pi)))


def _bound(graph: GraphBuilder, action: str, low: Array, high: Array) -> str:
    if np.isinf(low).all() and np.isinf(high).all():
        return action
    low, high = _compact(np.nan_to_num(low)), _compact(np.nan_to_num(high))
    if low.ndim == high.ndim == 0:
        return graph("Clip", action, low, high)
    return graph("Min", graph("Max", action, low), high)


def _log_scale(head: Head) -> Array:
    return np.asarray(np.log(np.abs(head.affine[0].astype(np.float64))))


def _compact(values: Array) -> Array:
    """Returns a scalar if all values are equal: onnxruntime broadcasts a scalar ten times faster than a short row."""
    return np.asarray(values[0]) if np.all(values == values[0]) else values
