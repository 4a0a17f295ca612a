"""A step in C++ and in Node, against the bare onnxruntime call there: python -m benchmarks.hosts"""

import json
import tempfile
from pathlib import Path

import numpy as np

from rlserve.vectors import write_vectors
from tests.hosts import build
from tests.support.cli import ROOT
from tests.support.policies import stored

POLICIES = ["8-64-64-4", "48-256-LSTM128-12", "recurrent", "beta_lstm"]
ROUNDS = 600


def cell(cost):
    ours, bare = (np.array(cost[side]["us"][ROUNDS // 3 :]) for side in ("rlserve", "bare"))  # After warming up.
    return f"{np.median(ours):.0f} µs, {np.median(ours / bare):.2f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        driver = build.build_against_the_installed_package(ROOT / "runtime/cpp/test", folder, "-O2") / "driver"
        print("| policy | C++ | Node |\n|---|---|---|")
        for name in POLICIES:
            path = write_vectors(stored(name), folder, steps=1, seed=0)[0]
            in_cpp = build.in_cpp(driver, "cost", stored(name), json.loads(path.read_text()) | {"rounds": ROUNDS})
            in_node = json.loads(build.run("node", build.JS / "test/cost.js", stored(name), path, ROUNDS))
            print(f"| {name} | {cell(in_cpp)} | {cell(in_node)} |", flush=True)
