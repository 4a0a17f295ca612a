"""Trajectories: steps of inputs with the outputs that the source framework gave, and their replay.

An export is proved against a long one, and its manifest carries a short one for `load` to replay.
"""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from rlserve_runtime import schema
from rlserve_runtime.arrays import Array
from rlserve_runtime.engines import Program
from rlserve_runtime.manifest import DType, TensorType
from rlserve_runtime.schema import Natural, NonNegative, SchemaError


@dataclass(frozen=True)
class Expected:
    """An output matches where `|actual - value| <= atol + rtol * |value|`."""

    value: Array
    atol: float = 0.0
    rtol: float = 0.0


@dataclass(frozen=True)
class Step:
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


def encode(steps: Sequence[Step]) -> dict[str, Any]:
    """The manifest's `reference` value."""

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


def decode(reference: Mapping[str, Any], types: Mapping[str, TensorType]) -> list[Step]:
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
        steps.append(Step(inputs, outputs))
    if not steps:
        raise SchemaError("it has no steps.")
    return steps


def run_once(program: Program, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
    """Fills `outputs` through the same bound path that acting uses."""
    noise = program.noise_inputs(inputs["noise"]) if "noise" in inputs else {}
    program.bind(inputs | noise | outputs)()


def first_mismatch(program: Program, steps: Sequence[Step], fixed: Mapping[str, float]) -> str | None:
    """Replays the steps whose inputs agree with `fixed`, and describes the first output that differs."""
    for number, step in enumerate(steps):
        if not step.has(fixed):
            continue
        actual = {name: np.zeros_like(step.outputs[name].value) for name in program.outputs}
        run_once(program, step.inputs, actual)
        for name, value in actual.items():
            expected = step.outputs[name]
            with np.errstate(invalid="ignore"):
                gap = np.abs(value.astype(np.float64) - expected.value)
            if not np.all(gap <= expected.atol + expected.rtol * np.abs(expected.value)):
                return (
                    f"at step {number}, output {name} is off by {np.max(gap):.3g} "
                    f"(the tolerance is {expected.atol:.3g})"
                )
    return None
