"""On the linear bandit: one round through a live server, the intervals' coverage, and memory on a long log.

python -m benchmarks.off_policy [round] [coverage] [memory] [--seeds FIRST COUNT]
"""

import argparse
import contextlib
import functools
import io
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import rlserve
from rlserve.cli import main
from rlserve.logs.estimators import Batch, compare
from tests.support.bandit_logs import ARMS, contexts, write_log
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


class Scenario(NamedTuple):
    """`means` turns the linear bandit's mean rewards [B, 5] into its own, and `draw` adds noise to the chosen ones."""

    decisions: int
    means: Callable
    draw: Callable


def lift(linear):
    """From 0 to 2, and higher for a context's better arms."""
    return 1 + np.tanh((linear - linear.mean(axis=1, keepdims=True)) / 100)


def happens(rng, chances):
    return (rng.random(len(chances)) < chances).astype(np.float64)


SCENARIOS = {
    "linear": Scenario(2000, lambda x: x, lambda rng, means: means + rng.normal(0, 0.01, len(means))),
    "clicks": Scenario(5000, lambda x: 0.02 * lift(x), happens),
    "purchases": Scenario(
        5000, lambda x: 0.1 * lift(x), lambda rng, means: happens(rng, means) * rng.lognormal(-0.5, 1, len(means))
    ),
}


def chances(policy, epsilon, size):
    group = policy.group(size, 0, epsilon=epsilon, extras=["probs__action"])
    return lambda obs: group.act(obs).extras["probs__action"]


def true_values(played, rounds=80, size=50_000):
    """Each scenario's value of each policy and epsilon, from the arms' true means over the same fresh contexts."""
    rng, totals, policies = np.random.default_rng(2**40), defaultdict(float), [chances(*each, size) for each in played]
    for _ in range(rounds):
        obs = contexts(rng, size)
        probs = np.stack([policy(obs) for policy in policies])
        for name, scenario in SCENARIOS.items():
            totals[name] += np.einsum("pba,ba->p", probs, scenario.means(obs @ ARMS.T)) / (rounds * size)
    return totals


def comparisons(logger, policies, scenario, seed):
    """Compares the policies on the log that `write_log` would write, and again with rewards that ignore the action."""
    rng, count = np.random.default_rng(seed), scenario.decisions
    obs = contexts(rng, count)
    decision, means = logger.group(count, seed, epsilon=0.5).act(obs), scenario.means(obs @ ARMS.T)
    taken, propensities = decision.action[:, None], np.exp(decision.log_prob, dtype=np.float64)
    probs = np.stack([policy(obs) for policy in policies], axis=1)
    for chosen in (np.take_along_axis(means, taken, axis=1)[:, 0], means[:, 0]):
        log = Batch(obs, taken, propensities, np.ones(count, bool), scenario.draw(rng, chosen), probs)
        yield compare(Batch(*(x[start : start + 2048] for x in log)) for start in range(0, count, 2048))


def coverage(first, folder, seeds):
    """The novice logs at epsilon 0.5. At 0.1, a trained policy is estimated, and the novice is checked against it."""
    novice = rlserve.load(first)
    flags = write_log(novice, folder, 1000, 500, epsilon=0.5)
    cli("train", "bandit", *flags, "--dir", folder, "--run-id", "judged")
    judged = rlserve.export(folder / "models/judged", folder / "judged.onnx")
    played = [(rlserve.load(judged), 0.1), (novice, 0.1), (novice, 0.5)]
    for name, (value, worse_value, logged) in true_values(played).items():
        scenario = SCENARIOS[name]
        policies = [chances(*each, scenario.decisions) for each in played[:2]]
        found, ties = zip(*(comparisons(novice, policies, scenario, seed) for seed in seeds), strict=True)
        if name == "linear":  # Only the files are skipped, which would take most of the time.
            flags = write_log(novice, folder, seeds[0], scenario.decisions, epsilon=0.5)
            printed = json.loads(cli("eval", judged, *flags, "--epsilon", 0.1, "--json"))
            np.testing.assert_allclose(list(printed["dr"].values()), list(vars(found[0].old.dr).values()), rtol=1e-5)
        print(f"{name}: {len(seeds):,} logs of {scenario.decisions:,} decisions")
        truths = dict.fromkeys(("ips", "snips", "dr"), value) | dict.fromkeys(("gain", "dr_gain"), value - logged)
        for key, truth in (truths | {"logged": logged}).items():
            print_coverage(key, [getattr(each.old, key) for each in found], truth)
        print_coverage("gate", [each.gain for each in found], worse_value - value)
        for case, results in ((f"{(value - worse_value) / abs(value):.0%} worse", found), ("as good", ties)):
            unjudged = np.array([bool(each.old.doubts or each.new.doubts) for each in results])
            dropped = np.array([each.worse for each in results]) & ~unjudged
            print(
                f"  A policy that is {case}: {dropped.mean():.1%} fail as worse, {unjudged.mean():.1%} as not judged."
            )


def print_coverage(name, intervals, truth):
    value, low, high = np.array([[each.value, each.low, each.high] for each in intervals]).T
    covered, below = np.mean((low <= truth) & (truth <= high)), np.mean(high < truth)
    print(
        f"  {name:8} {covered:.1%} cover {truth:.4g}, and {below:.1%} are below. "
        f"The estimates average {value.mean():.4g}, with a deviation of {value.std():.3g}."
    )


def memory(first, folder):
    for count in (250_000, 1_000_000):
        flags = write_log(rlserve.load(first), folder, count, count, epsilon=0.5)
        began = time.perf_counter()
        out = subprocess.check_output([sys.executable, "-c", MEASURED, "eval", first, *flags], text=True)
        assert f"{count:,} of {count:,} decisions" in out
        size, peak = flags[1].stat().st_size / 1e6, int(out.split()[-1]) * 1.024e-3
        print(f"{count:,} lines, {size:.0f} MB: peak memory {peak:.0f} MB, {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 1000), metavar=("FIRST", "COUNT"))
    given = parser.parse_args()
    seeded = functools.partial(coverage, seeds=range(given.seeds[0], sum(given.seeds)))
    parts = {"round": one_round, "coverage": seeded, "memory": memory}
    with tempfile.TemporaryDirectory() as scratch:
        run = rlserve.train("bandit", ENV, dir=scratch, steps=32, eval_freq=0)
        novice = rlserve.export(run, Path(scratch, "first.onnx"))
        for name in given.parts or parts:
            parts[name](novice, Path(scratch))
