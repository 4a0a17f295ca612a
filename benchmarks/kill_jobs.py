"""The jobs that kills.py kills, each with what must hold afterwards. They work in the current folder."""

import contextlib
import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

import rlserve
from rlserve.cli import main
from rlserve.training.checkpoints.run_folder import checkpoints
from tests.support.faults import contents
from tests.support.originals import graph
from tests.support.policies import stored
from tests.support.training import TINY, curves

START, DONE = Path("../start"), Path("../done")
EVERY, STEPS = 32, 192
SETTINGS = TINY | {"epochs": 1, "save_freq": EVERY, "keep_checkpoints": 2, "eval_freq": EVERY, "eval_episodes": 1}
RECURRENT, LOG = stored("48-256-LSTM128-12"), Path("decisions.jsonl")


@dataclass(frozen=True)
class Job:
    """`check` is given what the job printed before it was killed. It raises if anything is amiss."""

    name: str
    share: int
    run: Callable[[], object]
    check: Callable[[str], None]


def make_start():
    """What every job finds, and beside it what those that write a policy come to when they are not killed."""
    with contextlib.redirect_stderr(io.StringIO()):
        rlserve.train("ppo", "CartPole-v1", **SETTINGS)
    theirs = graph("g (float[1,64] x) => (float[1,512] y) { y = MatMul(x, w) }", w=(64, 512))
    Path("theirs.onnx").write_bytes(theirs.SerializeToString())
    for folder, step, scale in ((Path(), EVERY, 1), (DONE, None, 2)):
        export("onnx", folder / "policy.onnx", step), export("savedmodel", folder / "saved", step)
        adopt(folder / "adopted.onnx", scale)
    rlserve.load(RECURRENT).agent(0, log=LOG).act(np.zeros(48))


def train(run_id, **how):
    rlserve.train("ppo", "CartPole-v1", run_id=run_id, **SETTINGS | {"steps": STEPS} | how)


def check_run(run_id, output, force=False):
    run = Path("models", run_id)
    for prefix in [*checkpoints(run).values(), *checkpoints(run / "best").values()]:
        reader = tf.train.load_checkpoint(str(prefix))
        assert len([reader.get_tensor(name) for name in reader.get_variable_to_shape_map()]) > 10
    for folder in (run, run / "best"):
        assert not (folder / "checkpoint").exists() or tf.train.latest_checkpoint(folder), "a dangling pointer"
    if (run / "config.json").exists():
        json.loads((run / "config.json").read_bytes())
    earlier = [] if force else list(range(EVERY, max(checkpoints(START / run), default=0) + 1, EVERY))
    announced = {*earlier, *map(int, re.findall(r"\[step=(\d+)\]", output))}
    last = max(checkpoints(run), default=None)
    assert not announced or (last >= max(announced) and checkpoints(run / "best")), "a checkpoint was lost"
    steps = (last or 0) + EVERY
    with contextlib.redirect_stderr(io.StringIO()):
        train(run_id, resume=last is not None, steps=steps)
    assert max(checkpoints(run)) == steps
    assert {*announced, steps} <= curves(run)["Losses/Loss"].keys(), "statistics were lost"
    for folder in (run, run / "best"):
        assert len(list(folder.glob("ckpt-*"))) == 2 * len(checkpoints(folder)), "half a checkpoint was not swept"


def export(format, out, step=None):
    rlserve.export("models/ppo", out, format=format, checkpoint=step)


def adopt(out, scale=2):
    rlserve.adopt("theirs.onnx", out, {"actions": [{"distribution": "deterministic", "scale": scale}]})


def policy_job(name, share, write, out, like):
    """It writes `out`, which must be as it was or else the whole policy `like`."""

    def identity(path):
        return rlserve.load(path).manifest["id"] if path.exists() else None

    def others(folder):
        return {key: data for key, data in contents(folder).items() if not key.startswith((out, ".rlserve-partial"))}

    def check(_):
        old, new = identity(START / out), identity(DONE / like)
        assert old != new
        assert identity(Path(out)) in (old, new), "the earlier policy was lost"
        assert others(Path()) == others(START), "another file changed"
        write(out)
        assert identity(Path(out)) == new

    return Job(name, share, partial(write, out), check)


def log(rows, calls, seed=1):
    """Prints how many decisions it has been given, after each call."""
    policy, obs = rlserve.load(RECURRENT), np.random.default_rng(seed).normal(size=(rows, 48))
    actor = policy.group(rows, seed, log=LOG) if rows > 1 else policy.agent(seed, log=LOG)
    for call in range(calls):
        actor.act(obs.squeeze())
        print(rows * (call + 1), flush=True)


def check_log(rows, output):
    given, before = max(map(int, output.split()), default=0), LOG.read_bytes()
    assert before.startswith((START / LOG).read_bytes())
    whole = map(json.loads, before.splitlines()[1 : given + 1])
    assert [(x["t"], x["id"]) for x in whole] == [divmod(n, rows) for n in range(given)], "a decision was lost"
    with contextlib.redirect_stdout(io.StringIO()):
        log(1, 3, seed=2)
    with contextlib.redirect_stdout(io.StringIO()) as replayed, contextlib.suppress(SystemExit):
        main(["replay", str(RECURRENT), str(LOG), "--json"])
    found = json.loads(replayed.getvalue())
    assert (found["differ"], LOG.read_bytes().startswith(before)) == (0, True)
    assert found["replayed"] + found["torn_lines"]["count"] == len(before.splitlines()) + 3
    assert found["torn_lines"]["count"] <= (not before.endswith(b"\n"))


def has_torn_line(folder):
    return not (folder / LOG).read_bytes().endswith(b"\n")


JOBS = [
    Job("train", 14, partial(train, "new"), partial(check_run, "new")),
    Job("train --resume", 26, partial(train, "ppo", resume=True), partial(check_run, "ppo")),
    Job("train --force", 10, partial(train, "ppo", force=True), partial(check_run, "ppo", force=True)),
    policy_job("export ONNX", 6, partial(export, "onnx"), "new.onnx", "policy.onnx"),
    policy_job("export ONNX over another", 14, partial(export, "onnx"), "policy.onnx", "policy.onnx"),
    policy_job("export a SavedModel", 6, partial(export, "savedmodel"), "new", "saved"),
    policy_job("export a SavedModel over another", 18, partial(export, "savedmodel"), "saved", "saved"),
    policy_job("adopt", 14, adopt, "new.onnx", "adopted.onnx"),
    policy_job("adopt over another", 32, adopt, "adopted.onnx", "adopted.onnx"),
    Job("log an agent", 16, partial(log, 1, 200), partial(check_log, 1)),
    Job("log a group", 44, partial(log, 400, 4), partial(check_log, 400)),
]
