"""Ways in which shipping a policy goes wrong with other tools, each tried from end to end.

Those that one part decides alone are tested with that part: a missing GPU, a weight altered in conversion, a recurrent
DQN, state of another size, greedy and sampling agents from one file, and a mask for a policy trained without one.
"""

import json
import re
import typing

import gymnasium as gym
import numpy as np
import onnx
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict
from scipy import special, stats

import rlserve
from rlserve.training.checkpoints.run_folder import find_checkpoint
from rlserve.training.checkpoints.stored_run import restore_network
from rlserve.training.config import PPOConfig
from tests.support.cli import ROOT, python
from tests.support.editing import edited
from tests.support.envs import Spaces
from tests.support.inputs import single
from tests.support.plain_host import PlainHost, uniform
from tests.support.policies import stored
from tests.support.training import TINY, train_and_load

SAMPLES = ROOT / "tests/frozen/0.1.0"
CELLS = [cell for cell in typing.get_args(typing.get_type_hints(PPOConfig)["memory"]) if cell != "none"]
LOW, HIGH = np.array([-2, 0], "f"), np.array([2, 10], "f")
SIGHT = {"camera": np.full((6, 7, 3), 200, np.uint8), "joints": np.array([0.5, -0.5, 0], "f")}

pytestmark = pytest.mark.filterwarnings("ignore::rlserve.VersionWarning")


@pytest.fixture(scope="module")
def robot_run(tmp_path_factory):
    """A Gaussian policy with an image and a vector to see, and actions whose bounds are not -1 and 1."""
    space = Dict({"camera": Box(0, 255, (6, 7, 3), np.uint8), "joints": Box(-1, 1, (3,))})
    return rlserve.train("ppo", lambda: Spaces(space, Box(LOW, HIGH)), dir=tmp_path_factory.mktemp("robot"), **TINY)


@pytest.fixture(scope="module")
def robot(robot_run):
    return rlserve.export(robot_run, robot_run.parent / "robot.onnx")


@pytest.fixture(scope="module")
def dqn(tmp_path_factory):
    """Both formats of a feed-forward DQN without masks, whose checkpoint another process wrote."""
    folder = tmp_path_factory.mktemp("dqn")
    return {kind: rlserve.export(SAMPLES / "models/dqn", folder / kind, format=kind) for kind in ("onnx", "savedmodel")}


def trainers_network(run):
    """The trainer's own TensorFlow step, with the checkpoint's weights."""
    step = tf.function(restore_network(find_checkpoint(run))[0], autograph=False)
    return lambda **inputs: {name: value.numpy() for name, value in step(inputs).items()}


def shown(cli, path):
    return re.sub(" +", " ", cli("inspect", path).out)


def test_two_discrete_branches_can_be_understood_from_the_file_alone(cli, tmp_path):
    spec = {"observations": [{"shape": 4}], "actions": [{"sizes": [2, 2]}]}
    path, logits = rlserve.export(lambda logits: logits, tmp_path / "p.onnx", spec), [-1, -2, -4, -3]
    host = PlainHost(path, 0, 0)

    (entry,) = host.manifest["actions"]
    assert [entry[key] for key in ("kind", "shape", "sizes")] == ["discrete", [2], [2, 2]]
    assert "in mask__action float32 [B, 4] 1 allowed, 0 forbidden" in shown(cli, path)
    assert host.act(logits, {"action": [0, 1, 1, 1]}, temperature=0)["action__action"].tolist() == [[1, 1]]
    action = rlserve.load(path).agent(deterministic=True).act(logits).action
    assert (action.tolist(), action.dtype) == ([0, 1], np.int64)


def test_mixed_actions_come_by_name_with_their_parameters_apart(cli, exported, loaded):
    text = shown(cli, exported("recurrent"))
    assert "action 'move': one of 5" in text
    assert "action 'aim': gaussian, in the environment's units" in text
    assert "params__move logits" in text
    assert "params__aim mean, then stddev" in text

    decision = loaded("recurrent").agent(extras="params__aim").act(*single(np.random.default_rng(0)))
    assert {name: np.shape(part) for name, part in decision.action.items()} == {"move": (), "aim": (2,)}
    assert decision.extras["params__aim"][1] == pytest.approx([0.3, 0.6])


@pytest.mark.parametrize("role", ["observations", "actions"])
def test_two_names_swapped_in_a_contract_fail_the_check_with_their_positions(cli, tmp_path, role):
    contract = json.loads(cli("inspect", SAMPLES / "policy.onnx", "--contract").out)
    labels = contract[role][0]["labels"]
    first, second = labels[1], labels[0] = labels[0], labels[1]
    (tmp_path / "contract.json").write_text(json.dumps(contract))

    result = cli("check", SAMPLES / "policy.onnx", "--against", tmp_path / "contract.json")

    assert result.status == 1
    assert f"[0] was '{second}', is '{first}'; [1] was '{first}', is '{second}'" in result.out


