import hashlib
import shutil

import numpy as np
import onnx
import pytest
import tensorflow as tf

import rlserve
from rlserve_exporters.from_tensorflow import to_onnx
from tests.support import models
from tests.support.cli import python
from tests.support.editing import nudge_largest_weight
from tests.support.graphs import assert_fit_for_a_gpu, assert_stored_for_gpu_tests
from tests.support.inputs import single
from tests.support.plain_host import PlainHost
from tests.support.policies import MODELS, stored
from tests.support.training import TINY

VERSIONS = ["trainer_major_version", "trainer_minor_version", "trainer_patch_version", "model_format_version"]


@pytest.mark.parametrize("name", ["ten_classes", "branches", "gaussian", "tanh_gaussian", "beta", "deterministic"])
def test_every_sampler_is_standard_onnx_that_a_gpu_provider_can_hold(exported, name):
    assert_fit_for_a_gpu(exported(name))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("ten_classes", ["obs__obs", "mask__action", "noise", "temperature", "epsilon"]),
        ("gaussian", ["obs__obs", "noise", "temperature"]),
        ("deterministic", ["obs__obs"]),
    ],
)
def test_an_input_is_absent_where_nothing_uses_it(exported, name, inputs):
    assert [value.name for value in onnx.load(exported(name)).graph.input] == inputs


def test_the_manifest_describes_every_entry(loaded):
    manifest = loaded("recurrent").manifest
    assert manifest["observations"][1:] == [
        {
            "name": "Camera",
            "tensor": "camera",
            "path": ["Camera"],
            "dtype": "uint8",
            "shape": [2, 2],
            "source": "Camera",
        },
        {
            "name": "gear",
            "tensor": "gear",
            "path": ["gear"],
            "dtype": "int64",
            "shape": [],
            "sizes": [3],
            "start": [-1],
            "source": "gear",
        },
    ]
    assert manifest["actions"][1] == {
        "name": "aim", "tensor": "aim", "path": ["aim"], "dtype": "float32", "shape": [2], "kind": "continuous",
        "low": [-1, -1], "high": [1, 1], "masked": False, "distribution": "gaussian", "source": "aim",
        "stddev": [0.3, 0.6],
    }  # fmt: skip
    assert manifest["state"] == [{"name": "memory", "tensor": "memory", "shape": [8]}]
    assert manifest["extras"] == ["params__move", "probs__move", "params__aim", "value"]
    assert (manifest["noise"], manifest["defaults"]) == (5, {"temperature": 1, "epsilon": 0})


def test_the_id_is_shared_by_both_formats_and_follows_the_weights(loaded):
    assert loaded("recurrent").manifest["id"] == loaded("recurrent", "savedmodel").manifest["id"]
    assert loaded("recurrent").manifest["id"] != loaded("retrained").manifest["id"]


def test_tensorflow_alone_runs_the_saved_model_as_onnxruntime_runs_the_file(exported):
    obs, mask = single(np.random.default_rng(0))
    host = PlainHost(exported("recurrent"), 0, 0)
    feed = host.feed(obs, {"move": mask}, epsilon=0.2)
    model = tf.saved_model.load(exported("recurrent", "savedmodel"))

    theirs, ours = model.signatures["serving_default"](**feed), host.run(feed)

    assert theirs.keys() == ours.keys()
    for name, value in ours.items():
        assert (theirs[name].dtype, theirs[name].shape) == (value.dtype, value.shape)
        np.testing.assert_allclose(theirs[name], value, atol=1e-5)
    assert [int(getattr(model, name)) for name in VERSIONS] == [int(ours[name]) for name in VERSIONS] == [0, 0, 0, 1]


