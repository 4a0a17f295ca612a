"""Each algorithm finds answers that are known in closed form. The long runs are in benchmarks/."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rlserve
from rlserve.environments import make_env
from rlserve.training.algorithms import learners
from rlserve.training.algorithms.parameter_noise import ParameterNoise
from rlserve.training.config import DQNConfig
from rlserve.training.nn.network import create_variables
from rlserve.training.rollout.probe import probe
from tests.support.envs import Aim, Recall, Treadmill
from tests.support.training import TINY, curves, mean_return, stored, train_and_load

pytestmark = pytest.mark.slow

QUICK = {"hidden": [16], "rollout_steps": 32, "learning_rate": 1e-2}


def test_ppo_learns_cartpole_through_the_exported_file(cartpole):
    assert mean_return(rlserve.load(cartpole), gym.make("CartPole-v1"), episodes=10) > 200  # Random play gets 22.


@pytest.mark.parametrize(("memory", "least", "most"), [("lstm", 0.99, 1), ("gru", 0.99, 1), ("none", 0, 0.7)])
def test_only_memory_recalls_a_cue(tmp_path, memory, least, most):
    policy = train_and_load(tmp_path, "ppo", Recall, steps=4000, memory=memory, memory_size=8, **QUICK)
    assert least <= mean_return(policy, Recall()) <= most


@pytest.mark.parametrize("distribution", ["gaussian", "tanh_gaussian", "beta"])
def test_each_distribution_aims_in_the_environments_units_from_raw_observations(tmp_path, distribution):
    policy = train_and_load(tmp_path, "ppo", Aim, steps=8000, distribution=distribution, **QUICK)
    assert mean_return(policy, Aim()) > -0.3  # Ignoring the observation gets -1.5.


@pytest.mark.parametrize(("terminates", "value"), [(False, 5.0), (True, 2.5)])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_values_bootstrap_through_time_limits_only(tmp_path, algorithm, terminates, value):
    # v = 1 + 0.8 v, or v = 1 + 0.8 (3/4) v when one step in four is terminal.
    own = (
        {"gae_lambda": 0}
        if algorithm == "ppo"
        else {"n_steps": 1, "distributional": True, "return_min": 0, "return_max": 8}
    )
    policy = train_and_load(tmp_path, algorithm, lambda: Treadmill(terminates), steps=12_000, gamma=0.8, **QUICK, **own)
    extras = policy.agent(extras=policy.manifest["extras"]).act(0).extras
    if algorithm == "dqn":
        np.testing.assert_allclose(extras["return_probs"] @ extras["return_atoms"], extras["params__action"], atol=1e-5)
    np.testing.assert_allclose(extras["value" if algorithm == "ppo" else "params__action"], value, atol=0.15)


@pytest.mark.parametrize("dueling", [True, False])
def test_dqn_starts_at_the_mean_value_of_its_warm_up(tmp_path, dueling):
    settings = TINY | {"gamma": 0.8, "warmup_steps": 64, "updates": 1, "learning_rate": 1e-9, "dueling": dueling}
    agent = train_and_load(tmp_path, "dqn", lambda: Treadmill(False), **settings).agent(extras="params__action")
    np.testing.assert_allclose(agent.act(0).extras["params__action"], 1 / (1 - 0.8), atol=0.3)


class Trap(gym.Env):
    """Two steps. Action 1 pays 10 at the first, and is forbidden at the second, where action 0 pays -5."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def action_masks(self):
        return [[True, True], [True, False], [False, False]][self.t]

    def step(self, action):
        assert self.action_masks()[action]
        self.t += 1
        return 1, 10.0 * action if self.t == 1 else -5.0, self.t == 2, False, {}


@pytest.mark.parametrize(
    "settings",
    [
        {"double": False, "dueling": False},
        {"exploration": "soft_q", "temperature": 10},
        {"exploration": "parameter_noise"},
    ],
)
def test_dqn_targets_take_the_best_allowed_action(tmp_path, settings):
    policy = train_and_load(tmp_path, "dqn", Trap, steps=4000, gamma=1, n_steps=1, **QUICK, **settings)
    decision = policy.agent(extras=["params__action", "probs__action"]).act(0, [1, 1])
    np.testing.assert_allclose(decision.extras["params__action"], [-5, 5], atol=0.2)
    best = 1 / (1 + np.exp(-1)) if "temperature" in settings else 1
    np.testing.assert_allclose(decision.extras["probs__action"], [1 - best, best], atol=0.01)


