"""The ops of the tensor graph. A new one needs a line here, a use in from_onnx/, and a case in each target.

Every value is a float32. It holds a boolean as 0 or 1, and an integer exactly.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


class Kind(enum.Enum):
    """How an op's result depends on its inputs."""

    SOURCE = "It has no inputs."
    UNARY = "A function of one element. kernels/maths.h has it as `v_NAME`. A layer can take it as activation."
    BINARY = "The same for two elements. Both inputs have the result's shape."
    REDUCTION = "It runs along its inputs' first axis, in order. Their other axes have the result's size."
    OTHER = "See the op's comment in OPS."
    EFFECT = "It has no result, and is never dropped."


@dataclass(frozen=True)
class Op:
    """One entry of `OPS`.

    Attributes:
        on_constants: The numpy function that computes the op on constants.
        neutral: The value of the second input that leaves the first unchanged.
        combine: The binary op that a reduction uses to accumulate each element.
    """

    kind: Kind
    on_constants: Callable[..., Any] | None = None
    neutral: float | None = None
    combine: str | None = None


OPS = {
    "input": Op(Kind.SOURCE),  # The row of `port`.
    "constant": Op(Kind.SOURCE),  # `data`.
    "relu": Op(Kind.UNARY, lambda x: np.maximum(x, 0)),
    "elu": Op(Kind.UNARY, lambda x: np.where(x > 0, x, np.expm1(x))),
    "tanh": Op(Kind.UNARY, np.tanh),
    "sigmoid": Op(Kind.UNARY, lambda x: 1 / (1 + np.exp(-x))),
    "softplus": Op(Kind.UNARY, lambda x: np.logaddexp(x, 0)),
    "exp": Op(Kind.UNARY, np.exp),
    "log": Op(Kind.UNARY, np.log),
    "sqrt": Op(Kind.UNARY, np.sqrt),
    "erf": Op(Kind.UNARY, np.vectorize(math.erf, otypes=[float])),
    "sin": Op(Kind.UNARY, np.sin),
    "cos": Op(Kind.UNARY, np.cos),
    "abs": Op(Kind.UNARY, np.abs),
    "round": Op(Kind.UNARY, np.round),
    "add": Op(Kind.BINARY, np.add, neutral=0),
    "sub": Op(Kind.BINARY, np.subtract, neutral=0),
    "mul": Op(Kind.BINARY, np.multiply, neutral=1),
    "div": Op(Kind.BINARY, np.divide, neutral=1),
    "min": Op(Kind.BINARY, np.minimum),
    "max": Op(Kind.BINARY, np.maximum),
    "pow": Op(Kind.BINARY, np.power, neutral=1),
    "less": Op(Kind.BINARY, np.less),
    "equal": Op(Kind.BINARY, np.equal),
    "reduce_sum": Op(Kind.REDUCTION, np.sum, combine="add"),
    "reduce_prod": Op(Kind.REDUCTION, np.prod, combine="mul"),
    "reduce_max": Op(Kind.REDUCTION, np.max, combine="max"),
    "argmax": Op(Kind.REDUCTION, np.argmax),  # A tie gives the first index.
    "dot": Op(Kind.REDUCTION, combine="add"),  # The sum of two inputs' products.
    "matmul": Op(Kind.REDUCTION, combine="add"),  # A large dot of [k, ..., m, n]. One input is contiguous along n.
    "cumsum": Op(Kind.OTHER),  # Along the first axis.
    "where": Op(Kind.OTHER),  # The second input where the first is not 0, and else the third.
    "concat": Op(Kind.OTHER),  # Along `axis`.
    "gather_static": Op(Kind.OTHER),  # The elements of its input that `data` lists, where strides cannot select them.
    "gather": Op(Kind.OTHER),  # choices[index[i], i] for each place i. An index out of range is treated as 0.
    "lookup": Op(Kind.OTHER),  # data[index]. An index out of range is treated as index 0.
    "dense": Op(Kind.OTHER),  # activation(x @ data + bias). `data` may be float16 or int8.
    # The same for each window of its input: the axes from `axis` on. A second input is added before the activation.
    "conv": Op(Kind.OTHER),
    "depthwise": Op(Kind.OTHER),  # A conv whose window has a last, contiguous axis, with an element for each output.
    "output": Op(Kind.EFFECT),  # Writes the row of `port`.
    "check_finite": Op(Kind.EFFECT),  # Raises `flag` unless every element is finite.
    "check_true": Op(Kind.EFFECT),  # Raises `flag` if any element is 0.
}


class Flag(enum.IntEnum):
    """What a failed check reports. A step ORs them together."""

    BAD_INPUT = 1
    BAD_INDEX = 2  # A gather's index is out of range.
    BAD_MASK = 4
    BAD_RESULT = 8


def named(kind: Kind) -> list[str]:
    return [name for name, op in OPS.items() if op.kind is kind]
