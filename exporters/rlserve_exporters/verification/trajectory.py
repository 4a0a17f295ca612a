"""Records how a source policy acts over several steps. The exported file must reproduce this trajectory."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlserve_exporters.description.blueprint import Blueprint
from rlserve_runtime.engines.options import Specialization
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.manifest import (
    ACTION,
    MASK,
    NEXT_STATE,
    OBSERVATION,
    PARAMS,
    PROBS,
    STATE,
    Action,
    Entry,
    Manifest,
)
from rlserve_runtime.format.reference import Expected, ReferenceStep
from rlserve_runtime.support.arrays import Array, all_finite

SourcePolicy = Callable[[Mapping[str, Array]], dict[str, Array]]
"""One batched step with a policy file's input and output names, run in the source framework."""

TOLERANCE = 1e-4
"""Relative to a tensor's magnitude. A GPU's rounding fits within it; a wrong weight or op does not."""

_ROUNDING = 1e-6  # A few units in float32's last place.
_ONE_STEP = 1.1  # Of a quantised output, with room for the rounding of the step itself.
_ANY_GAP = 1e30
_ATTEMPTS = 30
_REFERENCE_ROWS = 2


def ways_of_calling(manifest: Manifest) -> list[Specialization]:
    """Returns each set of fixed inputs for which the runtime may prune this policy, from most fixed to none."""
    masks = tuple((MASK + action.tensor, 1.0) for action in manifest.discrete_actions)
    ways = itertools.product(
        [masks, ()], [(("temperature", 1.0),), (("temperature", 0.0),), ()], [(("epsilon", 0.0),), ()]
    )
    inputs = manifest.inputs
    return list(dict.fromkeys(tuple(p for p in itertools.chain(*way) if p[0] in inputs) for way in ways))


def record_reference(policy: SourcePolicy, blueprint: Blueprint) -> list[ReferenceStep]:
    """Records three steps (sampled, deterministic, and with no input fixed), so every pruned graph can replay one."""
    plain = ways_of_calling(blueprint.manifest())[0]
    cold = tuple((name, 0.0 if name == "temperature" else value) for name, value in plain)
    return record(policy, blueprint, [plain, cold, ()], _REFERENCE_ROWS)


def record(
    policy: SourcePolicy, blueprint: Blueprint, ways: Sequence[Specialization], rows: int
) -> list[ReferenceStep]:
    """Records one step for each of `ways`, with random observations, and carries the state between steps."""
    manifest = blueprint.manifest()
    rng = np.random.default_rng(0)
    state = {STATE + entry.tensor: np.zeros((rows, *entry.shape), np.float32) for entry in manifest.state}
    steps, margin = [], max(1e-3, blueprint.quantisation_step)
    for fixed in ways:
        inputs = draw_inputs(rng, manifest, blueprint.typical, dict(fixed), rows) | state
        outputs = policy(inputs)
        # Near a tie, rounding decides the action. Such rows are drawn again, with less and less margin,
        # since a policy with very many actions has nothing but near-ties.
        for attempt in range(_ATTEMPTS):
            _require_finite(outputs)
            tied = near_ties(policy, manifest, inputs, outputs, margin=margin * 0.7**attempt)
            tied |= _ill_conditioned(policy, blueprint, inputs, outputs, rng)
            if not tied.any():
                break
            for name, fresh in draw_inputs(rng, manifest, blueprint.typical, dict(fixed), rows).items():
                inputs[name][tied] = fresh[tied]
            outputs = policy(inputs)
        steps.append(
            ReferenceStep(inputs, _with_tolerances(blueprint, outputs) | _open_choices(blueprint, inputs, outputs))
        )
        state = {STATE + entry.tensor: outputs[NEXT_STATE + entry.tensor] for entry in manifest.state}
    _refuse_probabilities(blueprint, steps)
    return steps


def last_row(step: ReferenceStep) -> ReferenceStep:
    """Returns the step's last row as a batch of one. It must give the same result, since rows are independent."""
    outputs = {name: Expected(e.value[-1:], e.atol, e.rtol) for name, e in step.outputs.items()}
    return ReferenceStep({name: array[-1:] for name, array in step.inputs.items()}, outputs)


