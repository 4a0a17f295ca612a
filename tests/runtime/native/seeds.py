"""Writes plans for the fuzzer to start from: python -m tests.runtime.native.seeds FOLDER."""

import sys
from pathlib import Path

from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.bytecode import Plan
from tests.support.random_graphs import random_graph, random_image_graph

if __name__ == "__main__":
    for seed in range(300):
        compiler = Compiler((random_graph(seed, count=1 + seed % 2) if seed % 3 else random_image_graph(seed))[0])
        plan = Plan(compiler.graph({}, list(compiler.outputs))).encode()
        if len(plan) <= 4096:
            Path(sys.argv[1], f"seed-{seed}").write_bytes(plan)
