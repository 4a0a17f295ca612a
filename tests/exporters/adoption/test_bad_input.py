"""Each fault is named, nothing is written, and the original stays as it was."""

import gzip
import re
import tomllib

import numpy as np
import onnx
import pytest

import rlserve
from rlserve_exporters.adoption.heads import discrete
from rlserve_exporters.adoption.rebatch import rules
from tests.support.cli import python
from tests.support.originals import graph

MEAN = {"distribution": "deterministic"}


def mlp(nodes="out = Tanh(h)", inputs="", outputs="float[1,4] out", opset=17):
    return graph(f"g (float[1,3] x {inputs}) => ({outputs}) {{ h = MatMul(x, w) {nodes} }}", opset, w=(3, 4))


@pytest.fixture
def refused(tmp_path):
    def check(model, spec, message):
        data = model if isinstance(model, bytes) else model.SerializeToString()
        (tmp_path / "theirs.onnx").write_bytes(data)
        (tmp_path / "ours.onnx").write_bytes(b"an earlier policy")
        with pytest.raises(rlserve.Error, match=message):
            rlserve.adopt(tmp_path / "theirs.onnx", tmp_path / "ours.onnx", spec)
        after = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
        assert after == {"theirs.onnx": data, "ours.onnx": b"an earlier policy"}

    return check


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"actions": [{"source": "logits", "sizes": 4}]}, "no output named 'logits'. Its outputs are: 'out'"),
        ({"actions": [MEAN], "observations": [{"source": "obs"}]}, "no input named 'obs'. Its inputs are: 'x'"),
        ({"actions": [MEAN], "constants": {"t": 0}}, "no input named 't'. Its inputs are: 'x'"),
        ({"actions": [MEAN], "noise": "e"}, "no input named 'e'"),
        ({"actions": [MEAN], "extras": ["value"]}, "no output named 'value'"),
        ({"actions": [MEAN], "state": [{"name": "m", "source": "h", "next": "out"}]}, "no input named 'h'"),
        ({"actions": [MEAN], "state": [{"name": "m", "source": ["a", "b"], "next": "c"}]}, "2 tensors, and next 1"),
        ({"actions": [{"sizes": 4, "mask": "m"}]}, "no input named 'm'"),
        ({"actions": [{"sizes": [2, 3]}]}, "has 4 columns, but the spec's actions take 5"),
        ({"actions": [MEAN], "observations": [{"shape": [5]}]}, r"has shape \[3\], but the spec gives it \[5\]"),
        ({"actions": [MEAN], "observations": [{"mean": [0, 0]}]}, "mean has 2 values"),
        ({"actions": [{**MEAN, "scale": [1, 2]}]}, "scale has 2 values"),
        ({"actions": [{**MEAN, "offset": 1e39}]}, r"offset is 1e\+39, but must be .* at most 3.4e\+38"),
        ({"actions": [MEAN], "observations": [{"stddev": 1e39}]}, r"stddev is 1e\+39, but must be above 0"),
        ({"actions": [MEAN], "observations": [{"clip": 1e39}]}, r"clip is 1e\+39, but must be above 0 and at most"),
        ({"actions": [{**MEAN, "clip": 1e39}]}, r"clip is 1e\+39, but must be above 0 and at most"),
        ({"actions": [{}]}, "must say what action 'action' is"),
        ({"control_period": 1}, "has no actions"),
        ({"actions": [MEAN], "defaults": {"temperature": 1}}, "no use for"),
        ({"actions": [MEAN], "constants": {"x": 1}}, "no input that varies"),
        ({"actions": [{"distribution": "gaussian"}]}, "NaN or infinity .* stddev is positive"),
    ],
)
def test_a_wrong_spec(spec, message, refused):
    refused(mlp(), spec, message)


def test_inputs_need_one_role_each(refused):
    model = mlp("out = Add(h, c)", ", float[1,4] c")
    refused(model, {"actions": [MEAN], "observations": [{"source": "x"}]}, "Nothing in the spec feeds .* 'c'")
    refused(model, {"actions": [MEAN]}, "reads the inputs 'x', 'c', but the spec has no observations")
    both = {"observations": [{"source": "c"}], "constants": {"c": 0}, "actions": [MEAN]}
    refused(model, both, "'c' two roles")


