"""Converts between a policy's tensors and a model's own inputs and outputs, as `io_map` describes.

Normalisers, history, fed-back actions and stacked state are written once here, against `Ops`.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np

from rlserve_exporters.description import chunks, derived, links
from rlserve_exporters.description.blueprint import STARTED
from rlserve_exporters.description.io_map import (
    Inputs,
    InputTerm,
    Outputs,
    OutputSlice,
    Shapes,
    StateBinding,
    require_fit,
    require_key,
)
from rlserve_exporters.description.ops import Ops, Tensor, per_element, zero_column
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.columns import blocks_of
from rlserve_runtime.format.manifest import NEXT_STATE, OBSERVATION, QUEUED, STATE
from rlserve_runtime.format.processing import CLOCK, ENCODER, HistorySpec, positions_of

_Shaped = tuple[Tensor, tuple[int, ...]]


def model_inputs(
    ops: Ops, plan: Inputs, ours: Mapping[str, Tensor], declared: Shapes
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the model's inputs, in their declared shapes if any, and the next state computed from them."""
    kept, fresh = {}, None
    if STARTED in plan.state:
        started = ours[STATE + STARTED.tensor]
        kept[NEXT_STATE + STARTED.tensor], fresh = ops("Max", started, 1.0), ops("Sub", 1.0, started)
    theirs, raw = {}, _RawValues(ops, plan, ours)
    for source in dict.fromkeys(term.source for term in plan.fed):
        terms = [term for term in plan.fed if term.source == source]
        frames = {}
        for term in terms:
            value = _processed(ops, term, raw.of(term))
            frames[term.entry.name], to_keep = _frames(ops, term, value, plan.history, ours, fresh)
            kept |= to_keep
        blocks = blocks_of([term.entry for term in terms], plan.history)
        tensor, shape = _join(ops, [[frames[entry.name] for entry in block] for block in blocks], plan.history)
        require_fit(source, declared.get(source, shape), shape, terms)
        theirs[source] = _reshaped(ops, (tensor, shape), declared.get(source, shape))
    for memory in plan.memory:
        for source, part in zip(memory.spec.source, _state_parts(ops, memory, ours), strict=True):
            theirs[source] = _reshaped(ops, part, declared.get(source, memory.shape))
    for term in plan.terms:  # A clock runs even if nothing reads it.
        if term.spec.from_ == CLOCK:
            raw.of(term)
    return theirs, kept | raw.kept


def _state_parts(ops: Ops, memory: StateBinding, ours: Mapping[str, Tensor]) -> list[_Shaped]:
    """Returns the value for each of a state's sources."""
    whole, shape, count = ours[STATE + memory.entry.tensor], memory.entry.shape, len(memory.spec.source)
    if memory.spec.initial:
        fresh = ops.reshape(ops("Sub", 1.0, ours[STATE + STARTED.tensor]), *[1] * len(shape))
        whole = ops("Add", whole, ops("Mul", fresh, per_element(memory.spec.initial, shape)))
    return [
        (ops.columns(whole, i, 1, count), (1, *memory.shape)) if count > 1 else (whole, shape) for i in range(count)
    ]


