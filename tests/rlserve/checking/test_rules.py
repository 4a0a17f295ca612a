"""One change at a time to a real export, with the rule that it breaks and the command's exit status."""

import hashlib
import json
import shutil
import tomllib

import numpy as np
import pytest
import tensorflow as tf

import rlserve
from rlserve.training.checkpoints.stored_run import run_checkpoint
from rlserve_runtime.compatibility.rules import Rule
from tests.support import models, rover, training
from tests.support.bandit_logs import with_defaults, write_picks
from tests.support.cli import ROOT
from tests.support.editing import edited, nudge_largest_weight
from tests.support.graphs import with_op
from tests.support.policies import stored
from tests.support.walkers import SPEC, walker

FROZEN, POLE = ROOT / "tests/frozen/0.1.0", ROOT / "examples/cartpole/cartpole.onnx"


@pytest.fixture
def unverified(monkeypatch):
    """Halves the time of an export. `check` replays the file in any case."""
    monkeypatch.setattr("rlserve_exporters.from_tensorflow.export.verify_export", lambda *_, **__: None)


def key(role, index, **keys):
    def change(document):
        document[role][index].update(keys)
        for name in [name for name, value in keys.items() if value is None]:
            del document[role][index][name]

    return change


def top(**keys):
    return lambda document: document.update(keys)


def rules(cli, *arguments):
    result = cli("check", *arguments, "--format", "json")
    findings = json.loads(result.out)["files"][0]["findings"]
    return {finding["rule"] for finding in findings} - {"STATE_FITS"}, result.status


SPEC_CHANGES = [
    (lambda s: s["observations"].append({"name": "tilt", "shape": 1}), "OBSERVATION_ADDED", 1),
    (lambda s: s["observations"].pop() and s["observations"][0].update(path="angles"), "OBSERVATION_REMOVED", 1),
    (key("observations", 1, name="mode"), "OBSERVATION_RENAMED", 1),
    (lambda s: s["observations"].reverse(), "OBSERVATIONS_REORDERED PROCESSING_CHANGED", 1),
    (
        lambda s: s["actions"].append({"name": "horn", "source": "value", "distribution": "deterministic"}),
        "ACTION_ADDED",
        1,
    ),
    (
        lambda s: s["actions"].pop() and s["actions"][0].update(path="torque", source="torque"),
        "ACTION_REMOVED KNOB_REMOVED EXTRA_REMOVED",
        1,
    ),
    (key("actions", 1, name="hand", source="grip"), "ACTION_RENAMED EXTRA_REMOVED", 1),
    (lambda s: s["actions"].reverse(), "ACTIONS_REORDERED", 1),
    (key("observations", 1, path=["extra", "gear"]), "PATH_CHANGED", 1),
    (key("observations", 1, tensor="g"), "TENSOR_RENAMED", 1),
    (key("observations", 1, sizes=None, shape=[]), "KIND_CHANGED", 1),
    (key("observations", 0, shape=[1, 3]), "SHAPE_CHANGED", 1),
    (key("observations", 0, dtype="uint8"), "DTYPE_CHANGED", 1),
    (key("observations", 1, sizes=2), "SIZES_CHANGED", 1),
    (key("observations", 1, sizes=4), "OBSERVATION_CHOICES_ADDED", 0),
    (key("actions", 1, start=1), "START_CHANGED", 1),
    (key("actions", 0, high=[2, 2.5]), "ACTION_BOUNDS_WIDENED", 1),
    (key("actions", 0, low=None), "ACTION_BOUNDS_WIDENED", 1),
    (key("actions", 0, low=[-1, -3]), "ACTION_BOUNDS_WIDENED", 1),
    (key("actions", 0, low=-1), "ACTION_BOUNDS_NARROWED", 0),
    (key("observations", 0, high=1), "OBSERVATION_BOUNDS_NARROWED", 0),
    (key("observations", 0, low=-180, high=180), "OBSERVATION_BOUNDS_WIDENED", 0),
    (key("observations", 0, labels=["knee", "hip", "ankle"]), "LABELS_REORDERED", 1),
    (key("actions", 1, labels=["close", "hold", "open"]), "LABELS_REORDERED", 1),
    (key("observations", 0, labels=["hip", "knee", "toe"]), "LABELS_CHANGED", 1),
    (key("observations", 0, units="deg"), "UNITS_CHANGED", 1),
    (key("observations", 0, labels=None), "KEY_MISSING", 1),
    (key("actions", 0, labels=["left", "right"]), "KEY_ADDED", 0),
    (key("actions", 1, masked=True), "MASK_REQUIRED", 1),
    (key("actions", 0, distribution="tanh_gaussian"), "DISTRIBUTION_CHANGED PROCESSING_CHANGED", 1),
    (top(control_period=0.01), "CONTROL_PERIOD_CHANGED", 1),
    (top(control_period=None), "KEY_MISSING", 1),
    (top(extras=[]), "EXTRA_REMOVED", 1),
    (top(extras=["value", "h"]), "EXTRA_ADDED", 0),
    (top(defaults={"temperature": 0.5}), "DEFAULT_CHANGED", 0),
    (top(state=[]), "STATE_CHANGED", 0),
    (key("actions", 0, clip=1, scale=0.5), "ACTION_BOUNDS_NARROWED PROCESSING_CHANGED", 1),
    (top(metadata={"robot": "B"}), "", 0),
    (key("actions", 0, stddev=0.1), "", 0),
]


