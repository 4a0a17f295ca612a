"""On the linear bandit: one round through a live server, the intervals' coverage, and memory on a long log.

python -m benchmarks.off_policy [round] [coverage] [memory]
"""

import contextlib
import io
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import rlserve
from rlserve.cli import main
from tests.support.bandit_logs import value_and_regret, write_log
from tests.support.server import replace, served, until

ENV = "rlserve/LinearBandit-v0"
MEASURED = """
import atexit, re, sys
from rlserve.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main(sys.argv[1:])
"""


def cli(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
    assert status == 0, out.getvalue()
    return out.getvalue()


def one_round(first, folder):
    live, log, rewards = Path(shutil.copy(first, folder / "live.onnx")), folder / "live.jsonl", folder / "live.csv"
    env = gym.make(ENV)
    env.reset(seed=0)
    with served(live, "--epsilon", 0.1, "--log", log, "--poll", 0.1) as server, rewards.open("w", 1) as file:

        def regret(count=2000):
            total = 0
            for _ in range(count):
                reply = server.act(obs=env.reset()[0].tolist())
                _, reward, _, _, info = env.step(reply["action"])
                print(reply["decision_id"], reward, sep=",", file=file)
                total += info["regret"]
            return total / count

        print("decision_id,reward", file=file)
        before = regret()
        cli("train", "bandit", "--logs", log, "--rewards", rewards, "--dir", folder, "--run-id", "round")
        cli("export", folder / "models/round", "-o", folder / "next.onnx")
        cli("check", folder / "next.onnx", "--against", live)
        replace(live, (folder / "next.onnx").read_bytes())
        until(lambda: server.metric('rlserve_swaps_total{result="swapped"}'))
        print(f"Regret a decision, at epsilon 0.1: {before:.1f} before the round, {regret():.1f} after.")


def coverage(first, folder):
    policy = rlserve.load(first)
    cli("train", "bandit", *write_log(policy, folder, 1000, 500, epsilon=0.5), "--dir", folder, "--run-id", "judged")
    judged = rlserve.export(folder / "models/judged", folder / "judged.onnx")
    truth, _ = value_and_regret(rlserve.load(judged), 4_000_000, epsilon=0.1)
    found = [
        json.loads(cli("eval", judged, *write_log(policy, folder, seed, 2000, epsilon=0.5), "--epsilon", 0.1, "--json"))
        for seed in range(200)
    ]
    for key in ("ips", "snips"):
        covered = sum(each[key]["low"] <= truth <= each[key]["high"] for each in found)
        mean = np.mean([each[key]["value"] for each in found])
        print(f"{key}: {covered} of 200 intervals cover {truth:.2f}. The estimates average {mean:.2f}.")


def memory(first, folder):
    for count in (250_000, 1_000_000):
        flags = write_log(rlserve.load(first), folder, count, count, epsilon=0.5)
        began = time.perf_counter()
        out = subprocess.check_output([sys.executable, "-c", MEASURED, "eval", first, *flags], text=True)
        assert f"{count:,} of {count:,} decisions" in out
        size, peak = flags[1].stat().st_size / 1e6, int(out.split()[-1]) * 1.024e-3
        print(f"{count:,} lines, {size:.0f} MB: peak memory {peak:.0f} MB, {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    parts = {"round": one_round, "coverage": coverage, "memory": memory}
    with tempfile.TemporaryDirectory() as scratch:
        run = rlserve.train("bandit", ENV, dir=scratch, steps=32, eval_freq=0)
        novice = rlserve.export(run, Path(scratch, "first.onnx"))
        for name in sys.argv[1:] or parts:
            parts[name](novice, Path(scratch))
