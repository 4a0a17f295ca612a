import shutil

import tensorflow as tf

import rlserve
from rlserve.training.checkpoints import stored_run
from tests.support.training import stored


def rules(report):
    return [finding.rule for finding in report.findings]


def test_a_checkpoint_is_checked_through_the_export_that_it_would_give(cli, cartpole_run, cartpole):
    assert "KEY_MISSING" in rules(rlserve.check(cartpole_run, cartpole))
    result = cli("check", cartpole_run / "ckpt-16128", "--against", cartpole, "--spec", "examples/cartpole.spec.toml")
    assert (result.status, "checked: resume, export" in result.out, result.out.count("\n")) == (0, True, 1)


def test_another_release_is_a_warning(cartpole_run, monkeypatch):
    monkeypatch.setattr(stored_run, "RELEASE", "9.0.0")
    report = rlserve.check(cartpole_run)
    assert (report.ok, rules(report)) == (True, ["CHECKPOINT_VERSION_DIFFERS"])


def test_a_damaged_checkpoint(cartpole_run, tmp_path):
    run = shutil.copytree(cartpole_run, tmp_path / "run")
    data = run / "ckpt-24064.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:5000])
    assert rules(rlserve.check(run)) == ["CHECKPOINT_DAMAGED"]


def test_weights_without_their_optimiser_export_but_do_not_resume(cartpole_run, tmp_path):
    values = {name: tf.Variable(value) for name, value in stored(cartpole_run).items()}
    weights = {name.removeprefix("weights/"): value for name, value in values.items() if name.startswith("weights/")}
    checkpoint = stored_run.run_checkpoint(weights=weights, run=values["run"], step=values["step"])
    report = rlserve.check(checkpoint.write(str(tmp_path / "a")))
    assert (rules(report), "replay" in report.checked) == (["CHECKPOINT_NOT_RESUMABLE"], True)

    weights["actor_0_bias"].assign(weights["actor_0_bias"] * float("nan"))
    assert rules(rlserve.check(checkpoint.write(str(tmp_path / "b")))) == ["CHECKPOINT_NOT_RESUMABLE", "EXPORT_FAILED"]
