"""Spaces, brackets and accents, in every part of a path, through every command."""

import os
import re
import shutil
import sys

import pytest
import tensorflow as tf

import rlserve
from tests.support.server import served
from tests.support.training import curves

ODD = "é [1] (a) {b} 100%"


def test_every_command(cli, copy_given, tmp_path):
    home = copy_given(tmp_path / ODD)
    run, log = home / "models" / ODD, home / f"{ODD}.jsonl"
    onnx, saved, adopted = home / f"{ODD}.onnx", home / f"saved {ODD}", home / f"adopted {ODD}.onnx"
    place = ["--dir", home, "--run-id", ODD]
    (home / f"{ODD}.toml").write_text("steps = 32\njit = false\neval_freq = 32\neval_episodes = 1\n")

    def ok(*arguments):
        result = cli(*arguments)
        assert result.status == 0, result.err
        return result.out

    ok("train", "bandit", "--env", "rlserve/LinearBandit-v0", "--config", home / f"{ODD}.toml", *place)
    assert ok("train", "bandit", "--resume", "--steps", 64, *place) == f"{run} is at step 64.\n"
    assert list(curves(run)["Evaluation/Return"]) == [32, 64]
    assert "from step 64" in ok("export", run, "-o", onnx)
    ok("export", run, "--best", "-o", saved, "--format", "savedmodel")
    ok("adopt", shutil.copy(home / "theirs.onnx", home / f"their {ODD}"), "--spec", home / "spec.toml", "-o", adopted)
    ok("check", onnx, saved, "--against", onnx)
    ok("inspect", adopted)
    ok("eval", saved, "--episodes", 2)
    ok("vectors", onnx, "-o", home / f"vectors {ODD}", "--steps", 2)
    with served(onnx, "--log", log) as server:
        server.act(obs=[1] * 15, id="a")
    assert ok("replay", onnx, log) == "1 decisions replayed, 0 differ.\n"


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems allow no such name.")
def test_an_accent_that_is_not_utf8_is_read_and_refused_in_one_line_for_writing(cli, copy_given, tmp_path):
    home = copy_given(tmp_path / os.fsdecode(b"caf\xe9"))
    assert cli("check", home / "saved").status == 0
    result = cli("train", "bandit", "--resume", "--steps", 96, "--dir", home)
    assert re.fullmatch(r"error: TensorFlow takes only paths that are UTF-8, and .*bandit is not\. .*\n", result.err)


def test_a_saved_model_is_adopted(tmp_path):
    module = tf.Module()
    module.w = tf.Variable([[0.0, 1.0]])
    function = tf.function(lambda x: x @ module.w, input_signature=[tf.TensorSpec([None, 1])], autograph=False)
    tf.saved_model.save(module, tmp_path / ODD, signatures=function)
    adoption = rlserve.adopt(tmp_path / ODD, tmp_path / "p.onnx", {"actions": [{"sizes": 2}]})
    assert rlserve.load(adoption).agent(deterministic=True).act([1]).action == 1


def test_your_own_checkpoint_is_restored(tmp_path):
    value = tf.Variable(1.0)
    checkpoint = rlserve.Checkpoint(trainer="mine", value=value)
    for prefix in (tmp_path / ODD / "plain", tmp_path / ODD / ODD, tmp_path / ODD):
        saved = checkpoint.save(prefix)
        value.assign(2.0)
        checkpoint.restore(saved)
        assert value == 1
