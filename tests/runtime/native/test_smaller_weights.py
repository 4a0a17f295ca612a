"""float16 and int8 weights on the native engine, against numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlserve
from rlserve_runtime.compiler.pipeline import Compiler
from tests.runtime.native.test_graphs import graph_of
from tests.support.graphs import uncompilable
from tests.support.native import BUILDS, assert_agree, need_extension, on_native
from tests.support.policies import stored

STEPS = {"float16": 2.0**-10, "int8": 1 / 254}
"""The most that a weight may move, as a share of its column's largest."""


@pytest.fixture(autouse=True)
def _extension():
    need_extension()


def effective(weights, dtype, build=BUILDS[0]):
    """The weights that the engine really multiplies by."""
    model = graph_of(lambda g, x: g("MatMul", x, weights), weights.shape[:1], weights.shape[1:])
    return next(iter(on_native(model, {"x": np.eye(len(weights), dtype="f")}, build, weights=dtype).values()))


@pytest.mark.parametrize("dtype", STEPS)
@given(st.integers(0, 2**32), st.integers(0, 12))
def test_a_weight_moves_by_at_most_half_a_step_at_any_scale(dtype, seed, decades):
    rng = np.random.default_rng(seed)
    weights = np.float32(rng.normal(size=(40, 33)) * 10 ** rng.uniform(-decades, decades, 33))
    weights[:, 7] *= decades % 2
    moved = np.abs(effective(weights, dtype) - weights)
    assert moved.any()
    assert (moved <= 1.001 * STEPS[dtype] * np.abs(weights).max(axis=0)).all()


@pytest.mark.parametrize("build", BUILDS)
def test_float16_weights_are_numpys(build):
    weights = np.random.default_rng(0).uniform(0.01, 9, (40, 33)).astype("f") * np.float32([1, -1, 1] * 11)
    np.testing.assert_array_equal(effective(weights, "float16", build), weights.astype(np.float16))
    weights[0] = 5e-5  # As for an input that is not normalised.
    np.testing.assert_allclose(effective(weights, "float16", build)[0], 5e-5, rtol=2**-11)


@pytest.mark.parametrize("dtype", STEPS)
@pytest.mark.parametrize("bias", [-1e30, np.finfo("f").min])
def test_a_huge_bias_stays(dtype, bias):
    model = graph_of(lambda g, x: g("Gemm", x, np.zeros((40, 33), "f"), np.full(33, bias, "f")), (40,), (33,))
    np.testing.assert_allclose(*on_native(model, {"x": np.ones((1, 40), "f")}, weights=dtype).values(), bias, rtol=1e-6)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("dtype", STEPS)
def test_a_layer_computes_in_float32_with_the_same_bits_in_any_batch(build, dtype):
    rng = np.random.default_rng(0)
    weights, bias, x = (rng.normal(size=shape).astype(np.float32) for shape in [(300, 71), 71, (61, 300)])
    model = graph_of(lambda g, x: g("Relu", g("Gemm", x, weights, bias)), (300,), (71,))
    (y,) = on_native(model, {"x": x}, build, weights=dtype).values()
    expected = np.maximum(x.astype(float) @ effective(weights, dtype) + bias, 0)
    assert_agree({"y": y}, {"y": expected.astype(np.float32)})
    for rows in (1, 2, 5, 9):
        np.testing.assert_array_equal(*on_native(model, {"x": x[:rows]}, build, weights=dtype).values(), y[:rows])


@pytest.mark.parametrize(("dtype", "share"), [("float16", 0.51), ("int8", 0.26)])
def test_load_rounds_only_when_asked(dtype, share):
    path, obs = stored("48-256-LSTM128-12"), np.ones(48, np.float32)
    exact, rounded = (rlserve.load(path, **each).agent(7).act(obs).action for each in ({}, {"weights": dtype}))
    assert 0 < np.abs(rounded - exact).max() < 5 * STEPS[dtype]
    layers = Compiler(path.read_bytes(), None, dtype).graph({}, ["log_prob"]).layers
    assert sum(each.data.nbytes for each in layers) < share * 4 * sum(each.data.size for each in layers)


def test_where_they_cannot_be_used(tmp_path):
    path = stored("8-64-64-4")
    policy = rlserve.load(path, weights="int8")
    for call, message in [
        (lambda: rlserve.load(path, weights="fp16"), "weights cannot be 'fp16'"),
        (lambda: rlserve.load(path, weights="int8", engine="onnxruntime"), "only for .* the native engine"),
        (lambda: rlserve.load(path, weights="int8", device="cuda"), "only for .* the native engine"),
        (lambda: rlserve.load(uncompilable(), weights="int8"), "it uses Atan"),
        (lambda: policy.agent(log=tmp_path / "log.jsonl"), "could not replay a log"),
        (lambda: rlserve.check(policy), "would not see these int8 weights"),
    ]:
        with pytest.raises(rlserve.Error, match=message):
            call()
    assert list(tmp_path.iterdir()) == []
