"""The sampler as ONNX nodes: from any network's parameters to a policy's outputs.

`sampling/tensorflow/sampler.py` is the same rule in TensorFlow. They share no arithmetic, so each checks
the other.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from rlserve_exporters.description.blueprint import NOISE_MARGIN, Head
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_exporters.sampling.onnx import continuous, discrete
from rlserve_runtime.format.manifest import ACTION, NEXT_STATE, PARAMS, PROBS

DRAW = "draw__"
"""Prefix of what a head drew, `[B, n]` in its distribution's own space. Trainers learn from these."""


def add_sampler(graph: GraphBuilder, heads: Sequence[Head], network: Mapping[str, str]) -> dict[str, str]:
    """Adds the nodes, and returns the tensor for each output name.

    They read the graph inputs `noise`, `temperature`, `epsilon` and `mask__X`.

    Args:
        network: The tensor for each name in the heads' `parameters`.
    """
    total = sum(head.noise_columns for head in heads)
    # Another host's uniforms may round to 0 or 1. rlserve's never do, so it always takes the shortcut.
    noise = graph.shortcut(graph("Clip", "noise", NOISE_MARGIN, 1 - NOISE_MARGIN), "noise", {})
    outputs, log_probs, column = {}, [], 0
    for head in heads:
        action, parameters = head.action, [network[name] for name in head.parameters]
        own_noise = graph.columns(noise, column, head.noise_columns, total)
        column += head.noise_columns
        if action.sizes:
            choice = discrete.choose(graph, action, parameters[0], None if head.greedy else own_noise)
            draw, unscaled, flat = choice.index, graph.to_float(choice.index), choice.index
            if any(action.start or ()):
                flat = graph("Add", flat, np.array(action.start, np.int32))
            outputs[PROBS + action.tensor] = choice.probs
            log_probs.append(choice.log_probs)
        else:
            sample = continuous.sample(graph, head, parameters, own_noise)
            draw, unscaled, flat = sample.draw, sample.unscaled, sample.action
            log_probs.append(sample.log_probs)
        outputs[ACTION + action.tensor] = flat if len(action.shape) == 1 else graph.reshape(flat, *action.shape)
        outputs[PARAMS + action.tensor] = _stack(graph, parameters, head.width)
        outputs[DRAW + action.tensor] = draw
        outputs |= {NEXT_STATE + tensor: unscaled for tensor in head.feedback}
    outputs["log_prob"] = graph("ReduceSum", graph.concat(log_probs), [1], keepdims=0)
    return outputs


def _stack(graph: GraphBuilder, parameters: list[str], width: int) -> str:
    if len(parameters) == 1:
        return parameters[0]
    first, second = parameters
    second = graph("Add", graph("Sub", first, first), second)  # A constant stddev gains its batch axis.
    return graph.concat([graph.reshape(each, 1, width) for each in (first, second)])
