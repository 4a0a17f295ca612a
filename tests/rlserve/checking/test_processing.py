"""One network under two specs, through everything that compares policies."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from starlette.testclient import TestClient

import rlserve
from rlserve.serving.app import make_app
from rlserve.serving.reload import Watcher
from rlserve.serving.settings import Settings
from tests.support.editing import edited
from tests.support.server import replace, until
from tests.support.walkers import SPEC, walker

FROZEN = Path(__file__).parents[2] / "frozen/0.1.0"


def entry(role, index, **keys):
    return lambda spec: spec[role][index].update(keys)


CHANGES = {
    "action scale": (entry("actions", 0, scale=0.125), "actions['joints'].scale"),
    "action offset": (entry("actions", 0, offset=[0.1, 0.2]), "actions['joints'].offset"),
    "action clip": (entry("actions", 0, clip=0.01), "actions['joints'].clip"),
    "velocity scale": (entry("observations", 1, scale=1), "observations['velocity'].scale"),
    "position offset": (entry("observations", 0, offset=0), "observations['position'].offset"),
    "declared normaliser": (entry("observations", 1, stddev=2), "observations['velocity'].stddev"),
    "reversed history": (lambda spec: spec["history"].update(order="newest_first"), "history"),
    "history by frame": (lambda spec: spec["history"].update(layout="by_frame"), "history"),
    "feedback first": (lambda spec: spec["observations"].insert(0, spec["observations"].pop()), "network.inputs"),
}
changes = pytest.mark.parametrize("change", CHANGES)


def changed(change):
    spec = copy.deepcopy(SPEC)
    change(spec)
    return spec


def failures(report):
    return [(each.rule, each.place) for each in report.failures]


def as_release_0_1(path, out):
    def forget(manifest):
        del manifest["network"], manifest["terms"]
        for each in (*manifest["observations"], *manifest["actions"]):
            for key in ("source", "outside", "offset", "scale", "clip", "history", "stiffness", "damping"):
                each.pop(key, None)

    return edited(path, out, manifest=forget)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return walker(tmp_path_factory.mktemp("walker") / "old.onnx")


@changes
def test_the_same_weights_with_other_processing_break_check_and_swap(old, tmp_path, change):
    edit, place = CHANGES[change]
    new = walker(tmp_path / "new.onnx", changed(edit))
    assert ("PROCESSING_CHANGED", place) in failures(rlserve.check(new, old))
    for actor in (rlserve.load(old).agent(), rlserve.load(old).group(2)):
        with pytest.raises(rlserve.IncompatibleModelError, match="PROCESSING_CHANGED"):
            actor.swap(rlserve.load(new))


@changes
def test_other_weights_with_other_processing_are_a_warning(old, tmp_path, change):
    report = rlserve.check(walker(tmp_path / "new.onnx", changed(CHANGES[change][0]), seed=1), old, strict=True)
    assert ("PROCESSING_DIFFERS", CHANGES[change][1]) in failures(report)
    assert {each.level for each in report.findings if each.rule.startswith("PROCESSING")} == {"warning"}


@changes
def test_a_contract_refuses_other_processing(old, cli, tmp_path, change):
    new = walker(tmp_path / "new.onnx", changed(CHANGES[change][0]), seed=1)
    for contract in (SPEC, json.loads(cli("inspect", old, "--contract").out)):
        assert rlserve.check(old, contract, strict=True).findings == ()
        if change not in ("declared normaliser", "history by frame") or contract is not SPEC:  # The spec omits these.
            with pytest.raises(rlserve.IncompatibleModelError, match="PROCESSING_NOT_ACCEPTED"):
                rlserve.load(new, expect=contract)


@changes
def test_a_file_that_records_no_processing_is_compared_by_its_answers(old, tmp_path, change):
    earlier = as_release_0_1(old, tmp_path / "earlier.onnx")
    new = walker(tmp_path / "new.onnx", changed(CHANGES[change][0]))
    for policy in (new, as_release_0_1(new, tmp_path / "both.onnx")):
        assert "PROCESSING_CHANGED" in dict(failures(rlserve.check(policy, earlier)))


def test_there_is_no_finding_for_new_weights_or_for_the_same_policy_made_again(old, tmp_path):
    folder = FROZEN / "adopted"
    again = rlserve.adopt(folder / "original.onnx", tmp_path / "again.onnx", folder / "spec.toml")
    retrained, earlier = walker(tmp_path / "new.onnx", seed=1), as_release_0_1(old, tmp_path / "earlier.onnx")
    for new, before in ((retrained, old), (retrained, earlier), (old, earlier), (again.path, folder / "policy.onnx")):
        assert [each.rule for each in rlserve.check(new, before).findings if each.rule.startswith("PROC")] == []


def test_a_normaliser_that_training_moved_is_no_finding(cartpole_run, tmp_path):
    first = min(int(each.stem[5:]) for each in cartpole_run.glob("ckpt-*.index"))
    old, new = (rlserve.export(cartpole_run, tmp_path / f"{step}.onnx", checkpoint=step) for step in (first, None))
    assert rlserve.check(new, old).findings == ()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (entry("actions", 0, stiffness=[16, 36]), ("GAINS_CHANGED", "actions['joints'].stiffness")),
        (entry("actions", 0, damping=0.4), ("GAINS_CHANGED", "actions['joints'].damping")),
        (lambda spec: spec["terms"].reverse(), ("TERMS_CHANGED", "terms")),
    ],
)
def test_what_the_application_applies_is_breaking_whatever_the_weights(old, tmp_path, change, expected):
    new = walker(tmp_path / "new.onnx", changed(change), seed=1)
    assert failures(rlserve.check(new, old)) == failures(rlserve.check(new, SPEC)) == [expected]


def test_a_stated_scale_is_never_passed_over(old):
    for path, rule in ((old, "PROCESSING_NOT_ACCEPTED"), (FROZEN / "policy.onnx", "KEY_MISSING")):
        with pytest.raises(rlserve.IncompatibleModelError, match=rule):
            rlserve.load(path, expect={"actions": [{"scale": 9}]})
    assert failures(rlserve.check(old, {"metadata": {"robot": "B"}})) == [("METADATA_CHANGED", "metadata.robot")]


def test_the_server_keeps_its_policy(old, tmp_path, caplog):
    path, settings = shutil.copy(old, tmp_path / "p.onnx"), Settings(name="p", poll=0.01)
    with TestClient(make_app(Watcher(path, settings), settings)) as client:
        replace(path, walker(tmp_path / "new.onnx", changed(CHANGES["velocity scale"][0])).read_bytes())
        until(lambda: 'result="refused"} 1' in client.get("/metrics").text)
        assert client.get("/manifest").json()["id"] == rlserve.load(old).manifest["id"]
    assert "PROCESSING_CHANGED" in caplog.text


def test_an_exported_model_is_compared_as_an_adopted_one_is(tmp_path):
    weights = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)

    def export(name, scale, format="onnx"):
        spec = {"observations": [{"shape": 3, "scale": scale}], "actions": [{"distribution": "deterministic"}]}
        return rlserve.export(lambda x: x @ weights, tmp_path / name, spec, format=format)

    new = export("new.onnx", 1)
    for before in (export("old.onnx", 0.05), export("old", 0.05, "savedmodel")):
        assert failures(rlserve.check(new, before)) == [("PROCESSING_CHANGED", "observations['obs'].scale")]


def test_a_spec_that_only_names_tensors_is_still_a_contract_for_a_file_of_release_0_1():
    report = rlserve.check(FROZEN / "policy.onnx", {"actions": [{"source": "logits"}]}, strict=True)
    assert (report.ok, [each.rule for each in report.findings]) == (True, ["NAME_NOT_RECORDED"])


def test_a_contracts_history_is_checked_key_by_key(tmp_path):
    path = walker(tmp_path / "p.onnx", SPEC | {"history": {"start": "repeat"}})
    assert failures(rlserve.check(path, {"history": {"order": "oldest_first"}})) == []
    assert failures(rlserve.check(path, {"history": {"start": "zeros"}})) == [
        ("PROCESSING_NOT_ACCEPTED", "history.start")
    ]
