"""A flow policy as C and in JavaScript, against the native engine."""

import numpy as np

import rlserve
from tests.hosts.compiled.in_c import InC
from tests.support.flow import CHUNK, SPEC, flow


def test_a_flow_policy_replays_alone_and_in_a_group_with_no_log_prob(tmp_path):
    path = rlserve.adopt(flow().SerializeToString(), tmp_path / "flow.onnx", SPEC).path
    observations = np.random.default_rng(0).normal(size=(3 * CHUNK, 5, 3)).astype("f")
    steps = [{"obs": {"obs": each}, "mask": None, "reset": [False] * 5} for each in observations]
    in_c, group = InC(path, tmp_path / "c"), rlserve.load(path, engine="native").group(5, seed=7)
    together, alone = (in_c.play(in_c.agents(7, ids), steps) for ids in (range(5), [0]))
    for obs, many, one in zip(observations, together, alone, strict=True):
        np.testing.assert_allclose(many["action"]["action"], group.act(obs).action, atol=1e-5)
        np.testing.assert_array_equal(one["action"]["action"], many["action"]["action"][:1])
        assert np.isnan(many["log_prob"]).all()
    assert in_c.self_test() == 0


def test_javascript_gives_a_flows_actions_with_no_log_prob(tmp_path, node):
    path = rlserve.adopt(flow().SerializeToString(), tmp_path / "flow.onnx", SPEC).path
    (module,), obs = rlserve.compile(path, tmp_path, target="wasm").files, [[0.5, -1, 0.25]]
    vectors = {"seed": 7, "ids": [0], "steps": [{"obs": {"obs": obs}, "mask": {}, "reset": [False]}] * (CHUNK + 1)}
    group = rlserve.load(path).group(1, seed=7)
    expected = [group.act(obs).action for _ in vectors["steps"]]
    for played in node(*({"policy": each, "vectors": vectors} for each in (path, module))):
        np.testing.assert_allclose([each["action"]["action"] for each in played["results"]], expected, atol=1e-5)
        assert {each["log_prob"][0] for each in played["results"]} == {None}  # JSON's NaN.
