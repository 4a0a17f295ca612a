"""Discrete sampling as ONNX nodes: `(1 - epsilon) * softmax(scores / temperature) + epsilon * uniform`."""

import itertools
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_exporters.sampling.onnx.temperature import COLD, NO_EPSILON, PLAIN, Temperature
from rlserve_runtime.format.manifest import MASK, Action

_FORBIDDEN = np.finfo(np.float32).min  # Not -inf, which some devices do not keep.


@dataclass(frozen=True)
class Choice:
    """The tensors of one discrete action's draw.

    Attributes:
        index: int32 `[B, branches]`, counted from 0.
        log_probs: `[B, branches]`.
        probs: `[B, sum(sizes)]`.
    """

    index: str
    log_probs: str
    probs: str


def choose(graph: GraphBuilder, action: Action, scores: str, noise: str | None) -> Choice:
    """Samples every branch from scores `[B, sum(sizes)]`, with one noise column each. Without noise it is greedy."""
    mask = MASK + action.tensor
    parts: list[Choice] = []
    column = branch = 0
    # Neighbouring branches of one size share their nodes, so MultiBinary(100) costs no more than one.
    for size, run in itertools.groupby(action.sizes or ()):
        count = len(list(run))
        tensors = [graph.columns(each, column, count * size, action.choices) for each in (scores, mask)]
        tensors += [graph.columns(noise, branch, count, action.size)] if noise else []
        choose_on_last_axis = _sample_on_last_axis if noise else _best_on_last_axis
        if count == 1:
            parts.append(choose_on_last_axis(graph, mask, size, 2, *tensors))
        else:
            grids = [graph.reshape(t, count, n) for t, n in zip(tensors, (size, size, 1), strict=False)]
            part = choose_on_last_axis(graph, mask, size, 3, *grids)
            index, log_probs = graph.reshape(part.index, count), graph.reshape(part.log_probs, count)
            parts.append(Choice(index, log_probs, graph.reshape(part.probs, count * size)))
        column, branch = column + count * size, branch + count
    return Choice(
        graph.concat([part.index for part in parts]),
        graph.concat([part.log_probs for part in parts]),
        graph.concat([part.probs for part in parts]),
    )


def _best_on_last_axis(graph: GraphBuilder, mask_input: str, size: int, rank: int, *tensors: str) -> Choice:
    (scores, mask), axis = tensors, rank - 1
    masked = graph("Where", graph("Greater", mask, 0.5), scores, _FORBIDDEN)
    scores = graph.shortcut(masked, scores, {mask_input: 1.0})
    best = graph("ArgMax", scores, axis=axis)
    top = graph("GatherElements", graph("Softmax", scores, axis=axis), best, axis=axis)  # NaN if any score is.
    return Choice(graph("Cast", best, to=TensorProto.INT32), graph("Sub", top, top), _one_hot(graph, best, size))


def _one_hot(graph: GraphBuilder, index: str, size: int) -> str:
    return graph.to_float(graph("Equal", graph.to_float(index), np.arange(size, dtype=np.float32)))


def _sample_on_last_axis(graph: GraphBuilder, mask_input: str, size: int, rank: int, *tensors: str) -> Choice:
    (scores, mask, noise), axis = tensors, rank - 1
    unmasked, greedy_only = {mask_input: 1.0}, COLD | NO_EPSILON
    temperature = Temperature.of_rank(graph, rank)
    allowed = graph("Greater", mask, 0.5)

    scores = graph.shortcut(graph("Where", allowed, scores, _FORBIDDEN), scores, unmasked)
    best = graph("ArgMax", scores, axis=axis)
    # The best allowed score is subtracted before dividing, and the mask is applied again afterwards, so that no
    # temperature, however small or large, lets a forbidden action in.
    below_best = graph("Sub", scores, graph("GatherElements", scores, best, axis=axis))
    tempered = graph("Div", below_best, temperature.value)
    tempered = graph.shortcut(graph("Where", allowed, tempered, _FORBIDDEN), tempered, unmasked)
    graph.shortcut(tempered, scores, PLAIN)
    graph.shortcut(tempered, scores, COLD)
    soft = graph("Softmax", tempered, axis=axis)
    soft = graph.shortcut(graph("Mul", soft, mask), soft, unmasked)

    exploiting = temperature.choose(graph, soft, _one_hot(graph, best, size))
    epsilon = graph.reshape("epsilon", *[1] * axis)
    exploring = graph("Mul", mask, graph("Div", epsilon, graph("ReduceSum", mask, [axis])))
    probs = graph("Add", graph("Mul", exploiting, graph("Sub", 1.0, epsilon)), exploring)
    graph.shortcut(probs, exploiting, NO_EPSILON)

    # Picks the first index where the cumulative sum exceeds the noise, which never has zero probability. The
    # noise is scaled by the final sum, so that rounding cannot put it beyond the last index.
    cumulative = graph("CumSum", probs, axis)
    threshold = graph("Mul", noise, graph("Gather", cumulative, [size - 1], axis=axis))
    index = graph("ArgMax", graph.to_float(graph("Greater", cumulative, threshold)), axis=axis)
    graph.shortcut(index, best, greedy_only)

    # ArgMax turns NaN into a plausible action. The softmax keeps NaN, so it is added to the log-probability:
    # `nan_if_invalid` is 0 for valid scores and NaN for invalid ones.
    top = graph("GatherElements", soft, best, axis=axis)
    nan_if_invalid = graph("Sub", top, top)
    log_prob = graph("Log", graph("GatherElements", probs, index, axis=axis))
    log_prob = graph.shortcut(graph("Add", log_prob, nan_if_invalid), log_prob, PLAIN)
    graph.shortcut(log_prob, nan_if_invalid, greedy_only)
    return Choice(graph("Cast", index, to=TensorProto.INT32), log_prob, probs)
