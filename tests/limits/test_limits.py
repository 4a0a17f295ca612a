"""Past a limit comes a quick refusal, and below it nothing is in the way."""

import io
import json
import os
import re
import sys
import tarfile

import numpy as np
import onnx
import pytest

import rlserve
from rlserve_runtime.engines.onnxruntime.dry_run import dry_run
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.support import limits
from rlserve_runtime.support.messages import brief
from tests.support.cli import ROOT, python
from tests.support.editing import edited
from tests.support.needs import need
from tests.support.originals import graph, plain_session

POLICY = ROOT / "tests/frozen/0.1.0/policy.onnx"


@pytest.mark.slow
def test_each_oversized_input_is_refused_under_caps_on_memory_and_time():
    need(sys.platform == "linux", "The caps are Linux's.")
    from tests.limits.oversized import CASES

    lines = python("from tests.limits.oversized import main; main()", env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    said = {each["case"]: each["message"] for each in map(json.loads, lines.splitlines())}
    assert said.keys() == CASES.keys()
    assert {name: said[name] for name, (_, words) in CASES.items() if words not in said[name]} == {}


def test_the_manual_states_every_limit():
    table = (ROOT / "docs/limits.md").read_text(encoding="utf-8").partition("\n## ")[0]
    units = {"": 1, " MiB": 2**20, " GiB": 2**30}
    cells = re.findall(r"^\|[^|]*\| (under )?([\d,]+)( [MG]iB)?[^|]*\|$", table, re.MULTILINE)
    stated = sorted(int(number.replace(",", "")) * units[unit] - bool(under) for under, number, unit in cells)
    named = [value for name, value in vars(limits).items() if name.isupper() and not name.startswith("_")]
    assert stated == sorted(getattr(each, "most", each) for each in named)


CONTROL_FLOW = """g (float[N, 3, 4] x) => (float[N, 4] y, float[N, 3, 4] all, float[N, 4] z, float[?, N, 4] seen) {
    first = ReduceSum <keepdims = 0> (x, axis)
    y, all = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1], body = step
        (float[N, 4] h, float[N, 4] row) => (float[N, 4] next, float[N, 4] out) {
        mixed = MatMul (h, w)  next = Add (mixed, row)  out = Tanh (next) }> (first, x)
    z, seen = Loop (most, yes, y) <body = round (int64 i, bool go, float[N, 4] h)
        => (bool on, float[N, 4] next, float[N, 4] out) {
        on = Less (i, three)
        next = If (on) <then_branch = a () => (float[N, 4] t) { t = Neg (h) },
                        else_branch = b () => (float[N, 4] e) { shape = Shape (h)  e = Expand (half, shape) }>
        out = Add (h, first) }>
}"""


def test_the_dry_run_follows_control_flow_as_onnxruntime_does():
    constants = {"axis": np.array([1]), "most": 2**63 - 1, "yes": True, "three": 3, "half": np.float32(0.5)}
    model = graph(CONTROL_FLOW, w=(4, 4), **constants)
    inputs = {"x": np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)}
    for ours, theirs in zip(dry_run(model, inputs, ""), plain_session(model)(inputs).values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6, strict=True)


