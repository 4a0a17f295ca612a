"""Ops that tf2onnx alone converts to something else, on values that an export's proof may never meet."""

import copy

import numpy as np
import onnx
import pytest
import tensorflow as tf
from onnx import helper

from rlserve_exporters.from_tensorflow.to_onnx import convert
from rlserve_exporters.from_tensorflow.tracing import trace
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_exporters.onnx_graph.canonical import import_graph
from tests.support.originals import graph, plain_session

X = np.array([[-2.5, -1, 0, 0.5], [1.5, 3, -7, 2.5], [1e-6, -3, 100, 4]], np.float32)


def whole(x):
    return tf.cast(x, tf.int32)


OPS = {
    "where": lambda x: tf.where(x > 0, tf.math.log(x), x),
    "older where": lambda x: tf.compat.v1.where(x > 0, tf.math.log(x), x),
    "older where by row": lambda x: tf.compat.v1.where(x[:, 0] > 0, x, tf.math.log(-x)),
    "floor division": lambda x: tf.stack([whole(x) // 2, whole(x) // -3, whole(x // 2.0)]),
    "remainder": lambda x: tf.stack([whole(x) % 2, whole(x) % -3, whole(x % 2.0)]),
    "one-hot": lambda x: tf.one_hot(whole(x), 4),
}


@pytest.mark.parametrize("name", OPS)
def test_a_converted_op_gives_what_tensorflow_does(name):
    network = trace(lambda given: {"y": OPS[name](given["x"])}, {"x": tf.TensorSpec([None, 4], tf.float32, "x")})
    built, outputs = convert(network)
    ends = (
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, 4])],
        [onnx.ValueInfoProto(name=outputs["y"])],
    )
    graph = helper.make_graph(built.nodes, "g", *ends, built.initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    np.testing.assert_allclose(plain_session(model)({"x": X})[outputs["y"]], OPS[name](tf.constant(X)), atol=1e-6)


def test_a_converter_may_spell_out_the_default_domain_or_not():
    def imported(spelt_out):
        source, builder = graph("g (float[N] x) => (float[N] y) { y = Neg (x) }").graph, GraphBuilder()
        source.node[0].ClearField("domain")
        if spelt_out:
            source.node[0].domain = ""
        import_graph(builder, source, {"x": "x"})
        return [node.SerializeToString() for node in builder.nodes]

    assert imported(True) == imported(False)


def loop(nodes, outputs):
    """Three rounds of a body that reads `a`, `b` and the outer `x`, and gives their next values and a row to stack."""
    typed = ", ".join(f"float[2] {name}" for name in outputs.split())
    return graph(
        f"""g (float[2] x) => (float[2] y, float[2] z, float[3, 2] rows) {{
            y, z, rows = Loop (rounds, "", x, x) <body = step (int64 i, bool go, float[2] a, float[2] b)
                => (bool on, {typed}) {{ on = Identity (go) s = Add (a, b) {nodes} }}>
        }}""",
        rounds=np.int64(3),
    )


def reimported(model):
    result, builder = copy.deepcopy(model), GraphBuilder()
    outputs = import_graph(builder, copy.deepcopy(model.graph), {"x": "x"})
    ends = [onnx.ValueInfoProto(name=name) for name in outputs.values()]
    result.graph.CopyFrom(helper.make_graph(builder.nodes, "g", model.graph.input, ends, builder.initializers))
    return result


SAME_LOOPS = {
    "one tensor given twice": [
        ("n = Neg (b) t = Identity (s)", "s n t"),
        ("n = Neg (b) t = Identity (s)", "t n s"),
        ("m = Identity (b) n = Neg (m) t = Identity (s) u = Identity (t)", "u n t"),
    ],
    "an input and an outer tensor given back": [
        ("t = Identity (x)", "s b t"),
        ("u = Identity (b) t = Identity (x) v = Identity (t)", "s u v"),
    ],
}


@pytest.mark.parametrize("name", SAME_LOOPS)
def test_a_converter_may_put_a_loops_identities_anywhere(name):
    models, given = [loop(*each) for each in SAME_LOOPS[name]], {"x": np.array([1, -3], np.float32)}
    assert len({reimported(model).SerializeToString() for model in models}) == 1
    for model in models:
        before, after = plain_session(model)(given), plain_session(reimported(model))(given)
        np.testing.assert_equal([*after.values()], [*before.values()])