@pytest.mark.parametrize(("change", "expected", "status"), SPEC_CHANGES)
def test_a_changed_export_against_the_old_one(cli, exported, unverified, tmp_path, change, expected, status):
    model, spec = models.arm()
    change(spec)
    new = rlserve.export(model, tmp_path / "new.onnx", spec)
    found, actual_status = rules(cli, new, "--against", exported("arm"))
    assert (found - ({"EXTRA_ADDED"} if "ACTION_" in expected else set()), actual_status) == (
        set(expected.split()),
        status,
    )


NETWORK_CHANGES = [
    ({}, {"size": 6}, "STATE_CHANGED", 0),
    ({}, {"joints": 3}, "SHAPE_CHANGED EXTRA_SHAPE_CHANGED", 1),
    ({"state": []}, {}, "STATE_ADDED", 1),
    ({"version": "1.2.0"}, {"version": "1.10.0"}, "TRAINER_VERSION_NEWER", 0),
    ({"version": "1.2.0"}, {"version": "1.1.9"}, "TRAINER_VERSION_OLDER", 0),
    ({"version": "9.0.0"}, {"trainer": "other"}, "TRAINER_CHANGED", 0),
]


@pytest.mark.parametrize(("old", "new", "expected", "status"), NETWORK_CHANGES)
def test_a_changed_network_or_trainer(cli, unverified, tmp_path, old, new, expected, status):
    def export(name, trainer="mine", version="1.0.0", state=None, **network):
        model, spec = models.arm(**network)
        checkpoint = rlserve.Checkpoint(trainer=trainer, version=version)
        return rlserve.export(
            model, tmp_path / name, spec if state is None else spec | {"state": state}, checkpoint=checkpoint
        )

    assert rules(cli, export("new", **new), "--against", export("old", **old)) == (set(expected.split()), status)


FILE_FAULTS = [
    ({"graph": nudge_largest_weight, "reseal": False}, "FILE_DAMAGED"),
    ({"manifest": top(model_format_version=2), "reseal": False}, "FORMAT_UNSUPPORTED"),
    ({"manifest": top(noise=1)}, "GRAPH_MISMATCH"),
    ({"graph": nudge_largest_weight}, "REPLAY_FAILED"),
]


@pytest.mark.parametrize(("edit", "expected"), FILE_FAULTS)
def test_a_file_alone(cli, exported, tmp_path, edit, expected):
    assert rules(cli, edited(exported("arm"), tmp_path / "p.onnx", **edit)) == ({expected}, 1)


