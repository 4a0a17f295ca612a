"""One tiny training run for every kind of policy that the trainer makes."""

import copy
from collections import OrderedDict

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import rlserve
from tests.support.envs import Spaces
from tests.support.training import TINY

VECTOR = Box(-1, 1, (3,))
NESTED = Dict(
    OrderedDict(
        [
            ("Pos/xy", Box(-5, 5, (2, 2), np.float64)),
            ("camera", Box(0, 255, (6, 7, 3), np.uint8)),
            ("pos_xy", Tuple([Discrete(3, start=-1), MultiDiscrete([2, 4], start=[5, 0]), MultiBinary(2)])),
            ("count", Box(0, 9, (), np.int32)),
        ]
    )
)
MIXED = Dict(
    OrderedDict(
        [
            ("turn", Box(-0.1, 0.3, (2,), np.float64)),
            ("keys", MultiBinary([2, 2])),
            (
                "arm",
                Tuple([Discrete(3, start=10), Box(0, 10, (2, 1), np.float16), MultiDiscrete([3, 2], start=[-1, 1])]),
            ),
        ]
    )
)
WINDOWS = Dict({"prices": Box(-1, 1, (4, 2)), "words": MultiDiscrete([5, 5, 5])})
SEQUENCES = {"prices": {"cell": "lstm", "size": 4}, "words": {"cell": "gru", "size": 3, "outputs": "all"}}
ARMS = Discrete(4, start=2)
OFF_POLICY = {"warmup_steps": 16, "updates": 2}


def two_of_four(rng):
    return rng.permutation([1, 1, 0, 0]).astype(np.int8)


CASES = {
    "nested": ("ppo", (NESTED, MIXED), {"curiosity": 0.1, "layer_norm": True}),
    "beta lstm": ("ppo", (VECTOR, MIXED), {"distribution": "beta", "memory": "lstm", "sequence_length": 4}),
    "tanh gru": (
        "ppo",
        (VECTOR, Box(-2, 2, ())),
        {"distribution": "tanh_gaussian", "memory": "gru", "activation": "elu"},
    ),
    "masked lstm": ("ppo", (VECTOR, ARMS, 5, two_of_four), {"memory": "lstm", "sequence_length": 4}),
    "sequences": ("ppo", (WINDOWS, ARMS, 5, two_of_four), {"sequences": SEQUENCES, "activation": "silu"}),
    "sac": (
        "sac",
        (Dict({"now": NESTED, **WINDOWS}), Dict({"grip": Box(-2, 2, ()), "turn": MIXED["turn"]})),
        {"sequences": SEQUENCES, **OFF_POLICY},
    ),
    "stacked frames": ("dqn", (Box(0, 255, (2, 40, 40), np.uint8), ARMS), OFF_POLICY),
    "c51": ("dqn", (NESTED, ARMS, 5, two_of_four), {"distributional": True, "exploration": "soft_q", **OFF_POLICY}),
    "noisy": (
        "dqn",
        (WINDOWS, ARMS, 5, two_of_four),
        {"exploration": "parameter_noise", "sequences": SEQUENCES, **OFF_POLICY},
    ),
    "linucb": ("bandit", (Tuple([VECTOR, Discrete(2)]), ARMS, 1, two_of_four), {}),
    "thompson": ("bandit", (VECTOR, ARMS, 1, two_of_four), {"agent": "thompson"}),
    "boltzmann": ("bandit", (Box(0, 255, (5, 5), np.uint8), ARMS, 1), {"agent": "boltzmann", **OFF_POLICY}),
}


def train(case, folder):
    algorithm, arguments, settings = CASES[case]
    return rlserve.train(algorithm, lambda: Spaces(*copy.deepcopy(arguments)), dir=folder, **TINY | settings)
