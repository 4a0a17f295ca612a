"""Checks whether one policy can replace another. `check --against OLD`, `swap` and the server's hot swap use it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rlserve_runtime.compatibility import processing
from rlserve_runtime.compatibility.compare import against_manifest
from rlserve_runtime.compatibility.entries import match_entries
from rlserve_runtime.compatibility.report import Finding, found
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.engines.verified import VerifiedPolicy, run_once
from rlserve_runtime.format import onnx_proto, reference
from rlserve_runtime.format.manifest import ACTION, MASK, NEXT_STATE, OBSERVATION, PARAMS, STATE, Action, Manifest
from rlserve_runtime.format.policy_file import PolicyFile
from rlserve_runtime.format.reference import ReferenceStep
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.extras import prepare_tensorflow

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div")


def against_policy(old: PolicyFile, new: VerifiedPolicy, extras: tuple[str, ...] | None = None) -> Iterator[Finding]:
    """Yields every difference that matters to a caller of the old policy.

    Args:
        extras: The extras that the caller uses. None means all of the old policy's extras.
    """
    yield from against_manifest(old.manifest, new.manifest, extras)
    if old.manifest.id == new.manifest.id:
        return
    is_same_network = _have_same_weights(old, new.file)
    differences = list(processing.differences(old.manifest, new.manifest))
    rule = Rule.PROCESSING_CHANGED if is_same_network else Rule.PROCESSING_DIFFERS
    yield from (found(rule, *difference) for difference in differences)
    may_have_moved = any(entry.learnt for entry in old.manifest.observations)
    if is_same_network and not (differences or may_have_moved):
        yield from _other_answers(old.manifest, new)


def _have_same_weights(old: PolicyFile, new: PolicyFile) -> bool:
    before, after = old.manifest.network, new.manifest.network
    if before and after:
        return bool(before.weights) and before.weights == after.weights
    if all(file.manifest.source.get("trainer") == "rlserve" for file in (old, new)):
        return False  # A spec cannot change a run's processing, and its normaliser changes during training.
    matrices = _matrices(old)
    return bool(matrices) and matrices == _matrices(new)


def _matrices(file: PolicyFile) -> set[tuple[int, int]]:
    """Returns a digest of each weight matrix, for a file with no hash of its weights.

    A digest stays the same if a converter transposes the matrix.
    """
    if isinstance(file.content, Path):
        prepare_tensorflow("Comparing with a SavedModel of release 0.1", "tensorflow")
        from rlserve_runtime.engines.tensorflow.engine import stored_variables

        arrays = stored_variables(file.content)
    else:
        graph = onnx_proto.Model.FromString(file.content).graph
        read = {name for node in graph.node if node.op_type not in _ELEMENTWISE for name in node.input}
        weights = (each for each in graph.initializer if each.name in read and each.data_type == onnx_proto.FLOAT)
        arrays = list(map(onnx_proto.array_of, weights))
    return {
        (array.size, int(np.ascontiguousarray(array).view(np.uint32).sum(dtype=np.uint64)))
        for array in arrays
        # Skip sampler tables.
        if array.dtype == np.float32 and array.ndim > 1 and not np.array_equal(array, array.round())
    }


def _other_answers(old: Manifest, new: VerifiedPolicy) -> Iterator[Finding]:
    """Runs the new policy on the old policy's reference inputs, to find changes that neither manifest declares."""
    names = _paired_tensors(old, new.manifest)
    if names is None:
        return
    if list(old.state_shapes.values()) != list(new.manifest.state_shapes.values()):
        yield found(Rule.PROCESSING_CHANGED, "state", old.state_shapes, new.manifest.state_shapes)
        return
    actions = {ACTION + action.tensor: action for action in new.manifest.actions}
    parameters = {PARAMS + action.tensor: action for action in new.manifest.actions}
    recorded = {theirs: new.types[ours] for ours, theirs in names.items() if ours in new.types}
    recorded = {name: kind for name, kind in recorded.items() if old.recorded_shape(name) == kind.shape}
    program = new.program((), tuple(name for name in new.manifest.extras if name in parameters))
    for step in reference.decode(old.reference, recorded | old.inputs):
        rows = len(next(iter(step.inputs.values())))
        results = {name: np.zeros((rows, *new.types[name].shape), new.types[name].dtype) for name in program.outputs}
        run_once(program, _greedy_inputs(step, names, new.manifest, rows), results)
        was_greedy = step.has(dict.fromkeys(old.sampling, 0.0))
        for name, actual in results.items():
            if names.get(name) not in recorded or not (was_greedy or name in parameters):
                continue
            expected = step.outputs[names[name]]
            value = _within_bounds(expected.value, actions[name]) if name in actions else expected.value
            if name in parameters and actual.ndim == 3:  # Compare only the mean: the stddev affects only exploration.
                value, actual = value[:, 0], actual[:, 0]
            wrong = np.abs(actual - value) > 2 * (expected.atol + expected.rtol * np.abs(value))
            if wrong.any():
                before, after = (float(f"{each[wrong][0]:.4g}") for each in (value, actual))
                yield found(Rule.PROCESSING_CHANGED, name, before, after, "They answer the same input differently.")
                return


def _paired_tensors(old: Manifest, new: Manifest) -> dict[str, str] | None:
    """Maps the new policy's tensor names to the old policy's. Returns None if the same arrays cannot fit both."""
    names: dict[str, str] = {}
    for before, after, prefixes in (
        (old.observations, new.observations, (OBSERVATION,)),
        (old.actions, new.actions, (ACTION, MASK, PARAMS)),
    ):
        pairs = [(before[i], after[j]) for i, j in match_entries(before, after).items()]
        alike = all((a.tensor_type, a.sizes, a.start) == (b.tensor_type, b.sizes, b.start) for a, b in pairs)
        if not (alike and len(pairs) == len(before) == len(after)):
            return None
        names |= {prefix + b.tensor: prefix + a.tensor for a, b in pairs for prefix in prefixes}
    for one, other in zip(old.state, new.state, strict=False):
        names |= {prefix + other.tensor: prefix + one.tensor for prefix in (STATE, NEXT_STATE)}
    return names


def _greedy_inputs(step: ReferenceStep, names: dict[str, str], manifest: Manifest, rows: int) -> dict[str, Array]:
    return {
        name: step.inputs[names[name]] if name in names else np.full((rows, *kind.shape), 0.5 * (name == "noise"), "f")
        for name, kind in manifest.inputs.items()
    }


def _within_bounds(values: Array, action: Action) -> Array:
    """Clips values to the action's bounds. Tighter bounds are safe, and a separate rule reports them."""
    low, high = (
        np.array(each or [None] * action.size, float).reshape(action.shape) for each in (action.low, action.high)
    )
    return np.asarray(np.fmin(np.fmax(values, low), high))