def test_parameter_noise_spares_layer_normalisation_the_normaliser_and_the_variables():
    config = DQNConfig(hidden=(4,), dueling=False)
    network = learners.build_network(config, probe(gym.make("CartPole-v1"), config))
    variables = create_variables(network, 0)
    clean = {name: variable.numpy().copy() for name, variable in variables.items()}

    noisy = ParameterNoise(variables, network.blueprint.heads[0].action).perturbed(clean, np.random.default_rng(0))

    assert {"q_0_norm_gain", "q_0_norm_bias", "stats_obs__obs_mean"} < clean.keys()
    changed = {name for name in clean if (noisy[name] != clean[name]).any()}
    assert changed == {"q_0_kernel", "q_0_bias", "advantage_kernel", "advantage_bias"}
    assert all((variable.numpy() == clean[name]).all() for name, variable in variables.items())


def test_linucb_scores_are_the_ridge_estimate_plus_its_bonus(tmp_path):
    pulls = []

    class Logged(gym.Wrapper):
        def step(self, action):
            results = super().step(action)
            pulls.append((np.append(results[0], 1), action, results[1]))
            return results

    policy = train_and_load(
        tmp_path, "bandit", lambda: Logged(make_env("rlserve/WheelBandit-v0", {})), steps=320, alpha=2, ridge=3
    )
    xs, arms, rewards = map(np.array, zip(*pulls[1:], strict=True))  # The first pull only tried the environment.
    x, expected = np.array([0.5, -0.7, 1]), []
    for arm in range(5):
        inverse = np.linalg.inv(xs[arms == arm].T @ xs[arms == arm] + 3 * np.eye(3))
        expected.append(x @ inverse @ xs[arms == arm].T @ rewards[arms == arm] + 2 * np.sqrt(x @ inverse @ x))
    decision = policy.decide(x[:2], id=0, extras="params__action")
    np.testing.assert_allclose(decision.extras["params__action"], expected, rtol=1e-5)
    assert (decision.action, decision.log_prob) == (np.argmax(expected), 0)


@pytest.mark.parametrize("agent", ["linucb", "thompson", "epsilon_greedy", "boltzmann"])
def test_each_bandit_lowers_its_regret_and_reports_true_propensities(tmp_path, agent):
    policy = train_and_load(
        tmp_path, "bandit", "rlserve/LinearBandit-v0", agent=agent, steps=4000, save_freq=800, alpha=5
    )
    logged = curves(tmp_path / "models/bandit")
    assert logged["Bandit/Regret"][4000] < 37 * 0.25  # A uniform policy's is 37.
    assert 0 <= logged["Bandit/Suboptimal Arms"][4000] < logged["Bandit/Suboptimal Arms"][800] <= 1

    context, mask = np.tile([0.01] + [0] * 14, (20_000, 1)), np.tile([1, 1, 0, 1, 1], (20_000, 1))
    decision = policy.group(20_000, 0).act(context, mask)
    frequencies = np.bincount(decision.action, minlength=5) / 20_000
    np.testing.assert_allclose(np.exp(decision.log_prob), frequencies[decision.action], atol=0.012)
    assert frequencies[2] == 0
    if agent == "epsilon_greedy":
        probs = policy.decide(context[0], id=0, epsilon=0.1, extras="probs__action").extras["probs__action"]
        np.testing.assert_allclose(np.sort(probs), [0.02, 0.02, 0.02, 0.02, 0.92], atol=1e-6)


def test_curiositys_models_learn_and_stay_out_of_the_export(tmp_path):
    policy = train_and_load(
        tmp_path, "ppo", "rlserve/Maze-v0", env_args={"nearest": 1}, steps=8192, save_freq=1024, curiosity=1
    )
    logged = curves(tmp_path / "models/ppo")
    assert min(logged["Policy/Curiosity Reward"].values()) > 0  # It is divided by its own scale, so it need not fall.
    for tag in ("Losses/Curiosity Forward Loss", "Losses/Curiosity Inverse Loss"):
        assert 0 < logged[tag][8192] < 0.9 * logged[tag][1024]
    assert any(name.startswith("curiosity/") for name in stored(tmp_path / "models/ppo"))
    assert policy.manifest["extras"] == ["params__action", "probs__action", "value"]
    assert policy.manifest["source"]["env_args"] == {"nearest": 1}


def test_reward_scaling_keeps_a_small_difference_between_large_rewards(tmp_path):
    class Generous(Treadmill):
        def step(self, action):
            return 0, 10.0 + action, True, False, {}

    decision = (
        train_and_load(tmp_path, "ppo", lambda: Generous(True), steps=4096, **QUICK).agent(0, extras="value").act(0)
    )
    assert (decision.action, decision.log_prob, decision.extras["value"]) == pytest.approx((1, 0, 11), abs=0.1)
