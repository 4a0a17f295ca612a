"""Races PPO and SAC against Stable-Baselines3 at equal settings, on one thread.

    pip install 'gymnasium[mujoco]'
    python -m benchmarks.training_speed [--only WORD]

Each run is a new process, and the two sides take turns, with seeds 0, 1 and 2. The steady rate leaves out a run's
first steps, in which rlserve converts its network and compiles its update. The whole run starts after the imports.
Both include rlserve's checkpoints. A ratio is the median over the turns.
"""

import argparse
import contextlib
import multiprocessing
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np


@dataclass(frozen=True)
class Race:
    name: str
    algorithm: str
    env: str
    first: int
    steps: int
    settings: dict


PPO = {"gamma": 0.98, "gae_lambda": 0.8, "learning_rate": 1e-3}
SAC = {"learning_rate": 1e-3, "warmup_steps": 1000}
RACES = [
    Race(
        "PPO, 8 environments, 32-step rollouts, 20 epochs of 256",
        *("ppo", "CartPole-v1", 2048, 49_152),
        PPO | {"envs": 8, "rollout_steps": 32, "epochs": 20, "batch_size": 256},
    ),
    Race(
        "PPO, 1 environment, 2048-step rollouts, 10 epochs of 64",
        *("ppo", "CartPole-v1", 2048, 24_576),
        PPO | {"envs": 1, "rollout_steps": 2048, "epochs": 10, "batch_size": 64},
    ),
    Race(
        "SAC, rlserve's defaults: 128-128, batches of 128",
        *("sac", "Hopper-v5", 1280, 49_920),
        SAC | {"envs": 4, "rollout_steps": 8, "updates": 32, "hidden": [128, 128], "batch_size": 128},
    ),
    Race(
        "SAC, Stable-Baselines3's network: 256-256, batches of 256",
        *("sac", "Hopper-v5", 1280, 2560),
        SAC | {"envs": 4, "rollout_steps": 8, "updates": 32, "hidden": [256, 256], "batch_size": 256},
    ),
]


class FirstLine:
    """Stands in for stderr, and notes when the first statistics come."""

    at = None

    def write(self, text):
        if self.at is None and text.startswith("[step="):
            self.at = time.perf_counter()

    def flush(self):
        pass

    def isatty(self):
        return False


def ours(race, seed):
    """Returns the times of the start, of the end of the first steps and of the end, and the policy's return."""
    import rlserve
    from rlserve_runtime.support.extras import prepare_tensorflow

    prepare_tensorflow("The benchmark")
    import rlserve.training.loop

    settings = {"steps": race.steps, "summary_freq": race.first, "eval_freq": 0, "learning_rate_schedule": "constant"}
    settings |= race.settings | ({"clip_schedule": "constant"} if race.algorithm == "ppo" else {})
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(FirstLine()) as log:
        start = time.perf_counter()
        run = rlserve.train(race.algorithm, race.env, dir=folder, seed=seed, **settings)
        end = time.perf_counter()
        agent = rlserve.load(rlserve.export(run, Path(folder, "policy.onnx"))).agent(deterministic=True)
    return start, log.at, end, mean_return(race.env, lambda obs: agent.act(obs).action)


def theirs(race, seed):
    import stable_baselines3 as sb3
    import torch
    import torch._dynamo
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    own, start = dict(race.settings), time.perf_counter()
    envs = make_vec_env(race.env, own.pop("envs"), seed)
    envs = VecNormalize(envs, norm_reward=race.algorithm == "ppo", gamma=own.get("gamma", 0.99))
    if race.algorithm == "ppo":
        kind, names = sb3.PPO, {"rollout_steps": "n_steps", "epochs": "n_epochs"}
    else:
        kind = sb3.SAC
        names = {"rollout_steps": "train_freq", "updates": "gradient_steps", "warmup_steps": "learning_starts"}
        own["policy_kwargs"] = {"net_arch": own.pop("hidden")}
    model = kind("MlpPolicy", envs, seed=seed, device="cpu", **{names.get(key, key): own[key] for key in own})
    model.learn(race.first)
    middle = time.perf_counter()
    model.learn(race.steps - race.first, reset_num_timesteps=False)
    end = time.perf_counter()
    return (
        start,
        middle,
        end,
        mean_return(race.env, lambda x: model.predict(envs.normalize_obs(x), None, None, True)[0]),
    )


def mean_return(env_id, choose, episodes=10):
    env, total = gym.make(env_id), 0.0
    for episode in range(episodes):
        (obs, _), ended = env.reset(seed=1000 + episode), False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(choose(obs))
            total, ended = total + reward, terminated or truncated
    return total / episodes


def call(side, *arguments):
    return side(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the races whose name has this in it")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    print("| settings | steps | rlserve, steps/s | Stable-Baselines3 | ratio | of the whole run | returns | theirs |")
    print("|---|---:|---:|---:|---:|---:|---|---|")
    for race in (each for each in RACES if arguments.only in each.name):
        jobs = [(side, race, seed) for seed in range(arguments.turns) for side in (ours, theirs)]
        with multiprocessing.get_context("spawn").Pool(arguments.workers, maxtasksperchild=1) as pool:
            results = pool.starmap(call, jobs, chunksize=1)
        start, middle, end, returns = np.reshape(results, (-1, 2, 4)).T
        rates, whole = (race.steps - race.first) / (end - middle), end - start
        cells = [race.name, f"{race.steps:,}", *(f"{rate:,.0f}" for rate in np.median(rates, axis=1))]
        cells += [f"{np.median(rates[0] / rates[1]):.2f}", f"{np.median(whole[1] / whole[0]):.2f}"]
        print("|", " | ".join(cells + [", ".join(f"{x:.0f}" for x in side) for side in returns]), "|", flush=True)


if __name__ == "__main__":
    main()
