"""Writes plans for the fuzzer to start from: python -m tests.runtime.native.seeds FOLDER."""

import sys
from pathlib import Path

from rlserve_runtime.engines.native.engine import NativeEngine
from tests.support.random_graphs import random_graph

if __name__ == "__main__":
    for seed in range(300):
        engine = NativeEngine(random_graph(seed, count=1 + seed % 2)[0], 1)
        plan = engine.lower({}, list(engine.outputs)).encode()
        if len(plan) <= 4096:
            Path(sys.argv[1], f"seed-{seed}").write_bytes(plan)