def draw_inputs(
    rng: np.random.Generator,
    manifest: Manifest,
    typical: Mapping[str, tuple[Array, Array]],
    fixed: Mapping[str, float],
    rows: int,
) -> dict[str, Array]:
    """Draws random values for all inputs except the state. `typical` has some observations' mean and stddev."""
    drawn: dict[str, Any] = {
        OBSERVATION + entry.tensor: draw_observation(rng, entry, typical.get(entry.name), rows)
        for entry in manifest.observations
    }
    for action in manifest.actions:
        if action.sizes:
            scores = [rng.random((rows, size)) for size in action.sizes]
            drawn[MASK + action.tensor] = np.hstack([(s > 0.4) | (s == s.max(1, keepdims=True)) for s in scores])
    # Box and Muller's transform magnifies rounding near the ends, so the noise keeps clear of them.
    drawn["noise"] = rng.uniform(0.02, 0.98, (rows, manifest.noise))
    drawn["temperature"] = np.where(np.arange(rows) % 3 == 2, 0.0, rng.uniform(0.5, 2.0, rows))
    drawn["epsilon"] = rng.uniform(0.05, 0.5, rows)
    return {
        name: np.full((rows, *kind.shape), fixed.get(name, drawn[name]), kind.dtype)
        for name, kind in manifest.inputs.items()
        if name in drawn
    }


def draw_observation(rng: np.random.Generator, entry: Entry, typical: tuple[Array, Array] | None, rows: int) -> Array:
    flat = (rows, entry.size)
    if entry.sizes:
        values = rng.integers(0, entry.sizes, flat) + np.array(entry.start)
    elif entry.dtype == "uint8":
        values = rng.integers(0, 256, flat)
    else:
        mean, stddev = (np.ravel(each) for each in typical or (0.0, 1.0))
        low = np.array([-np.inf if bound is None else bound for bound in entry.low or [None]])
        high = np.array([np.inf if bound is None else bound for bound in entry.high or [None]])
        values = np.clip(mean + stddev * rng.standard_normal(flat), low, high)
    return np.reshape(values, (rows, *entry.shape))


def near_ties(
    policy: SourcePolicy, manifest: Manifest, inputs: Mapping[str, Array], outputs: Mapping[str, Array], margin: float
) -> Array:
    """True in the rows where a slight change of noise or scores would make the action jump."""
    rows = len(outputs["log_prob"])
    tied = np.zeros(rows, np.bool_)
    for nudge in (margin, -margin) if "noise" in inputs else ():
        nudged = policy({**inputs, "noise": np.clip(inputs["noise"] + np.float32(nudge), 2**-24, 1 - 2**-24)})
        for action in manifest.actions:
            change = np.abs(nudged[ACTION + action.tensor] - outputs[ACTION + action.tensor]).reshape(rows, -1)
            if action.sizes:
                tied |= change.any(axis=1)
            elif action.distribution == "beta":  # A Beta draw jumps when the result of a rejection test changes.
                width = np.array(action.high or 1, float) - np.array(action.low or 0, float)
                tied |= (change > 0.01 * np.nan_to_num(width, nan=1)).any(axis=1)
    for action in manifest.discrete_actions:
        tied |= _tied_scores(action, inputs, outputs, 0.1 * margin)
    return tied


def _tied_scores(
    action: Action, inputs: Mapping[str, Array], outputs: Mapping[str, Array], margin: float, step: float = 0.0
) -> Array:
    scores, probs = outputs[PARAMS + action.tensor], outputs[PROBS + action.tensor]
    slack = margin * np.abs(_without_vetoes(scores)).max(axis=1, keepdims=True) + step
    allowed, tied = np.where(inputs[MASK + action.tensor] > 0, scores, -np.inf), np.zeros(len(scores), np.bool_)
    for start, size in zip(action.branch_starts, action.sizes or (), strict=True):
        branch, chances = allowed[:, start : start + size], probs[:, start : start + size]
        rivals = branch >= branch.max(axis=1, keepdims=True) - slack
        # Nearly equal scores have nearly equal chances, unless the best one is simply taken.
        tied |= (rivals & (chances < chances.max(axis=1, keepdims=True) - 0.1)).any(axis=1)
    return tied


