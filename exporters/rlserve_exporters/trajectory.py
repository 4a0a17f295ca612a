"""Records how a source policy acts over several steps, as the standard that its file must meet."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlserve_exporters.blueprint import Blueprint
from rlserve_runtime.arrays import Array, all_finite
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.executor import Fixed
from rlserve_runtime.manifest import ACTION, MASK, NEXT_STATE, OBSERVATION, PARAMS, STATE, Entry, Manifest
from rlserve_runtime.reference import Expected, Step

SourcePolicy = Callable[[Mapping[str, Array]], dict[str, Array]]
"""One batched step with a policy file's input and output names, run in the source framework."""

TOLERANCE = 1e-4
"""Relative to a tensor's magnitude. A GPU's rounding fits within it; a wrong weight or op does not."""

_ATTEMPTS = 30


def ways_of_calling(manifest: Manifest) -> list[Fixed]:
    """Each way in which the runtime may prune this policy, from the most fixed to none."""
    masks = tuple((MASK + action.tensor, 1.0) for action in manifest.actions if action.sizes)
    ways = itertools.product(
        [masks, ()], [(("temperature", 1.0),), (("temperature", 0.0),), ()], [(("epsilon", 0.0),), ()]
    )
    inputs = manifest.inputs
    return list(dict.fromkeys(tuple(p for p in itertools.chain(*way) if p[0] in inputs) for way in ways))


def reference_ways(manifest: Manifest) -> list[Fixed]:
    """Three steps, such that every pruned graph can replay one: sampled, deterministic and free."""
    plain = ways_of_calling(manifest)[0]
    return [plain, tuple((name, 0.0 if name == "temperature" else value) for name, value in plain), ()]


def record(policy: SourcePolicy, blueprint: Blueprint, ways: Sequence[Fixed], rows: int) -> list[Step]:
    """A step for each of `ways`, with made-up observations and the state carried along."""
    manifest = blueprint.manifest()
    rng = np.random.default_rng(0)
    state = {STATE + entry.tensor: np.zeros((rows, *entry.shape), np.float32) for entry in manifest.state}
    steps = []
    for fixed in ways:
        inputs = _draw_inputs(rng, blueprint, dict(fixed), rows) | state
        outputs = policy(inputs)
        # Near a tie, rounding decides the action. Such rows are drawn again, with less and less margin,
        # since a policy with very many actions has nothing but near-ties.
        for attempt in range(_ATTEMPTS):
            _require_finite(outputs)
            tied = _near_ties(policy, blueprint, inputs, outputs, margin=1e-3 * 0.7**attempt)
            tied |= _ill_conditioned(policy, blueprint, inputs, outputs, rng)
            if not tied.any():
                break
            for name, fresh in _draw_inputs(rng, blueprint, dict(fixed), rows).items():
                inputs[name][tied] = fresh[tied]
            outputs = policy(inputs)
        steps.append(Step(inputs, _with_tolerances(blueprint, outputs)))
        state = {STATE + entry.tensor: outputs[NEXT_STATE + entry.tensor] for entry in manifest.state}
    _refuse_probabilities(blueprint, steps)
    return steps


def last_row(step: Step) -> Step:
    """The same step for a batch of one, which must act alike: rows never influence one another."""
    outputs = {name: Expected(e.value[-1:], e.atol, e.rtol) for name, e in step.outputs.items()}
    return Step({name: array[-1:] for name, array in step.inputs.items()}, outputs)


