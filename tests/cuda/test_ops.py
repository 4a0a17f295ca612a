"""The CUDA target on bare graphs: every op, against onnxruntime and numpy."""

import contextlib

import numpy as np
import onnx
import pytest

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.ops import OPS
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.engines.gpu.discovery import open_cuda
from tests.cuda.tiles import split_into_launches
from tests.runtime.native.test_graphs import graph_of
from tests.support.native import assert_agree, on_onnxruntime
from tests.support.random_graphs import random_graph, random_image_graph

SEEDS = range(60)


def on_cuda(model, feed, tile=4, device="cuda:0", dtype=None):
    from rlserve_runtime.engines.gpu.fused.kernels import Kernels

    compiler, rows = Compiler(model), len(next(iter(feed.values())))
    outputs = {name: np.zeros((rows, *kind.shape), dtype or kind.dtype) for name, kind in compiler.outputs.items()}
    Kernels(compiler, open_cuda(device)).build({}, list(outputs), tile).bind(feed | outputs)()
    return outputs


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_agree_with_onnxruntime(seed):
    model, feed = random_graph(seed)
    assert_agree(on_cuda(model, feed, 4 << seed % 6), on_onnxruntime(model, feed))


@pytest.mark.parametrize("seed", range(30))
def test_random_networks_over_images_agree_with_onnxruntime(seed):
    model, feed = random_image_graph(seed)
    with split_into_launches() if seed % 3 == 0 else contextlib.nullcontext():
        assert_agree(on_cuda(model, feed, 4 << seed % 4), on_onnxruntime(model, feed))


def test_those_graphs_use_nearly_every_op():
    compilers = [Compiler(draw(seed)[0]) for seed in range(30) for draw in (random_graph, random_image_graph)]
    compilers += [Compiler(random_graph(seed)[0]) for seed in SEEDS[30:]]
    used = {node.op for each in compilers for node in each.graph({}, list(each.outputs)).nodes}
    assert OPS.keys() - used == {"check_finite", "check_true", "sin"}  # Which other tests have.


@pytest.mark.parametrize(
    ("n", "width", "tile"), [(1, 1, 4), (129, 17, 128), (300, 131, 32), (61, 255, 64), (701, 64, 16), (5, 1031, 8)]
)
def test_dense_layers_of_awkward_sizes(n, width, tile):
    rng = np.random.default_rng(0)
    weights, bias, x = (rng.normal(size=shape).astype(np.float32) for shape in [(n, width), width, (tile + 3, n)])
    (y,) = on_cuda(
        graph_of(lambda g, x: g("Relu", g("Gemm", x, weights, bias)), (n,), (width,)), {"x": x}, tile
    ).values()
    assert_agree({"y": y}, {"y": np.maximum(x.astype(float) @ weights + bias, 0).astype(np.float32)})


def test_functions_that_are_not_inlined():
    x = np.float32([[0.5, 3, 5000, 1e9]])
    for op, more, function in [("Sin", [], np.sin), ("Cos", [], np.cos), ("Pow", [0.3], lambda x: x**0.3)]:
        (y,) = on_cuda(graph_of(lambda g, x, op=op, more=more: g(op, x, *more)), {"x": x}).values()
        np.testing.assert_allclose(y, function(x.astype(float)), rtol=1e-6)


def test_a_network_that_does_not_fit_takes_a_launch_for_each_layer(calls):
    rng = np.random.default_rng(0)
    first, second, x = (rng.normal(0, 0.1, shape).astype(np.float32) for shape in [(9, 5000), (5000, 3), (21, 9)])
    model = graph_of(lambda g, x: g("MatMul", g("Tanh", g("MatMul", x, first)), second), (9,), (3,))
    for device, launches in (("cuda:0", 1), ("cuda:2", 4)):
        assert_agree(on_cuda(model, {"x": x}, 16, device), on_onnxruntime(model, {"x": x}))
        assert [name for name, *_ in calls()].count("launch") == launches


def test_float16_results_round_as_numpys_do():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65519, 65520, 1e9, 1e-30]])
    x = np.resize(np.concatenate([x, -x]).astype(np.float32), (500, 512))
    model = onnx.load_from_string(graph_of(lambda g, x: g("Identity", x), (512,), (512,)))
    model.graph.output[0].name = model.graph.node[0].output[0] = "action__x"
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16)
    assert (
        on_cuda(model.SerializeToString(), {"x": x}, 32, dtype="float16")["action__x"].tobytes() == expected.tobytes()
    )


@pytest.mark.parametrize("index", [3, -4, 1e20, np.nan])
def test_an_index_out_of_range_is_an_error(index):
    model = graph_of(lambda g, x: g("Gather", [5.0, 6.0, 7.0], g("Cast", x, to=onnx.TensorProto.INT64)), (1,), (1,))
    assert next(iter(on_cuda(model, {"x": np.float32([[2], [-3]])}).values())).tolist() == [[7], [5]]
    with pytest.raises(IndexError, match="out of bounds"):
        on_cuda(model, {"x": np.float32([[0], [index]])})


def test_a_name_from_the_file_cannot_break_out_of_its_comment():
    model = onnx.load_from_string(graph_of(lambda g, x: g("Neg", x)))
    model.graph.output[0].name = model.graph.node[0].output[0] = name = "*/ ); \\\n#error é"
    assert on_cuda(model.SerializeToString(), {"x": np.ones((1, 4), np.float32)})[name].tolist() == [[-1] * 4]


def test_a_graph_that_would_take_minutes_to_build_is_refused():
    def build(g, x):
        for _ in range(5000):
            x = g("Tanh", x)
        return x

    with pytest.raises(UnsupportedError, match="too many ops for one kernel"):
        on_cuda(graph_of(build), {"x": np.ones((1, 4), np.float32)})
