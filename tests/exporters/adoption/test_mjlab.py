"""What an mjlab file states in its metadata, against mjlab's own order: clip, scale, and then history."""

import numpy as np
import onnx
import pytest

import rlserve
from tests.support.originals import graph, plain_session, shared

ROBOT = {"joint_names": "hip,knee", "default_joint_pos": "0.1,-0.2", "action_scale": "0.5"}
TERMS = {
    "observation_names": "base_ang_vel,joint_vel,actions,command",
    "observation_terms_scale": "0.25,0.05;0.1,1,1",
    "observation_terms_clip": "-1;1,-inf;inf,-inf;inf,-inf;inf",
    "observation_terms_history_length": "3,0,2,0",
}


def robot(size, **metadata):
    model = graph(f"g (float[1,{size}] obs) => (float[1,2] actions) {{ actions = Gemm(obs, w) }}", w=(size, 2))
    model.producer_name = "pytorch"
    onnx.helper.set_model_props(model, ROBOT | metadata)
    return model


def test_each_terms_clip_scale_and_history_are_applied(adopt):
    model, rng = robot(19, **TERMS), np.random.default_rng(0)
    agent, run = adopt(model)[0].agent(), plain_session(model)
    gyros, actions = None, [np.zeros(2)] * 2
    for _ in range(6):
        raw = {name: rng.normal(0, 2, n) for name, n in (("base_ang_vel", 3), ("joint_vel", 2), ("command", 4))}
        gyro = 0.25 * raw["base_ang_vel"].clip(-1, 1)
        gyros = [*gyros[1:], gyro] if gyros else [gyro] * 3
        obs = np.hstack([*gyros, raw["joint_vel"] * [0.05, 0.1], *actions, raw["command"]])
        actions = [actions[1], run({"obs": obs[None].astype("f")})["actions"][0]]
        np.testing.assert_allclose(agent.act(raw).action, [0.1, -0.2] + 0.5 * actions[1], atol=1e-5)


def test_sizes_that_the_file_does_not_give_are_asked_for(adopt):
    model = robot(9, observation_names="height_scan,command", observation_terms_scale="0.5,1")
    with pytest.raises(rlserve.InputError, match="shape"):
        adopt(model)
    policy, _ = adopt(model, {"observations": [{"name": "command", "shape": 3}, {"name": "height_scan", "shape": 6}]})
    assert [(x["name"], x.get("scale")) for x in policy.manifest["observations"]] == [
        ("height_scan", [0.5]),
        ("command", None),
    ]


def test_a_spec_cannot_drop_what_the_file_states_by_accident(adopt):
    with pytest.raises(rlserve.InputError, match="states a scale for the terms"):
        adopt(robot(19, **TERMS), {"observations": [{"name": "all", "shape": 19}]})


def test_joints_that_do_not_match_the_actions_need_a_spec(adopt):
    model = robot(3, joint_names="a,b,c", default_joint_pos="1,2,3")
    with pytest.raises(rlserve.InputError, match="names 3 joints for 2 actions"):
        adopt(model)
    assert adopt(model, {"actions": [{"scale": 0.5, "offset": [1, 3]}]})[0].decide([0] * 3, id=0).action.tolist() == [
        1,
        3,
    ]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"action_scale": "half"}, "action_scale is 'half', not a list of numbers"),
        (TERMS | {"observation_terms_scale": "1,1"}, "has 2 terms, but observation_names has 4"),
    ],
)
def test_damaged_metadata_is_named(adopt, metadata, message):
    with pytest.raises(rlserve.InvalidModelError, match=message):
        adopt(robot(19, **metadata))


def test_the_velocity_scale_of_the_shared_case_is_applied(adopt):
    plain, scaled = (adopt(shared(f"../cases/{name}.onnx"))[0] for name in ("mjlab", "mjlab_scaled"))
    np.testing.assert_allclose(scaled.agent().act([20, -40]).action, plain.agent().act([1, -2]).action, atol=1e-6)
    assert not rlserve.check(scaled, plain)


def test_other_gains_and_another_order_of_terms_are_breaking(adopt):
    model = onnx.load(shared("../cases/mjlab.onnx"))
    old, soft = adopt(model)[0], adopt(shared("../cases/mjlab_soft.onnx"))[0]
    (names,) = (each for each in model.metadata_props if each.key == "observation_names")
    names.value = ",".join(reversed(names.value.split(",")))
    assert [(x.rule, x.old, x.new) for x in rlserve.check(soft, old).failures] == [("GAINS_CHANGED", [40, 90], [1, 1])]
    assert [x.new for x in rlserve.check(adopt(model)[0], old).failures] == [["actions", "joint_vel"]]
    flat, swapped = (adopt(robot(4, observation_names=names))[0] for names in ("a,b", "b,a"))
    assert [(x.rule, x.new) for x in rlserve.check(swapped, flat).failures] == [("TERMS_CHANGED", ["b", "a"])]
