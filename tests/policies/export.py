"""Writes this folder anew: every kind of policy that rlserve exports, and the networks that the benchmark times."""

import shutil
import tempfile

import gymnasium as gym

import rlserve
from benchmarks import networks
from rlserve_runtime.support.extras import prepare_tensorflow
from tests.support.policies import MODELS, stored

BALANCING = {"steps": 50_000, "eval_freq": 0, "save_freq": 50_000}


class Reversed(gym.Wrapper):
    """As if the environment's own code had changed, which no manifest records."""

    def reset(self, **options):
        obs, info = super().reset(**options)
        return obs[::-1], info

    def step(self, action):
        obs, *rest = super().step(action)
        return obs[::-1], *rest


if __name__ == "__main__":
    prepare_tensorflow("Exporting the tests' policies")
    from tests.support import kinds, models
    from tests.support.training import TINY

    for name in MODELS:
        model, spec = getattr(models, name)()
        rlserve.export(model, stored(name), spec)
    for name in ("ten_classes", "wider"):  # `others/` holds those that are no new kind.
        model, spec = getattr(models, name)()
        rlserve.export(model, stored(f"others/{name}"), spec)
    for name in kinds.CASES:
        with tempfile.TemporaryDirectory() as folder:
            rlserve.export(kinds.train(name, folder), stored(name))
    trained = {
        "pole": ("ppo", "CartPole-v1", TINY | {"memory": "lstm"}),
        "pole_0": ("ppo", lambda: gym.make("CartPole-v1"), BALANCING),
        "pole_1": ("ppo", lambda: gym.make("CartPole-v1"), BALANCING | {"seed": 1}),
        "pole_reversed": ("ppo", lambda: Reversed(gym.make("CartPole-v1")), BALANCING),
        "novice": ("bandit", "rlserve/LinearBandit-v0", {"steps": 32, "eval_freq": 0}),
    }
    for name, (algorithm, env, settings) in trained.items():
        with tempfile.TemporaryDirectory() as folder:
            rlserve.export(rlserve.train(algorithm, env, dir=folder, **settings), stored(f"others/{name}"))
    for case, place in zip(networks.CASES, ("", "others/", ""), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            networks.build(case, folder)
            shutil.copy(case.policy(folder), stored(place + case.name))
