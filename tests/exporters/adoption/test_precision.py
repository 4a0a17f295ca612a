"""Quantised and float16 graphs, against onnxruntime on the untouched original."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import rlserve
from rlserve_exporters.adoption.analyse.probe import runner
from rlserve_exporters.adoption.rebatch import rules
from tests.support.originals import graph, shared, weight

MEAN = {"actions": [{"distribution": "deterministic"}]}
OBS = np.random.default_rng(1).normal(size=(300, 8)).astype("f")


def row_by_row(model, dtype="f"):
    (given,), (result,) = model.graph.input, model.graph.output
    run = runner(model, [result.name])
    return np.vstack([run({given.name: row[None].astype(dtype)})[result.name] for row in OBS])


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
def test_a_statically_quantised_graph_is_within_one_step(engine, adopt, record_property):
    model = onnx.load(shared("../cases/static_int8.onnx"))
    _, adoption = adopt(model, MEAN)
    gap = np.abs(rlserve.load(adoption, engine=engine).group(300).act(OBS).action - row_by_row(model)).max()
    record_property("worst", float(gap / weight(model, "actions_scale")))
    assert gap <= 1.001 * weight(model, "actions_scale")
    assert "verified within one step" in " ".join(adoption.changes)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.rows = iter(OBS[:50, None])

    def get_next(self):
        return next(({"x": row} for row in self.rows), None)


def quantised(way, folder):
    text = "g (float[N,8] x) => (float[N,3] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, v) }"
    onnx.save(graph(text, w=(8, 64), v=(64, 3)), folder / "m.onnx")
    paths, unsigned = (folder / "m.onnx", folder / "q.onnx"), quantization.QuantType.QUInt8
    if way == "dynamic":
        quantization.quantize_dynamic(*paths, weight_type=unsigned)
    elif way == "operators":
        types = {"activation_type": unsigned, "weight_type": unsigned}
        quantization.quantize_static(*paths, Calibration(), quantization.QuantFormat.QOperator, **types)
    else:
        quantization.quantize_static(*paths, Calibration(), per_channel=True)
    return onnx.load(paths[1])


@pytest.mark.parametrize("way", ["dynamic", "operators", "per channel"])
def test_each_way_of_quantising_is_within_one_step_and_runs_natively(way, adopt, tmp_path, record_property):
    model = quantised(way, tmp_path)
    policy, theirs = adopt(model, MEAN)[0], row_by_row(model)
    step = np.abs(theirs).max() / 127 if way == "dynamic" else weight(model, "y_scale")
    record_property("worst", gap := float(np.abs(policy.group(300).act(OBS).action - theirs).max() / step))
    assert (gap <= 1.001, policy.engine) == (True, "native")
    best = adopt(model, {"actions": [{"sizes": 3}]})[0].group(300, deterministic=True).act(OBS).action
    assert (theirs[np.arange(300), best] >= theirs.max(axis=1) - 1.001 * step).all()


def test_a_slip_in_a_quantised_graph_still_fails_verification(adopt, tmp_path, monkeypatch):
    monkeypatch.setitem(rules.RULES, "Tanh", lambda rows, node: rows.relabel(node))
    with pytest.raises(rlserve.InvalidModelError, match="does not act as the model does"):
        adopt(quantised("per channel", tmp_path), MEAN)


def test_a_float16_graph_is_widened_and_runs_natively(adopt, record_property):
    text = "g (float16[B,8] x) => (float16[B,3] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, v) }"
    w, v = (np.random.default_rng(0).standard_normal(shape).astype(np.float16) for shape in ((8, 32), (32, 3)))
    policy, _ = adopt(model := graph(text, w=w, v=v), MEAN)
    ours, theirs = policy.group(300).act(OBS).action, row_by_row(model, np.float16)
    np.testing.assert_allclose(ours, np.tanh(OBS @ w.astype(float)) @ v.astype(float), atol=1e-5)
    record_property("worst", gap := float(np.abs(ours - theirs).max() / np.abs(theirs).max()))
    assert (gap < 1e-2, policy.engine) == (True, "native")


def test_a_graph_that_float16_ruins_is_told_so(adopt):
    half = graph("g (float16[B,8] x) => (float16[B,8] y) { y = Sub(x, far) }", far=np.float16(4000))
    with pytest.raises(rlserve.InvalidModelError, match=r"too coarse: float16 moves .* Export it again in float32"):
        adopt(half, MEAN | {"observations": [{"low": 3990, "high": 4010, "offset": 0.7}]})
