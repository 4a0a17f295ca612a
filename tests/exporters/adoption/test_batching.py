"""Whatever a graph does to one row, the adopted policy does to each row of a batch."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.rebatch.rewrite import add_batched
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from tests.support.originals import graph, plain_session

PLAIN = {"actions": [{"distribution": "deterministic"}]}


def ints(*values):
    return np.array(values, np.int64)


def assert_acts_alike(policy, model, shape, rows=5):
    obs = np.random.default_rng(3).standard_normal((rows, *shape)).astype("f")
    run = plain_session(model)
    theirs = [run({"x": row})["y"].ravel() for row in obs]
    ours = policy.group(rows).act(obs.reshape(rows, *policy.manifest["observations"][0]["shape"])).action
    np.testing.assert_allclose(ours.reshape(rows, -1), theirs, atol=1e-5)


# fmt: off
OPS = {
    "matmul by a vector": ((1, 3, 4), "y = MatMul(x, w)", {"w": (4,)}),
    "matmul from the left": ((3, 4), "y = MatMul(w, x)", {"w": (2, 3)}),
    "attention": ((1, 2, 3, 4), "t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)",
                  {}),
    "gemm of several rows": ((3, 4), "g = Gemm<alpha=0.5>(x, w, b) y = Softmax<axis=0>(g)", {"w": (4, 2), "b": (1, 2)}),
    "sum over all": ((2, 3), "s = ReduceSum<keepdims=0>(x) y = Mul(x, s)", {}),
    "log-softmax": ((1, 5), "y = LogSoftmax(x)", {}),
    "layer norm": ((1, 2, 5), "y = LayerNormalization(x, w, b)", {"w": (5,), "b": (5,)}),
    "constant joined on": ((1, 3), "y = Concat<axis=1>(w, x, w)", {"w": (1, 2)}),
    "reversed": ((1, 6), "y = Slice(x, a, b, c, c)", {"a": ints(-1), "b": ints(-100), "c": ints(-1)}),
    "gathered": ((1, 2, 5), "y = Gather<axis=2>(x, i)", {"i": ints([4, 0], [1, 1])}),
    "embedding": ((1, 2, 3), "i = ArgMax<axis=1>(x) y = Gather(w, i)", {"w": (3, 4)}),
    "best": ((2, 3), "i = ArgMin<axis=0>(x) y = GatherElements<axis=0>(x, i)", {}),
    "one-hot": ((2, 3), "i = ArgMax<axis=1, keepdims=0>(x) y = OneHot<axis=0>(i, n, v)",
                {"n": ints(3), "v": np.array([-1, 2], "f")}),
    "expanded": ((1, 3, 1), "e = Expand(x, s) y = CumSum(e, a)", {"s": ints(2, 3, 2), "a": np.int64(1)}),
    "padded and pooled": ((1, 2, 4, 4), "p = Pad(x, n) c = Conv(p, w) y = MaxPool<kernel_shape=[2,2]>(c)",
                          {"n": ints(0, 0, 1, 0, 0, 0, 0, 2), "w": (3, 2, 2, 2)}),
    "float64": ((1, 3), "d = Cast<to=11>(x) m = Mul(d, w) y = Cast<to=1>(m)", {"w": np.array([1.5, 2, 3])}),
    "rounded by a cast": ((1, 3), "i = Cast<to=7>(x) f = Cast<to=1>(i) y = Sum(f, x, x)", {}),
    "reshaped by its shape": ((1, 2, 3), "s = Shape<start=1>(x) r = Reshape(x, s) y = Transpose(r)", {}),
    "lstm over a window": ((4, 2, 3), "y = LSTM<hidden_size=2>(x, w, r, b)",
                           {"w": (1, 8, 3), "r": (1, 8, 2), "b": (1, 16)}),
    "gru over a window": ((4, 1, 3), "a, y = GRU<hidden_size=2>(x, w, r, b)",
                          {"w": (1, 6, 3), "r": (1, 6, 2), "b": (1, 12)}),
    "torch's gru": ((4, 1, 3), "y = GRU<hidden_size=2, linear_before_reset=1>(x, w, r)",
                    {"w": (1, 6, 3), "r": (1, 6, 2)}),
}
LOOPED = {
    "Einsum": ((1, 3), 'y = Einsum<equation="bi,bj->bij">(x, x)', {}),
    "LSTM": ((3, 1, 2), 'y = LSTM<hidden_size=2, direction="bidirectional">(x, w, r)',
             {"w": (2, 8, 2), "r": (2, 8, 2)}),
    "If": ((1, 3), "s = ReduceSum<keepdims=0>(x) c = Greater(s, z) y = If(c) <then_branch = a () => (float[1,3] p) "
           "{ p = Neg(x) }, else_branch = b () => (float[1,3] q) { q = Mul(x, w) }>", {"z": np.float32(0), "w": (3,)}),
    "NonZero": ((1, 4), "r = Relu(x) n = NonZero(r) s = Size(n) f = Cast<to=1>(s) y = Mul(x, f)", {}),
}
# fmt: on


def one_row_graph(shape, nodes, weights, opset=17):
    model = graph(f"g (float{list(shape)} x) => (float y) {{ {nodes} }}", opset, **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("name", OPS)
def test_an_op_is_rewritten_for_a_batch(name, adopt):
    model = one_row_graph(*OPS[name])
    policy, adoption = adopt(model, PLAIN)
    assert_acts_alike(policy, model, OPS[name][0])
    assert {"Scan", "Shape", "LSTM", "GRU"}.isdisjoint(node.op_type for node in onnx.load(adoption.path).graph.node)


@pytest.mark.parametrize("op", LOOPED)
def test_a_graph_that_cannot_be_rewritten_is_wrapped_and_says_so(op, adopt):
    model = one_row_graph(*LOOPED[op])
    policy, adoption = adopt(model, PLAIN)
    assert_acts_alike(policy, model, LOOPED[op][0])
    assert op in adoption.changes[-1]
    assert adoption.off_gpu == {"cuda": [] if op in ("LSTM", "Einsum") else ["Scan"], "webgpu": ["Scan"]}


@pytest.mark.parametrize(("opset", "op"), [(7, "Softmax"), (11, "Softmax"), (20, "Gelu"), (22, "Elu")])
def test_any_opset_becomes_18(opset, op, adopt):
    model = one_row_graph((1, 2, 3), f"y = {op}(x)", {}, opset)  # Before opset 13, Softmax took both axes.
    policy, adoption = adopt(model, PLAIN)
    assert_acts_alike(policy, model, (1, 2, 3))
    assert f"Moved from opset {opset} to 18." in adoption.changes


@pytest.mark.parametrize("op", ["ReduceMin", "ReduceMax"])
def test_all_and_any_of_opset_20_are_adopted(op, adopt):
    nodes = f"p = Greater(x, z) r = {op}(p, a) n = Neg(x) y = Where(r, x, n)"
    model = one_row_graph((1, 2), nodes, {"z": np.float32(0), "a": ints(1)}, 20)
    assert_acts_alike(adopt(model, PLAIN)[0], model, (1, 2))


@pytest.mark.parametrize(
    ("declared", "nodes", "row", "said"),
    [
        ("[32,3]", "y = MatMul(x, w)", [3], "fixed at 32"),
        ("[4,3]", "r = Reshape(x, s) y = MatMul(r, w)", [3], "only at a batch of 4"),
        ("[4,3]", "m = ReduceMean<axes=[0]>(x) c = Sub(x, m) y = MatMul(c, w)", [4, 3], "had none"),
        ("[3]", "y = MatMul(x, w)", [3], "had none"),
        ("[N,3]", "m = ReduceMax<axes=[0]>(x) c = Add(x, m) y = MatMul(c, w)", [3], "mixes its rows"),
    ],
)
def test_the_batch_axis_is_found_by_trying(declared, nodes, row, said, adopt):
    model = graph(f"g (float{declared} x) => (float[A,B] y) {{ {nodes} }}", w=(3, 2), s=ints(4, 3))
    policy, adoption = adopt(model, PLAIN)
    assert policy.manifest["observations"][0]["shape"] == row
    assert said in " ".join(adoption.changes)


@given(st.data())
def test_any_chain_of_ops_keeps_rows_apart(data):
    shape = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    example = np.ones(shape, "f")
    probe, last = Probe(graph(f"g (float{shape} x) => (float y) {{ z = Relu(x) }}", 18), {"x": example}), "x"
    for step in range(data.draw(st.integers(1, 5))):
        now = probe.values[last].shape
        axis = data.draw(st.integers(-len(now), len(now) - 1))
        partner = np.random.default_rng(step).standard_normal([data.draw(st.sampled_from([1, n])) for n in now[axis:]])
        options = [
            ("Transpose", [last], {"perm": data.draw(st.permutations(range(len(now))))}),
            ("Reshape", [last, ints(*data.draw(st.permutations(now)))], {}),
            ("Unsqueeze", [last, ints(axis)], {}),
            ("Softmax", [last], {"axis": axis}),
            ("ReduceMax", [last, ints(axis)], {"keepdims": int(len(now) == 1 or data.draw(st.booleans()))}),
            ("Concat", [last, last], {"axis": axis}),
            ("Slice", [last, ints(-2), ints(9), ints(axis)], {}),
            ("Gather", [last, ints(0, -1)], {"axis": axis}),
            ("Sub", [partner.astype("f"), last], {}),
            ("MatMul", [last, np.arange(2 * now[-1], dtype="f").reshape(-1, 2)], {}),
        ]
        op, operands, attributes = data.draw(st.sampled_from(options))
        last = probe.add(f"t{step}", op, *operands, **attributes)
    probe.model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=last))
    builder = GraphBuilder()
    results, looped = add_batched(builder, probe, {"x": ("rows", tuple(shape))})
    rows = onnx.helper.make_tensor_value_info("rows", onnx.TensorProto.FLOAT, [None, *shape])
    batched = onnx.helper.make_graph(builder.nodes, "g", [rows], [], builder.initializers)
    model = onnx.helper.make_model(batched, opset_imports=probe.model.opset_import, ir_version=10)
    obs = np.random.default_rng(0).standard_normal((3, *shape)).astype("f")
    ours, run = plain_session(model, [results[last]])({"rows": obs})[results[last]], plain_session(probe.model)
    assert not looped
    np.testing.assert_allclose(ours.reshape(3, -1), [run({"x": row})[last].ravel() for row in obs], atol=1e-4)
