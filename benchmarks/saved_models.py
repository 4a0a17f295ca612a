"""Trains PPO, SAC and DQN in Stable-Baselines3, and scores each beside the policy that is adopted from its `.zip`."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import rlserve

EPISODES = 20
SMALL = {"policy_kwargs": {"net_arch": [64, 64]}, "learning_rate": 2e-3, "batch_size": 128}
Q_LEARNING = {"train_freq": 64, "gradient_steps": 16, "target_update_interval": 128, "exploration_fraction": 0.2}
RUNS = [
    (PPO, "CartPole-v1", 16_000, {"n_steps": 512, "batch_size": 256, "learning_rate": 2e-3}),
    (SAC, "Pendulum-v1", 5_000, SMALL | {"tau": 0.02}),
    (DQN, "CartPole-v1", 20_000, SMALL | Q_LEARNING),
]


def main():
    torch.set_num_threads(1)
    print("| algorithm | environment | return in Stable-Baselines3 | adopted | largest gap in an episode |")
    for algorithm, env_id, steps, options in RUNS:
        with tempfile.TemporaryDirectory() as name:
            folder, env = Path(name), VecNormalize(make_vec_env(env_id, seed=0), norm_reward=False)
            model = algorithm("MlpPolicy", env, seed=0, **copy.deepcopy(options)).learn(steps)
            model.save(folder / "model.zip")
            env.save(folder / "vecnormalize.pkl")
            frozen = VecNormalize.load(folder / "vecnormalize.pkl", make_vec_env(env_id, 10, seed=1))
            frozen.training = False
            adopted = rlserve.Predictor(rlserve.load(rlserve.adopt(folder / "model.zip", folder / "policy.onnx")))
        theirs, ours = (
            np.array(evaluate_policy(*pair, EPISODES, return_episode_rewards=True)[0])
            for pair in ((model, frozen), (adopted, make_vec_env(env_id, 10, seed=1)))
        )
        gap = np.abs(ours - theirs).max()
        print(f"| {algorithm.__name__} | {env_id} | {theirs.mean():.2f} | {ours.mean():.2f} | {gap:.1g} |", flush=True)


if __name__ == "__main__":
    main()
