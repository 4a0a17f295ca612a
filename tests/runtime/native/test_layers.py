"""What the compiler fuses, and the memory that an image takes. test_graphs.py checks the results."""

import numpy as np
import pytest

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.bytecode import Plan
from tests.runtime.native.test_graphs import graph_of
from tests.support.native import assert_agree, on_native, on_onnxruntime


def compiled(model):
    compiler = Compiler(model)
    return compiler.graph({}, list(compiler.outputs))


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(0, 0.1, shape).astype(np.float32)


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_an_image_network_is_nothing_but_its_layers(is_channels_last):
    def build(g, x):
        x = g("Div", g("Transpose", x, perm=[0, 3, 1, 2]) if is_channels_last else x, 255.0)
        x = g("Conv", x, normal(16, 3, 4, 4), normal(16), strides=[2, 2])
        x = g("Relu", g("BatchNormalization", x, *normal(3, 16), np.exp(normal(16))))
        x = g("Relu", g("Add", g("Conv", x, normal(16, 16, 1, 1), normal(16)), x))
        return g("Gemm", g("Flatten", x), normal(16 * 31 * 31, 4), normal(4))

    model = graph_of(build, shape := (64, 64, 3) if is_channels_last else (3, 64, 64))
    graph, feed = compiled(model), {"x": 255 * normal(30, *shape)}
    assert [node.op for node in graph.nodes] == ["input", "conv", "conv", "dense", "output"]
    assert_agree(on_native(model, feed), on_onnxruntime(model, feed))
    slots, shared = np.frombuffer(Plan(graph).encode(), np.uint32)[:2]
    assert slots - shared < 16 * 31 * 31 + 100  # A row of a tile keeps only what the dense layer reads.


def test_top_k_takes_each_element_once_even_if_it_is_infinite():
    def build(g, x):
        g("TopK", x, [3])
        g.nodes[-1].output.append("indices")
        return g.to_float("indices")

    (y,) = on_native(graph_of(build, (4,), (3,)), {"x": np.float32([[-np.inf, 5, -np.inf, -np.inf]])}).values()
    assert y.tolist() == [[1, 0, 2]]


def test_same_padding_that_onnxruntime_reads_in_its_own_way_is_refused():
    def build(g, x):
        return g("Conv", x, normal(1, 1, 1, 1), strides=[4, 4], auto_pad="SAME_UPPER")

    with pytest.raises(UnsupportedError, match="strides much longer than its window"):
        compiled(graph_of(build, (1, 8, 8), (1, 2, 2)))


def test_an_einsum_broadcasts_the_axis_that_it_sums():
    model = graph_of(lambda g, x: g("Einsum", x, normal(40, 1), equation="bij,ij->bi"), (40, 30), (40,))
    assert_agree(on_native(model, feed := {"x": normal(3, 40, 30)}), on_onnxruntime(model, feed))


def test_many_small_groups_are_not_a_step_for_each_pixel():
    model = graph_of(lambda g, x: g("Conv", x, normal(64, 1, 3, 3), group=32), (32, 34, 34), (64, 32, 32))
    assert [step.op for step in Plan(compiled(model)).steps].count("conv") == 32
