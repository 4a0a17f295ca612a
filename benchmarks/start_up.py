"""What a cold process pays, against bare onnxruntime, and whether memory stays flat while acting.

    python -m benchmarks.start_up

It uses the files that `benchmarks.runtime_speed` exported, and reads memory from /proc, so it needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rlserve
from benchmarks.networks import CASES

PEAK = "\nprint(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"
OURS = "import numpy, rlserve; rlserve.load({path!r}).agent().act(numpy.zeros({inputs}, 'f'))"
BARE = """import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession({path!r}, options)
session.run(None, {{x.name: numpy.zeros((1, x.shape[1]), 'f') for x in session.get_inputs()}})"""


def race(ours, theirs, turns):
    """Runs two commands in turn. Gives each one's median seconds and last output, and the median ratio."""
    times, outputs = np.zeros((turns + 1, 2)), ["", ""]
    with tempfile.TemporaryDirectory() as cache:
        # Both get compiled bytecode, as an installed package has, and neither starts onnxruntime's telemetry.
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
        environment |= {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPYCACHEPREFIX": cache}
        for turn in range(turns + 1):
            for side, command in enumerate((ours, theirs)):
                start = time.perf_counter()
                outputs[side] = subprocess.check_output([sys.executable, *command], text=True, env=environment)
                times[turn, side] = time.perf_counter() - start
    return np.median(times[1:], axis=0), outputs, np.median(times[1:, 0] / times[1:, 1])


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def growth(act, calls):
    """Megabytes gained between the first tenth of the calls and the last."""
    for call in range(calls):
        if call == calls // 10:
            before = resident_megabytes()
        act()
    return resident_megabytes() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()
    folder, turns = arguments.folder, arguments.turns

    print("| first action | rlserve | bare onnxruntime | time ratio | memory ratio |\n|---|---|---|---:|---:|")
    for case in CASES:
        ours = OURS.format(path=str(case.policy(folder)), inputs=case.inputs) + PEAK
        seconds, peaks, ratio = race(["-c", ours], ["-c", BARE.format(path=str(case.bare(folder))) + PEAK], turns)
        cells = [f"{each * 1e3:.0f} ms, {int(peak) / 1e3:.0f} MB" for each, peak in zip(seconds, peaks, strict=True)]
        print(f"| {case.name} | {' | '.join(cells)} | {ratio:.2f} | {int(peaks[0]) / int(peaks[1]):.2f} |", flush=True)

    small, contract = CASES[0].policy(folder), folder / "contract.json"
    contract.write_bytes(subprocess.check_output([sys.executable, "-m", "rlserve", "inspect", small, "--contract"]))
    seconds, _, ratio = race(
        ["-m", "rlserve", "check", small, "--against", contract], ["-c", "import onnxruntime"], turns
    )
    print(f"\ncheck --against a contract: {seconds[0] * 1e3:.0f} ms, {ratio:.2f} times importing onnxruntime")

    rng, policy = np.random.default_rng(0), rlserve.load(CASES[2].policy(folder))
    agent, group, obs = policy.agent(0), policy.group(256, 0), rng.standard_normal((256, 48), np.float32)

    def some():
        ids = rng.permutation(256)[: rng.integers(1, 257)]
        group.act(obs[: len(ids)], ids=ids)

    print(f"memory gained over a million decisions of one agent: {growth(lambda: agent.act(obs[0]), 10**6):.2f} MB")
    print(f"and over 10,000 calls of a group, each of a random size up to 256: {growth(some, 10_000):.2f} MB")


if __name__ == "__main__":
    main()