def test_every_input_of_either_format_is_described_and_has_an_effect(dqn):
    host, saved = PlainHost(dqn["onnx"], 0, 0), tf.saved_model.load(dqn["savedmodel"])
    signature = saved.signatures["serving_default"]
    feed = host.feed([0.1] * 4, {}, temperature=1, epsilon=0.5) | {"noise": np.array([[0.001]], "f")}
    others = {"obs__obs": [[1, -1, 0.2, 1]], "mask__action": [[0, 1]], "noise": [[0.999]]}
    others |= {"temperature": [0.1], "epsilon": [0.9]}
    assert {each.name for each in host.session.get_inputs()} == feed.keys() == others.keys()
    assert signature.structured_input_signature[1].keys() == feed.keys()

    for run in (host.run, lambda inputs: signature(**inputs)):
        for name, other in others.items():
            assert float(run(feed | {name: np.array(other, "f")})["log_prob"][0]) != float(run(feed)["log_prob"][0])


@pytest.mark.slow
def test_a_bounded_policy_acts_with_only_onnxruntime_and_numpy(robot):
    code = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "onnx", "rlserve", "rlserve_runtime"]))
from tests.support.plain_host import PlainHost, np
obs = {"camera": np.full((6, 7, 3), 200), "joints": [0.5, -0.5, 0]}
print(PlainHost(sys.argv[1], 7, 0).act(obs, {})["action__action"][0].tolist())
"""
    expected = rlserve.load(robot).agent(7).act(SIGHT).action
    np.testing.assert_allclose(json.loads(python(code, robot)), expected, atol=1e-4)
    assert {node.domain for node in onnx.load(robot).graph.node} == {""}


@pytest.mark.slow
@pytest.mark.slow
def test_a_fresh_process_with_tensorflow_alone_runs_a_dqn_as_its_onnx_file_does(dqn, tmp_path):
    code = """