def network_outputs(
    ops: Ops,
    inputs: Inputs,
    plan: Outputs,
    ours: Mapping[str, Tensor],
    theirs: Mapping[str, Tensor],
    unbatched: Collection[str] = (),
) -> dict[str, Tensor]:
    """Returns the heads' parameters, the model's next state and its extras, under the blueprint's names.

    Args:
        ours: The policy's inputs.
        unbatched: The stddev outputs that have no batch axis.
    """

    def sized(key: str, shape: tuple[int, ...], role: str) -> Tensor:
        given = plan.shapes[require_key("output", key, plan.shapes)]
        if math.prod(given) != math.prod(shape):
            raise InputError(f"The model's output {key!r} has shape {list(given)}, but {role} needs {list(shape)}.")
        return _reshaped(ops, (ops.to_float(theirs[key]), given), shape)

    def parameters(output_slice: OutputSlice) -> list[Tensor]:
        action, width = output_slice.head.action, output_slice.head.width
        total = math.prod(plan.shapes[output_slice.source])
        whole, spread = (
            sized(output_slice.source, (total,), ""),
            output_slice.spec.stddev or output_slice.spec.log_stddev,
        )
        order = positions_of(action.labels or (), action.model_order) if action.model_order else None

        def block(start: int) -> Tensor:
            """Returns the action's columns in the caller's order, for each step of a chunk."""
            if not (order or (action.chunk and action.chunk * width < total)):
                return ops.columns(whole, start, width * (action.chunk or 1), total)
            steps = range(start, total, total // (action.chunk or 1))
            return ops.take(whole, [step + i for step in steps for i in order or range(width)])

        if output_slice.spec.binary:
            columns = range(output_slice.start, output_slice.start + action.size)
            twice, is_one = ops.take(whole, np.repeat(columns, 2).tolist()), np.arange(width, dtype="f") % 2
            if output_slice.spec.probabilities:  # 1 - p, and then p.
                first = ops("Add", ops("Mul", twice, 2 * is_one - 1), 1 - is_one)
            else:  # 0, and then the logit.
                first = ops("Mul", twice, is_one)
        else:
            first = block(output_slice.start)
        if output_slice.spec.probabilities:
            return [ops("Log", ops("Max", first, 1e-30))]
        if output_slice.count == 2 * width:
            second = block(output_slice.start + width)
        elif spread is None:
            return [first]
        elif not isinstance(spread, str):
            second = ops.constant(np.broadcast_to(spread, width))
        elif spread in unbatched:
            second = ops.to_float(theirs[spread])
            second = ops.take(ops("Add", second, np.zeros(width, np.float32)), order) if order else second
        else:
            second = sized(spread, (width,), f"the stddev of {action.name!r}")
            second = ops.take(second, order) if order else second
        return [first, ops("Exp", second) if output_slice.spec.log_stddev else second]

    def next_part(memory: StateBinding, position: int) -> Tensor:
        key, role = memory.spec.next[position], f"state {memory.entry.name!r}"
        shape = (1, *memory.shape) if len(memory.spec.next) > 1 else memory.shape
        if not memory.is_window(plan.shapes.get(key, ())):
            return sized(key, shape, role)
        rows, *row = memory.shape
        window, newest = (
            _reshaped(ops, _state_parts(ops, memory, ours)[position], memory.shape),
            sized(key, (1, *row), role),
        )
        if inputs.history.order == "oldest_first":
            parts = [ops.columns(window, 1, rows - 1, rows), newest]
        else:
            parts = [newest, ops.columns(window, 0, rows - 1, rows)]
        return _reshaped(ops, (ops.concat(parts), memory.shape), shape)

    results = {}
    for memory in inputs.memory:
        entry = memory.entry
        state = ops.concat([next_part(memory, position) for position in range(len(memory.spec.next))])
        if STATE + QUEUED in ours:  # The model's state moves only in the steps for which it runs.
            state = chunks.unless_queued(ops, ours, state, ours[STATE + entry.tensor], len(entry.shape))
        results[NEXT_STATE + entry.tensor] = state
    for output_slice in plan.slices:
        results |= dict(zip(output_slice.head.parameters, parameters(output_slice), strict=True))
    if plan.actions[0].chunk:
        means = [output_slice.head.parameters[0] for output_slice in plan.slices]
        now, kept = chunks.next_actions(ops, plan.actions, [results[name] for name in means], ours)
        results |= dict(zip(means, now, strict=True)) | kept
    return results | {name: sized(source, shape, name) for name, (source, shape) in plan.extras.items()}


class _RawValues:
    """The value of each entry before its own offset, scale and history: what `from` hands on.

    Attributes:
        kept: The next state of the clocks.
    """

    def __init__(self, ops: Ops, plan: Inputs, ours: Mapping[str, Tensor]) -> None:
        self._ops, self._plan, self._ours = ops, plan, ours
        self._terms = {term.entry.name: term for term in plan.terms}
        self._values: dict[str, Tensor] = {}
        self.kept: dict[str, Tensor] = {}

    def of(self, term: InputTerm) -> Tensor:
        entry = term.entry
        if entry.name not in self._values:
            value = self._internal(term) if entry.is_internal else self._reading(term)
            self._values[entry.name] = derived.within_bounds(self._ops, entry, value, entry.shape)
        return self._values[entry.name]

    def _reading(self, term: InputTerm) -> Tensor:
        spec, value = term.spec, self._ours[OBSERVATION + term.entry.tensor]
        steps = (spec.outside, spec.offset, spec.scale, spec.mean, spec.stddev, spec.clip, term.earlier)
        return self._ops.to_float(value) if term.entry.tensor_type.dtype != "float32" and any(steps) else value

    def _internal(self, term: InputTerm) -> Tensor:
        ops, spec, entry = self._ops, term.spec, term.entry
        if spec.from_ == CLOCK:
            return self._clock(term)
        if spec.value or spec.from_ == ENCODER:  # The model itself writes its encoder's output over these zeros.
            first = self._plan.observations[0]
            zeros = zero_column(ops, self._ours[OBSERVATION + first.tensor], first.size)
            value = ops("Add", zeros, np.full(entry.size, spec.value or 0.0, np.float32))
        elif spec.feedback:
            value = self._ours[STATE + entry.tensor]
        else:
            origin = self._terms[spec.from_ or ""]
            if links.is_gravity(spec, origin.spec):
                return derived.projected_gravity(ops, self.of(origin))
            value = _reshaped(ops, (ops.to_float(self.of(origin)), origin.entry.shape), (origin.entry.size,))
        return _reshaped(ops, (ops.take(value, term.picks) if term.picks else value, (entry.size,)), entry.shape)

    def _clock(self, term: InputTerm) -> Tensor:
        ops, key, period = self._ops, term.entry.tensor, self._plan.spec.control_period
        assert period
        assert term.spec.period
        value, self.kept[NEXT_STATE + key] = derived.clock(ops, self._ours[STATE + key], period / term.spec.period)
        if term.spec.stand_below:
            command = next(x for x in self._plan.terms if x.spec.signal == "command" and not x.spec.is_internal)
            return derived.unless_standing(ops, value, self.of(command), term.spec.stand_below)
        return value


def _processed(ops: Ops, term: InputTerm, value: Tensor) -> Tensor:
    entry, shape = term.entry, term.entry.shape
    for op, values in (("Sub", entry.offset), ("Mul", entry.scale), ("Sub", entry.mean), ("Div", entry.stddev)):
        if values:
            value = ops(op, value, per_element(values, shape))
    if entry.clip:
        value = ops("Clip", value, -entry.clip, entry.clip)
    if entry.model_order:
        flat = _reshaped(ops, (value, shape), (entry.size,))
        value = ops.take(flat, positions_of(entry.model_order, entry.labels or ()))
        value = _reshaped(ops, (value, (entry.size,)), shape)
    return value


def _frames(
    ops: Ops, term: InputTerm, value: Tensor, history: HistorySpec, ours: Mapping[str, Tensor], fresh: Tensor
) -> tuple[list[_Shaped], dict[str, Tensor]]:
    """Returns one entry's frames in the model's order, and the next state that stores them."""
    shape, delay = term.entry.shape, term.spec.delay or 0
    if not term.earlier:
        return [(value, shape)], {}
    count = term.earlier.shape[0]
    shown = count - max(delay - 1, 0)
    frames: list[_Shaped]
    earlier, newest = ours[STATE + term.earlier.tensor], ops.reshape(value, 1, *shape)
    if history.start == "repeat":
        earlier = ops("Add", earlier, ops("Mul", newest, ops.reshape(fresh, 1, *[1] * len(shape))))
    if len(shape) < 2 and history.layout != "by_frame" and history.order == "oldest_first":  # As they are stored.
        frames = [(ops.reshape(ops.columns(earlier, 0, shown, count), size := shown * term.entry.size), (size,))]
    else:
        frames = [(ops.reshape(ops.columns(earlier, i, 1, count), *shape), shape) for i in range(shown)]
    frames += [] if delay else [(value, shape)]
    to_keep = ops.concat([ops.columns(earlier, 1, count - 1, count), newest]) if count > 1 else newest
    return frames[:: 1 if history.order == "oldest_first" else -1], {NEXT_STATE + term.earlier.tensor: to_keep}


def _join(ops: Ops, blocks: list[list[list[_Shaped]]], history: HistorySpec) -> _Shaped:
    """Concatenates the frames of each entry of each block into one model input."""

    def along_last_axis(own: list[_Shaped]) -> _Shaped:
        """Joins frames into one long vector, or along an image's channels."""
        if len(own) == 1:
            return own[0]
        shapes = [shape or (1,) for _, shape in own]
        joined = ops.concat([_reshaped(ops, *pair) for pair in zip(own, shapes, strict=True)], len(shapes[0]))
        return joined, (*shapes[0][:-1], sum(shape[-1] for shape in shapes))

    parts: list[_Shaped]
    if history.layout == "by_frame":
        parts = [part for block in blocks for frame in zip(*block, strict=True) for part in frame]
    else:
        parts = [along_last_axis(frames) for (frames,) in blocks]
    if len(parts) == 1:
        return parts[0]
    flat = [_reshaped(ops, (ops.to_float(tensor), shape), (math.prod(shape),)) for tensor, shape in parts]
    return ops.concat(flat), (sum(math.prod(shape) for _, shape in parts),)


def _reshaped(ops: Ops, shaped: _Shaped, shape: tuple[int, ...]) -> Tensor:
    return shaped[0] if shaped[1] == shape else ops.reshape(shaped[0], *shape)