@pytest.mark.slow
def test_two_processes_export_the_same_bytes_even_from_a_moved_run(cartpole_run, tmp_path):
    code = """
import rlserve, sys
rlserve.export(sys.argv[1], sys.argv[2] + "/p.onnx")
rlserve.export(sys.argv[1], sys.argv[2] + "/saved", format="savedmodel")
"""
    digests = []
    for run, out in (
        (cartpole_run, tmp_path / "a"),
        (shutil.copytree(cartpole_run, tmp_path / "moved"), tmp_path / "b"),
    ):
        python(code, run, out)
        files = [path for path in out.rglob("*") if path.is_file()]
        digests.append({path.relative_to(out): hashlib.sha256(path.read_bytes()).digest() for path in files})
    assert digests[0] == digests[1]
    assert len(digests[0]) == 5
    assert rlserve.export(cartpole_run, tmp_path / "c").read_bytes() == (tmp_path / "a/p.onnx").read_bytes()


def test_a_weight_altered_after_conversion_fails_verification_and_keeps_the_old_file(tmp_path, monkeypatch):
    convert = to_onnx.convert

    def convert_badly(network):
        graph, outputs = convert(network)
        nudge_largest_weight(type("Graph", (), {"initializer": graph.initializers}))
        return graph, outputs

    monkeypatch.setattr(to_onnx, "convert", convert_badly)
    (tmp_path / "p.onnx").write_text("the last release")
    model, spec = models.recurrent()

    with pytest.raises(rlserve.InvalidModelError, match=r"output \w+ is off by .* Nothing was written"):
        rlserve.export(model, tmp_path / "p.onnx", spec)

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"p.onnx": "the last release"}


def test_a_saved_model_replaces_an_earlier_export_but_nothing_else(exported, tmp_path):
    model, spec = models.ten_classes()
    earlier = shutil.copytree(exported("recurrent", "savedmodel"), tmp_path / "é saved[1]")
    rlserve.export(model, earlier, spec, format="savedmodel")
    assert rlserve.load(earlier).manifest["state"] == []
    assert list(tmp_path.iterdir()) == [earlier]

    (earlier / "notes.txt").write_text("mine")
    with pytest.raises(rlserve.InputError, match="holds other files"):
        rlserve.export(model, earlier, spec, format="savedmodel")
    with pytest.raises(rlserve.InputError, match="is a folder"):
        rlserve.export(model, earlier, spec)
    with pytest.raises(rlserve.InputError, match="not an earlier export"):
        rlserve.export(model, earlier / "notes.txt", spec)
    with pytest.raises(rlserve.Error, match="Cannot write"):
        rlserve.export(model, earlier / "notes.txt" / "p.onnx", spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"observations": [{"name": "obz"}]}, "Did you mean 'obs'"),
        ({"observations": [{"labels": ["a", "b"]}]}, "2 labels, but there must be 4"),
        ({"observations": [{"shape": 5}]}, r"shape \[5\], but the run has \[4\]"),
        ({"observations": [{"mean": 1}]}, "cannot change what was trained"),
        ({"control_perod": 1}, "Did you mean 'control_period'"),
    ],
)
def test_a_spec_cannot_contradict_a_run(cartpole_run, tmp_path, spec, message):
    with pytest.raises(rlserve.InputError, match=message):
        rlserve.export(cartpole_run, tmp_path / "p.onnx", spec)


def test_a_spec_that_only_adds_labels_keeps_the_environments_control_period(tmp_path):
    run = rlserve.train("ppo", "Pendulum-v1", dir=tmp_path, **TINY)
    manifest = rlserve.load(rlserve.export(run, tmp_path / "p.onnx", {"actions": [{"labels": "torque"}]})).manifest
    assert (manifest["control_period"], manifest["actions"][0]["labels"]) == (0.05, ["torque"])


@pytest.mark.parametrize("name", [*MODELS, "others/ten_classes", "others/wider"])
def test_the_stored_policies_are_current(exported, name):
    path = exported(name.removeprefix("others/"))
    assert_stored_for_gpu_tests(path, name)
    assert rlserve.check(path, stored(name)).findings == ()
