"""Converts between a policy's tensors and a model's own inputs and outputs, as `io_map` describes.

Normalisers, history, fed-back actions and stacked state are written once here, against the few operations
that an ONNX builder, TensorFlow and numpy all have.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from rlserve_exporters.description.io_map import (
    STARTED,
    Inputs,
    InputTerm,
    Outputs,
    OutputSlice,
    Shapes,
    require_fit,
    require_key,
)
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import NEXT_STATE, OBSERVATION, STATE
from rlserve_runtime.format.processing import HistorySpec

Tensor: TypeAlias = Any
_Shaped = tuple[Tensor, tuple[int, ...]]
_LARGEST = float(np.finfo(np.float32).max)


class Ops(Protocol):
    """The interface of `GraphBuilder`. Ops have their ONNX names, and axis 0 is always the batch."""

    def __call__(self, op: str, *operands: Any) -> Tensor: ...
    def constant(self, value: Any) -> Tensor: ...
    def reshape(self, tensor: Tensor, *shape: int) -> Tensor: ...
    def columns(self, tensor: Tensor, start: int, count: int, total: int) -> Tensor: ...
    def concat(self, tensors: list[Tensor], axis: int = 1) -> Tensor: ...
    def to_float(self, tensor: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class ArrayOps:
    """Implements `Ops` for an array library, given that library's function for each op."""

    functions: Mapping[str, Callable[..., Tensor]]

    def __call__(self, op: str, *operands: Any) -> Tensor:
        return self.functions[op](*operands)

    def constant(self, value: Any) -> Tensor:
        return self("Constant", np.asarray(value, np.float32))

    def reshape(self, tensor: Tensor, *shape: int) -> Tensor:
        return self("Reshape", tensor, [-1, *shape])

    def columns(self, tensor: Tensor, start: int, count: int, total: int) -> Tensor:
        return tensor if count == total else tensor[:, start : start + count]

    def concat(self, tensors: list[Tensor], axis: int = 1) -> Tensor:
        return tensors[0] if len(tensors) == 1 else self("Concat", tensors, axis)

    def to_float(self, tensor: Tensor) -> Tensor:
        return self("Cast", tensor, np.float32)


NUMPY = ArrayOps(
    {
        "Add": np.add,
        "Sub": np.subtract,
        "Mul": np.multiply,
        "Div": np.divide,
        "Max": np.maximum,
        "Min": np.minimum,
        "Clip": np.clip,
        "Log": np.log,
        "Exp": np.exp,
        "Reshape": np.reshape,
        "Concat": np.concatenate,
        "Cast": np.asarray,
        "Constant": np.asarray,
    }
)


