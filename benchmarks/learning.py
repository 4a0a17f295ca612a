"""Trains every algorithm on its tasks from five seeds, and scores each run through its exported file.

    python -m benchmarks.learning [--only WORD] [--plot docs/images/learning.png]

A score is the mean deterministic return of 100 episodes, whose seeds played no part in training or in
choosing a best checkpoint. Finished runs are kept in --folder, so the command can be stopped and run again.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import gymnasium as gym
import numpy as np

import rlserve
from rlserve.environments import make_env
from rlserve.evaluation.episodes import play

SEEDS = range(5)
BLIND, MAZE, PENDULUM = "rlserve/CartPoleNoVelocity-v0", "rlserve/Maze-v0", "Pendulum-v1"
LINEAR, WHEEL = "rlserve/LinearBandit-v0", "rlserve/WheelBandit-v0"

gym.register("PoleWithoutPreset-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=500)


@dataclass(frozen=True)
class Task:
    panel: str
    variant: str
    algorithm: str
    env: str
    steps: int
    target: str
    settings: dict = field(default_factory=dict)

    @property
    def name(self):
        return f"{self.panel}, {self.variant}" if self.variant else self.panel


TASKS = [
    Task("PPO CartPole", "preset", "ppo", "CartPole-v1", 100_000, ">= 475"),
    Task("PPO CartPole", "defaults", "ppo", "PoleWithoutPreset-v0", 100_000, ">= 475"),
    Task("PPO CartPole, no velocities", "LSTM", "ppo", BLIND, 200_000, ">= 475", {"memory": "lstm"}),
    Task("PPO CartPole, no velocities", "GRU", "ppo", BLIND, 200_000, ">= 475", {"memory": "gru"}),
    Task("PPO CartPole, no velocities", "no memory", "ppo", BLIND, 200_000, "< 200"),
    *(
        Task("PPO Pendulum", name, "ppo", PENDULUM, 200_000, ">= -200", {"distribution": name})
        for name in ("gaussian", "tanh_gaussian", "beta")
    ),
    Task("PPO Acrobot", "", "ppo", "Acrobot-v1", 300_000, ">= -100"),
    Task("PPO Taxi, masked", "", "ppo", "Taxi-v4", 300_000, ">= 7"),
    Task("PPO Catch (image)", "", "ppo", "rlserve/Catch-v0", 100_000, ">= 0.9"),
    Task("PPO Courier (mixed actions)", "", "ppo", "rlserve/Courier-v0", 50_000, ">= 0.95"),
    Task("PPO Maze (sparse)", "plain", "ppo", MAZE, 100_000, "< 1"),
    Task("PPO Maze (sparse)", "curiosity", "ppo", MAZE, 100_000, ">= 1", {"curiosity": 1.0}),
    Task("PPO Maze (sparse)", "curriculum", "ppo", MAZE, 100_000, ">= 1", {"config": "examples/maze_curriculum.toml"}),
    Task("SAC Pendulum", "", "sac", PENDULUM, 20_000, ">= -200"),
    *(
        Task("DQN CartPole", name, "dqn", "CartPole-v1", 100_000, ">= 475", {"exploration": name})
        for name in ("epsilon_greedy", "soft_q", "parameter_noise")
    ),
    Task("DQN CartPole", "C51", "dqn", "CartPole-v1", 100_000, ">= 475", {"distributional": True}),
    Task("DQN Acrobot", "", "dqn", "Acrobot-v1", 100_000, ">= -100"),
    *(Task("Linear bandit", a, "bandit", LINEAR, 32_000, "< 5", {"agent": a}) for a in ("linucb", "thompson")),
    *(Task("Wheel bandit", a, "bandit", WHEEL, 32_000, "< 15", {"agent": a}) for a in ("epsilon_greedy", "boltzmann")),
]


class Lawful(gym.Wrapper):
    """Fails the run on an action that the mask forbids."""

    def reset(self, **options):
        obs, self.info = super().reset(**options)
        return obs, self.info

    def step(self, action):
        if "action_mask" in self.info and not self.info["action_mask"][action]:
            raise AssertionError(f"the forbidden action {action} was taken")
        *results, self.info = super().step(action)
        return *results, self.info


def regret(env, choose, decisions=20_000):
    env.reset(seed=1000)
    return np.mean([env.step(choose(env.reset()[0]))[4]["regret"] for _ in range(decisions)])


def run(job):
    task, seed, cache = job
    if cache.exists():
        return
    settings = {"steps": task.steps, "seed": seed, "save_freq": task.steps, "summary_freq": task.steps // 20}
    settings |= task.settings | ({} if task.algorithm == "dqn" else {"eval_freq": 0})
    env, log = Lawful(make_env(task.env, {})), io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stderr(log):
            trained = rlserve.train(task.algorithm, task.env, dir=folder, **settings)
        # DQN's last weights are often not its best, so it ships its best checkpoint. The others ship their last.
        chosen = "best" if task.algorithm == "dqn" else "last"
        policy = rlserve.load(rlserve.export(trained, Path(folder, "policy.onnx"), checkpoint=chosen))
    tag = "Bandit/Regret" if task.algorithm == "bandit" else "Environment/Cumulative Reward"
    steps, curve = np.array(re.findall(rf"\[step=(\d+)\] {tag} = (\S+)\.\n", log.getvalue()), float).T
    if task.algorithm == "bandit":  # Regret, in percent of a uniform policy's. The file acts by its own rule.
        agent, rng = policy.agent(seed), np.random.default_rng(0)
        uniform = regret(env, lambda obs: rng.integers(env.action_space.n))
        curve *= 100 / uniform
        result = {"score": curve[-2:].mean(), "file": 100 * regret(env, lambda obs: agent.act(obs).action) / uniform}
    else:
        episodes = play(policy, env, episodes=100, seed=1000, deterministic=True, max_steps=1000)
        result = {"score": np.mean([episode.total_reward for episode in episodes])}
    cache.write_text(json.dumps(result | {"steps": steps.tolist(), "curve": curve.tolist()}))


def print_table(results):
    print("| task | steps | scores of seeds 0 to 4 | target | met by |\n|---|---:|---|---:|---:|")
    for task, runs in results:
        for key in [key for key in ("score", "file") if key in runs[0]]:
            scores, (relation, limit) = [each[key] for each in runs], task.target.split()
            met = sum((score >= float(limit)) == (relation == ">=") for score in scores)
            name = task.name + (": last tenth" if key == "score" else ": file") * (task.algorithm == "bandit")
            cells = [name, f"{task.steps // 1000}k", ", ".join(f"{s:.4g}" for s in scores)]
            print("|", " | ".join([*cells, task.target, str(met)]), "|")


def plot(results, path):
    from matplotlib.figure import Figure

    panels = list(dict.fromkeys(task.panel for task, _ in results))
    figure = Figure(figsize=(15, 2.7 * -(-len(panels) // 5)), layout="constrained")
    axes = {panel: figure.add_subplot(-(-len(panels) // 5), 5, 1 + i, title=panel) for i, panel in enumerate(panels)}
    for task, runs in results:
        steps = np.array(runs[0]["steps"])
        curves = np.array([np.interp(steps, each["steps"], each["curve"]) for each in runs])
        ax = axes[task.panel]
        ax.plot(steps / 1000, np.median(curves, axis=0), label=task.variant or None)
        ax.fill_between(steps / 1000, curves.min(axis=0), curves.max(axis=0), alpha=0.2)
        ax.set(xlabel="thousand steps", ylabel="regret, % of uniform" if task.algorithm == "bandit" else "return")
        ax.spines[["top", "right"]].set_visible(False)
        if task.variant:
            ax.legend(fontsize="small", frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the tasks whose name has this in it")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks/learning"))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--plot", type=Path, help="draw the learning curves into this file")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    tasks = [task for task in TASKS if arguments.only in task.name]

    def cache(task, seed):
        return arguments.folder / f"{re.sub(r'[^A-Za-z0-9]+', '-', task.name)}-{seed}.json"

    with multiprocessing.get_context("spawn").Pool(arguments.workers) as pool:
        pool.map(run, [(task, seed, cache(task, seed)) for task in tasks for seed in SEEDS], chunksize=1)
    results = [(task, [json.loads(cache(task, seed).read_text()) for seed in SEEDS]) for task in tasks]
    print_table(results)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
