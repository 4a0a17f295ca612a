"""Time and memory for ten times the usual agents, actions, weights and log lines: python -m benchmarks.scaling

Each job runs in a new process, small and large by turns. Time is the processor's, and the least of three runs.
Memory is how far the resident set rose above where it stood, which Linux reports.
"""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rlserve
from rlserve.cli import app
from tests.support.bandit_logs import write_log
from tests.support.cli import ROOT
from tests.support.originals import graph

STEPS, RUNS = 20, 3


def agents(count, folder, measure):
    policy = rlserve.load(ROOT / "tests/policies/48-256-LSTM128-12.onnx")
    obs = np.ones((count, 48), np.float32)
    group = measure("make a group, and act 3 times", lambda: _acted(policy.group(count, 0), obs, 3))
    measure("snapshot and restore", lambda: policy.restore(group.snapshot()))


def actions(count, folder, measure):
    _adopt_load_and_act(128, count, folder, measure)


def weights(count, folder, measure):
    _adopt_load_and_act(count // (128 + 4), 4, folder, measure)


def lines(count, folder, measure):
    path = ROOT / "tests/frozen/0.1.0/logs/bandit.onnx"
    policy = rlserve.load(path)
    flags = measure("write", lambda: write_log(policy, folder, 0, count, epsilon=0.5))
    for name, arguments in (("replay", ["replay", path, flags[1]]), ("estimate", ["eval", path, *flags])):
        measure(name, lambda arguments=arguments: app(list(map(str, arguments)), standalone_mode=False))


JOBS = ((agents, 10_000), (actions, 1_000), (weights, 1_000_000), (weights, 10_000_000), (lines, 20_000))


def _adopt_load_and_act(hidden, choices, folder, measure):
    rng = np.random.default_rng(0)
    first, second = (rng.standard_normal((a, b), np.float32) / a**0.5 for a, b in ((128, hidden), (hidden, choices)))
    text = f"g (float[N, 128] x) => (float[N, {choices}] y) {{ h = MatMul (x, a)  t = Tanh (h)  y = MatMul (t, b) }}"
    (folder / "theirs.onnx").write_bytes(graph(text, a=first, b=second).SerializeToString())
    adopt = rlserve.adopt
    measure("adopt", lambda: adopt(folder / "theirs.onnx", folder / "p.onnx", {"actions": [{"sizes": choices}]}))
    policy = measure("load", lambda: rlserve.load(folder / "p.onnx"))
    obs = rng.standard_normal((64, 128), np.float32)
    measure(f"64 agents act {STEPS} times", lambda: _acted(policy.group(64, 0), obs, STEPS))


def _acted(group, obs, steps):
    for _ in range(steps):
        group.act(obs)
    return group


def _megabytes(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _child(job, count):
    found = {}

    def measure(name, work):
        ctypes.CDLL(None).malloc_trim(0)  # Or memory that an earlier part freed would hide this one's.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, start = _megabytes("VmRSS"), time.process_time()
        result = work()
        found[name] = (time.process_time() - start, _megabytes("VmHWM") - before)
        return result

    with tempfile.TemporaryDirectory() as folder:
        globals()[job](int(count), Path(folder), measure)
    print(json.dumps(found))


def _run(job, count):
    command = [sys.executable, "-m", "benchmarks.scaling", job.__name__, str(count)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])


def main():
    print("| ten times the | job | seconds | ratio | MB | ratio |\n|---|---|---|---|---|---|")
    for job, count in JOBS:
        runs = [[_run(job, size) for size in (count, 10 * count)] for _ in range(RUNS)]
        for name in runs[0][0]:
            (t1, m1), (t10, m10) = np.min([[side[name] for side in run] for run in runs], axis=0)
            grew = f"{m10 / m1:.1f}" if m1 >= 1 else ""  # Less is lost in the allocator's rounding.
            times = f"{t1:.2g} to {t10:.2g} | {t10 / t1:.1f}"
            print(f"| {count:,} {job.__name__} | {name} | {times} | {m1:.0f} to {m10:.0f} | {grew} |", flush=True)


if __name__ == "__main__":
    _child(*sys.argv[1:]) if sys.argv[1:] else main()
