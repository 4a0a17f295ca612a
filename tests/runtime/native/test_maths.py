"""The kernels' functions, against numpy and scipy in float64."""

import numpy as np
import pytest
from scipy import special

from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_runtime.compiler.ops import Kind, named
from tests.support.native import BUILDS, on_native
from tests.support.random_graphs import Tensor, model_of

FUNCTIONS = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Erf": special.erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": np.log,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.round,
    "Sigmoid": special.expit,
    "Sign": np.sign,
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}


def outputs_of(builders, x, build):
    graph = GraphBuilder()
    outputs = [Tensor(each(graph), x.shape[1:]) for each in builders]
    return on_native(model_of(graph, [Tensor("x", x.shape[1:])], outputs), {"x": x}, build).values()


@pytest.mark.parametrize("build", BUILDS)
def test_functions_are_accurate_to_a_millionth_over_all_of_float32(build):
    every_magnitude = np.arange(0, 2**32, 2**15 + 1).astype(np.uint32).view(np.float32)
    special_values = [0, -0.0, np.inf, -np.inf, np.nan, 0.5, 1.5, -2.5, 88.72, 88.73, -103, 2**23 + 1]
    x = np.concatenate([special_values, np.linspace(-20, 20, 50_001), np.linspace(-5000, 5000, 9999)], dtype="f")
    x = np.resize(np.concatenate([x, every_magnitude]), (48, 4000))
    results = outputs_of([lambda g, op=op: g(op, "x") for op in FUNCTIONS], x, build)
    for (op, function), actual in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64)).astype(np.float32)
        # Relative, but for subnormal results and near the zeros of a wave.
        np.testing.assert_allclose(actual, expected, 1e-6, 2e-7 if op in ("Sin", "Cos") else 1e-38, err_msg=op)
        if op in ("Sigmoid", "Tanh", "Erf"):
            assert np.nanmax(np.abs(actual)) == 1


@pytest.mark.parametrize("build", BUILDS)
def test_nan_is_not_swallowed(build):
    builders = [
        *(lambda g, op=op: g(op, "x", 0.5) for op in ("Min", "Max", "Pow")),
        *(lambda g, op=op: g(op, 0.5, "x") for op in ("Min", "Max")),
        *(lambda g, op=op: g(op, "x") for op in ("LeakyRelu", "HardSigmoid", "Selu", "Softmax", "LogSoftmax")),
        *(lambda g, op=op: g("Expand", g(op, "x", [1]), [1, 3]) for op in ("ReduceMax", "ReduceMin")),
        lambda g: g("Clip", "x", -1.0, 1.0),
        lambda g: g("Relu", g("MatMul", "x", np.zeros((3, 3)))),
    ]
    x = np.where(np.eye(3), np.nan, 1).astype(np.float32)
    for number, y in enumerate(outputs_of(builders, x, build)):
        assert np.isnan(y.diagonal()).all(), number


@pytest.mark.parametrize("build", BUILDS)
def test_powers_are_those_of_numpy_with_every_special_case(build):
    odd = [0, 1, 2, 3, 0.5, 1 / 3, 1 + 2**-23, 1e-40, 7.7, 127.9, 149, 1e9, 2**24 - 1, 3e38, np.inf, np.nan]
    values = np.concatenate([odd, np.negative(odd), np.random.default_rng(0).normal(0, 9, 32)], dtype="f")
    bases = np.tile(values[:, None], len(values))
    (actual,) = outputs_of([lambda g: g("Pow", "x", values)], bases, build)
    with np.errstate(all="ignore"):
        expected = (bases.astype(float) ** values.astype(float)).astype("f")
    np.testing.assert_allclose(actual, expected, 2e-7, 2e-45)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def test_every_elementary_function_is_measured():
    assert set(named(Kind.UNARY)) <= set(map(str.lower, FUNCTIONS))
