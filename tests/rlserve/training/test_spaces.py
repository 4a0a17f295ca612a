"""Whatever trains exports to both formats and acts alike in the runtime. What cannot is refused by name."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

import rlserve
from rlserve.environments.masks import read_masks
from rlserve.environments.spaces import describe_actions, describe_observations
from rlserve.training import weights
from rlserve.training.config import PPOConfig, SequenceEncoder
from rlserve.training.encoder import encode
from tests.support.envs import Spaces
from tests.support.graphs import assert_fit_for_a_gpu
from tests.support.training import TINY, stored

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
    "sequences": ("ppo", (WINDOWS, ARMS, 5, two_of_four), {"sequences": SEQUENCES, "activation": "silu"}),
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


@pytest.mark.parametrize("case", CASES)
def test_what_trains_acts_alike_in_both_formats(tmp_path, case):
    algorithm, arguments, settings = CASES[case]
    run = rlserve.train(algorithm, lambda: Spaces(*copy.deepcopy(arguments)), dir=tmp_path, **TINY | settings)
    paths = [rlserve.export(run, tmp_path / format, format=format) for format in ("onnx", "savedmodel")]
    assert_fit_for_a_gpu(paths[0])
    policies = [rlserve.load(path) for path in paths]
    assert policies[0].manifest["id"] == policies[1].manifest["id"]

    env, agents = Spaces(*arguments), [p.agent(0, temperature=1, extras=p.manifest["extras"]) for p in policies]
    obs, info = env.reset(seed=0)
    for _ in range(50):
        ours, theirs = (agent.act(obs, info.get("action_mask")) for agent in agents)
        for one, other in zip(*(tf.nest.flatten([d.action, d.extras]) for d in (ours, theirs)), strict=True):
            # A float16 action can round either way from float32 values that agree.
            np.testing.assert_allclose(one, other, atol=1e-5, rtol=1e-3 if one.dtype == np.float16 else 1e-5)
        obs, _, ended, _, info = env.step(ours.action)  # It checks the action's space, dtype, order and mask.
        if ended:
            obs, info = env.reset()
            for agent in agents:
                agent.reset()


def test_only_float_boxes_are_normalised_and_each_has_its_own_statistics(tmp_path):
    space = Dict({"a": Box(100, 102, (1,)), "b": Box(-1, 1, (2,)), "c": Discrete(3), "d": Box(0, 255, (2,), np.uint8)})
    variables = stored(rlserve.train("ppo", lambda: Spaces(space, ARMS), dir=tmp_path, **TINY))
    means = {name: value for name, value in variables.items() if "stats_obs" in name and name.endswith("_mean")}
    assert means == {
        "weights/stats_obs__a_mean": pytest.approx([101], abs=0.3),
        "weights/stats_obs__b_mean": pytest.approx([0, 0], abs=0.3),
    }
    assert variables["weights/actor_0_kernel"].shape == (1 + 2 + 3 + 2, 8)


def test_a_sequence_is_read_alike_when_learning_and_when_acting():
    config = PPOConfig(sequences={name: SequenceEncoder(**keys) for name, keys in SEQUENCES.items()})
    rng, entries = np.random.default_rng(0), describe_observations(WINDOWS)
    inputs = {
        "obs__prices": tf.constant(rng.normal(size=(5, 4, 2))),
        "obs__words": tf.constant(rng.integers(5, size=(5, 3))),
    }
    w = weights.lookup(weights.create(lambda w: encode(w, config, entries, inputs), 0))
    acting, learning = (encode(w, config, entries, inputs, learning=flag) for flag in (False, True))
    assert acting.shape == (5, 4 + 3 * 3)
    np.testing.assert_allclose(acting, learning, atol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "arguments", "settings", "message"),
    [
        ("ppo", (Dict({"chat": Text(5)}), ARMS), {}, "observation 'chat' is a Text space"),
        ("ppo", (VECTOR, Box(0, 3, (2,), np.int64)), {}, "Box of int64.* MultiDiscrete"),
        ("ppo", (VECTOR, Box(0, np.inf, (2,))), {"distribution": "beta"}, "needs finite bounds"),
        ("ppo", (VECTOR, ARMS), {"sequences": {"ob": {}}}, "Did you mean 'obs'"),
        ("ppo", (Discrete(3), ARMS), {"sequences": {"obs": {}}}, "not a sequence"),
        ("ppo", (VECTOR, ARMS), {"lessons": [{"parameters": {"lenght": 3}}]}, "Did you mean 'length'"),
        ("ppo", (VECTOR, ARMS, 5, lambda rng: [1, 0]), {}, "must be 4 values"),
        ("dqn", (VECTOR, VECTOR), {}, "dqn needs one Discrete action.*continuous"),
        ("dqn", (VECTOR, MultiDiscrete([2, 2])), {}, "dqn needs one Discrete action"),
        ("dqn", (VECTOR, ARMS), {"memory": "lstm"}, "memory='lstm' cannot be used"),
        ("bandit", (VECTOR, ARMS), {}, "one step long"),
        ("bandit", (Box(0, 255, (5, 5), np.uint8), ARMS, 1), {}, "cannot learn to encode images"),
    ],
)
def test_what_cannot_export_is_refused_before_anything_is_written(tmp_path, algorithm, arguments, settings, message):
    with pytest.raises(rlserve.InputError, match=message):
        rlserve.train(algorithm, lambda: Spaces(*arguments), dir=tmp_path, **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "given",
    [
        np.array([1, 0, 0, 1, 1, 1, 0]),
        {"fire": [1, 0], "move": ([0, 1], [1, 1, 0])},
        {"fire": np.array([True, False]), "move": np.array([0, 1, 1, 1, 0], np.int8), "turn": None},
    ],
)
@pytest.mark.parametrize("through_info", [True, False])
def test_masks_are_found_in_each_form(given, through_info):
    env = Spaces(VECTOR, Dict({"fire": Discrete(2), "move": MultiDiscrete([2, 3]), "turn": VECTOR}))
    if not through_info:
        env.action_masks = lambda: given
    masks = read_masks(env, {"action_mask": given} if through_info else {}, describe_actions(env.action_space))
    assert {name: mask.tolist() for name, mask in masks.items()} == {"fire": [1, 0], "move": [0, 1, 1, 1, 0]}
