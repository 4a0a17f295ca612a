"""SAC's losses against PyTorch's, and what it learns on tasks with known answers."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
import torch
from gymnasium.spaces import Box

from rlserve.training.algorithms import sac
from rlserve.training.config import SACConfig
from rlserve.training.nn.network import create_variables
from rlserve.training.nn.optimizer import LOSS
from rlserve.training.rollout.probe import probe
from tests.support.envs import Aim, Spaces, Treadmill
from tests.support.training import curves, mean_return, train_and_load


def papers_gradients(weights, target, batch):
    """Takes each of the paper's three losses apart, and differentiates it for its own weights alone."""
    w = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    target, batch = ({name: torch.tensor(x) for name, x in each.items()} for each in (target, batch))

    def layers(w, first, last, x):
        hidden = torch.relu(x @ w[f"{first}_kernel"] + w[f"{first}_bias"])
        return hidden @ w[f"{last}_kernel"] + w[f"{last}_bias"]

    def critics(w, obs, action):
        x = torch.cat([obs, action], 1)
        return torch.cat([layers(w, f"{n}_critic_0", f"{n}_critic_value", x) for n in ("first", "second")], 1)

    def act(obs, normals):
        mean, log_stddev = layers(w, "actor_0", "actions", obs).chunk(2, 1)
        draw = mean + log_stddev.exp() * normals
        density = torch.distributions.Normal(mean, log_stddev.exp()).log_prob(draw) - torch.log(1 - draw.tanh() ** 2)
        return draw.tanh(), density.sum(1)

    obs, following, temperature = batch["obs__obs"], batch["next/obs__obs"], w["log_temperature"].exp()
    action, log_prob = act(following, batch["normals"][0])
    later = critics(target, following, action).amin(1) - temperature * log_prob
    errors = critics(w, obs, batch["draw__action"].tanh()) - (batch["rewards"] + batch["discounts"] * later)[:, None]
    action, log_prob = act(obs, batch["normals"][1])
    losses = {
        "critic": 0.5 * errors.square().sum(1).mean(),
        "act": (temperature * log_prob - critics(w, obs, action).amin(1)).mean(),
        "temperature": -(w["log_temperature"] * (log_prob - 2)).mean(),
    }
    return {
        name: torch.autograd.grad(loss, w[name], retain_graph=True)[0].numpy()
        for word, loss in losses.items()
        for name in w
        if word in name
    }


def test_the_one_loss_has_the_gradients_of_the_papers_three():
    config, rng = SACConfig(hidden=(5,), normalize=False), np.random.default_rng(0)
    network = sac.network(config, probe(Spaces(Box(-1, 1, (3,)), Box(0, 7, (2,))), config))
    variables = create_variables(network, 0)
    learner = sac.SAC(config, network, variables)
    variables |= learner.saved["critics"]
    for variable in (*variables.values(), *learner.saved["target"].values()):
        variable.assign(0.3 * rng.normal(size=variable.shape))
    shapes = {"obs__obs": (9, 3), "next/obs__obs": (9, 3), "draw__action": (9, 2), "normals": (2, 9, 2)}
    shapes |= {"rewards": (9,), "discounts": (9,)}
    batch = {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}

    with tf.GradientTape() as tape:
        loss = learner.losses(variables, tf.nest.map_structure(tf.constant, batch))[LOSS]
    ours = tape.gradient(loss, variables)

    arrays = ({name: x.numpy() for name, x in each.items()} for each in (variables, learner.saved["target"]))
    theirs = papers_gradients(*arrays, batch)
    assert theirs.keys() == ours.keys()
    for name, gradient in theirs.items():
        np.testing.assert_allclose(ours[name], gradient, atol=1e-5, err_msg=name)


QUICK = {"hidden": [32, 32], "batch_size": 64, "learning_rate": 5e-3, "warmup_steps": 200, "jit": True}


@pytest.mark.slow
def test_it_aims_in_the_environments_units_and_its_entropy_settles_on_the_target(tmp_path):
    policy = train_and_load(tmp_path, "sac", Aim, steps=4000, summary_freq=800, target_entropy=-1.5, **QUICK)
    assert mean_return(policy, Aim()) > -0.3  # Ignoring the observation gets -1.5.
    assert curves(tmp_path / "models/sac")["Policy/Entropy"][4000] == pytest.approx(-1.5, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("terminates", "value"), [(False, 5.0), (True, 2.5)])
def test_values_bootstrap_through_time_limits_only(tmp_path, terminates, value):
    def make():
        return gym.wrappers.TransformAction(Treadmill(terminates), lambda _: 0, Box(-1, 1, (1,)))

    settings = {"gamma": 0.8, "tau": 0.05, "initial_temperature": 1e-4, "summary_freq": 800}
    train_and_load(tmp_path, "sac", make, steps=4000, **settings, **QUICK)
    assert curves(tmp_path / "models/sac")["Policy/Extrinsic Value Estimate"][4000] == pytest.approx(value, abs=0.2)
