"""The lowering and the kernels, against onnxruntime."""

import functools
import re

import numpy as np
import onnx
import pytest

from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_runtime.compiler import UnsupportedError
from tests.support.cli import ROOT
from tests.support.native import BUILDS, HERE, assert_agree, need_extension, on_native, on_onnxruntime
from tests.support.random_graphs import Tensor, model_of, ops_in, random_graph, random_image_graph

SEEDS = range(300)


@functools.cache
def case(seed):
    model, feed = random_graph(seed) if seed % 3 else random_image_graph(seed, rows=61)
    return model, feed, on_onnxruntime(model, feed)


def graph_of(build, shape=(4,), out=(4,), opset=20):
    graph = GraphBuilder()
    return model_of(graph, [Tensor("x", shape)], [Tensor(build(graph, "x"), out)], opset)


@pytest.mark.parametrize("build", BUILDS)
def test_random_graphs_agree_with_onnxruntime(build):
    for seed in SEEDS if build in HERE else SEEDS[:60]:
        print(seed)
        model, feed, expected = case(seed)
        assert_agree(on_native(model, feed, build), expected)


def test_the_random_graphs_use_every_op():
    need_extension()
    from rlserve_runtime.compiler.from_onnx.walk import CONTROL_OPS, OPS

    used = set().union(*(ops_in(case(seed)[0]) for seed in SEEDS))
    assert (OPS.keys() | CONTROL_OPS) - used == {"RMSNormalization"}  # Which needs a later opset; see below.


@pytest.mark.parametrize("build", BUILDS)
def test_a_row_has_the_same_bits_in_any_batch_and_place(build):
    for seed in SEEDS[: 20 if build in HERE else 3]:
        model, feed, _ = case(seed)
        whole = on_native(model, feed, build)
        for rows in ([60], [5, 4], range(3, 10), range(20, 0, -1), range(25, 61)):
            some = on_native(model, {name: array[list(rows)] for name, array in feed.items()}, build)
            for name, array in some.items():
                np.testing.assert_array_equal(array, whole[name][list(rows)])


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(("n", "width"), [(1, 1), (129, 17), (300, 131), (64, 255), (700, 64)])
def test_dense_layers_of_awkward_sizes(build, n, width):
    rng = np.random.default_rng(0)
    weights, bias, x = (rng.normal(size=shape).astype(np.float32) for shape in [(n, width), width, (73, n)])
    model = graph_of(lambda g, x: g("Relu", g("Gemm", x, weights, bias)), (n,), (width,))
    (y,) = on_native(model, {"x": x}, build).values()
    assert_agree({"y": y}, {"y": np.maximum(x.astype(float) @ weights + bias, 0).astype(np.float32)})


@pytest.mark.parametrize(
    ("opset", "build", "out"),
    [
        (9, lambda g, x: g("Softmax", x), (2, 3)),
        (9, lambda g, x: g("Clip", x, min=-0.5), (2, 3)),
        (9, lambda g, x: g("Slice", x, starts=[1], ends=[9], axes=[2]), (2, 2)),
        (9, lambda g, x: g("Pad", x, pads=[0, 0, 1, 0, 0, 0], value=2.0), (2, 4)),
        (11, lambda g, x: g("Squeeze", g("Unsqueeze", g("ReduceSum", x, axes=[1]), axes=[3]), axes=[1]), (3, 1)),
        (23, lambda g, x: g("RMSNormalization", x, [1.0, 2.0, 3.0]), (2, 3)),
    ],
)
def test_other_opsets(opset, build, out):
    if opset > 22:
        pytest.importorskip("onnxruntime", minversion="1.23")
    model, feed = graph_of(build, (2, 3), out, opset), {"x": np.random.default_rng(0).standard_normal((5, 2, 3), "f")}
    assert_agree(on_native(model, feed), on_onnxruntime(model, feed))


@pytest.mark.parametrize("bounds", [{}, {"min": -0.5}, {"max": 0.5}])
def test_a_clip_with_a_bound_left_out_makes_an_infinity_finite(bounds):
    model = graph_of(lambda g, x: g("Clip", x, **bounds), opset=9)
    feed = {"x": np.float32([[-np.inf, -1, 1, np.inf]])}
    np.testing.assert_equal(on_native(model, feed), on_onnxruntime(model, feed))