def model_inputs(
    ops: Ops, plan: Inputs, ours: Mapping[str, Tensor], declared: Shapes
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the model's inputs, in their declared shapes if any, and the next state computed from them."""
    kept, fresh = {}, None
    if STARTED in plan.state:
        started = ours[STATE + STARTED.tensor]
        kept[NEXT_STATE + STARTED.tensor], fresh = ops("Max", started, 1.0), ops("Sub", 1.0, started)
    theirs = {}
    for source in dict.fromkeys(term.source for term in plan.terms):
        terms = [term for term in plan.terms if term.source == source]
        frames = []
        for term in terms:
            own, to_keep = _frames(ops, term, plan.history, ours, fresh)
            frames.append(own)
            kept |= to_keep
        tensor, shape = _join(ops, frames, plan.history)
        require_fit(source, declared.get(source, shape), shape)
        theirs[source] = _reshaped(ops, (tensor, shape), declared.get(source, shape))
    for memory in plan.memory:
        whole, shape = ours[STATE + memory.entry.tensor], memory.entry.shape
        if memory.spec.initial:
            start = ops("Mul", ops.reshape(fresh, *[1] * len(shape)), _per_element(memory.spec.initial, shape))
            whole = ops("Add", whole, start)
        count = len(memory.spec.source)
        for position, source in enumerate(memory.spec.source):
            part = (ops.columns(whole, position, 1, count), (1, *memory.shape)) if count > 1 else (whole, shape)
            theirs[source] = _reshaped(ops, part, declared.get(source, memory.shape))
    return theirs, kept


def network_outputs(
    ops: Ops, inputs: Inputs, plan: Outputs, theirs: Mapping[str, Tensor], unbatched: Collection[str] = ()
) -> dict[str, Tensor]:
    """Returns the heads' parameters, the model's next state and its extras, under the blueprint's names.

    Args:
        unbatched: The stddev outputs that have no batch axis.
    """

    def sized(key: str, shape: tuple[int, ...], role: str) -> Tensor:
        given = plan.shapes[require_key("output", key, plan.shapes)]
        if math.prod(given) != math.prod(shape):
            raise InputError(f"The model's output {key!r} has shape {list(given)}, but {role} needs {list(shape)}.")
        return _reshaped(ops, (ops.to_float(theirs[key]), given), shape)

    def parameters(output_slice: OutputSlice) -> list[Tensor]:
        width, total = output_slice.head.width, math.prod(plan.shapes[output_slice.source])
        whole = sized(output_slice.source, (total,), "")
        first, spread = (
            ops.columns(whole, output_slice.start, width, total),
            output_slice.spec.stddev or output_slice.spec.log_stddev,
        )
        if output_slice.spec.probabilities:
            return [ops("Log", ops("Max", first, 1e-30))]
        if output_slice.count == 2 * width:
            second = ops.columns(whole, output_slice.start + width, width, total)
        elif spread is None:
            return [first]
        elif not isinstance(spread, str):
            second = ops.constant(np.broadcast_to(spread, width))
        elif spread in unbatched:
            second = ops.to_float(theirs[spread])
        else:
            second = sized(spread, (width,), f"the stddev of {output_slice.head.action.name!r}")
        return [first, ops("Exp", second) if output_slice.spec.log_stddev else second]

    ours = {}
    for memory in inputs.memory:
        shape = (1, *memory.shape) if len(memory.spec.next) > 1 else memory.shape
        parts = [sized(key, shape, f"state {memory.entry.name!r}") for key in memory.spec.next]
        ours[NEXT_STATE + memory.entry.tensor] = ops.concat(parts)
    for output_slice in plan.slices:
        ours |= dict(zip(output_slice.head.parameters, parameters(output_slice), strict=True))
    return ours | {name: sized(source, shape, name) for name, (source, shape) in plan.extras.items()}


def _frames(
    ops: Ops, term: InputTerm, history: HistorySpec, ours: Mapping[str, Tensor], fresh: Tensor
) -> tuple[list[_Shaped], dict[str, Tensor]]:
    """Returns one entry's normalised frames in the model's order, and the next state that stores them."""
    spec, shape = term.spec, term.entry.shape
    if spec.feedback:
        value = _reshaped(ops, (ours[STATE + term.entry.tensor], (term.entry.size,)), shape)
    else:
        value = ours[OBSERVATION + term.entry.tensor]
        steps = (spec.outside, spec.offset, spec.scale, spec.mean, spec.stddev, spec.clip, term.earlier)
        if term.entry.tensor_type.dtype != "float32" and any(steps):
            value = ops.to_float(value)
    for op, bounds, open_end in (("Max", term.entry.low, -_LARGEST), ("Min", term.entry.high, _LARGEST)):
        if spec.outside and bounds:
            value = ops(op, value, _per_element(tuple(open_end if b is None else b for b in bounds), shape))
    if spec.offset:
        value = ops("Sub", value, _per_element(spec.offset, shape))
    if spec.scale:
        value = ops("Mul", value, _per_element(spec.scale, shape))
    if spec.mean:
        value = ops("Sub", value, _per_element(spec.mean, shape))
    if spec.stddev:
        value = ops("Div", value, _per_element(spec.stddev, shape))
    if spec.clip:
        value = ops("Clip", value, -spec.clip, spec.clip)
    if not term.earlier:
        return [(value, shape)], {}
    count = term.earlier.shape[0]
    earlier, newest = ours[STATE + term.earlier.tensor], ops.reshape(value, 1, *shape)
    if history.start == "repeat":
        earlier = ops("Add", earlier, ops("Mul", newest, ops.reshape(fresh, 1, *[1] * len(shape))))
    if len(shape) < 2 and history.layout != "by_frame" and history.order == "oldest_first":  # As they are stored.
        frames = [(ops.reshape(earlier, size := count * term.entry.size), (size,))]
    else:
        frames = [(ops.reshape(ops.columns(earlier, i, 1, count), *shape), shape) for i in range(count)]
    frames.append((value, shape))
    to_keep = ops.concat([ops.columns(earlier, 1, count - 1, count), newest]) if count > 1 else newest
    return frames[:: 1 if history.order == "oldest_first" else -1], {NEXT_STATE + term.earlier.tensor: to_keep}


def _join(ops: Ops, frames: list[list[_Shaped]], history: HistorySpec) -> _Shaped:
    """Concatenates the frames of several entries into one model input."""

    def along_last_axis(own: list[_Shaped]) -> _Shaped:
        """Joins frames into one long vector, or along an image's channels."""
        if len(own) == 1:
            return own[0]
        shapes = [shape or (1,) for _, shape in own]
        joined = ops.concat([_reshaped(ops, *pair) for pair in zip(own, shapes, strict=True)], len(shapes[0]))
        return joined, (*shapes[0][:-1], sum(shape[-1] for shape in shapes))

    if history.layout == "by_frame":
        parts = [part for frame in zip(*frames, strict=True) for part in frame]
    else:
        parts = list(map(along_last_axis, frames))
    if len(parts) == 1:
        return parts[0]
    flat = [_reshaped(ops, (ops.to_float(tensor), shape), (math.prod(shape),)) for tensor, shape in parts]
    return ops.concat(flat), (sum(math.prod(shape) for _, shape in parts),)


def _reshaped(ops: Ops, shaped: _Shaped, shape: tuple[int, ...]) -> Tensor:
    return shaped[0] if shaped[1] == shape else ops.reshape(shaped[0], *shape)


def _per_element(values: tuple[float, ...], shape: tuple[int, ...]) -> Any:
    return np.array(values, np.float32).reshape(shape if len(values) > 1 else ())