import json, sys
sys.modules.update(dict.fromkeys(["rlserve", "rlserve_runtime"]))
import numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
outputs = model.signatures["serving_default"](**np.load(sys.argv[2]))
print(json.dumps({name: value.numpy().tolist() for name, value in outputs.items()}))
"""
    host = PlainHost(dqn["onnx"], 0, 0)
    feed = host.feed([0.1] * 4, {}, epsilon=0.3)
    np.savez(tmp_path / "feed.npz", **feed)

    theirs = json.loads(python(code, dqn["savedmodel"], tmp_path / "feed.npz"))

    for name, value in host.run(feed).items():
        np.testing.assert_allclose(theirs[name], value, atol=1e-5)


def test_a_gaussian_has_no_random_op_and_samples_with_the_trained_mean_and_spread(robot, robot_run):
    assert not [node for node in onnx.load(robot).graph.node if re.search("Random|Multinomial|Bernoulli", node.op_type)]
    inputs = {f"obs__{name}": value[None] for name, value in SIGHT.items()}
    trained = trainers_network(robot_run)(**inputs)
    obs = {name: np.repeat(value[None], 20_000, 0) for name, value in SIGHT.items()}

    unit = (rlserve.load(robot).group(20_000, 0).act(obs).action - (LOW + HIGH) / 2) / ((HIGH - LOW) / 2)

    shares = [0.25, 0.5, 0.75]  # Clipping at the bounds leaves these quantiles alone.
    expected = stats.norm(trained["mean__action"], trained["stddev__action"]).ppf(np.array(shares)[:, None])
    np.testing.assert_allclose(np.quantile(unit, shares, axis=0), expected, atol=0.03)


def test_an_image_and_a_vector_export_as_an_input_each(robot):
    inputs = {each.name: (each.type, each.shape[1:]) for each in PlainHost(robot, 0, 0).session.get_inputs()}
    assert inputs["obs__camera"] == ("tensor(uint8)", [6, 7, 3])
    assert inputs["obs__joints"] == ("tensor(float)", [3])


@pytest.mark.parametrize("size", [1, 1e30])
def test_actions_fill_the_environments_bounds_and_never_leave_them(robot, size):
    policy, rng = rlserve.load(robot), np.random.default_rng(0)
    obs = {"camera": rng.integers(256, size=(1000, 6, 7, 3)), "joints": size * rng.uniform(-1, 1, (1000, 3))}
    actions, (entry,) = policy.group(1000, 0).act(obs).action, policy.manifest["actions"]
    assert [actions.min(0).tolist(), actions.max(0).tolist()] == [entry["low"], entry["high"]] == [[-2, 0], [2, 10]]


def test_statistics_survive_the_checkpoint_and_do_not_move_in_serving(dqn):
    agent = rlserve.load(dqn["onnx"]).agent(deterministic=True, extras="params__action")
    first = agent.act([0.1] * 4)
    for obs in np.random.default_rng(0).normal(5, 1, (10_000, 4)):
        agent.act(obs)
    last = agent.act([0.1] * 4)

    assert (last.action, *last.extras["params__action"]) == (first.action, *first.extras["params__action"])
    when_trained = json.loads((SAMPLES / "expected.json").read_text())["dqn"]
    np.testing.assert_allclose(last.extras["params__action"], when_trained, atol=1e-5)


def test_sixteen_agents_that_see_the_same_differ_only_when_they_sample(loaded):
    policy, obs = loaded("ten_classes"), np.tile(np.linspace(0, 1, 10), (16, 1))
    assert policy.group(16, deterministic=True).act(obs).action.tolist() == [9] * 16
    first, again, other = (policy.group(16, seed).act(obs).action.tolist() for seed in (7, 7, 8))
    assert (len(set(first)) > 1, first == again, first == other) == (True, True, False)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "'action' was trained with masks.* Pass"),
        ([1, 1, 1], r"mask of action 'action' has shape \(3,\), but must have shape \(4,\)"),
        ([0, 0, 0, 0], "mask of action 'action' allows nothing.* at least one"),
    ],
)
def test_a_policy_that_was_trained_with_masks_insists_on_a_sound_one(mask, message):
    with pytest.raises(rlserve.InputError, match=message):
        rlserve.load(stored("masked lstm")).agent().act([0, 0, 0], mask)


def test_linucb_reports_every_arms_chance_under_the_rule_that_chose(tmp_path):
    policy = train_and_load(tmp_path, "bandit", "rlserve/LinearBandit-v0", epsilon=0.1, steps=32)
    group = policy.group(500, 0, extras=["params__action", "probs__action"])
    for allowed, best, other in [([1, 1, 1, 1, 1], 0.92, 0.02), ([1, 1, 0, 1, 1], 0.925, 0.025)]:
        decision = group.act(np.ones((500, 15)), np.tile(allowed, (500, 1)))
        expected = other * np.array(allowed)
        expected[np.where(allowed, decision.extras["params__action"][0], -np.inf).argmax()] = best
        np.testing.assert_allclose(decision.extras["probs__action"][0], expected, atol=1e-6)
        np.testing.assert_allclose(np.exp(decision.log_prob), expected[decision.action], atol=1e-6)
        assert len(set(decision.action)) == sum(allowed)


@pytest.mark.slow
@pytest.mark.parametrize("cell", CELLS)
def test_every_cell_exports_and_follows_the_trainer_across_resets(tmp_path, cell):
    policy = train_and_load(tmp_path, "ppo", "rlserve/CartPoleNoVelocity-v0", memory=cell, memory_size=5, **TINY)
    network, env = trainers_network(tmp_path / "models/ppo"), gym.make("rlserve/CartPoleNoVelocity-v0")
    shape, agent = {"lstm": [2, 5], "gru": [5]}[cell], policy.agent(0, extras="params__action")
    assert policy.manifest["state"] == [{"name": "memory", "tensor": "memory", "shape": shape}]

    episodes = 0
    while episodes < 2 or agent.t < 50:
        obs, state, ends = env.reset(seed=episodes)[0], np.zeros([1, *shape], "f"), []
        while not any(ends):
            decision, theirs = agent.act(obs), network(obs__obs=obs[None], state__memory=state)
            np.testing.assert_allclose(decision.extras["params__action"], theirs["scores__action"][0], atol=1e-6)
            (obs, _, *ends, _), state = env.step(decision.action), theirs["next_state__memory"]
        agent.reset()
        episodes += 1


def test_the_trainer_and_its_export_get_the_same_returns(cli, cartpole, cartpole_run):
    network, envs = trainers_network(cartpole_run), gym.make_vec("CartPole-v1", 20, "sync")
    obs, playing, returns = envs.reset(seed=0)[0], np.ones(20, bool), np.zeros(20)
    while playing.any():
        obs, rewards, terminated, truncated, _ = envs.step(network(obs__obs=obs)["scores__action"].argmax(1))
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    assert json.loads(cli("eval", cartpole, "--deterministic", "--json").out)["returns"] == returns.tolist()


def test_the_trainers_episode_replays_greedily_and_a_sampled_one_differs_by_its_noise_alone(cartpole, cartpole_run):
    network, env, policy = trainers_network(cartpole_run), gym.make("CartPole-v1"), rlserve.load(cartpole)
    greedy, sampling = (policy.agent(7, deterministic=flag, extras="params__action") for flag in (True, False))
    obs = env.reset(seed=0)[0]
    for t in range(200):
        logits = network(obs__obs=obs[None])["scores__action"][0]
        drawn = int(uniform(7, 0, t, 0) > special.softmax(logits)[0])
        for agent, action in ((greedy, logits.argmax()), (sampling, drawn)):
            decision = agent.act(obs)
            np.testing.assert_allclose(decision.extras["params__action"], logits, atol=1e-5)
            assert decision.action == action
        obs, _, fell, _, _ = env.step(logits.argmax())
        obs = env.reset()[0] if fell else obs


def test_check_refuses_a_later_format_with_both_versions_and_what_to_upgrade(cli, tmp_path):
    path = edited(SAMPLES / "policy.onnx", tmp_path / "p.onnx", manifest=lambda m: m.update(model_format_version=3))
    result = cli("check", path)
    assert result.status == 1
    assert re.search(r"format 3, but rlserve \S+ reads format 1\. Upgrade", result.out)
    assert "replay" not in result.out