def _draw_inputs(
    rng: np.random.Generator, blueprint: Blueprint, fixed: Mapping[str, float], rows: int
) -> dict[str, Array]:
    manifest = blueprint.manifest()
    drawn: dict[str, Any] = {
        OBSERVATION + entry.tensor: _draw_observation(rng, entry, blueprint.typical.get(entry.name), rows)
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


def _draw_observation(rng: np.random.Generator, entry: Entry, typical: tuple[Array, Array] | None, rows: int) -> Array:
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


def _near_ties(
    policy: SourcePolicy,
    blueprint: Blueprint,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    margin: float,
) -> Array:
    """True in the rows where a slight change of noise or scores would make the action jump."""
    rows = len(outputs["log_prob"])
    tied = np.zeros(rows, np.bool_)
    if "noise" not in inputs:
        return tied
    for nudge in (margin, -margin):
        nudged = policy({**inputs, "noise": inputs["noise"] + np.float32(nudge)})
        for head in blueprint.heads:
            name = ACTION + head.action.tensor
            change = np.abs(nudged[name] - outputs[name]).reshape(rows, -1)
            if head.action.sizes:
                tied |= change.any(axis=1)
            elif head.action.distribution == "beta":  # Its draw jumps where a rejection test tips over.
                tied |= (change > 10 * margin * np.abs(head.affine[0])).any(axis=1)
    for head in blueprint.heads:
        if head.action.sizes:
            scores, mask = outputs[PARAMS + head.action.tensor], inputs[MASK + head.action.tensor]
            slack = 0.1 * margin * np.abs(scores).max(axis=1, keepdims=True)
            for branch in np.split(np.where(mask > 0, scores, -np.inf), head.action.branch_starts[1:], 1):
                rivals = (branch >= branch.max(axis=1, keepdims=True) - slack).sum(axis=1)
                tied |= (rivals > 1) & (inputs["temperature"] == 0)
    return tied


def _ill_conditioned(
    policy: SourcePolicy,
    blueprint: Blueprint,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    rng: np.random.Generator,
) -> Array:
    """True in the rows where the source itself moves by much of the tolerance for a last-digit change."""
    nudged = {
        name: x * (1 + np.float32(2**-22) * rng.standard_normal(x.shape, np.float32))
        for name, x in inputs.items()
        if name.startswith(OBSERVATION) and x.dtype == np.float32
    }
    again, rows = policy({**inputs, **nudged}), len(outputs["log_prob"])
    moved = [
        (np.abs(again[name] - each.value) > each.atol / 4).reshape(rows, -1).any(axis=1)
        for name, each in _with_tolerances(blueprint, outputs).items()
    ]
    return np.asarray(np.any(moved, axis=0))


def _with_tolerances(blueprint: Blueprint, outputs: Mapping[str, Array]) -> dict[str, Expected]:
    def magnitude(array: Array) -> float:
        return max(1.0, float(np.abs(array).max()))

    # Rounding in the network is relative to its parameters, and reaches all that is drawn from them.
    inherited = {"log_prob": 0.0}
    for head in blueprint.heads:
        parameters = magnitude(outputs[PARAMS + head.action.tensor])
        inherited["log_prob"] += parameters
        inherited |= dict.fromkeys(head.extras, parameters)
        inherited[ACTION + head.action.tensor] = parameters * magnitude(head.affine[0])
    return {
        name: Expected(value)
        if value.dtype.kind != "f"
        else Expected(value, float(f"{TOLERANCE * max(magnitude(value), inherited.get(name, 1.0)):.1e}"))
        for name, value in outputs.items()
    }


def _refuse_probabilities(blueprint: Blueprint, steps: Sequence[Step]) -> None:
    """A softmax of probabilities is a valid policy, and quite another one than was trained."""
    for action in (head.action for head in blueprint.heads if head.action.sizes):
        scores = np.concatenate([step.outputs[PARAMS + action.tensor].value for step in steps])
        sums = np.add.reduceat(scores, action.branch_starts, axis=1)
        if scores.min() >= 0 and np.ptp(scores) > 0 and np.abs(sums - 1).max() < 1e-5:
            raise InvalidModelError(
                f"The scores of action {action.name!r} are probabilities, but rlserve samples from logits. "
                "Remove the model's last softmax, or give the action probabilities = true in the spec."
            )


def _require_finite(outputs: Mapping[str, Array]) -> None:
    if bad := sorted(name for name, value in outputs.items() if not all_finite(value)):
        raise InvalidModelError(
            f"The model gives NaN or infinity in {', '.join(bad)} for ordinary observations. Check its weights, "
            "that each stddev is positive, that alpha and beta are at least 1, and the observations' bounds."
        )