CONTRACT_CHANGES = [
    (top(), "", 0),
    (key("actions", 1, masked=True), "MASK_OPTIONAL", 0),
    (key("actions", 1, sizes=[4], labels=None), "SIZES_CHANGED", 1),
    (key("actions", 0, high=1), "ACTION_BOUNDS_WIDENED", 1),
    (key("actions", 0, labels=["left", "right"]), "KEY_MISSING", 1),
    (key("observations", 0, labels=None, units=None, shape=None, name=None), "", 0),
    (key("observations", 0, shape=None, low=[-1, -1], high=None), "SHAPE_CHANGED", 1),
    (top(recurrent=False), "STATE_NOT_ACCEPTED", 1),
    (lambda contract: contract["defaults"].update(epsilon=1), "DEFAULT_CHANGED", 0),
    (top(formats=[2, 3]), "FORMAT_NOT_ACCEPTED", 1),
    (top(trainer="rlserve"), "TRAINER_NOT_ACCEPTED", 1),
    (top(trainer_version=">=0.1,<1"), "TRAINER_VERSION_OUT_OF_RANGE", 1),
    (top(trainer_version="0.0.*"), "", 0),
    (top(extras="entropy"), "EXTRA_REMOVED", 1),
    (top(extras="entropy", waivers={"extra-removed": "only logged"}), "EXTRA_REMOVED", 0),
    (top(waivers={"UNITS_CHANGED": "converted"}), "WAIVER_UNUSED", 0),
]


@pytest.mark.parametrize(("change", "expected", "status"), CONTRACT_CHANGES)
def test_a_changed_contract_in_check_and_in_load(cli, exported, tmp_path, change, expected, status):
    contract = json.loads(cli("inspect", exported("arm"), "--contract").out)
    change(contract)
    (tmp_path / "contract").write_text(json.dumps(contract))

    assert rules(cli, exported("arm"), "--against", tmp_path / "contract") == (set(expected.split()), status)
    if status:
        with pytest.raises(rlserve.IncompatibleModelError, match=expected):
            rlserve.load(exported("arm"), expect=contract)
    elif expected != "DEFAULT_CHANGED":
        assert rlserve.load(exported("arm"), expect=tmp_path / "contract").manifest["control_period"] == 0.02


def pole(contract=None, **drift):
    """The example policy against a contract, or against itself."""
    return rlserve.check(POLE, contract or POLE, drift=drift or False)


def another_pole(folder, **drift):
    """A policy that always pushes left, against the example policy."""
    spec = tomllib.loads((ROOT / "examples/cartpole.spec.toml").read_text())
    spec["observations"][0]["shape"], spec["actions"][0]["sizes"] = 4, 2
    left = rlserve.export(lambda obs: obs[:, :2] * 0 + [3.0, 0.0], folder / "left.onnx", spec)
    return rlserve.check(left, POLE, drift={"episodes": 3} | drift)


def other_walker(folder, contract):
    return rlserve.check(walker(folder / "p.onnx"), contract)


def recorded_drift(folder):
    np.savez(folder / "steps.npz", [[0, 0, 1, 3]])
    return rlserve.check(stored("beta"), stored("tanh_gaussian"), drift={"observations": folder / "steps.npz"})


def checkpoint(folder, change):
    """A frozen checkpoint, written again after `change` has edited its variables."""
    values = {name: tf.Variable(value) for name, value in training.stored(FROZEN / "models/ppo").items()}
    weights = {name.removeprefix("weights/"): value for name, value in values.items() if name.startswith("weights/")}
    change(weights)
    return rlserve.check(
        run_checkpoint(weights=weights, run=values["run"], step=values["step"]).write(str(folder / "a"))
    )


def cut_short(folder):
    run = shutil.copytree(FROZEN / "models/ppo", folder / "run")
    (run / "ckpt-64.data-00000-of-00001").write_bytes(b"cut")
    return rlserve.check(run)


def untrained(folder):
    return rlserve.check(edited(POLE, folder / "p.onnx", manifest=lambda m: m["source"].update(step=0)))


def on_log(folder, count=1000, **defaults):
    """A policy with other defaults, on a log that explored more than the older one does by default."""
    old = with_defaults(folder / "old.onnx", temperature=0.5)
    return rlserve.check(
        with_defaults(folder / "p.onnx", **defaults), old, **write_picks(old, folder, count, epsilon=1)
    )


