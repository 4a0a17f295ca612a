"""Recovers the logits or probabilities behind an output of zeros and ones."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.analyse.straighten import DRAWN
from rlserve_exporters.adoption.heads.recovered import Recovered
from rlserve_runtime.format.spec import ActionSpec
from rlserve_runtime.support.arrays import Array


def from_comparison(probe: Probe, action: ActionSpec, source: str) -> Recovered | None:
    """Recovers `uniform < p`, which is a draw, or `sigmoid(logit) > 0.5` or `logit > 0`, which is its mode."""
    tensor = probe.behind_views(source)
    while cast := probe.made_by(tensor, "Cast", "CastLike"):
        tensor = probe.behind_views(cast.input[0])
    node = probe.made_by(tensor, "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    if node is None or action.distribution or action.mask:
        return None
    below, above = map(probe.behind_views, node.input[:: 1 if node.op_type.startswith("Less") else -1])
    sigmoid, count = probe.made_by(above, "Sigmoid"), probe.row_size(source)
    sampled = probe.draws.get(below) == "uniform" and probe.row_size(below) == count
    threshold = DRAWN if sampled else 0.5 if sigmoid else 0.0
    if (probe.origins(below) and not sampled) or not np.allclose(probe.values[below], threshold):
        return None
    if probe.is_random(above) or probe.row_size(above) != count:
        return None

    def holds(values: Mapping[str, Array], mask: Array) -> bool:
        return bool((((values[above] > threshold) == values[source]) | np.isclose(values[above], threshold)).all())

    scores, probabilities = (sigmoid.input[0], None) if sigmoid else (above, sampled or None)
    spec = dataclasses.replace(action, source=scores, sizes=(2,) * count, binary=True, probabilities=probabilities)
    how = "Bernoulli draw" if sampled else "threshold"
    change = f"Cut the {how} behind {source!r}, and attached rlserve's sampler to its scores."
    return Recovered(spec, change, sampled, (source, above), holds)
