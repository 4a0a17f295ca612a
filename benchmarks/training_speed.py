"""Races PPO against Stable-Baselines3 at equal settings, on CartPole and one thread.

    pip install torch==2.13.0 stable-baselines3
    python -m benchmarks.training_speed

Each run is a new process, timed from after its imports to the end. So rlserve's time includes converting the
network and compiling the update. The two take turns, and the figure is the median ratio.
"""

import argparse
import subprocess
import sys

import numpy as np

SETTINGS = {
    "8 environments, 32-step rollouts, 20 epochs of 256": {"envs": 8, "rollout": 32, "epochs": 20, "batch": 256},
    "1 environment, 2048-step rollouts, 10 epochs of 64": {"envs": 1, "rollout": 2048, "epochs": 10, "batch": 64},
}

OURS = """
import tempfile, time
import rlserve
from rlserve_runtime.support.extras import prepare_tensorflow
prepare_tensorflow("The benchmark")
import rlserve.training.loop
start = time.perf_counter()
with tempfile.TemporaryDirectory() as folder:
    rlserve.train("ppo", "CartPole-v1", dir=folder, steps={steps}, envs={envs}, rollout_steps={rollout},
                  epochs={epochs}, batch_size={batch}, gamma=0.98, gae_lambda=0.8, learning_rate=1e-3, eval_freq=0,
                  learning_rate_schedule="constant", clip_schedule="constant")
print(time.perf_counter() - start)
"""

THEIRS = """
import time, torch, torch._dynamo
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
torch.set_num_threads(1)
start = time.perf_counter()
envs = VecNormalize(make_vec_env("CartPole-v1", {envs}, seed=0), gamma=0.98)
PPO("MlpPolicy", envs, n_steps={rollout}, n_epochs={epochs}, batch_size={batch}, gamma=0.98, gae_lambda=0.8,
    learning_rate=1e-3, seed=0, device="cpu").learn({steps})
print(time.perf_counter() - start)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=49_152)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()

    def rate(code, settings):
        command = [sys.executable, "-c", code.format(steps=arguments.steps, **settings)]
        return arguments.steps / float(subprocess.run(command, capture_output=True, check=True).stdout)

    print("| settings | rlserve, steps/s | Stable-Baselines3, steps/s | ratio |\n|---|---:|---:|---:|")
    for name, settings in SETTINGS.items():
        ours, theirs = np.array([[rate(code, settings) for code in (OURS, THEIRS)] for _ in range(arguments.turns)]).T
        print(
            f"| {name} | {np.median(ours):,.0f} | {np.median(theirs):,.0f} | {np.median(ours / theirs):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
