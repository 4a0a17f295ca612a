"""Finds, by trial runs, which input shapes a graph accepts and how it treats its batch axis."""

import collections
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from rlserve_exporters.adoption.analyse.probe import Probe, RunError, batch_axis, runner
from rlserve_exporters.adoption.analyse.straighten import stand_in_for_draws
from rlserve_exporters.adoption.original import Original
from rlserve_runtime.engines.onnxruntime.dry_run import dry_run
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.spec import Spec
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array

_Declared = Mapping[str, tuple[int | None, ...]]
_WIRED_BATCHES = (1, *range(2, 33), 64, 128, 256)


def examine(original: Original, spec: Spec) -> tuple[Probe, str | None]:
    """Returns a probe of the graph without its random ops, and a note on what freeing the batch axis changes."""
    model = onnx.ModelProto()
    model.CopyFrom(original.model)
    draws = stand_in_for_draws(model.graph)
    if len(model.graph.input) == 1:
        placed = (replace(each, source=each.source or model.graph.input[0].name) for each in spec.observations)
        spec = replace(spec, observations=tuple(placed))
    declared = {value.name: _declared_shape(value, spec, original.name) for value in model.graph.input}
    try:
        rows, batched, change, shapes = _Trials(model, spec, original).find_batch(declared)
        probe = Probe(model, _examples(model, shapes, spec), rows, batched, original.weights)
        probe.draws |= draws
        _ = probe.values
    except RunError as error:
        given = ", ".join(f"{name} {[size or 1 for size in shape]}" for name, shape in declared.items())
        advice = "Those are the file's own, so the export is broken, unless an input needs a value under constants."
        if any(None in shape[1:] for shape in declared.values()) or not all(declared.values()):
            advice = (
                "If the file leaves a size open, give that observation's source and shape in a spec; "
                "if an input needs a certain value, give it under constants."
            )
        raise InvalidModelError(
            f"{original.name} does not run in onnxruntime on inputs of the shapes {given}: {error} {advice}"
        ) from error
    return probe, change


class _Trials:
    def __init__(self, model: onnx.ModelProto, spec: Spec, original: Original) -> None:
        self._model, self._spec, self._original = model, spec, original
        self._run = runner(model, [value.name for value in model.graph.output], original.weights)

    def find_batch(self, declared: _Declared) -> tuple[int, bool, str | None, _Declared]:
        """Returns the batch size to run at, whether there is a batch axis, a note for the user, and input shapes."""
        if any(_has_no_batch(value, self._spec) for value in self._model.graph.input):
            self._try(_at(declared, 1))
            return 1, False, "Fixed the axis that varies, as the spec says, and added a batch axis.", _at(declared, 1)
        if any(None in shape for shape in declared.values()):
            return self._find_free_batch(declared)
        self._try(declared)
        leading = collections.Counter(shape[0] for shape in declared.values() if len(shape) > 1)
        for rows in [size or 1 for size, _ in leading.most_common()]:
            axes = {name: batch_axis(shape, rows) for name, shape in declared.items()}
            if any(axes[name] is None for name, shape in declared.items() if shape):
                continue
            lifted = f"Lifted the batch axis, which was fixed at {rows}."
            if rows == 1:
                return 1, True, lifted, declared
            free = {n: tuple(None if i == axes[n] else size for i, size in enumerate(s)) for n, s in declared.items()}
            if self._independent(free, rows):
                if self._independent(free, 1):
                    return 1, True, lifted, _at(free, 1)
                return rows, True, _wrapped(rows), declared
        return 1, False, "Added a batch axis, since the graph had none.", declared

    def _find_free_batch(self, declared: _Declared) -> tuple[int, bool, str | None, _Declared]:
        failures = []
        for rows in _WIRED_BATCHES:
            try:
                self._try(_at(declared, rows))
                break
            except RunError as error:
                failures.append(error)
        else:
            raise failures[0]
        change = _wrapped(rows) if rows > 1 else None
        if rows == 1 and not self._independent(declared, 3):
            change = "The graph fails or mixes its rows in a batch. Each row now acts as the original does alone."
        return rows, True, change, _at(declared, rows)

    def _try(self, shapes: _Declared) -> None:
        examples = _examples(self._model, shapes, self._spec)
        dry_run(self._model, examples, self._original.name, self._original.weights)
        self._run(examples)

    def _independent(self, declared: _Declared, rows: int) -> bool:
        """Whether the graph runs at this batch size, and the last row's results do not depend on the other rows."""
        mixed = _examples(self._model, _at(declared, rows), self._spec)
        alike = {
            name: value.take([-1] * rows, declared[name].index(None)) if None in declared[name] else value
            for name, value in mixed.items()
        }
        try:
            first, second = self._run(mixed), self._run(alike)
        except RunError:
            return False
        axes = {name: batch_axis(np.shape(value), rows) for name, value in first.items()}
        pairs = [
            (first[name], second[name]) if axis is None else (first[name].take(-1, axis), second[name].take(-1, axis))
            for name, axis in axes.items()
        ]
        # An unbatched [4, 10] with four actions has one output axis of the right size, but no row of its own.
        has_rows = any(axis is not None for axis in axes.values())
        return has_rows and all(np.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True) for a, b in pairs)