@pytest.mark.parametrize("name", ["stacked_frames", "sequences", "beta_lstm", "nested"])
def test_the_dry_run_reaches_the_end_of_a_policy(name):
    path = ROOT / f"tests/policies/{name}.onnx"
    model = onnx_proto.Model.FromString(path.read_bytes())
    types = onnx_proto.batched_types(model.graph.input)
    inputs = {key: np.full((1, *kind.shape), 0.75).astype(kind.dtype) for key, kind in types.items()}
    expected = plain_session(onnx.load(path))(inputs).values()
    for ours, theirs in zip(dry_run(model, inputs, name), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def test_stored_weights_do_not_count_as_computed(monkeypatch):
    monkeypatch.setattr(limits, "TENSOR", limits.Limit(100, "values", ""))
    monkeypatch.setattr(limits, "HELD", limits.Limit(150, "values", ""))
    model = graph("g (float[N, 50] x) => (float[N, 50] y) { t = Transpose (w)  y = MatMul (x, t) }", w=(50, 50))
    assert dry_run(model, {"x": np.ones((2, 50), np.float32)}, "")[0].shape == (2, 50)
    column = np.ones((3, 1), np.float32)
    with pytest.raises(rlserve.InvalidModelError, match="150 values, but the limit is 100"):
        dry_run(graph("g (float[N, 1] x) => (float[N, 50] y) { y = Add (x, w) }", w=(50,)), {"x": column}, "")


@pytest.mark.parametrize(("name", "most"), [("NODES", 20), ("MANIFEST", 1000), ("MODEL", 5000)])
def test_a_policy_past_a_limit_fails_its_check(name, most, monkeypatch):
    monkeypatch.setattr(limits, name, limits.Limit(most, "things", ""))
    (finding,) = rlserve.check(POLICY.read_bytes()).findings
    assert finding.level == "breaking"
    assert f"{most:,}" in str(finding)


def test_a_group_at_its_limit_is_as_it_was(monkeypatch):
    monkeypatch.setattr(limits, "AGENTS", limits.Limit(3, "agents", ""))
    policy = rlserve.load(POLICY)
    group = policy.group(3, seed=0)
    before = group.snapshot()
    for more in (["late"], policy.agent(id=9).snapshot()):
        with pytest.raises(rlserve.InputError, match="4 agents"):
            group.add(more)
    assert group.snapshot() == before


def test_a_network_too_large_to_export_is_not_trained(tmp_path):
    with pytest.raises(rlserve.InputError, match=r"shape \[4, 1000000000\], the network has"):
        rlserve.train("ppo", "CartPole-v1", dir=tmp_path, hidden=[10**9])


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_an_archive_is_never_unpacked_and_its_links_are_not_followed(kind, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    (tmp_path / "secret").write_text("secret")
    monkeypatch.chdir(work)
    with tarfile.open(work / "p.kinfer", "w:gz") as archive:
        for name in ("../escaped", str(tmp_path / "absolute"), "init_fn.onnx", "step_fn.onnx", "metadata.json"):
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, str(tmp_path / "secret")
            archive.addfile(member, io.BytesIO())
    with pytest.raises(rlserve.InvalidModelError, match="not a complete K-Scale archive"):
        rlserve.adopt("p.kinfer", "p.onnx")
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["p.kinfer", "secret", "work"]


def test_a_constant_node_cannot_read_another_file(tmp_path):
    def point_outside(graph):
        tensor = onnx.TensorProto(name="t", data_type=2, dims=[4], data_location=onnx.TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value="secret")
        graph.node.append(onnx.helper.make_node("Constant", [], ["t"], value=tensor))

    with pytest.raises(rlserve.InvalidModelError, match="other files"):
        rlserve.load(edited(POLICY, tmp_path / "p.onnx", graph=point_outside))


@pytest.mark.parametrize("op", ["WriteFile", "SaveV2", "PrintV2"])
def test_a_saved_model_that_would_write_a_file_is_not_loaded(op, tmp_path):
    import tensorflow as tf

    target = str(tmp_path / "written")
    writes = {
        "WriteFile": lambda x: tf.io.write_file(target, "text"),
        "SaveV2": lambda x: tf.raw_ops.SaveV2(prefix=target, tensor_names=["x"], shape_and_slices=[""], tensors=[x]),
        "PrintV2": lambda x: tf.print(x, output_stream=f"file://{target}"),
    }

    def step(x):
        writes[op](x)
        return {"action__action": x}

    signature = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec([None, 4]))
    tf.saved_model.save(tf.Module(), tmp_path / "saved", signature)
    (tmp_path / "saved/assets.extra").mkdir()
    (tmp_path / "saved/assets.extra/rlserve.manifest.json").write_text(json.dumps(rlserve.load(POLICY).manifest))
    with pytest.raises(rlserve.InvalidModelError, match=f"reach outside the graph: {op}"):
        rlserve.load(tmp_path / "saved", verify=False)
    assert [each.name for each in tmp_path.iterdir()] == ["saved"]


def test_an_original_that_would_save_as_it_starts_is_not_adopted(tmp_path):
    import tensorflow as tf

    v1 = tf.compat.v1
    with v1.Session(graph=tf.Graph()) as session:
        x = v1.placeholder(tf.float32, [None, 2])
        start = tf.raw_ops.SaveV2(prefix=str(tmp_path / "w"), tensor_names=["x"], shape_and_slices=[""], tensors=[1.0])
        builder = v1.saved_model.Builder(str(tmp_path / "saved"))
        signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": -x})}
        builder.add_meta_graph_and_variables(session, ["serve"], signatures, main_op=start)
        builder.save()
    with pytest.raises(rlserve.InvalidModelError, match="reach outside the graph: SaveV2"):
        rlserve.adopt(tmp_path / "saved", tmp_path / "p.onnx", {"actions": [{"sizes": 2}]})
    assert [each.name for each in tmp_path.iterdir()] == ["saved"]


@pytest.mark.parametrize("product", ["MatMul (x, x)", 'Einsum <equation = "bij,bjk->bik"> (x, x)'])
def test_a_batched_product_counts_as_its_multiplications(product, monkeypatch):
    model = graph(f"g (float[100, 8, 8] x) => (float[100, 8, 8] y) {{ y = {product} }}")
    inputs, operations = {"x": np.ones((100, 8, 8), np.float32)}, 100 * 8**3 + 256 * 100 * 8**2
    monkeypatch.setattr(limits, "OPERATIONS", limits.Limit(operations, "operations", ""))
    dry_run(model, inputs, "")
    monkeypatch.setattr(limits, "OPERATIONS", limits.Limit(operations - 1, "operations", ""))
    with pytest.raises(rlserve.InvalidModelError):
        dry_run(model, inputs, "")


def test_a_message_can_quote_any_value():
    deep = []
    for _ in range(100_000):
        deep = [deep]
    assert (brief(deep), brief(10**5000)) == ("a huge list", "a huge int")
