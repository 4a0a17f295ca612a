"""Forms of the recognised families that the real files do not show, and graphs that only resemble them."""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy import special

import rlserve
from tests.support.originals import adopted, graph, plain_session, shared, weight

OBS = np.array([0.3, -0.2, 0.5], "f")


def unity(inputs, nodes, version=2, **weights):
    """As ML-Agents' TensorFlow trainer wrote them."""
    signature = f"g (float[N,3] vector_observation, {inputs}) => (float[N,2] action, int32 version_number)"
    nodes = f"version_number = Identity(v) h = MatMul(vector_observation, w) {nodes}"
    return graph(f"{signature} {{ {nodes} }}", v=np.int32(version), w=(3, 2), **weights)


def test_unity_noise_input_becomes_our_sampler(adopt):
    nodes = "n = Mul(s, epsilon) d = Add(h, n) c = Clip(d, low, high) action = Div(c, high)"
    model = unity("float[N,2] epsilon", nodes, s=np.array([0.5, 2], "f"), low=np.float32(-3), high=np.float32(3))
    decision = adopt(model)[0].agent(deterministic=True, extras=["params__action"]).act(OBS)
    np.testing.assert_allclose(decision.action, OBS @ weight(model, "w") / 3, atol=1e-6)
    np.testing.assert_allclose(decision.extras["params__action"][1], [0.5, 2])


def test_unity_previous_action_becomes_state(adopt):
    nodes = "f = Cast<to=1>(prev_action) p = MatMul(f, u) l = Add(h, p) s = Softmax(l) m = Mul(s, action_masks) "
    nodes += "t = ReduceSum(m, axes) d = Div(m, t) action = Log(d)"
    model = unity("float[N,2] action_masks, int32[N,1] prev_action", nodes, u=(1, 2), axes=np.array([1]))
    agent = adopt(model)[0].agent(extras=["probs__action"])
    assert agent.act(OBS, [0, 1]).action == 1
    expected = special.softmax(OBS @ weight(model, "w") + weight(model, "u")[0])
    np.testing.assert_allclose(agent.act(OBS).extras["probs__action"], expected, atol=1e-6)


def test_an_unknown_unity_format_is_refused(adopt):
    with pytest.raises(rlserve.IncompatibleModelError, match="format 4, but rlserve knows formats 2 and 3"):
        adopt(unity("float[N,2] epsilon", "action = Add(h, epsilon)", version=4))


def robot(producer):
    model = graph("g (float[1,3] obs) => (float[1,2] actions) { actions = Gemm(obs, w) }", w=(3, 2))
    model.producer_name = producer
    return model


@pytest.mark.parametrize("producer", ["pytorch", "tf2onnx"])
def test_tensor_names_alone_recognise_nothing(producer, adopt):
    with pytest.raises(rlserve.InputError, match="needs a spec"):
        adopt(robot(producer))


def godot(weights):
    text = "g (float[N,3] obs, float[N] state_ins) => (float[N,4] output, float[N] state_outs)"
    model = graph(f"{text} {{ output = MatMul(obs, w) state_outs = Identity(state_ins) }}", w=(3, 4))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = weights
    return model


