"""Recovers the scores behind a discrete output: an index that the graph chose, or log-probabilities."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rlserve_exporters.adoption.analyse.probe import Probe, attribute
from rlserve_exporters.adoption.analyse.straighten import DRAWN
from rlserve_exporters.adoption.heads.recovered import Recovered
from rlserve_exporters.sampling.numpy import masked_softmax
from rlserve_exporters.verification.trajectory import TOLERANCE
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.spec import ActionSpec
from rlserve_runtime.support.arrays import Array

_NEGLIGIBLE = 1e-5  # Trainers add about 1e-7 to a probability, to keep its logarithm finite.
_FORBIDDEN = np.float32(-1e9)
_VETO = 1e3  # A mask lowers a score by more than this.
_GUMBEL = [-math.log(-math.log(u)) for u in (DRAWN, 1 - DRAWN)]


@dataclass(frozen=True)
class _Pick:
    """An ArgMax or a draw, over `scores` with `sizes` choices in each branch."""

    index: str
    scores: str
    sizes: tuple[int, ...]
    sampled: bool


def from_index(probe: Probe, action: ActionSpec, source: str) -> Recovered | None:
    """Recovers the scores behind an output that holds a chosen index. Returns None for any other output."""
    picks = [_pick(probe, piece) for piece in pieces(probe, source, through=("Add", "Min", "Max", "Clip"))]
    found = [pick for pick in picks if pick is not None]
    if len(found) < len(picks):
        return None
    sizes = tuple(size for pick in found for size in pick.sizes)
    if action.distribution or action.sizes not in (None, sizes, sizes[:1] * (len(set(sizes)) == 1)):
        raise InputError(
            f"The output {source!r} is a choice among {list(sizes)}, but the spec gives it "
            f"{action.distribution or list(action.sizes or ())}. Write sizes = {list(sizes)}, or leave it out."
        )
    peeled = [
        _peel(probe, pick.scores, action.mask, not pick.sampled and _is_softmax(probe, pick.scores)) for pick in found
    ]
    scores = probe.side_by_side(f"{source}/scores", [_finite(probe, x, action.mask) for x, _ in peeled])
    sampled = all(pick.sampled for pick in found)
    greedy = not (sampled or all(normalised for _, normalised in peeled)) if action.greedy is None else action.greedy
    indices = np.concatenate([probe.values[pick.index].reshape(probe.rows, -1)[0] for pick in found])
    start = (probe.values[source].reshape(probe.rows, -1)[0] - indices).astype(int)

    def holds(values: Mapping[str, Array], mask: Array) -> bool:
        places = (values[source] - start + np.cumsum([0, *sizes[:-1]])).astype(int).clip(0, sum(sizes) - 1)
        probs = masked_softmax(values[scores], mask, sizes)
        best = np.maximum.reduceat(probs, np.cumsum([0, *sizes[:-1]]), axis=1)
        # A graph that masks by multiplying can pick a forbidden action. rlserve's sampler need not match that.
        agrees = (np.take_along_axis(probs, places, 1) >= best - TOLERANCE) | (np.take_along_axis(mask, places, 1) == 0)
        theirs = np.hstack([values[pick.scores] for pick in found])
        return bool(agrees.all()) and (not sampled or _same(masked_softmax(theirs, 1.0, sizes), probs))

    how = "random draw" if sampled else "arg max"
    change = f"Cut the {how} behind {source!r}, and attached rlserve's sampler to its scores."
    if greedy:
        change = (
            f"{source!r} is the arg max of scores that need not be logits, so the policy is greedy: it takes masks, "
            "but no temperature or epsilon. Set greedy = false in a spec to sample from those scores."
        )
    own_start = action.start or (tuple(start.tolist()) if start.any() else None)
    spec = dataclasses.replace(action, source=scores, sizes=sizes, start=own_start, greedy=greedy)
    tensors = (source, scores, *(pick.scores for pick in found))
    return Recovered(spec, change, sampled, tensors, holds, _is_inverted(probe, found[0].scores, action.mask))


def from_scores(probe: Probe, action: ActionSpec, source: str) -> Recovered | None:
    """Recovers the logits behind (log-)probabilities, masked or not. Returns None if they are plain scores already."""
    parts, sizes = pieces(probe, source), action.sizes or ()
    probabilities = bool(action.probabilities) or all(_is_softmax(probe, part) for part in parts)
    peeled = [_finite(probe, _peel(probe, part, action.mask, probabilities)[0], action.mask) for part in parts]
    if "" in peeled or peeled == parts or sum(sizes) != probe.row_size(source):
        return None
    scores = probe.side_by_side(f"{source}/scores", peeled)

    def holds(values: Mapping[str, Array], mask: Array) -> bool:
        theirs = values[source] if probabilities else masked_softmax(values[source], 1.0, sizes)
        return _same(theirs, masked_softmax(values[scores], mask, sizes))

    change = f"Attached rlserve's sampler to the logits behind {source!r}."
    spec, inverted = (
        dataclasses.replace(action, source=scores, probabilities=None),
        _is_inverted(probe, parts[0], action.mask),
    )
    return Recovered(spec, change, True, (source, scores), holds, inverted)


def pieces(probe: Probe, tensor: str, through: tuple[str, ...] = ()) -> list[str]:
    """Returns the tensors that were concatenated into this one, skipping `through` ops that apply a constant."""
    tensor = probe.behind_views(tensor)
    if node := probe.made_by(tensor, "Concat"):
        return [piece for name in node.input for piece in pieces(probe, name, through)]
    node = probe.made_by(tensor, *through)
    varying = [name for name in node.input if probe.origins(name)] if node else []
    return pieces(probe, varying[0], through) if len(varying) == 1 else [tensor]


def _same(theirs: Array, ours: Array) -> bool:
    """Whether the probabilities match. NaN is ignored: some graphs give it when every allowed action is unlikely."""
    return not np.any(np.abs(theirs - ours) > TOLERANCE)


def _pick(probe: Probe, tensor: str) -> _Pick | None:
    sampled = probe.draws.get(tensor) == "choice"
    node = probe.made_by(probe.producers[tensor].input[0] if sampled else tensor, "ArgMax")
    if node is None:
        return None
    scores, shape = node.input[0], probe.values[node.input[0]].shape
    size, axis = shape[attribute(node, "axis", 0)], attribute(node, "axis", 0) % len(shape)
    if math.prod(shape[axis:]) != size:
        return None
    if not sampled and (plain := _without_gumbel_noise(probe, scores)):
        scores, sampled = plain, True
    return _Pick(tensor, scores, (size,) * (probe.row_size(scores) // size), sampled)


def _without_gumbel_noise(probe: Probe, scores: str) -> str | None:
    """If `scores` is logits plus Gumbel noise, returns the logits. Its arg max is then a draw from their softmax."""
    node = probe.made_by(probe.behind_views(scores), "Add", "Sub")
    plain = [name for name in node.input if not probe.is_random(name)] if node else []
    if node is None or len(plain) != 1:
        return None
    noisy, logits = np.broadcast_arrays(probe.values[node.output[0]], probe.values[plain[0]])
    noise = noisy[logits > -_VETO] - logits[logits > -_VETO]
    return plain[0] if any(np.allclose(noise, value, atol=1e-3) for value in _GUMBEL) else None


def _peel(probe: Probe, tensor: str, mask: str | None, probabilities: bool) -> tuple[str, bool]:
    """Walks back over masking, softmax and logarithms.

    Returns:
        The earliest logits ("" if there are none behind the probabilities), and whether the graph normalised them.
    """
    logits, normalised, masked = "", False, False
    while True:
        tensor = probe.behind_views(tensor)
        logits = logits if probabilities else tensor
        node = probe.producers.get(tensor)
        op, operands = (node.op_type, list(node.input)) if node else ("", [])
        data = [name for name in operands if probe.origins(name) - {mask}]
        masks = len(data) == 1 and any(probe.origins(name) == {mask} for name in operands)
        by_total = len(data) == 2 and _is_total(probe, data[1])
        if op == ("Softmax" if probabilities else "Log"):
            probabilities, normalised = not probabilities, normalised or probabilities
        elif op == "LogSoftmax" or (by_total and op == ("Div" if probabilities else "Sub")):
            normalised = normalised or op != "Sub" or _is_total(probe, data[1], "ReduceLogSumExp")
        elif masks and op in ("Add", "Sub", "Mul", "Where"):
            masked = masked or probabilities
        elif not (probabilities and not masked and op in ("Add", "Clip", "Max") and _barely_moves(probe, tensor, data)):
            break
        tensor = data[0]
    # A constant added before masking affects which unlikely action is chosen, so it is kept.
    if probabilities and masked:
        return probe.add(f"{tensor}/log", "Log", probe.add(f"{tensor}/floor", "Max", tensor, np.float32(1e-30))), True
    return logits, normalised


def _finite(probe: Probe, scores: str, mask: str | None) -> str:
    """Scores keep any masking that could not be peeled off. Masking twice does no harm, but -inf would."""
    return probe.add(f"{scores}/finite", "Max", scores, _FORBIDDEN) if mask in probe.origins(scores) else scores


def _is_inverted(probe: Probe, scores: str, mask: str | None) -> bool:
    """Whether a 1 in the graph's mask forbids a choice, as in PyTorch's `masked_fill`. It tries the first choice."""
    if mask is None or mask not in probe.origins(scores):
        return False
    example, run = probe.examples[mask], probe.runner([scores])
    is_even = np.resize(np.arange(probe.row_size(mask)) % 2 == 0, example.shape)
    at_1, at_0 = (run(probe.examples | {mask: x.astype(example.dtype)})[scores].flat[0] for x in (is_even, ~is_even))
    return bool(at_1 < at_0 - _VETO or (_is_softmax(probe, scores) and at_1 == 0 < at_0))


def _is_softmax(probe: Probe, tensor: str) -> bool:
    return probe.made_by(probe.behind_views(tensor), "Softmax") is not None


def _is_total(probe: Probe, tensor: str, op: str = "Reduce") -> bool:
    """Whether the tensor is a reduction over a branch, such as its sum or its log-sum-exp."""
    node = probe.producers.get(probe.behind_views(tensor))
    return node is not None and node.op_type.startswith(op)


def _barely_moves(probe: Probe, tensor: str, data: list[str]) -> bool:
    return len(data) == 1 and bool(np.abs(probe.values[tensor] - probe.values[data[0]]).max() < _NEGLIGIBLE)