OTHER_CASES = {
    "POLICY_UNTRAINED": untrained,
    "CHECKPOINT_DAMAGED": cut_short,
    "CHECKPOINT_VERSION_DIFFERS": lambda _: rlserve.check(FROZEN / "models/ppo"),
    "CHECKPOINT_NOT_RESUMABLE": lambda folder: checkpoint(folder, len),
    "EXPORT_FAILED": lambda folder: checkpoint(folder, lambda w: w["actor_0_bias"].assign([np.nan] * 4)),
    "DEVICE_UNSUPPORTED": lambda folder: rlserve.check(with_op("LogSoftmax", folder / "p.onnx"), device="webgpu"),
    "PROCESSING_DIFFERS": lambda folder: other_walker(
        folder, walker(folder / "old.onnx", SPEC | {"history": {"start": "repeat"}}, 1)
    ),
    "PROCESSING_NOT_ACCEPTED": lambda folder: other_walker(folder, {"actions": [{"scale": 9}]}),
    "GAINS_CHANGED": lambda folder: other_walker(folder, {"actions": [{"damping": 9}]}),
    "TERMS_CHANGED": lambda folder: other_walker(folder, {"terms": ["knee", "hip"]}),
    "WRAPPERS_CHANGED": lambda folder: rlserve.check(
        walker(folder / "p.onnx", SPEC | {"wrappers": []}), {"wrappers": "A"}
    ),
    "METADATA_CHANGED": lambda _: pole({"metadata": {"robot": "B"}}),
    "NAME_NOT_RECORDED": lambda _: rlserve.check(FROZEN / "policy.onnx", {"actions": [{"source": "logits"}]}),
    "STATE_FITS": lambda _: rlserve.check(stored("retrained"), stored("recurrent")),
    "SIGNAL_CHANGED": lambda folder: rlserve.check(
        rover.adopted(folder), {"actions": [{"signal": "joint_torque"}, {}]}
    ),
    "ROBOT_FELL": lambda folder: rlserve.check(rover.adopted(folder, stiffness=0.1), robot=rover.MODEL),
    "TRACKING_WORSE": lambda folder: rlserve.check(
        rover.adopted(folder / "new", eagerness=0.5), rover.adopted(folder / "old"), robot=rover.MODEL
    ),
    "RETURN_DROPPED": another_pole,
    "AGREEMENT_LOW": lambda folder: another_pole(folder, min_agreement=0.9),
    "KL_HIGH": lambda folder: another_pole(folder, max_kl=0.01),
    "DISTANCE_HIGH": recorded_drift,
    "EPISODES_CUT_OFF": lambda _: pole(max_steps=5),
    "VALUE_DROPPED": lambda folder: on_log(folder, temperature=5),
    "VALUE_NOT_JUDGED": lambda folder: on_log(folder, 20, temperature=5),
    "VALUE_ESTIMATED": lambda folder: on_log(folder, temperature=0.5),
    "SERVED_OTHERWISE": lambda folder: on_log(folder, temperature=0.5),
    "DRIFT_NOT_MEASURED": lambda _: rlserve.check(POLE, POLE, env="Pendulum-v1", drift=True),
}


@pytest.mark.parametrize("rule", OTHER_CASES)
def test_each_other_rule_has_a_case_that_breaks_it(request, tmp_path, rule):
    if rule == "DEVICE_UNSUPPORTED":
        request.getfixturevalue("webgpu")
    assert rule in [finding.rule for finding in OTHER_CASES[rule](tmp_path).findings]


def test_every_rule_is_the_expected_result_of_a_case_above():
    expected = [row[-2] for row in (*SPEC_CHANGES, *NETWORK_CHANGES, *CONTRACT_CHANGES)]
    expected += [row[-1] for row in FILE_FAULTS]
    assert {*" ".join(expected).split(), *OTHER_CASES} == Rule.__members__.keys()


def test_two_swapped_labels_are_named_with_their_positions(exported):
    contract = {"observations": [{"name": "angles", "labels": ["ankle", "knee", "hip"]}, {"name": "gear"}]}
    report = rlserve.check(exported("arm"), contract)
    assert not report
    (finding,) = report.findings
    assert (finding.level, finding.place) == ("breaking", "observations['angles'].labels")
    assert (finding.old, finding.new) == (["ankle", "knee", "hip"], ["hip", "knee", "ankle"])
    assert "[0] was 'ankle', is 'hip'; [2] was 'hip', is 'ankle'" in finding.message