def test_a_godot_policy_takes_the_arg_max_and_clamps_as_its_plug_in_does(adopt):
    model, obs = godot("action_net.weight"), np.random.default_rng(0).normal(0, 2, (200, 3)).astype("f")
    actions = [{"name": "jump", "sizes": 2}, {"name": "move", "shape": 2, "distribution": "deterministic"}]
    spec, output = (
        {"actions": [each | {"source": "output"} for each in actions]},
        obs @ weight(model, "action_net.weight"),
    )
    action = adopt(model, spec)[0].group(200).act(obs).action
    np.testing.assert_array_equal(action["jump"], output[:, :2].argmax(axis=1))
    np.testing.assert_allclose(action["move"], output[:, 2:].clip(-1, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("weights", "spec"), [("w", {"defaults": {"temperature": 1}}), ("_logits._model.0.weight", {})]
)
def test_it_samples_when_asked_and_so_does_rllibs_own(adopt, weights, spec):
    assert adopt(godot(weights), spec | {"actions": [{"sizes": 4}]})[0].manifest["defaults"]["temperature"] == 1


def test_unitys_sac_is_deterministic_at_the_squashed_mean(adopt):
    outputs = "float[N,2] continuous_actions, float[N,2] deterministic_continuous_actions, int32 version_number"
    nodes = "version_number = Identity(v) deterministic_continuous_actions = MatMul(obs_0, w) "
    nodes += "e = RandomNormalLike(deterministic_continuous_actions) n = Mul(e, s) "
    nodes += "d = Add(deterministic_continuous_actions, n) continuous_actions = Tanh(d)"
    model = graph(f"g (float[N,3] obs_0) => ({outputs}) {{ {nodes} }}", v=np.int32(3), w=(3, 2), s=np.ones(2, "f"))
    policy, adoption = adopt(model)
    action = policy.agent(deterministic=True).act(10 * OBS).action
    np.testing.assert_allclose(action, np.tanh(10 * OBS @ weight(model, "w")), atol=1e-6)
    assert "the action is tanh(mean)" in " ".join(adoption.changes)


def test_nodes_out_of_order_blind_no_input(adopt, cli):
    path = shared("../cases/unsorted_float16.onnx")
    draft = tomllib.loads(cli("adopt", path, "--print-spec").out)
    policy, _ = adopt(path, draft | {"actions": [{"distribution": "deterministic"}]})
    obs = {"obs": np.random.default_rng(0).normal(size=(1, 6)).astype("f"), "task": np.array([2])}
    assert [(each["name"], each.get("sizes")) for each in policy.manifest["observations"]] == [
        ("obs", None),
        ("task", [3]),
    ]
    (expected,) = plain_session(onnx.load(path))(obs).values()
    np.testing.assert_allclose(policy.group(1).act(obs).action, expected, atol=2e-3)


def test_rsl_rls_state_dependent_stddev_is_recognised(adopt):
    path = Path(__file__).with_name("checkpoints") / "rsl_rl_state_dependent.onnx"
    theirs, (policy, adoption) = json.loads(path.with_suffix(".json").read_text()), adopt(path)
    assert adoption.family == "Isaac Lab or rsl_rl"
    np.testing.assert_allclose(policy.group(12).act(theirs["obs"]).action, theirs["actions"], atol=1e-5)


@pytest.mark.parametrize("name", ["isaaclab/aliengo_mlp.onnx", "playground/go1_joystick.onnx"])
def test_a_family_stays_known_with_ordinary_ops_at_either_end(name, adopt):
    model, make = onnx.load(shared(name)), onnx.helper.make_node
    family, (given,), (result,) = adopted(name).family, model.graph.input, model.graph.output
    for node in model.graph.node:
        node.input[:] = ["clipped" if each == given.name else each for each in node.input]
        node.output[:] = ["raw" if each == result.name else each for each in node.output]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), str(x)) for x in (-0.5, 0.5, 3))
    model.graph.node.insert(0, make("Clip", [given.name, "-0.5", "3"], ["clipped"]))
    model.graph.node.extend(
        [make("Clip", ["raw", "-0.5", "0.5"], ["small"]), make("Mul", ["small", "3"], [result.name])]
    )
    policy, adoption = adopt(model)
    (action,), (entry,) = policy.manifest["actions"], policy.manifest["observations"]
    assert (adoption.family, action["low"], action["high"]) == (family, [-1.5] * 12, [1.5] * 12)
    obs = np.random.default_rng(0).normal(0, 0.2, (1, *entry["shape"])).astype("f")
    np.testing.assert_allclose(
        policy.group(1).act(obs).action, plain_session(model)({given.name: obs})[result.name], atol=1e-5
    )


@pytest.mark.parametrize(("weights", "hint"), [("model.a2c_network.mu.weight", "rl_games"), ("mu.weight", None)])
def test_a_draft_names_no_family_on_thin_evidence(weights, hint, adopt):
    with pytest.raises(rlserve.InputError) as raised:
        adopt(godot(weights))
    assert re.findall(r"named like those of ([\w-]+)", str(raised.value)) == [hint] * bool(hint)


def test_godots_binary_action_is_one_column_above_zero(adopt):
    path = Path(__file__).with_name("checkpoints") / "godot.onnx"
    actions = [
        {"name": "move", "shape": 2, "distribution": "deterministic"},
        {"name": "jump", "sizes": 2, "binary": True},
    ]
    theirs, (policy, adoption) = json.loads(path.with_suffix(".json").read_text()), adopt(path, {"actions": actions})
    action = policy.group(12).act(theirs["obs"]).action
    assert (adoption.family, set(action["jump"])) == ("Godot RL Agents", {0, 1})
    np.testing.assert_allclose(np.column_stack([action["move"], action["jump"]]), theirs["actions"], atol=1e-5)


@pytest.mark.parametrize("more", [{}, {"defaults": {"temperature": 1}}])
def test_the_manuals_spec_for_rllibs_box_fits_its_file(more, adopt):
    path, obs = shared("godot/multiagent_rllib.onnx"), np.random.default_rng(0).normal(size=(9, 48)).astype("f")
    keys = {"distribution": "gaussian", "source": "output", "log_stddev": "output", "clip": 1}
    policy, _ = adopt(path, {"actions": [keys | {"scale": [2, 3], "offset": 1}]} | more)
    means = plain_session(onnx.load(path))({"obs": obs, "state_ins": np.zeros(9, "f")})["output"][:, :2]
    ours = policy.group(9, deterministic=True).act(obs).action
    np.testing.assert_allclose(ours, means.clip(-1, 1) * [2, 3] + 1, atol=1e-5)