def _wrapped(rows: int) -> str:
    return (
        f"Wrapped the graph, which runs only at a batch of {rows}. "
        f"Each row is computed {rows} times, so a new export with a free batch axis would be faster."
    )


def _at(declared: _Declared, rows: int) -> _Declared:
    """Sets each input's first unknown size to `rows`, and any other (such as a sequence length) to 1."""
    return {
        name: tuple(size or (rows if axis == shape.index(None) else 1) for axis, size in enumerate(shape))
        for name, shape in declared.items()
    }


def _declared_shape(value: onnx.ValueInfoProto, spec: Spec, name: str) -> tuple[int | None, ...]:
    """Returns an input's shape, with None for each size that neither the file nor the spec gives."""
    kind = value.type.tensor_type
    if kind.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise InvalidModelError(f"{name} has the input {value.name!r}, which is not a tensor of numbers.")
    shape = _sizes(value)
    what = f"{name}, in its input {value.name!r},"
    limits.AXES.check(len(shape) - 1, what, InvalidModelError)
    limits.TENSOR.check(limits.size_of(size or 1 for size in shape), what, InvalidModelError)
    given = _given_shape(value, spec)
    if given and _has_no_batch(value, spec):
        return given if len(given) == len(shape) else (given[0], 1, *given[1:])
    if given is not None and not kind.HasField("shape"):
        return (None, *given)
    if given is not None and len(given) == len(shape) - 1:
        return (shape[0], *(size or wanted for size, wanted in zip(shape[1:], given, strict=True)))
    return shape


def _sizes(value: onnx.ValueInfoProto) -> tuple[int | None, ...]:
    return tuple(size.dim_value if size.dim_value > 0 else None for size in value.type.tensor_type.shape.dim)


def _given_shape(value: onnx.ValueInfoProto, spec: Spec) -> tuple[int, ...] | None:
    """Returns the shape that the spec gives an input. A history is a first axis, if the input has one to spare."""
    entries = [each for each in spec.observations if each.source in (value.name, None)]
    if len(entries) != 1 or (shape := entries[0].shape) is None:
        return None
    if frames := entries[0].history:
        return (frames, *shape) if len(_sizes(value)) == len(shape) + 2 else None
    return shape


def _has_no_batch(value: onnx.ValueInfoProto, spec: Spec) -> bool:
    """Whether the spec's shape accounts for an open first axis, as for `[entities, n]` or `[steps, 1, n]`."""
    shape, given = _sizes(value), _given_shape(value, spec) or ()
    is_named = any(each.source == value.name for each in spec.observations)
    if not is_named or shape[:1] != (None,) or len(given) < 2 or given[0] == 1:
        return False
    rest = shape[2:] if len(shape) == len(given) + 1 and shape[1] == 1 else shape[1:]
    return len(rest) == len(given) - 1 and all(
        size in (None, wanted) for size, wanted in zip(rest, given[1:], strict=True)
    )


def _examples(model: onnx.ModelProto, shapes: _Declared, spec: Spec) -> dict[str, Array]:
    """Returns example inputs that suit most roles: as a mask they allow everything, as an index they are in range."""
    rng, examples = np.random.default_rng(0), {}
    for value in model.graph.input:
        shape = tuple(size or 1 for size in shapes[value.name])
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
        drawn = rng.uniform(0.1, 0.9, shape) * (255 if dtype == np.uint8 else 1)
        if any(each.mask == value.name for each in spec.actions):
            drawn = np.ones(shape)
        examples[value.name] = np.full(shape, spec.constants.get(value.name, drawn)).astype(dtype)
    return examples
