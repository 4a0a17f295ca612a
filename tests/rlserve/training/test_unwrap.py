"""An unwrapped export on the bare environment acts as the plain export does under Gymnasium's own wrappers."""

import copy
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import rlserve
from rlserve.environments.unwrapping import describe_unwrapping
from tests.support.envs import Spaces
from tests.support.graphs import assert_fit_for_a_gpu
from tests.support.training import TINY

LOPSIDED = Box(np.float32([1, -30]), np.float32([2, 50]))
PARTS = Dict({"a": Box(1, 3, (2, 2)), "b": Tuple([Discrete(3, start=-1), MultiDiscrete([2, 3]), MultiBinary(2)])})


def stack(size, padding="reset"):
    return lambda env: w.FrameStackObservation(env, size, padding_type=padding)


def clip(env):
    return w.TransformObservation(env, lambda obs: np.clip(obs, -0.5, 0.25), env.observation_space)


def rescale(kind, low, high):
    return lambda env: kind(env, np.float32(low), np.float32(high))


class Recorded(Spaces):
    def step(self, action):
        self.action = action
        return super().step(self.action_space.sample())


def wrapped(observations, wrappers):
    return functools.reduce(lambda env, wrap: wrap(env), wrappers, Recorded(*copy.deepcopy([observations, LOPSIDED])))


CASES = {
    "boxes": (
        LOPSIDED,
        [rescale(w.RescaleObservation, -1, 1), rescale(w.RescaleAction, -1, 1), clip, w.ClipAction, stack(3)],
        {"memory": "gru"},
    ),
    "stacked parts": (PARTS, [stack(2, "zero"), w.RecordEpisodeStatistics, w.FlattenObservation], {}),
    "flat then stacked": (
        PARTS,
        [w.FlattenObservation, lambda env: w.DtypeObservation(env, np.float64), stack(3, "zero"), stack(2)],
        {},
    ),
    "filtered": (
        Tuple([LOPSIDED, Discrete(2), Box(0, 1, ())]),
        [lambda env: w.FilterObservation(env, [2, 0]), rescale(w.RescaleAction, 0, 1)],
        {"distribution": "beta"},
    ),
    "images": (Box(0, 255, (30,), np.uint8), [lambda env: w.ReshapeObservation(env, (5, 6)), stack(2)], {}),
}


@pytest.mark.parametrize("case", [pytest.param(x, marks=[pytest.mark.slow] * (x != "boxes")) for x in CASES])
def test_the_bare_environment_gets_the_same_actions(tmp_path, case):
    observations, wrappers, settings = CASES[case]
    run = rlserve.train("ppo", lambda: wrapped(observations, wrappers), dir=tmp_path, **TINY | settings)
    plain, bare = (rlserve.load(rlserve.export(run, tmp_path / f"{x}.onnx", unwrap=x)) for x in (False, True))

    assert rlserve.check(bare, env=lambda: wrapped(observations, []), strict=True).ok
    assert (bare.engine, bare.manifest["wrappers"]) == ("native", [])
    assert_fit_for_a_gpu(tmp_path / "True.onnx")
    envs = [wrapped(observations, wrappers), wrapped(observations, [])]
    agents = [policy.agent(0, extras="value") for policy in (plain, bare)]
    for episode in range(3):
        seen = [env.reset(seed=episode)[0] for env in envs]
        for _ in range(5):
            decisions = [agent.act(obs) for agent, obs in zip(agents, seen, strict=True)]
            seen = [env.step(decision.action)[0] for env, decision in zip(envs, decisions, strict=True)]
            np.testing.assert_allclose(*(env.unwrapped.action for env in envs), atol=1e-4)
            np.testing.assert_allclose(*(decision.extras["value"] for decision in decisions), atol=1e-5)
        for agent in agents:
            agent.reset()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "savedmodel"])
def test_eval_takes_the_folded_wrappers_off_the_runs_environment(tmp_path, cli, format):
    run = rlserve.train("sac", "StackedPendulum-v0", dir=tmp_path, warmup_steps=16, updates=1, **TINY)
    assert cli("export", run, "-o", tmp_path / "bare", "--unwrap", "--format", format).status == 0
    rlserve.export(run, tmp_path / "plain")
    results = [
        cli("eval", tmp_path / name, "--episodes", 1, *flags).out.split()[3]
        for name, *flags in (["plain"], ["bare"], ["bare", "--env", "Pendulum-v1"])
    ]
    assert list(map(float, results)) == pytest.approx([float(results[0])] * 3, rel=1e-3)


@pytest.mark.slow
def test_the_wrappers_of_a_vector_environment_are_folded_too(tmp_path):
    envs = w.vector.RescaleAction(gym.make_vec("Pendulum-v1", 2, "sync", wrappers=[stack(2)]), *np.float32([0, 1]))
    run = rlserve.train("ppo", envs, dir=tmp_path, **TINY)
    assert len(rlserve.load(rlserve.export(run, tmp_path / "p")).manifest["wrappers"]) == 2
    assert rlserve.check(rlserve.export(run, tmp_path / "p", unwrap=True), env="Pendulum-v1", strict=True).ok


@pytest.mark.parametrize(
    "unknown",
    [lambda env: w.RepeatAction(env, 2), lambda env: w.TransformObservation(env, np.tanh, env.observation_space)],
)
def test_a_wrapper_that_is_not_understood_stays_with_all_inside_it(tmp_path, unknown):
    inner = [stack(2), unknown]
    run = rlserve.train("ppo", lambda: wrapped(LOPSIDED, [*inner, stack(3)]), dir=tmp_path, **TINY)
    with pytest.warns(UserWarning, match=r"must keep \w+, FrameStackObservation, which cannot be folded"):
        policy = rlserve.load(rlserve.export(run, tmp_path / "p.onnx", unwrap=True))
    assert policy.manifest["observations"][0]["shape"] == [2, 2]
    assert rlserve.check(policy, env=lambda: wrapped(LOPSIDED, inner), strict=True).ok


def test_a_transform_that_keeps_statistics_is_not_tried_on_extreme_values():
    seen = []

    def centred(obs):
        seen.append(obs)
        return obs - np.mean(seen) - 1

    assert describe_unwrapping(w.TransformObservation(wrapped(LOPSIDED, []), centred, None)).folded == ()
    assert np.abs(seen).max() < 2
