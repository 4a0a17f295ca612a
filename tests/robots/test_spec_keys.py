"""The keys that robots need, each held to the lines that an application would otherwise have."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import rlserve
from tests.support import robot_keys
from tests.support.originals import graph, weight

MEAN = {"distribution": "deterministic"}
QUAT = {"signal": "base_quat", "indirect": True}
GRAVITY = {"signal": "projected_gravity", "from": "base_quat"}


def echo(size):
    """A network that gives back what it is fed."""
    return graph(f"g (float[N,{size}] x) => (float[N,{size}] y) {{ y = MatMul(x, w) }}", w=np.eye(size, dtype="f"))


def adopted(folder, size, observations, action=None, way="adopt", **keys):
    spec, out = (
        {"observations": [x | {"source": "x"} for x in observations], "actions": [MEAN | (action or {})], **keys},
        folder / "p.onnx",
    )
    if way == "export":
        return rlserve.load(rlserve.export(lambda x: 1.0 * x, out, spec))
    return rlserve.load(rlserve.adopt(echo(size).SerializeToString(), out, spec))


@settings(max_examples=10)
@given(st.permutations("abcd"), st.permutations("abcd"))
def test_every_value_follows_its_label_through_any_two_orders(tmp_path_factory, taken, given_):
    by_label = {"labels": list("abcd"), "offset": [1, 2, 3, 4]}
    observations = [{"name": "q", "shape": 4, **by_label, "order": taken}]
    action = {
        **by_label,
        "scale": [1, 10, 100, 1000],
        "stiffness": [5, 6, 7, 8],
        "high": [9, 99, 999, 9],
        "order": given_,
    }
    policy = adopted(tmp_path_factory.mktemp("order"), 4, observations, action)

    targets = policy.agent().act([{"a": 2, "b": 4, "c": 6, "d": 8}[label] for label in taken]).action

    assert dict(zip(given_, targets, strict=True)) == {"a": 2, "b": 22, "c": 303, "d": 9}
    (entry,) = policy.manifest["actions"]
    assert dict(zip(entry["labels"], entry["stiffness"], strict=True)) == {"a": 5, "b": 6, "c": 7, "d": 8}
    assert entry["labels"] == given_
    assert rlserve.check(policy, {"observations": observations, "actions": [action]}).findings == ()


def test_a_reordered_gaussian_keeps_each_joints_stddev_and_feeds_back_in_the_models_order(tmp_path):
    nodes = "m = MatMul(x, w) e = RandomNormalLike(m) n = Mul(e, s) y = Add(m, n)"
    model = graph(
        f"g (float[N,4] x) => (float[N,2] y) {{ {nodes} }}",
        w=np.float32([[1, 0], [0, 1], [2, 0], [0, 3]]),
        s=np.float32([0.1, 0.7]),
    )
    spec = {
        "observations": [{"name": "obs", "shape": 2}, {"name": "last", "feedback": "action"}],
        "actions": [{"labels": ["a", "b"], "order": ["b", "a"]}],
    }
    policy = rlserve.load(rlserve.adopt(model.SerializeToString(), tmp_path / "p.onnx", spec))
    agent = policy.agent(deterministic=True, extras="params__action")
    first, second = agent.act([1, 10]), agent.act([0, 0])
    assert (first.action.tolist(), second.action.tolist()) == ([10, 1], [30, 2])
    np.testing.assert_allclose(first.extras["params__action"][1], [0.7, 0.1])


def test_gravity_is_the_worlds_down_in_the_bases_frame_for_a_quaternion_of_any_length(tmp_path):
    rotations = Rotation.random(50, random_state=0)
    quats = np.roll(rotations.as_quat(), 1, axis=1) * np.linspace(-3, 3, 50)[:, None]
    policy = adopted(tmp_path, 3, [QUAT, GRAVITY])
    np.testing.assert_allclose(policy.group(50).act(quats).action, rotations.inv().apply([0, 0, -1]), atol=1e-6)
    with pytest.raises(rlserve.InputError, match=r"must be a rotation, such as \[1, 0, 0, 0\]"):
        policy.agent().act([0, 0, 0, 0])


@pytest.mark.parametrize("period", [0.8, 0.63, 1 / 1.7])
def test_the_clock_does_not_drift_and_restarts_with_the_episode(tmp_path, period):
    clock = {"name": "phase", "from": "clock", "period": period, "stand_below": 0.1}
    agent = adopted(tmp_path, 2, [{"signal": "command", "indirect": True}, clock], control_period=0.02).agent()
    for steps in (20_000, 3):
        angles = 2 * np.pi * 0.02 * np.arange(1, steps + 1) / period
        seen = [agent.act(np.float32([0, 0.2, 0])).action for _ in angles]
        np.testing.assert_allclose(seen, np.transpose([np.sin(angles), np.cos(angles)]), atol=2e-6)
        assert agent.act([0.05, 0, 0.05]).action.tolist() == [0, 0]
        agent.reset()


@pytest.mark.parametrize("layout", ["by_entry", "by_frame"])
def test_a_term_that_is_passed_once_is_also_a_block_of_earlier_values(tmp_path, layout):
    earlier = [{"name": f"earlier_{x}", "from": x, "history": 2, "delay": 1} for x in "ab"]
    observations = [
        {"name": "a", "shape": 1},
        {"name": "b", "shape": 1, "scale": -1},
        *earlier,
        {"name": "c", "value": 7},
    ]
    agent = adopted(tmp_path, 7, observations, history={"layout": layout}).agent()
    seen = [agent.act({"a": [t], "b": [10 * t]}).action.tolist() for t in (1, 2, 3)]
    assert seen[0] == [1, -10, 0, 0, 0, 0, 7]
    assert seen[2] == [3, -30, *([1, 2, 10, 20] if layout == "by_entry" else [1, 10, 2, 20]), 7]


def test_from_picks_elements_by_label_and_a_delay_skips_frames(tmp_path):
    reading = {"name": "q", "shape": 3, "labels": ["a", "b", "c"], "indirect": True}
    agent = adopted(tmp_path, 2, [reading, {"name": "old", "from": "q", "labels": ["c", "a"], "delay": 2}]).agent()
    assert [agent.act([t, 0, -t]).action.tolist() for t in (1, 2, 3, 4)] == [[0, 0], [0, 0], [-1, 1], [-2, 2]]


@pytest.mark.parametrize("way", ["adopt", "export"])
def test_a_relative_smoothed_and_limited_target(tmp_path, way):
    observations = [{"signal": "joint_pos", "labels": ["b", "c", "a"], "indirect": True}, {"name": "push", "shape": 2}]
    keys = {"scale": 0.5, "relative_to": "joint_pos", "smoothing": [0.8, 0.2], "max_step": 0.3, "low": -1, "high": 1}
    agent = adopted(tmp_path, 2, observations, {"labels": ["a", "b"], **keys}, way).agent()
    rng = np.random.default_rng(0)
    for _ in range(2):
        target = None
        for q, push in zip(rng.normal(0, 0.7, (20, 3)), rng.normal(0, 1, (20, 2)), strict=True):
            target = q[[2, 0]].clip(-1, 1) if target is None else target
            wanted = [0.8, 0.2] * target + np.array([0.2, 0.8]) * (q[[2, 0]] + 0.5 * push).clip(-1, 1)
            target = wanted.clip(target - 0.3, target + 0.3)
            np.testing.assert_allclose(agent.act({"joint_pos": q, "push": push}).action, target, atol=1e-6)
        agent.reset()


@pytest.mark.parametrize("format", ["onnx", "savedmodel"])
def test_an_export_from_tensorflow_has_the_same_keys(tmp_path, format):
    observations = [
        QUAT,
        GRAVITY,
        {"name": "phase", "from": "clock", "period": 0.3},
        {"signal": "joint_pos", "labels": ["a", "b"], "order": ["b", "a"], "outside": "refuse", "high": 9},
        {"name": "one", "value": 1},
    ]
    action = MEAN | {"chunk": 2, "labels": list("wxyz"), "order": list("zxwy"), "smoothing": 0.5}
    spec = {"control_period": 0.02, "observations": [x | {"source": "x"} for x in observations], "actions": [action]}
    ours = rlserve.load(rlserve.adopt(echo(8).SerializeToString(), tmp_path / "a.onnx", spec)).agent()
    theirs = rlserve.load(rlserve.export(lambda x: 1.0 * x, tmp_path / "b", spec, format=format)).agent()
    for x in np.random.default_rng(0).standard_normal((5, 6)):
        readings = {"base_quat": x[:4], "joint_pos": x[4:]}
        np.testing.assert_allclose(theirs.act(readings).action, ours.act(readings).action, atol=1e-6)
    with pytest.raises(rlserve.InputError, match="within its low and high"):
        theirs.act(readings | {"joint_pos": [0, 10]})


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
def test_a_value_outside_its_bounds_is_refused_and_changes_nothing(tmp_path, engine):
    reading = {"name": "q", "shape": 2, "labels": ["hip", "knee"], "low": -0.1, "high": [0.3, 2], "outside": "refuse"}
    adopted(tmp_path, 4, [reading | {"clip": 0.2, "history": 2}])
    group = rlserve.load(tmp_path / "p.onnx", engine=engine).group(2)
    assert group.act([[0.3, 2], [-0.1, -0.1]]).log_prob.tolist() == [0, 0]
    before = group.snapshot()
    for bad in (2.5, -0.2, np.inf):
        with pytest.raises(rlserve.InputError, match=r"at element 1 \('knee'\) in row 1 .* within its low and high"):
            group.act([[0, 0], [0, bad]])
    assert group.snapshot() == before


def test_an_encoders_output_goes_where_the_spec_puts_it(cli, tmp_path):
    encoder = graph("g (float[1,4] x) => (float[1,2] y) { y = MatMul(x, w) }", opset=11, w=(4, 2))
    onnx.save(encoder, tmp_path / "estimator.onnx")
    onnx.save(echo(5), tmp_path / "body.onnx")
    observations = [
        {"name": "q", "shape": 2},
        {"name": "latent", "from": "encoder", "shape": 2},
        {"name": "goal", "shape": 1},
        {"name": "frames", "source": "encoder", "from": "q", "history": 2},
    ]
    (tmp_path / "spec.json").write_text(json.dumps({"observations": observations, "actions": [MEAN]}))
    arguments = ("adopt", tmp_path / "body.onnx", "-o", tmp_path / "p.onnx", "--spec", tmp_path / "spec.json")
    assert "Cannot read" in cli(*arguments).err
    assert cli(*arguments, "--encoder", tmp_path / "estimator.onnx").status == 0

    agent = rlserve.load(tmp_path / "p.onnx").agent()
    agent.act({"q": [1, 2], "goal": [0]})
    expected = [3, 4, *([1, 2, 3, 4] @ weight(encoder, "w")), 9]
    np.testing.assert_allclose(agent.act({"q": [3, 4], "goal": [9]}).action, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("observations", "action", "message"),
    [
        ([{"shape": 3, "labels": list("abc"), "order": list("abd")}], {}, r"they differ in \['c', 'd'\]"),
        ([{"shape": 3, "labels": list("aab"), "order": list("aba")}], {}, "the same names once"),
        ([{"name": "a", "shape": 1}, {"name": "b", "from": "aa"}], {}, "not an observation. Did you mean 'a'"),
        ([{"name": "a", "shape": 1}, {"name": "b", "from": "b"}], {}, "which is itself from 'b'"),
        ([{"name": "a", "shape": 1}, {"name": "b", "from": "a", "shape": 2}], {}, r"but gets \[1\] from 'a'"),
        ([{"name": "a", "shape": 1}, {"name": "b", "from": "clock"}], {}, "needs both from = 'clock' and a period"),
        ([{"name": "a", "shape": 1}, {"name": "b", "from": "clock", "period": 1}], {}, "give its control_period"),
        ([{"name": "a", "shape": 1, "history": 2}, {"name": "b", "shape": 2}], {}, r"\[3\], .* \[4\]: a 1 x 2, b 2\."),
        ([{"signal": "base_quat", "shape": 3, "labels": list("xyz")}], {}, "3 elements, which is not a base_quat"),
        ([{"signal": "gyro"}], {}, "signal cannot be 'gyro'"),
        ([{"shape": 3}], {"relative_to": "q"}, "which the caller does not pass"),
        ([{"shape": 3}], {"smoothing": [0.5, 0.5]}, "smoothing has 2 values"),
    ],
)
def test_a_spec_that_cannot_be_meant_is_refused(tmp_path, observations, action, message):
    with pytest.raises(rlserve.InputError, match=message):
        adopted(tmp_path, 3, observations, action)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", robot_keys.ACTIONS)
def test_a_spec_is_a_contract_that_its_policy_meets(name):
    assert rlserve.check(robot_keys.with_robot_keys(name), robot_keys.spec_of(name), strict=True).findings == ()


def test_a_contract_from_inspect_holds_every_key(cli, tmp_path):
    def made(name, period=0.5, order="ba", smoothing=0.5):
        (tmp_path / name).mkdir()
        joints = {"signal": "joint_pos", "labels": list(order), "order": ["a", "b"]}
        observations = [QUAT, GRAVITY, joints, {"name": "phase", "from": "clock", "period": period}]
        return adopted(tmp_path / name, 7, observations, {"smoothing": smoothing}, control_period=0.02)

    old = made("old")
    contract = json.loads(cli("inspect", tmp_path / "old/p.onnx", "--contract").out)
    assert rlserve.check(old, contract, strict=True).findings == ()
    for key, change in {
        "period": {"period": 1},
        "model_order": {"order": "ab"},
        "smoothing": {"smoothing": 0.1},
    }.items():
        new = made(key, **change)
        for against, rule in ((old, "PROCESSING_CHANGED"), (contract, "PROCESSING_NOT_ACCEPTED")):
            assert [(x.rule, x.place.rpartition(".")[2]) for x in rlserve.check(new, against).failures] == [(rule, key)]
