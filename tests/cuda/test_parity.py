"""The generated source, on the CPU, through `load(device="cuda")`, `act` and the real launch code."""

import numpy as np
import onnx
import pytest

import rlserve
from rlserve_runtime.acting.policy import file_of
from rlserve_runtime.format import noise
from tests.cuda.arrays import OnDevice, WithExchange, on_host
from tests.cuda.tiles import split_into_launches
from tests.gpu.parity import compare
from tests.support import editing
from tests.support.corpus import CORPUS, EXPORTED, path_of
from tests.support.native import HERE, need_extension
from tests.support.policies import random_inputs, stored


@pytest.mark.parametrize("name", CORPUS)
def test_200_steps_match_onnxruntime(name):
    policy = rlserve.load(path_of(name), device="cuda")
    parity = compare(path_of(name), policy)
    assert (policy.engine, policy.device) == ("fused", "cuda:0")
    assert parity.holds, parity


@pytest.mark.parametrize("name", EXPORTED)
def test_device_arrays_in_and_out_give_onnxruntimes_actions(fused, name):
    parity = compare(stored(name), fused(name), steps=12, to_device=WithExchange, from_device=on_host)
    assert parity.holds, parity


def test_the_comparison_can_fail(fused):
    parity = compare(stored("recurrent"), fused("retrained"), steps=5)
    assert min(parity.action_gap, parity.state_gap, parity.log_prob_gap) > 0.01
    assert parity.wrong_choices


def assert_same_bits(name, policy, agents):
    """As the native engine, where that fuses its multiply-adds too."""
    need_extension()
    if HERE[0] == "portable":
        pytest.skip("This processor has no fused multiply-add.")
    rng, groups = (
        np.random.default_rng(0),
        [each.group(agents, 5) for each in (policy, rlserve.load(stored(name), engine="native"))],
    )
    for _ in range(2):
        given = random_inputs(file_of(policy).manifest, rng, agents)
        given = given if any(each["masked"] for each in policy.manifest["actions"]) else given[:1]
        ours, theirs = (group.act(*given) for group in groups)
        np.testing.assert_equal((ours.action, ours.log_prob), (theirs.action, theirs.log_prob))
    assert groups[0].snapshot() == groups[1].snapshot()


@pytest.mark.parametrize("name", EXPORTED)
def test_every_kind_of_policy_has_the_bits_of_the_native_engine(fused, name):
    assert_same_bits(name, fused(name), 11)


@pytest.mark.parametrize(
    ("name", "device", "agents", "rows"),
    [
        ("8-64-64-4", "cuda:1", 131, 128),
        ("8-64-64-4", "cuda:1", 67, 64),
        ("recurrent", "cuda:1", 9, 8),
        ("others/48-512-256-128-12", "cuda:1", 67, 64),
        ("others/48-512-256-128-12", "cuda:2", 67, 8),
        ("48-256-LSTM128-12", "cuda:1", 131, 32),
        ("sequences", "cuda:1", 19, 16),
    ],
)
def test_a_row_has_the_same_bits_in_any_tile(fused, calls, name, device, agents, rows):
    assert_same_bits(name, fused(name, device), agents)
    assert [blocks for call, blocks, _ in calls() if call == "launch"][-1] == -(-agents // rows)


@pytest.mark.parametrize("name", ["recurrent", "48-256-LSTM128-12"])
def test_a_network_that_is_split_into_launches_has_the_same_bits(calls, monkeypatch, name):
    monkeypatch.setattr("rlserve_runtime.engines.gpu.fused.kernel._MOST_WORKSPACE_BYTES", 2**18)
    with split_into_launches():
        assert_same_bits(name, rlserve.load(stored(name), device="cuda:1"), 67)


def test_noise_is_exact(tmp_path):
    def show_noise(graph):
        node = next(node for node in graph.node if "action__action" in node.output)
        node.CopyFrom(onnx.helper.make_node("Slice", ["noise", "twelve", "end", "axis"], ["action__action"]))
        values = {"twelve": 12, "end": 24, "axis": 1}
        graph.initializer.extend(onnx.numpy_helper.from_array(np.array([x]), name) for name, x in values.items())

    path = editing.edited(stored("48-256-LSTM128-12"), tmp_path / "p.onnx", graph=show_noise)
    ids, first = [0, 3, "player-1", 2**53 - 1], 2**40
    group = rlserve.load(path, device="cuda", verify=False).group(ids, 7, t=first)
    for acting in (None, None, ids[1:3], None, None):
        decision = group.act(OnDevice(np.zeros((len(acting or ids), 48))), ids=acting)
        expected = noise.uniforms(noise.agent_keys(7, decision.id), decision.t, 24)
        np.testing.assert_array_equal(decision.action, expected[:, 12:])
    assert (decision.t - first).tolist() == [3, 4, 4, 3]
