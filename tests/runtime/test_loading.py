import hashlib
import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlserve
from tests.support.editing import edited, nudge_largest_weight
from tests.support.policies import stored


def test_a_policy_loads_from_a_path_or_bytes(exported, engine):
    path = exported("recurrent")
    policies = [rlserve.load(source) for source in (path, str(path), path.read_bytes())]
    assert {(p.manifest["id"], p.engine, p.device) for p in policies} == {(policies[0].manifest["id"], engine, "cpu")}


def test_the_checksum_is_as_documented(exported, loaded):
    recorded = loaded("recurrent").manifest["sha256"]
    blanked = exported("recurrent").read_bytes().replace(recorded.encode(), b"0" * 64)
    assert hashlib.sha256(blanked).hexdigest() == recorded


def without_manifest(data):
    model = onnx.load_from_string(data)
    model.ClearField("metadata_props")
    model.producer_name = "pytorch"
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data.replace(b"rlserve.manifest", b"rlserve.manifesT"), "is damaged"),
        (lambda data: data.replace(b"hip", b"hop"), "does not match its checksum"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html><p>Not found</p>", "is not an ONNX file"),
        (without_manifest, "ONNX model with no rlserve manifest"),
    ],
)
def test_each_kind_of_bad_file_has_its_own_message(exported, damage, message):
    with pytest.raises(rlserve.InvalidModelError, match=message):
        rlserve.load(damage(exported("recurrent").read_bytes()))


def test_a_cut_at_any_byte_is_called_truncated():
    whole = stored("recurrent").read_bytes()
    for place in range(1, len(whole)):
        with pytest.raises(rlserve.InvalidModelError, match="is truncated"):
            rlserve.load(whole[:place])


@settings(max_examples=400)
@given(st.data())
def test_no_flipped_bit_or_cut_goes_unnoticed(exported, data):
    whole = bytearray(exported("recurrent").read_bytes())
    place = data.draw(st.integers(0, len(whole) - 1))
    with pytest.raises(rlserve.InvalidModelError):
        rlserve.load(whole[:place])
    whole[place] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises((rlserve.InvalidModelError, rlserve.IncompatibleModelError)):
        rlserve.load(whole)


@pytest.mark.parametrize("verify", [True, False])
def test_a_newer_format_is_refused_before_the_checksum(exported, tmp_path, verify):
    path = edited(
        exported("recurrent"), tmp_path / "p", manifest=lambda m: m.update(model_format_version=2), reseal=False
    )
    with pytest.raises(rlserve.IncompatibleModelError, match=r"format 2, but rlserve \S+ reads format 1\. Upgrade"):
        rlserve.load(path, verify=verify)


def test_unknown_keys_are_kept_but_an_unknown_feature_is_refused(exported, tmp_path):
    def add_keys(manifest):
        manifest["colour"] = manifest["actions"][0]["colour"] = "blue"

    assert rlserve.load(edited(exported("recurrent"), tmp_path / "a", manifest=add_keys)).manifest["colour"] == "blue"
    with pytest.raises(rlserve.IncompatibleModelError, match=r"requires .*'teleport'"):
        rlserve.load(edited(exported("recurrent"), tmp_path / "b", manifest=lambda m: m.update(requires=["teleport"])))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(noise=3), r"'noise' is float32 \[B, 3\] in the manifest, but float32 \[B, 5\]"),
        (lambda m: m.update(state=[]), "'state__memory' is absent in the manifest"),
        (lambda m: m.update(trainer_version="0.3.0"), "'trainer_minor_version' is 3 in the manifest, but 0"),
        (lambda m: m["extras"].append("entropy"), "'entropy' is an extra"),
        (lambda m: m["observations"][0].update(shape="3"), r"observations\[0\].shape is '3', but must be a list"),
        (lambda m: m["observations"][0].update(path=["gear"]), "two entries lie at one path"),
        (lambda m: m.pop("actions"), "actions is missing"),
        (lambda m: m.update(control_period=float("nan")), "strict JSON"),
        (lambda m: m.update(reference={}), "damaged reference trajectory"),
        (lambda m: m["reference"]["steps"][0]["outputs"].pop("log_prob"), "lacks log_prob"),
    ],
)
def test_a_manifest_that_is_wrong_about_its_graph_is_refused(exported, tmp_path, change, message):
    with pytest.raises(rlserve.InvalidModelError, match=message):
        rlserve.load(edited(exported("recurrent"), tmp_path / "p", manifest=change))


def test_a_graph_that_computes_something_else_fails_its_replay(exported, tmp_path, engine):
    path = edited(exported("recurrent"), tmp_path / "p", graph=nudge_largest_weight)
    with pytest.raises(rlserve.InvalidModelError, match=r"does not act as its source did.* is off by"):
        rlserve.load(path)
    assert rlserve.load(path, verify=False).engine == engine


def test_a_file_without_shortcuts_acts_the_same(exported, loaded):
    model = onnx.load(exported("branches"))
    del model.metadata_props[0]
    plain, obs = rlserve.load(model.SerializeToString(), verify=False), np.random.default_rng(0).normal(size=(50, 12))
    for options in ({}, {"deterministic": True}):
        expected = loaded("branches").group(50, 0, **options).act(obs).action
        np.testing.assert_array_equal(plain.group(50, 0, **options).act(obs).action, expected)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": "cuda"}, rlserve.DeviceError),
        ({"engine": "tensorflow"}, rlserve.DeviceError),
        ({"threads": 0}, rlserve.InputError),
    ],
)
def test_there_is_no_silent_fallback(exported, options, error):
    with pytest.raises(error, match=str(next(iter(options.values())))):
        rlserve.load(exported("recurrent"), **options)


def test_a_saved_model_loads_from_any_folder_and_is_checksummed(exported, tmp_path):
    copy = shutil.copytree(exported("recurrent", "savedmodel"), tmp_path / "é run[1]")
    (copy / ".DS_Store").write_text("left by a file browser")
    assert rlserve.load(copy).engine == "tensorflow"

    weights = next((copy / "variables").glob("*.data-*"))
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(rlserve.InvalidModelError, match="checksum"):
        rlserve.load(copy)
    shutil.rmtree(copy / "assets.extra")
    with pytest.raises(rlserve.InvalidModelError, match="SavedModel with no rlserve manifest"):
        rlserve.load(copy)


def test_a_missing_path_and_a_run_folder_say_what_to_do(tmp_path):
    with pytest.raises(rlserve.InputError, match=r"Cannot read .*nothing\.onnx"):
        rlserve.load(tmp_path / "nothing.onnx")
    with pytest.raises(rlserve.InputError, match="rlserve export"):
        rlserve.load(tmp_path)
