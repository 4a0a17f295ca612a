"""Each algorithm, briefly trained, against its own `predict` and `evaluate_policy`."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, MaskablePPO, RecurrentPPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

import rlserve

pytestmark = pytest.mark.slow

torch.set_num_threads(1)

ON_POLICY = {"n_steps": 64, "batch_size": 64, "n_epochs": 2}
OFF_POLICY = {"learning_starts": 128, "batch_size": 32, "buffer_size": 1000}
LSTM = {**ON_POLICY, "policy_kwargs": {"lstm_hidden_size": 16, "n_lstm_layers": 2}}


class Masked(gym.Wrapper):
    """CartPole, in which a cart that moves fast may not speed up."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def action_masks(self):
        speed = self.unwrapped.state[1]
        return np.array([speed > -0.3, speed < 0.3])


ALGORITHMS = {
    "PPO": (PPO, "CartPole-v1", ON_POLICY),
    "PPO, continuous": (PPO, "Pendulum-v1", ON_POLICY),
    "A2C": (A2C, "CartPole-v1", {}),
    "SAC": (SAC, "Pendulum-v1", OFF_POLICY),
    "TD3": (TD3, "Pendulum-v1", OFF_POLICY),
    "DQN": (DQN, "CartPole-v1", OFF_POLICY),
    "RecurrentPPO": (RecurrentPPO, "CartPole-v1", LSTM),
    "RecurrentPPO, continuous": (RecurrentPPO, "Pendulum-v1", LSTM),
    "MaskablePPO": (MaskablePPO, Masked, ON_POLICY),
}


@pytest.fixture(params=["live", "zip"])
def passed(request, tmp_path):
    """Gives a model as it is, or saves it with its VecNormalize and gives the path."""

    def save(model):
        model.save(tmp_path / "model")
        if normalizer := model.get_vec_normalize_env():
            normalizer.save(tmp_path / "vec_normalize.pkl")
        return tmp_path / "model.zip"

    return save if request.param == "zip" else lambda model: model


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_acts_and_scores_as_before(name, adopt, passed, record_property):
    algorithm, env_id, options = ALGORITHMS[name]
    normalizer = VecNormalize(make_vec_env(env_id, 2, seed=0), clip_obs=2.0)
    model = algorithm("MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy", normalizer, seed=0, **options)
    policy, adoption = adopt(passed(model.learn(256)))
    assert (policy.manifest["source"]["algorithm"], adoption.off_gpu["webgpu"]) == (algorithm.__name__.lower(), [])

    env, group = make_vec_env(env_id, 3, seed=1), policy.group(3, deterministic=True)
    obs, state, done, worst = env.reset(), None, np.ones(3, bool), 0.0
    for _ in range(50):
        masks = {"action_masks": np.array(env.env_method("action_masks"))} if algorithm is MaskablePPO else {}
        theirs, state = model.predict(normalizer.normalize_obs(obs), state, done, deterministic=True, **masks)
        worst = max(worst, np.abs(group.act(obs, mask=masks.get("action_masks"), reset=done).action - theirs).max())
        obs, _, done, _ = env.step(theirs)
    assert worst <= 1e-5

    evaluate = evaluate_with_masks if algorithm is MaskablePPO else evaluate_policy
    frozen = VecNormalize(make_vec_env(env_id, 2, seed=2), training=False, norm_reward=False, clip_obs=2.0)
    frozen.obs_rms = normalizer.obs_rms
    theirs, _ = evaluate(model, frozen, 4, return_episode_rewards=True)
    ours, _ = evaluate(rlserve.Predictor(policy), make_vec_env(env_id, 2, seed=2), 4, return_episode_rewards=True)
    record_property("worst", [float(worst), float(np.abs(np.divide(ours, theirs) - 1).max())])
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


class Spaces(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}


BOX, IMAGE = spaces.Box(-3, 5, (3,)), spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict(eye=IMAGE, body=BOX, mode=spaces.Discrete(3), dials=spaces.MultiDiscrete([2, 3]))
UNEVEN = spaces.Box(np.array([-1, 0], "f"), np.array([3, 0.5], "f"))
SHORT = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "options"),
    [
        (PPO, MIXED, spaces.MultiDiscrete([3, 2]), SHORT),
        (PPO, IMAGE, spaces.MultiBinary(3), SHORT),
        (PPO, spaces.Discrete(5), UNEVEN, SHORT),
        (PPO, BOX, UNEVEN, {**SHORT, "use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (SAC, BOX, UNEVEN, {**OFF_POLICY, "use_sde": True}),
        (TD3, BOX, UNEVEN, OFF_POLICY),
        (QRDQN, BOX, spaces.Discrete(4), OFF_POLICY),
    ],
    ids=["dict", "image", "discrete", "gsde", "sac gsde", "td3", "qrdqn"],
)
def test_every_kind_of_space(algorithm, observations, actions, options, adopt, passed):
    env = make_vec_env(lambda: Spaces(observations, actions))
    env = VecNormalize(env, norm_obs_keys=["body"]) if observations is MIXED else env
    kind = "MultiInputPolicy" if observations is MIXED else "CnnPolicy" if observations is IMAGE else "MlpPolicy"
    model = algorithm(kind, env, seed=0, **options).learn(8)
    images = {IMAGE.shape: [{"shape": IMAGE.shape}], None: [{"name": "eye", "shape": IMAGE.shape}]}
    predictor = rlserve.Predictor(adopt(passed(model), {"observations": images.get(observations.shape, [])})[0])
    for obs in (observations.sample() for _ in range(5)):
        theirs, _ = model.predict(env.normalize_obs(obs) if observations is MIXED else obs, deterministic=True)
        ours, state = predictor.predict(obs, deterministic=True)
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=False)
        assert (ours.shape, state, actions.contains(ours)) == (theirs.shape, None, True)


