import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rlserve
from rlserve_runtime.engines.tensorflow import engine
from tests.support.cli import ROOT, python
from tests.support.policies import stored

LSTM = stored("48-256-LSTM128-12")

FORKING = """
import gc, os, signal, sys, numpy, rlserve
policy, obs = rlserve.load(sys.argv[1], engine=sys.argv[2], threads=3), numpy.ones((300, 48), "f")
group, unused = policy.group(300, 0), rlserve.load(sys.argv[1], engine=sys.argv[2], threads=3).agent()
group.act(obs)
children = [os.fork(), os.fork()]  # Four processes, one of them a grandchild.
signal.alarm(60)
sums = [each.act(obs).action.sum() for each in (group, policy.group(300, 1))]
os.write(1, b"%f %f\\n" % tuple(sums))
if children[0] == 0:  # The others leave it to the interpreter's exit.
    del group, policy, unused
    gc.collect()
while children[1]:
    try:
        assert os.wait()[1] == 0
    except ChildProcessError:
        break
"""

FORKING_WHILE_LOGGING = """
import os, signal, sys, threading, rlserve
policy, done = rlserve.load(sys.argv[1]), threading.Event()
inherited, busy = (policy.agent(1, id=id, log=sys.argv[2]) for id in ("child", "thread"))
def play():
    while not done.is_set():
        busy.act([1] * 4)
thread = threading.Thread(target=play)
inherited.act([1] * 4), thread.start()
for _ in range(20):
    if not os.fork():
        signal.alarm(30), inherited.act([1] * 4), os._exit(0)
    if os.wait()[1]:
        os._exit(1)
done.set(), thread.join(), print(busy.t + 21)
"""

WITHOUT_POSIX = """
import os, pathlib, sys
import filelock, numpy, onnxruntime
sys.modules["fcntl"] = sys.modules["resource"] = None
del os.fork, os.register_at_fork
import rlserve
from rlserve_exporters import atomic
rlserve.load(sys.argv[1], engine="onnxruntime", threads=2).agent(log=sys.argv[2] + "/log").act([1] * 4)
atomic.write_bytes(pathlib.Path(sys.argv[2], "p"), b"new")
"""


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
def test_forked_children_of_a_policy_with_threads_act_as_the_parent_and_exit(engine):
    lines = python(FORKING, LSTM, engine).splitlines()
    assert (len(lines), len(set(lines))) == (4, 1)


def test_a_child_forked_while_a_thread_logs_can_log(cli, tmp_path):
    count = int(python(FORKING_WHILE_LOGGING, stored("gaussian"), tmp_path / "log"))
    assert cli("replay", stored("gaussian"), tmp_path / "log").out == f"{count:,} decisions replayed, 0 differ.\n"


def test_a_saved_model_refuses_a_forked_child(monkeypatch):
    agent = rlserve.load(ROOT / "tests/frozen/0.1.0/saved").agent()
    monkeypatch.setattr(engine, "_first_user", lambda: 0)
    with pytest.raises(rlserve.DeviceError, match="forked"):
        agent.act([0] * 4)


def test_acting_logging_and_writing_need_no_fcntl_and_no_fork(tmp_path):
    python(WITHOUT_POSIX, stored("gaussian"), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "p"]
    assert json.loads((tmp_path / "log").read_bytes())["t"] == 0


@pytest.mark.parametrize(("engine", "threads"), [("auto", 2), ("onnxruntime", 1), ("onnxruntime", 2)])
def test_threads_on_one_policy_and_one_log_each_act_as_if_alone(cli, tmp_path, engine, threads):
    obs, interval = np.random.default_rng(0).standard_normal((16, 8, 48), np.float32), sys.getswitchinterval()

    def play(policy, index, log=None):
        """Each kind of call needs a program of its own, which the threads race to prepare."""
        group, agent = policy.group(8, index, log=log), policy.agent(index, id="lone", log=log)
        sampling = [{"temperature": (index + step) % 3 / 2} for step in range(4)]
        return [[*group.act(obs[index], **each).action, agent.act(obs[index, 0], **each).action] for each in sampling]

    shared, alone = (rlserve.load(LSTM, engine=engine, threads=threads) for _ in range(2))
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(16) as pool:
            together = list(pool.map(lambda index: play(shared, index, tmp_path / "log"), range(16)))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_array_equal(together, [play(alone, index) for index in range(16)])
    assert cli("replay", LSTM, tmp_path / "log").out == "576 decisions replayed, 0 differ.\n"