def test_a_spec_cannot_contradict_the_graph(refused):
    refused(
        mlp("out = ArgMax<axis=1>(h)", outputs="int64[1,1] out"), {"actions": [{"sizes": 3}]}, r"choice among \[4\]"
    )
    refused(mlp("e = RandomNormalLike(h) n = Mul(e, h) out = Add(h, n)"), {"actions": [MEAN]}, "a draw from a gaussian")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04rest", "is truncated or damaged"),
        (b"<!DOCTYPE html>", "not an ONNX file"),
        (gzip.compress(b"words"), "not a complete K-Scale archive"),
        (mlp().SerializeToString()[:-40], "truncated"),
        (mlp("out = com.microsoft.FastGelu(h)"), "ops that standard ONNX lacks: com.microsoft.FastGelu"),
        (mlp("out = MatMul(h, w)"), "does not run in onnxruntime"),
        (mlp("out = Tanh(h)", opset=99), "does not run in onnxruntime"),
        (mlp("u = RandomUniformLike(h) out = Mul(h, u)"), r"draws random numbers \(u\)"),
        (mlp("e = RandomNormalLike(h) d = Add(h, e) out = Relu(d)"), "draws random numbers"),
        (mlp("out = Log(h)"), "NaN or infinity"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file(model, message, refused):
    refused(model, {"actions": [MEAN]}, message)


@pytest.mark.parametrize(
    "noise", ["n = Abs(e)", "n = Relu(e)", "n = Clip<min=-1.0, max=1.0>(e)", "f = RandomNormalLike(h) n = Mean(e, f)"]
)
def test_noise_that_is_no_longer_normal_is_not_taken_for_a_gaussian(noise, refused, adopt):
    model = mlp(f"e = RandomNormalLike(h) {noise} s = Exp(h) d = Mul(s, n) out = Add(h, d)", opset=10)
    refused(model, {"actions": [{"distribution": "gaussian"}]}, "draws random numbers .* distribution = 'implicit'")
    assert adopt(model, {"actions": [{}]})[0].manifest["actions"][0]["distribution"] == "implicit"


def test_external_weights_are_inlined_or_named(tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    adoption = rlserve.adopt(tmp_path / "m.onnx", tmp_path / "p.onnx", {"actions": [MEAN]})
    assert "Inlined the weights from m.data." in adoption.changes
    (tmp_path / "m.data").write_bytes(b"short")
    with pytest.raises(rlserve.InvalidModelError, match=r"cannot read its weights from m\.data"):
        rlserve.adopt(tmp_path / "m.onnx", tmp_path / "q.onnx", {"actions": [MEAN]})
    (tmp_path / "m.data").unlink()
    with pytest.raises(rlserve.InvalidModelError, match=r"weights in 'm\.data', which is not beside it"):
        rlserve.adopt(tmp_path / "m.onnx", tmp_path / "q.onnx", {"actions": [MEAN]})
    assert rlserve.load(adoption).agent().act([1, 2, 3]).action.shape == (4,)


def test_external_weights_are_read_only_from_the_models_folder(tmp_path):
    model, inner = mlp(), tmp_path / "inner"
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    inner.mkdir()
    (inner / "link").symlink_to(tmp_path / "m.data")
    places = dict.fromkeys(["../m.data", "../absent", str(tmp_path / "m.data")], "outside its own folder")
    for place, message in (places | {"link": "cannot read its weights", "x" * 300: "not beside it"}).items():
        next(each for each in model.graph.initializer[0].external_data if each.key == "location").value = place
        (inner / "m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(rlserve.InvalidModelError, match=message):
            rlserve.adopt(inner / "m.onnx", tmp_path / "p.onnx", {"actions": [MEAN]})


def test_the_original_is_never_the_destination(tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx")
    (tmp_path / "link.onnx").symlink_to("m.onnx")
    for out in ("m.onnx", "link.onnx"):
        with pytest.raises(rlserve.InputError, match="is not an earlier export"):
            rlserve.adopt(tmp_path / "m.onnx", tmp_path / out, {"actions": [MEAN]})
    with pytest.raises(rlserve.InvalidModelError, match="rlserve adopt"):
        rlserve.load(tmp_path / "m.onnx")


def test_a_policy_is_not_adopted_twice(adopt):
    with pytest.raises(rlserve.InputError, match="already an rlserve policy"):
        adopt(adopt(mlp(), {"actions": [MEAN]})[1])


def test_a_slip_in_rewriting_fails_verification(refused, monkeypatch):
    monkeypatch.setitem(rules.RULES, "Tanh", lambda rows, node: rows.relabel(node))
    refused(mlp(), {"actions": [MEAN]}, "does not act as the model does: at step 0, output action__action is off")


def test_a_slip_in_tracing_fails_verification(refused, monkeypatch):
    monkeypatch.setattr(discrete, "_peel", lambda *_: ("h", True))
    model = mlp("n = Neg(h) out = Multinomial<dtype=7>(n)", outputs="int64[1,1] out")
    refused(model, {"actions": [{}]}, "'out' .* does not follow from the parameters")


def test_without_a_spec_the_draft_asks_and_never_guesses(cli, tmp_path):
    model = mlp("out = Tanh(h) copy = Identity(idle)", ", float[1] idle", "float[1,4] out, float[1] copy")
    model.graph.output[0].name = model.graph.node[1].output[0] = 'odd"\n[[state]]\x1b##[error]😀'
    onnx.save(model, tmp_path / "m.onnx")
    result = cli("adopt", tmp_path / "m.onnx", "-o", tmp_path / "p.onnx")
    assert (result.status, "needs a spec" in result.err, (tmp_path / "p.onnx").exists()) == (2, True, False)
    assert tomllib.loads(result.out) == {
        "constants": {"idle": 0},
        "observations": [{"source": "x", "shape": [3]}],
        "actions": [{"source": model.graph.output[0].name}],
    }
    assert not re.search(r"\x1b|##\[", result.out)
    with pytest.raises(rlserve.InputError) as raised:
        rlserve.adopt(tmp_path / "m.onnx", tmp_path / "p.onnx")
    assert result.out in str(raised.value)

    (tmp_path / "spec.toml").write_text(result.out.replace("# sizes", "sizes"), encoding="utf-8")
    result = cli("adopt", tmp_path / "m.onnx", "-o", tmp_path / "p.onnx", "--spec", tmp_path / "spec.toml")
    assert (result.status, result.out.splitlines()[-1]) == (0, "It can run wholly on a GPU, with CUDA or WebGPU.")
    assert rlserve.load(tmp_path / "p.onnx").agent().act(np.zeros(3)).action in range(4)


def test_adopting_onnx_imports_no_framework(tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx")
    code = f"import rlserve, sys; rlserve.adopt(*sys.argv[1:], { ({'actions': [MEAN]}) }); print(*sys.modules)"
    loaded = python(code, tmp_path / "m.onnx", tmp_path / "p.onnx").split()
    assert {"tensorflow", "torch", "gymnasium", "scipy"}.isdisjoint(loaded)


def test_a_score_of_minus_infinity_is_named_with_its_cure(adopt):
    text, spec = "g (float[B,4] x) => (float[B,3] y) { z = MatMul(x, w) y = Add(z, b) }", {"actions": [{"sizes": 3}]}
    with pytest.raises(rlserve.InvalidModelError, match=r"-inf as score 1 of params__action.*with -1e9 instead"):
        adopt(graph(text, w=(4, 3), b=np.float32([0, -np.inf, 0])), spec)
    policy, _ = adopt(graph(text, w=(4, 3), b=np.float32([0, -1e9, 0])), spec)
    assert set(policy.group(100, seed=0).act(np.zeros((100, 4))).action) == {0, 2}


@pytest.mark.parametrize(
    ("nodes", "weights", "message"),
    [
        ("y = MatMul(x, w)", {"w": np.full((3, 3), np.nan, "f")}, "faulty export: its weight 'w' holds NaN"),
        ("y = Identity(w)", {"w": (1, 3)}, "faulty export: no output depends on any input"),
        ("a = Sqrt(x) y = Tanh(a)", {}, "itself gives NaN .* first in its Sqrt"),
        ("y = MatMul(x, w)", {"w": (4, 3)}, "Those are the file's own, so the export is broken"),
    ],
)
def test_a_fault_of_the_file_is_not_blamed_on_the_spec(nodes, weights, message, refused):
    refused(graph(f"g (float[N,3] x) => (float[N,3] y) {{ {nodes} }}", **weights), {"actions": [MEAN]}, message)


def test_another_tools_file_is_not_written_over(tmp_path):
    data, theirs = mlp().SerializeToString(), tmp_path / "theirs.onnx"
    theirs.write_bytes(data)
    with pytest.raises(rlserve.InputError, match="is not an earlier export"):
        rlserve.adopt(data, theirs, {"actions": [MEAN]})
    assert theirs.read_bytes() == data


def test_an_earlier_policy_is_written_over_even_if_it_is_cut_short(tmp_path):
    data, out = mlp().SerializeToString(), tmp_path / "ours.onnx"
    policy = rlserve.adopt(data, out, {"actions": [MEAN]}).path.read_bytes()
    for earlier in (policy, policy[:-9]):
        out.write_bytes(earlier)
        assert rlserve.adopt(data, out, {"actions": [MEAN]}).path.read_bytes() == policy