def test_a_gather_from_the_row_itself_follows_the_row():
    def build(g, x):
        return g("Reshape", g("Gather", x, g("ArgMax", g("Gather", x, 0, axis=2), axis=1, keepdims=0), axis=1), [1, 3])

    x = np.random.default_rng(0).standard_normal((30, 4, 3), "f")
    (y,) = on_native(graph_of(build, (4, 3), (3,)), {"x": x}).values()
    np.testing.assert_array_equal(y, x[np.arange(30), x[:, :, 0].argmax(axis=1)])


@pytest.mark.parametrize("index", [3, -4, 1e20, np.nan])
def test_an_index_out_of_range_is_an_error(index):
    model = graph_of(lambda g, x: g("Gather", [5.0, 6.0, 7.0], g("Cast", x, to=onnx.TensorProto.INT64)), (1,), (1,))
    assert next(iter(on_native(model, {"x": np.float32([[2], [-3]])}).values())).tolist() == [[7], [5]]
    with pytest.raises(IndexError, match="out of bounds"):
        on_native(model, {"x": np.float32([[0], [index]])})


def test_threads_share_a_batch_and_change_no_bit():
    rng = np.random.default_rng(0)
    model = graph_of(lambda g, x: g("Tanh", g("MatMul", x, rng.standard_normal((300, 300), "f"))), (300,), (300,))
    for rows in (97, 1001):
        feed = {"x": rng.standard_normal((rows, 300), "f")}
        np.testing.assert_equal(on_native(model, feed, threads=3), on_native(model, feed))


def _as(kind):
    return lambda g, x: g("Cast", x, to=getattr(onnx.TensorProto, kind))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda g, x: g("Tan", g("Atan", x)), "it uses Atan, Tan"),
        (lambda g, x: g("Relu", x, domain="mine"), "it uses mine.Relu"),
        (lambda g, x: g.to_float(g("Exp", _as("DOUBLE")(g, x))), "it computes in float64"),
        (lambda g, x: g.to_float(g("Add", _as("INT64")(g, x), 1)), "too large for float32"),
        (lambda g, x: g("Reshape", x, _as("INT64")(g, x)), "depends on the observation"),
        (lambda g, x: g("Add", x, g("ReduceSum", g("ConstantOfShape", [2**20, 2**20]))), "too large"),
        (lambda g, x: g("Add", x, g("ReduceSum", g("Exp", g("Tile", x, [1, 2**22])), [1])), "too many values"),
        (lambda g, x: g("Celu", x, alpha=-1.0), "alpha is not positive"),
        (lambda g, x: g("RNN", g("Reshape", x, [1, 1, 4]), *np.ones((2, 1, 4, 4), "f"), clip=0.0), "attribute clip"),
        (lambda g, x: g("Add", x, [1.0, 2.0, 3.0]), "could not be lowered"),
        (lambda g, x: g("Concat", x, x, axis=1), r"is not float32 \[B, 4\]"),
    ],
)
def test_what_cannot_be_lowered_says_why(build, reason):
    with pytest.raises(UnsupportedError, match=reason):
        on_native(graph_of(build), {"x": np.zeros((1, 4), np.float32)})


def test_a_loop_without_end_is_given_up():
    kinds = {"i": onnx.TensorProto.INT64, "go": onnx.TensorProto.BOOL, "h": onnx.TensorProto.FLOAT}
    i, go, h = (onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items())
    model = graph_of(lambda g, x: g("Loop", 2**62, "", x, body=onnx.helper.make_graph([], "", [i, go, h], [go, h])))
    with pytest.raises(UnsupportedError, match="rounds of loops"):
        on_native(model, {"x": np.zeros((1, 4), np.float32)})


def test_the_manual_lists_the_ops():
    need_extension()
    from rlserve_runtime.compiler.from_onnx.walk import CONTROL_OPS, OPS

    section = (ROOT / "docs/compiler.md").read_text(encoding="utf-8").split("## Ops")[1].split("##")[0]
    assert set(re.findall(r"`(\w+)`", section)) == OPS.keys() | CONTROL_OPS