def test_strict_fails_on_warnings_a_waiver_passes_and_load_warns(cli, exported):
    arguments = ["check", exported("beta"), "--against", exported("tanh_gaussian")]
    waivers = ["--waive", "DISTRIBUTION_CHANGED=not read", "--waive", "OBSERVATION_BOUNDS_NARROWED=fine"]
    waivers += ["--waive", "PROCESSING_DIFFERS=each spans the bounds"]
    assert [cli(*arguments, *more).status for more in ([], ["--strict"], ["--strict", *waivers])] == [0, 1, 0]
    with pytest.warns(UserWarning, match="DISTRIBUTION_CHANGED"):
        rlserve.load(exported("beta"), expect={"actions": [{"distribution": "gaussian"}]})


def test_there_is_no_finding_between_the_two_formats_of_one_policy(freshly_exported):
    onnx, saved = freshly_exported("recurrent"), freshly_exported("recurrent", "savedmodel")
    assert rlserve.check(onnx, saved).findings == rlserve.check(saved, onnx.read_bytes()).findings == ()


def test_the_spec_that_made_a_policy_is_a_contract_that_it_meets(exported):
    assert rlserve.check(exported("arm"), models.arm()[1], strict=True).findings == ()


CLEAN = """
[[observations]]
name = "obs"
dtype = "float32"
shape = [4]
[[actions]]
kind = "discrete"
sizes = [3]
"""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_contract_as_people_save_it_reads_like_a_clean_one(cartpole, tmp_path, encoding):
    typed = CLEAN.replace("[4]", "4").replace("float32", "Float").replace("discrete", "Discrete").replace("[3]", "3")
    (tmp_path / "Contract.TOML").write_bytes(typed.replace("\n", "\r\n").encode(encoding))
    findings = rlserve.check(cartpole, tmp_path / "Contract.TOML").findings
    assert findings == rlserve.check(cartpole, tomllib.loads(CLEAN)).findings
    assert [finding.rule for finding in findings] == ["SIZES_CHANGED"]


@pytest.mark.parametrize(
    ("contract", "message"),
    [
        ({"observations": [{"lables": ["a"]}]}, r"observations\[0\].lables.* Did you mean 'labels'"),
        ({"control_periods": 1}, "Did you mean 'control_period'"),
        ({"trainer_version": ""}, "not a range"),
        ({"actions": [{"low": float("inf")}]}, "leaves no value"),
        ({}, "asks for nothing"),
        ({"trainer_version": "new"}, "not a range"),
        ({"extras": "value", "waivers": {"UNIT_CHANGED": "x"}}, "Did you mean 'UNITS_CHANGED'"),
        ({"extras": "value", "waivers": {"UNITS_CHANGED": " "}}, "no reason"),
        ({"extras": "value", "waivers": {"FILE_DAMAGED": "x"}}, "cannot be waived"),
        ({"actions": [{"name": "a"}, {"name": "a"}]}, "two actions are named 'a'"),
    ],
)
def test_a_wrong_contract_is_an_error_and_never_a_pass(exported, contract, message):
    with pytest.raises(rlserve.InputError, match=message):
        rlserve.check(exported("arm"), contract)


def test_a_pruned_graph_that_acts_wrongly_and_a_policy_loaded_unchecked_both_fail(exported):
    data = exported("gaussian").read_bytes()
    broken = data.replace(b'"when":{"temperature":0.0}', b'"when":{"temperature":1.0}')
    assert rlserve.check(rlserve.load(broken, verify=False)).findings[0].rule == "FILE_DAMAGED"
    recorded = rlserve.load(data).manifest["sha256"].encode()
    resealed = broken.replace(recorded, hashlib.sha256(broken.replace(recorded, b"0" * 64)).hexdigest().encode())
    assert rlserve.check(resealed).findings[0].rule == "REPLAY_FAILED"
