"""Races `act`, with all its checks, against hand-written onnxruntime on one thread.

    python -m benchmarks.runtime_speed

The two take turns in short bursts, so that a noisy machine slows both. The figure is the median, over the
turns, of the peer's time divided by rlserve's.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np

import rlserve
from benchmarks.by_hand import ByHand
from benchmarks.networks import CASES, LOG_STDDEV, build

TARGETS = {1: 1.3, 64: 1.0, 4096: 0.9}


def burst(call, inputs):
    start = time.perf_counter()
    for each in inputs:
        call(each)
    return (time.perf_counter() - start) / len(inputs)


def race(ours, our_inputs, theirs, their_inputs, seconds):
    """Median seconds for each call of ours and of theirs, and the median ratio."""
    calls = max(2, int(0.01 / min(burst(theirs, their_inputs) for _ in range(2))))
    mine, peers = (list(itertools.islice(itertools.cycle(x), calls)) for x in (our_inputs, their_inputs))
    turns = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(turns) < 15:
        turns.append((burst(ours, mine), burst(theirs, peers)))
    our_times, their_times = np.array(turns[2:]).T
    return np.median(our_times), np.median(their_times), np.median(their_times / our_times)


def changing_batches(case, folder, seconds):
    """A group of 256 of which a different number acts on every call, against the peer at those sizes."""
    rng = np.random.default_rng(0)
    group = rlserve.load(case.policy(folder)).group(256, seed=0)
    peer = ByHand(case.bare(folder), 256, lstm=case.lstm, log_stddev=None if case.discrete else LOG_STDDEV)
    subsets = [rng.permutation(256)[: rng.integers(1, 257)] for _ in range(16)]
    calls = [(rng.standard_normal((len(ids), case.inputs), np.float32), ids) for ids in subsets]
    h, c, rows = np.zeros((256, case.lstm), np.float32), np.zeros((256, case.lstm), np.float32), peer.rows

    def by_hand(_):
        for obs, ids in calls:
            peer.rows = rows[: len(ids)]
            if case.lstm:
                peer.h, peer.c = h[ids], c[ids]
            peer.act(obs)
            if case.lstm:
                h[ids], c[ids] = peer.h, peer.c

    def ours(_):
        for obs, ids in calls:
            group.act(obs, ids=ids)

    mine, theirs, ratio = race(ours, [None], by_hand, [None], seconds)
    return mine / len(calls), theirs / len(calls), ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each cell")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--reuse", action="store_true", help="time the files that an earlier run exported")
    arguments = parser.parse_args()
    print("| network | batch | rlserve, µs | by hand, µs | speed-up | target |\n|---|---:|---:|---:|---:|---:|")
    for case in CASES:
        if not arguments.reuse:
            build(case, arguments.folder)
        policy = rlserve.load(case.policy(arguments.folder))
        results = {}
        for rows in TARGETS:
            inputs = list(np.random.default_rng(0).standard_normal((8, rows, case.inputs), np.float32))
            spread = None if case.discrete else LOG_STDDEV
            peer = ByHand(case.bare(arguments.folder), rows, lstm=case.lstm, log_stddev=spread)
            actor = policy.agent(seed=0) if rows == 1 else policy.group(rows, seed=0)
            our_inputs = [obs[0] for obs in inputs] if rows == 1 else inputs
            results[rows] = race(actor.act, our_inputs, peer.act, inputs, arguments.seconds)
        results["1 to 256, changing"] = changing_batches(case, arguments.folder, arguments.seconds)
        for rows, (ours, theirs, ratio) in results.items():
            cells = f"{ours * 1e6:,.1f} | {theirs * 1e6:,.1f} | {ratio:.2f} | {TARGETS.get(rows, '')}"
            print(f"| {case.name} | {rows} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
