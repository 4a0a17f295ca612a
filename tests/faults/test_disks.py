"""A full disk and a read-only folder: one line that names the place and the cause, and nothing lost."""

import json
import os
import re
import subprocess
import sys
import threading

import numpy as np
import pytest

import rlserve
from rlserve.training.checkpoints import run_folder
from rlserve.training.monitoring.statistics import Statistics
from tests.support.bandit_logs import write_log
from tests.support.cli import ROOT
from tests.support.faults import contents, files_limited_to, leftovers, reachable_folder, read_only
from tests.support.inputs import batch, single
from tests.support.policies import stored

WRITERS = {
    "policy.onnx": "export models/bandit -o policy.onnx",
    "saved": "export models/bandit -o saved --format savedmodel",
    "adopted.onnx": "adopt theirs.onnx --spec spec.toml -o adopted.onnx",
    "vectors": "vectors policy.onnx -o vectors --steps 5",
    "models/bandit": "train bandit --resume --steps 128",
}


def assert_refused(result, place, cause):
    assert result.status == 2
    assert re.fullmatch(rf"error: Cannot write {place}\S*: [^\n]*{cause}\. [^\n]*\n", result.err), result.err


@pytest.mark.parametrize("place", WRITERS)
def test_a_full_disk(cli, copy_given, tmp_path, monkeypatch, place):
    monkeypatch.chdir(copy_given(tmp_path))
    before = contents(tmp_path)
    with files_limited_to(1500):
        result = cli(*WRITERS[place].split())
    assert_refused(result, place, "File too large")
    after = contents(tmp_path)
    for each in (before, after):  # A resumed run records its new settings.
        json.loads(each.pop("models/bandit/config.json"))
    assert {name: data for name, data in after.items() if not name.startswith("summaries/") and data} == before
    assert not leftovers(tmp_path)


def test_a_read_only_folder_is_read_but_not_written(cli, copy_given, monkeypatch):
    with reachable_folder() as folder:
        monkeypatch.chdir(copy_given(folder))
        for command in ("train bandit --resume --steps 64", "vectors policy.onnx -o v --steps 1", "check policy.onnx"):
            assert cli(*command.split()).status == 0  # The other user may not be able to import what these need.
        policy, before = rlserve.load("policy.onnx"), contents(folder)
        policy.agent(log=os.devnull), rlserve.export, rlserve.adopt
        with read_only(folder):
            for place, command in WRITERS.items():
                assert_refused(cli(*command.split()), place, "Permission denied")
            with pytest.raises(rlserve.Error, match=r"Cannot write the log .*Permission denied"):
                policy.agent(log="log")
            assert cli("check", "policy.onnx").status == 0
        assert contents(folder) == before


def test_a_run_that_cannot_be_replaced_keeps_its_statistics(cli, copy_given, monkeypatch):
    monkeypatch.setattr("rlserve.training.train.preset", lambda *_: {})  # The other user may not reach the presets.
    with reachable_folder() as folder:
        command = ["train", "bandit", "--env", "rlserve/WheelBandit-v0", "--steps", 32, "--force", "--dir", folder]
        (copy_given(folder) / "summaries/bandit").mkdir(parents=True)
        for path in ("models/bandit/.lock", "summaries/bandit/events.out.tfevents.1"):
            (folder / path).touch()
        assert cli("train", "bandit", "--resume", "--dir", folder).status == 0  # For its imports, as above.
        before = contents(folder)
        for path in ("models/bandit/.lock", "summaries/bandit"):
            (folder / path).chmod(0o777)
        with read_only(folder / "models", but=".lock"):
            assert_refused(cli(*command), "", "Permission denied")
        assert contents(folder) == before


def test_an_export_does_not_replace_a_pipe(cli, copy_given, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_given(tmp_path))
    os.mkfifo("adopted.onnx")
    assert "is a device or a pipe" in cli(*WRITERS["adopted.onnx"].split()).err
    assert (tmp_path / "adopted.onnx").is_fifo()


def test_statistics_fail_in_the_callers_thread(tmp_path):
    threads, statistics = threading.active_count(), Statistics(tmp_path, 0)
    statistics.open()
    with files_limited_to(100), pytest.raises(rlserve.Error, match=r"Cannot write .*tfevents.*File too large"):
        statistics.write(1)
    assert threading.active_count() <= threads


def test_a_full_scratch_folder_is_named_before_a_run_is_replaced(cli, copy_given, tmp_path):
    flags = write_log(rlserve.load(ROOT / "tests/frozen/0.1.0/logs/bandit.onnx"), copy_given(tmp_path), 0, 20)
    with files_limited_to(500):
        result = cli("train", "bandit", *flags, "--dir", tmp_path, "--force")
    assert_refused(result, "", "File too large")
    assert list(run_folder.checkpoints(tmp_path / "models/bandit")) == [64]


def test_output_that_does_not_fit_is_an_error(tmp_path):
    command = [sys.executable, "-m", "rlserve", "inspect", stored("gaussian"), "--contract"]
    with (tmp_path / "out").open("w") as out, files_limited_to(50):
        environment = os.environ | {"PYTHONUNBUFFERED": "", "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True, env=environment)
    assert done.returncode == 2
    assert done.stderr == "error: Cannot write the output: File too large.\n"


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
@pytest.mark.parametrize("rows", [None, 3])
def test_a_call_that_does_not_fit_in_the_log_changes_neither_it_nor_the_agents(cli, tmp_path, engine, rows):
    policy, rng, log = rlserve.load(stored("recurrent"), engine=engine), np.random.default_rng(0), tmp_path / "log"
    actor = policy.group(rows, 1, log=log) if rows else policy.agent(1, log=log)

    def act():
        return actor.act(*(batch(rng, rows) if rows else single(rng)))

    for _ in range(2):
        act()
    actor.reset()
    before = actor.snapshot(), log.read_bytes()
    for room in range(0, 300 * (rows or 1), 29):
        with files_limited_to(len(before[1]) + room), pytest.raises(rlserve.Error, match="Cannot write the log"):
            act()
        assert (actor.snapshot(), log.read_bytes()) == before
    act()
    last = json.loads(log.read_text().splitlines()[-1])
    assert (last["t"], last["reset"]) == (2, True)
    assert cli("replay", stored("recurrent"), log).out == f"{3 * (rows or 1)} decisions replayed, 0 differ.\n"
