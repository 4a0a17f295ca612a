"""Trajectories: steps of inputs with the outputs that the source framework gave, and their replay.

An export is checked against a long trajectory. Its manifest stores a short one, which `load` replays.
"""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from rlserve_runtime.format.manifest import DType, TensorType
from rlserve_runtime.support import schema
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.schema import Natural, NonNegative, SchemaError


@dataclass(frozen=True)
class Expected:
    """An output matches where `|actual - value| <= atol + rtol * |value|`."""

    value: Array
    atol: float = 0.0
    rtol: float = 0.0


@dataclass(frozen=True)
class ReferenceStep:
    inputs: dict[str, Array]
    outputs: dict[str, Expected]

    def has(self, fixed: Mapping[str, float]) -> bool:
        """Whether each input named in `fixed` is filled with that value."""
        return all(np.all(self.inputs[name] == value) for name, value in fixed.items())


@dataclass(frozen=True)
class _StoredTensor:
    dtype: DType
    shape: tuple[Natural, ...]
    data: str
    atol: NonNegative | None = None
    rtol: NonNegative | None = None


@dataclass(frozen=True)
class _StoredStep:
    inputs: dict[str, _StoredTensor]
    outputs: dict[str, _StoredTensor]


@dataclass(frozen=True)
class _Stored:
    steps: tuple[_StoredStep, ...]


def encode(steps: Sequence[ReferenceStep]) -> dict[str, Any]:
    """Returns the steps as the manifest's `reference` value."""

    def store(array: Array, atol: float | None = None, rtol: float | None = None) -> _StoredTensor:
        data = base64.b64encode(array.astype(array.dtype.newbyteorder("<")).tobytes()).decode()
        return _StoredTensor(cast(DType, array.dtype.name), array.shape, data, atol, rtol)

    stored = tuple(
        _StoredStep(
            {name: store(array) for name, array in sorted(step.inputs.items())},
            {name: store(each.value, each.atol, each.rtol) for name, each in sorted(step.outputs.items())},
        )
        for step in steps
    )
    return dict(schema.plain(_Stored(stored)))


def decode(reference: Mapping[str, Any], types: Mapping[str, TensorType]) -> list[ReferenceStep]:
    """Reads the manifest's `reference`, whose every step must hold the tensors in `types`."""

    def restore(name: str, tensor: _StoredTensor, rows: int) -> Array:
        if (tensor.dtype, tensor.shape) != (types[name].dtype, (rows, *types[name].shape)):
            raise SchemaError(f"{name} is {tensor.dtype} {list(tensor.shape)}, not {types[name]}.")
        try:
            flat = np.frombuffer(base64.b64decode(tensor.data), np.dtype(tensor.dtype).newbyteorder("<"))
            return flat.astype(tensor.dtype).reshape(tensor.shape)
        except ValueError as error:
            raise SchemaError(f"{name} cannot be decoded: {error}.") from None

    steps = []
    for step in schema.parse(_Stored, reference, by_hand=False).steps:
        if missing := sorted(types.keys() - step.inputs.keys() - step.outputs.keys()):
            raise SchemaError(f"a step lacks {missing[0]}.")
        rows = max((tensor.shape[0] for tensor in step.inputs.values() if tensor.shape), default=0)
        inputs = {name: restore(name, each, rows) for name, each in step.inputs.items() if name in types}
        outputs = {
            name: Expected(restore(name, each, rows), each.atol or 0.0, each.rtol or 0.0)
            for name, each in step.outputs.items()
            if name in types
        }
        steps.append(ReferenceStep(inputs, outputs))
    if not steps:
        raise SchemaError("it has no steps.")
    return steps
