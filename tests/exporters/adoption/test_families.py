"""Forms of the recognised families that the real files do not show, and graphs that only resemble them."""

import numpy as np
import onnx
import pytest
from scipy import special

import rlserve
from tests.support.originals import graph, weight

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


def robot(producer="pytorch", **metadata):
    model = graph("g (float[1,3] obs) => (float[1,2] actions) { actions = Gemm(obs, w) }", w=(3, 2))
    model.producer_name = producer
    onnx.helper.set_model_props(model, metadata)
    return model


@pytest.mark.parametrize("producer", ["pytorch", "tf2onnx"])
def test_tensor_names_alone_recognise_nothing(producer, adopt):
    with pytest.raises(rlserve.InputError, match="needs a spec"):
        adopt(robot(producer))


def test_mjlab_joints_that_do_not_match_the_actions_are_not_applied(adopt):
    policy, adoption = adopt(robot(joint_names="a,b,c", default_joint_pos="1,2,3", action_scale="0.5"))
    assert "names 3 joints for 2 actions" in adoption.changes[0]
    np.testing.assert_allclose(policy.agent().act(OBS).action, OBS @ weight(robot(), "w"), atol=1e-6)
    with pytest.raises(rlserve.InvalidModelError, match="action_scale is 'half', not a list of numbers"):
        adopt(robot(joint_names="a,b", default_joint_pos="1,2", action_scale="half"))
