"""The route that large networks take, tried on small ones by lowering its thresholds."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlserve
from rlserve_exporters.adoption.rebatch import rules
from rlserve_exporters.onnx_graph import large_weights
from tests.support.flow import SPEC, flow
from tests.support.originals import graph

MEAN = {"actions": [{"distribution": "deterministic"}]}
OBS = np.random.default_rng(0).normal(size=(4, 3)).astype("f")


def network(middle="Tanh(h)", rows="N"):
    nodes = f"t = Transpose(w) h = MatMul(x, t) a = {middle} y = MatMul(a, v)"
    return graph(f"g (float[{rows},3] x) => (float[{rows},4] y) {{ {nodes} }}", w=(50, 3), v=(50, 4))


def make_all_large(monkeypatch):
    monkeypatch.setattr(large_weights, "LARGE_NETWORK", 1)
    monkeypatch.setattr(large_weights, "LARGE_TENSOR", 100)


@pytest.mark.parametrize(
    ("model", "spec"),
    [
        (network(), {"actions": [{"sizes": 4}]}),
        (network("LpNormalization(h)"), MEAN),
        (network(rows=2), MEAN),
        (flow(), SPEC),
    ],
    ids=["discrete", "in a loop", "a fixed batch", "flow"],
)
def test_weights_that_are_set_aside_give_the_same_policy(model, spec, adopt, monkeypatch):
    usual, _ = adopt(model, spec)
    make_all_large(monkeypatch)
    large, adoption = adopt(model, spec)
    onnx.checker.check_model(adoption.path, full_check=True)
    assert large.manifest["network"] == usual.manifest["network"]
    np.testing.assert_array_equal(*(each.group(4, seed=0).act(OBS).action for each in (usual, large)))


def test_a_slip_in_a_large_network_fails_verification(adopt, monkeypatch):
    make_all_large(monkeypatch)
    monkeypatch.setitem(rules.RULES, "Tanh", lambda rows, node: rows.relabel(node))
    with pytest.raises(rlserve.InvalidModelError, match="does not act as the model does"):
        adopt(network(), MEAN)


def test_a_layer_that_runs_many_times_is_stored_once(adopt):
    shapes = [tuple(each.dims) for each in onnx.load(adopt(flow(), SPEC)[1].path).graph.initializer]
    assert (shapes.count((8, 16)), shapes.count((16, 8))) == (1, 1)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([1, 31, 32, 33, 4095, 4096, 4097]), min_size=1, max_size=3))
def test_protobuf_reads_back_the_weights_that_were_spliced_in(sizes):
    model, weights = network(), {f"large{i}": np.arange(2 * size, dtype="f")[::2] for i, size in enumerate(sizes)}
    read = onnx.ModelProto.FromString(b"".join(large_weights.serialized(model, weights)))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    assert read == model
