"""Whatever trains exports to both formats and acts alike in the runtime. What cannot is refused by name."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text

import rlserve
from rlserve.environments.masks import read_masks
from rlserve.environments.spaces import describe_actions, describe_observations
from rlserve.training.config import PPOConfig, SequenceEncoder
from rlserve.training.nn import weights
from rlserve.training.nn.encoder import encode
from tests.support.envs import Spaces
from tests.support.graphs import assert_fit_for_a_gpu, assert_stored_for_gpu_tests
from tests.support.kinds import ARMS, CASES, SEQUENCES, VECTOR, WINDOWS, train
from tests.support.training import TINY, stored, train_and_load


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_what_trains_acts_alike_in_both_formats(tmp_path, case):
    run, arguments = train(case, tmp_path), CASES[case][1]
    paths = [rlserve.export(run, tmp_path / format, format=format) for format in ("onnx", "savedmodel")]
    assert_fit_for_a_gpu(paths[0])
    assert_stored_for_gpu_tests(paths[0], case)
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
        ("sac", (VECTOR, ARMS), {}, "sac needs Box actions"),
        ("sac", (VECTOR, Box(0, np.inf, (2,))), {}, "sac needs finite bounds"),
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


@pytest.mark.parametrize("agent", ["linucb", "thompson"])
def test_a_bandit_whose_arms_are_tied_exports(tmp_path, agent):
    def make():
        space = gym.spaces.Dict({"age": gym.spaces.Box(0, 1, (2,)), "country": gym.spaces.Discrete(3)})
        return gym.wrappers.TransformReward(Spaces(space, gym.spaces.Discrete(4), 1), lambda _: 0.0)

    policy = train_and_load(tmp_path, "bandit", make, agent=agent, steps=32)
    decision = policy.decide({"age": [0.5, 0.5], "country": 1}, id=0, deterministic=True, extras=["params__action"])
    assert decision.extras["params__action"][decision.action] == decision.extras["params__action"].max()
