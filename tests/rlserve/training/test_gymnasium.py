"""What Gymnasium's spaces, wrappers and workers really do."""

import contextlib
import multiprocessing
import os
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete

import rlserve
from rlserve.environments import blaming_env, make_env
from rlserve.environments.masks import read_masks
from rlserve.environments.spaces import control_period, describe_actions
from rlserve.training.config import PPOConfig
from rlserve.training.rollout.probe import probe
from rlserve.training.rollout.workers import RemoteEnvs, Subprocesses
from tests.support.envs import Spoiled


def int8(*values):
    return np.array(values, np.int8)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (Discrete(3, start=-1), int8(0, 1, 1)),
        (MultiBinary(3), int8(0, 1, 2)),
        (MultiBinary([2, 2]), int8([2, 0], [1, 1])),
        (MultiDiscrete([[2, 3], [2, 2]]), ((int8(0, 1), int8(1, 0, 1)), (int8(1, 0), int8(1, 1)))),
        (Dict({"a": MultiBinary(2), "b": Discrete(2)}), {"a": int8(1, 2), "b": int8(1, 0)}),
    ],
)
def test_a_mask_allows_what_the_space_itself_would_sample(space, mask):
    space.seed(0)
    sampled = np.any([gym.spaces.flatten(one_hot(space), space.sample(mask)) for _ in range(50)], axis=0)
    masks = read_masks(gym.Env(), {"action_mask": mask}, describe_actions(space))
    np.testing.assert_array_equal(np.concatenate([*masks.values()]), sampled)


def one_hot(space):
    """The same space, in a form that Gymnasium flattens to a flag for each choice."""
    if isinstance(space, Dict):
        return Dict({key: one_hot(each) for key, each in space.items()})
    return MultiDiscrete(np.full(space.shape, 2)) if isinstance(space, MultiBinary) else space


def test_the_control_period_counts_repeated_actions():
    env = gym.wrappers.RepeatAction(gym.make("Pendulum-v1"), 4)
    assert control_period(env) == pytest.approx(0.2)
    env = gym.wrappers.MaxAndSkipObservation(env, 3)
    assert control_period(env) == pytest.approx(0.6)
    env.dt = 0.5
    assert (control_period(env), control_period(gym.make("FrozenLake-v1"))) == (0.5, None)


def test_whatever_a_constructor_raises_is_an_input_error():
    with pytest.raises(rlserve.InputError, match=r"Cannot make .*KeyError: '5x5'. See .*frozen_lake.py"):
        make_env("FrozenLake-v1", {"map_name": "5x5"})


def refusal(make):
    spaces = probe(gym.make("CartPole-v1"), PPOConfig())
    with pytest.raises(rlserve.InputError) as caught, contextlib.ExitStack() as stack, blaming_env("Here"):  # noqa: PT012
        envs = RemoteEnvs(stack.enter_context(contextlib.closing(Subprocesses(1))), make, spaces)
        envs.reset([0])
        envs.step({"action__action": np.zeros(1, np.int32)})
    return str(caught.value)


def test_a_worker_that_dies_is_named():
    assert "process ended. It may have crashed" in refusal(lambda: Spoiled(1, lambda *_: os._exit(3)))


def test_a_worker_that_cannot_start_is_named():
    assert "__main__" in refusal(lambda: os._exit(1) if multiprocessing.parent_process() else gym.make("CartPole-v1"))


def test_a_workers_error_arrives_even_if_it_cannot_be_pickled():
    def fail(*_):
        raise RuntimeError("stuck", threading.Lock())

    assert "RuntimeError: ('stuck'" in refusal(lambda: Spoiled(1, fail))