@pytest.mark.parametrize(
    ("actions", "options"),
    [
        (spaces.MultiBinary(3), {}),
        (spaces.Box(-100, 100, (2,)), {"policy_kwargs": {"activation_fn": torch.nn.LeakyReLU}}),
        (spaces.Box(-100, 100, (2,)), {"use_sde": True, "policy_kwargs": {"use_expln": True, "full_std": False}}),
    ],
    ids=["binary", "gaussian", "gsde"],
)
def test_log_probabilities_are_the_models_own(actions, options, adopt, passed):
    model = PPO("MlpPolicy", Spaces(BOX, actions), seed=0, learning_rate=0.05, **SHORT, **options).learn(16)
    obs = np.array([BOX.sample() for _ in range(20)])
    decision = adopt(passed(model))[0].group(20, seed=0).act(obs)
    _, expected, _ = model.policy.evaluate_actions(
        torch.tensor(obs), torch.tensor(decision.action, dtype=torch.float32)
    )
    np.testing.assert_allclose(decision.log_prob, expected.detach(), atol=1e-4)


def test_a_saved_model_takes_its_saved_normaliser_and_labels(adopt, tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    PPO("MlpPolicy", env, seed=0, **SHORT).learn(16).save(tmp_path / "model")
    model, obs = PPO.load(tmp_path / "model"), np.array([0.6, 0.8, 2.0], "f")
    with pytest.raises(rlserve.InputError, match="trained with VecNormalize"):
        adopt(model)
    policy, _ = adopt(model, {"actions": [{"labels": ["torque"]}]}, vec_normalize=env)
    expected, _ = model.predict(env.normalize_obs(obs), deterministic=True)
    np.testing.assert_allclose(policy.agent(deterministic=True).act(obs).action, expected, atol=1e-6)
    assert policy.manifest["actions"][0]["labels"] == ["torque"]
    with pytest.raises(rlserve.InputError, match="statistics of shape"):
        adopt(model, vec_normalize=VecNormalize(make_vec_env("CartPole-v1")))
    with pytest.raises(rlserve.InputError, match=r"load it with VecNormalize\.load"):
        adopt(model, vec_normalize="vec_normalize.pkl")
    with pytest.raises(rlserve.InputError, match="trained with VecNormalize"):
        adopt(tmp_path / "model.zip")


@pytest.mark.parametrize(("algorithm", "use_sde"), [(SAC, False), (SAC, True), (TQC, False)])
def test_a_saved_soft_actor_keeps_its_stddev(algorithm, use_sde, adopt, tmp_path):
    model, obs = algorithm("MlpPolicy", "Pendulum-v1", seed=0, use_sde=use_sde, **OFF_POLICY), [0.6, 0.8, 2.0]
    model.save(tmp_path / "model")
    model.actor(torch.tensor([obs]))
    normal = model.actor.action_dist.distribution
    ours = adopt(tmp_path / "model.zip")[0].agent(extras=["params__action"]).act(obs).extras["params__action"]
    np.testing.assert_allclose(ours, torch.cat([normal.loc, normal.scale]).detach(), atol=1e-5)


def test_a_saved_model_with_code_of_the_users_own_is_refused(adopt, tmp_path):
    class Doubled(FlattenExtractor):
        def forward(self, obs):
            return 2 * obs

    PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"features_extractor_class": Doubled}).save(tmp_path / "model")
    with pytest.raises(rlserve.InvalidModelError, match=r"a class of your own. .* pass it to rlserve\.adopt"):
        adopt(tmp_path / "model.zip")


def test_a_predict_that_does_something_else_fails_verification(adopt, monkeypatch):
    model = PPO("MlpPolicy", "Pendulum-v1", seed=0)
    monkeypatch.setattr(model, "predict", lambda obs, *_, **__: (np.ones((len(obs), 1)), None))
    with pytest.raises(rlserve.InvalidModelError, match="does not act as the model's predict does"):
        adopt(model)


def test_a_masked_model_insists_on_its_mask(adopt):
    env = InvalidActionEnvDiscrete(dim=5, n_invalid_actions=2)
    predictor = rlserve.Predictor(adopt(MaskablePPO("MlpPolicy", env, seed=0))[0], seed=0)
    with pytest.raises(rlserve.InputError, match="mask"):
        predictor.predict(0)
    assert {int(predictor.predict(0, action_masks=[0, 1, 0, 1, 0])[0]) for _ in range(40)} == {1, 3}


def test_the_predictors_state_is_a_value(adopt):
    predictor = rlserve.Predictor(adopt(RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", seed=0, **LSTM))[0])

    def step(state=None, **options):
        action, state = predictor.predict([0.6, 0.8, 2.0], state, deterministic=True, **options)
        return action.item(), state

    first, after_one = step()
    second, after_two = step(after_one)
    assert first != second != step(after_two)[0]
    assert (step(after_one)[0], step()[0], step(after_two, episode_start=[True])[0]) == (second, first, first)
