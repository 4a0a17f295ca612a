"""Races `act`, with all its checks, against other ways to run the same network on one thread.

    python -m benchmarks.runtime_speed [--peers] [--plot docs/images/acting.png]

All take turns in short bursts. A speed-up is the median, over the turns, of a peer's time divided by rlserve's.
"""

import argparse
from pathlib import Path

import numpy as np

import rlserve
from benchmarks import peers
from benchmarks.by_hand import ByHand
from benchmarks.networks import CASES, LOG_STDDEV, build
from benchmarks.timing import Timing, race

BATCHES = (1, 64, 4096)
TARGETS = {"8-64-64-4": (20, 4, 2), "48-512-256-128-12": (6, 1.3, 1.1), "48-256-LSTM128-12": (6, 1.3, 1.1)}
NATIVE, REFERENCE, BY_HAND, FLOOR = "rlserve", "rlserve on onnxruntime", "onnxruntime by hand", "dense layers alone"


def one_cell(case, folder, rows, seconds, with_peers):
    """A Timing for each contender, by name."""
    inputs = list(np.random.default_rng(0).standard_normal((8, rows, case.inputs), np.float32))
    contenders = {}
    for name, engine in ((NATIVE, "native"), (REFERENCE, "onnxruntime")):
        policy = rlserve.load(case.policy(folder), engine=engine)
        actor = policy.agent(seed=0) if rows == 1 else policy.group(rows, seed=0)
        contenders[name] = actor.act, [obs[0] for obs in inputs] if rows == 1 else inputs
    settings = {"lstm": case.memory, "log_stddev": None if case.discrete else LOG_STDDEV}
    contenders[BY_HAND] = ByHand(case.bare(folder), rows, **settings).act, inputs
    if with_peers:
        contenders["OpenVINO by hand"] = peers.OnOpenVino(case.bare(folder), rows, **settings).act, inputs
        contenders["Stable-Baselines3"] = peers.on_stable_baselines3(case), inputs
    floor, repeats = peers.dense_layers_alone(case.policy(folder), rows)
    *timings, last = race([*contenders.values(), (floor, [None])], seconds)
    last = Timing(last.p50 / repeats, last.p99 / repeats, last.ratio / repeats)
    return dict(zip([*contenders, FLOOR], [*timings, last], strict=True))


def changing_batches(case, folder, seconds):
    """A group of 256 of which a different number acts on every call, against the peer at those sizes."""
    rng = np.random.default_rng(0)
    group = rlserve.load(case.policy(folder)).group(256, seed=0)
    peer = ByHand(case.bare(folder), 256, lstm=case.memory, log_stddev=None if case.discrete else LOG_STDDEV)
    subsets = [rng.permutation(256)[: rng.integers(1, 257)] for _ in range(16)]
    calls = [(rng.standard_normal((len(ids), case.inputs), np.float32), ids) for ids in subsets]
    h, c, rows = np.zeros((256, case.memory), np.float32), np.zeros((256, case.memory), np.float32), peer.rows

    def by_hand(_):
        for obs, ids in calls:
            peer.rows = rows[: len(ids)]
            if case.memory:
                peer.h, peer.c = h[ids], c[ids]
            peer.act(obs)
            if case.memory:
                h[ids], c[ids] = peer.h, peer.c

    def ours(_):
        for obs, ids in calls:
            group.act(obs, ids=ids)

    mine, theirs = race([(ours, [None]), (by_hand, [None])], seconds)
    return mine.p50 / len(calls), theirs.p50 / len(calls), theirs.ratio


def print_tables(results):
    names = [name for name in next(iter(results.values())) if name not in (NATIVE, FLOOR)]
    rivals = [BY_HAND, *(name for name in names if name != BY_HAND)]
    print(
        f"| network | batch | over {rivals[0]} | target | dense layers alone |",
        *(f"over {name} |" for name in rivals[1:]),
    )
    print("|---|" + "---:|" * (len(rivals) + 3))
    for (network, rows), cell in results.items():
        first, *others = (f"{cell[name].ratio:.3g} |" for name in rivals)
        target, floor = TARGETS[network][BATCHES.index(rows)], cell[BY_HAND].ratio / cell[FLOOR].ratio
        print(f"| {network} | {rows} | {first} {target} | {floor:.3g} |", *others)
    print(f"\n| network | batch | {FLOOR} |", *(f"{name} |" for name in (NATIVE, *rivals)))
    print("|---|" + "---:|" * (len(rivals) + 3))
    for (network, rows), cell in results.items():
        times = (f"{micro(cell[name].p50)} / {micro(cell[name].p99)} |" for name in (NATIVE, *rivals))
        print(f"| {network} | {rows} | {micro(cell[FLOOR].p50)} |", *times)


def micro(seconds):
    return f"{seconds * 1e6:,.0f}" if seconds >= 1e-4 else f"{seconds * 1e6:.3g}"


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(len(CASES), len(BATCHES), figsize=(12, 7), sharey=True, layout="constrained")
    for axis, ((network, rows), cell) in zip(axes.flat, results.items(), strict=True):
        names = [FLOOR, *(name for name in cell if name != FLOOR)]
        p50, p99 = np.array([(cell[name].p50, cell[name].p99) for name in names]).T * 1e6
        colours = [{NATIVE: "#0b6bcb", FLOOR: "#e3e6ea"}.get(name, "#a9b4c0") for name in names]
        axis.barh(names, p50, color=colours, log=True)
        axis.errorbar(p50[1:], names[1:], xerr=[0 * p50[1:], (p99 - p50)[1:]], fmt="none", ecolor="#333", lw=0.8)
        for name, median in zip(names, p50, strict=True):
            colour = "white" if name == NATIVE else "black"
            axis.text(0.96 * median, name, micro(median / 1e6), ha="right", va="center", fontsize=9, color=colour)
        axis.set(
            title=f"{network}, batch {rows}",
            xlim=(p50.min() / (p99.max() / p50.min()) ** 0.2 / 2, p99.max() * 1.2),
            ylim=(len(names) - 0.4, -0.6),
        )
        axis.tick_params(which="minor", labelbottom=False)
        axis.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("microseconds for one call, on a log scale: the bar and number are p50, and the line ends at p99")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5.0, help="for each cell")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--reuse", action="store_true", help="time the files that an earlier run exported")
    parser.add_argument("--peers", action="store_true", help="also OpenVINO and Stable-Baselines3")
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    arguments = parser.parse_args()
    folder, seconds = arguments.folder, arguments.seconds
    if not arguments.reuse:
        for case in CASES:
            build(case, folder)
    results = {
        (case.name, rows): one_cell(case, folder, rows, seconds, arguments.peers) for case in CASES for rows in BATCHES
    }
    print_tables(results)
    print(f"\n| network, 1 to 256 agents | {NATIVE} | {BY_HAND} | speed-up |\n|---|---:|---:|---:|")
    for case in CASES:
        ours, theirs, ratio = changing_batches(case, folder, seconds)
        print(f"| {case.name} | {micro(ours)} | {micro(theirs)} | {ratio:.3g} |")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