def _open_choices(
    blueprint: Blueprint, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> dict[str, Expected]:
    """Returns unlimited tolerances for the outputs that depend on a tie, since rounding may break it either way.

    Some ties exist for every observation, as between a bandit's untried arms. The scores must still match.
    """
    names, step = [], 2 * _ONE_STEP * blueprint.quantisation_step
    for head in blueprint.heads:
        if head.action.sizes and _tied_scores(head.action, inputs, outputs, _ROUNDING, step).any():
            names += [ACTION + head.action.tensor, PROBS + head.action.tensor, "log_prob"]
            names += [NEXT_STATE + key for key in head.feedback]
    return {name: Expected(outputs[name], _ANY_GAP) for name in names}


def _ill_conditioned(
    policy: SourcePolicy,
    blueprint: Blueprint,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    rng: np.random.Generator,
) -> Array:
    """True in the rows where a last-digit change of the input moves the source's output by much of the tolerance."""
    nudged = {
        name: x * (1 + np.float32(2**-22) * rng.standard_normal(x.shape, np.float32))
        for name, x in inputs.items()
        if name.startswith(OBSERVATION) and x.dtype == np.float32
    }
    again, rows = policy({**inputs, **nudged}), len(outputs["log_prob"])
    moved = [
        (np.abs(again[name] - each.value) > (each.atol + each.rtol * np.abs(each.value)) / 4)
        .reshape(rows, -1)
        .any(axis=1)
        for name, each in _with_tolerances(blueprint, outputs).items()
    ]
    return np.asarray(np.any(moved, axis=0))


def _with_tolerances(blueprint: Blueprint, outputs: Mapping[str, Array]) -> dict[str, Expected]:
    def magnitude(array: Array) -> float:
        return max(1.0, float(np.abs(array).max()))

    scores = {PARAMS + head.action.tensor for head in blueprint.heads if head.action.sizes}
    usual = {name: _without_vetoes(value) if name in scores else value for name, value in outputs.items()}
    # Rounding error is relative to the size of a head's parameters, and affects every output computed from them.
    inherited = {"log_prob": 0.0}
    gains = {"log_prob": 0.0}  # How far one step of a quantised network can move an output, in steps.
    for head in blueprint.heads:
        gains["log_prob"] += 4 * head.action.size
        gains[ACTION + head.action.tensor] = float(np.abs(head.affine[0]).max())
        parameters = magnitude(usual[PARAMS + head.action.tensor])
        inherited["log_prob"] += parameters
        inherited |= dict.fromkeys(head.extras, parameters)
        inherited[ACTION + head.action.tensor] = parameters * magnitude(head.affine[0])
    expected = {name: Expected(value) for name, value in outputs.items()}
    for name, value in outputs.items():
        if value.dtype.kind == "f":
            rounding = TOLERANCE * max(magnitude(usual[name]), inherited.get(name, 1.0))
            atol = float(f"{rounding + _ONE_STEP * blueprint.quantisation_step * gains.get(name, 1.0):.1e}")
            expected[name] = Expected(value, atol, 0.0 if np.array_equal(usual[name], value) else TOLERANCE)
    return expected


def _without_vetoes(scores: Array) -> Array:
    """Zeroes scores like -1e8, with which a model forbids a choice, so that they do not inflate the tolerance."""
    return np.where(scores > -1e6, scores, np.float32(0))


def _refuse_probabilities(blueprint: Blueprint, steps: Sequence[ReferenceStep]) -> None:
    """Raises if scores are probabilities. Their softmax would be a valid policy, but not the one that was trained."""
    for action in (head.action for head in blueprint.heads if head.action.sizes):
        scores = np.concatenate([step.outputs[PARAMS + action.tensor].value for step in steps])
        sums = np.add.reduceat(scores, action.branch_starts, axis=1)
        if scores.min() >= 0 and np.ptp(scores) > 0 and np.abs(sums - 1).max() < 1e-5:
            raise InvalidModelError(
                f"The scores of action {action.name!r} are probabilities, but rlserve samples from logits. "
                "Remove the model's last softmax, or give the action probabilities = true in the spec."
            )


def _require_finite(outputs: Mapping[str, Array]) -> None:
    for tensor in (name.removeprefix(PROBS) for name in outputs if name.startswith(PROBS)):
        scores = outputs.get(PARAMS + tensor, np.zeros(0))
        if np.isneginf(scores).any() and (scores < np.inf).all():
            raise InvalidModelError(
                f"The model gives -inf as score {np.isneginf(scores).any(axis=0).argmax()} of {PARAMS + tensor}, "
                "but a policy's outputs must be finite. Rule a choice out with -1e9 instead, or pass a mask."
            )
    if bad := sorted(name for name, value in outputs.items() if not all_finite(value)):
        raise InvalidModelError(
            f"The model gives NaN or infinity in {', '.join(bad)} for ordinary observations. Check its weights, "
            "that each stddev is positive, that alpha and beta are at least 1, and the observations' bounds."
        )
