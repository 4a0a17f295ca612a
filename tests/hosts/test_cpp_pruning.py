"""The C++ host runs only the nodes that a step needs, and still acts as Python does."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

import rlserve
from rlserve_runtime.format.shortcuts import SHORTCUTS_KEY, prune
from tests.hosts import build
from tests.support import vectors as judge
from tests.support.editing import edited
from tests.support.policies import every_kind, stored

SMALL = "8-64-64-4"
CASES = ["default", "deterministic", "exploring"]


def models_run(driver, path, vectors):
    steps = build.in_cpp(driver, "sessions", path, vectors)["steps"]
    return [onnx.load_from_string(bytes.fromhex(step["model"])) for step in steps]


def names(values):
    return {value.name for value in values}


def with_shortcuts(path, edit):
    """Writes the small policy with `edit(shortcuts)` as the text of its shortcuts, or with none for None."""
    model = onnx.load(stored(SMALL))
    entry = next(each for each in model.metadata_props if each.key == SHORTCUTS_KEY)
    if (text := edit(json.loads(entry.value)["shortcuts"])) is None:
        model.metadata_props.remove(entry)
    else:
        entry.value = text
    onnx.save(model, path)
    return edited(path, path)


@pytest.mark.parametrize(
    ("case", "inputs", "has_sampling"),
    [("default", {"obs__obs", "noise"}, True), ("deterministic", {"obs__obs"}, False)],
)
def test_a_step_runs_without_what_it_does_not_need(driver, vectors_of, case, inputs, has_sampling):
    unmasked, masked = (model.graph for model in models_run(driver, stored(SMALL), vectors_of(SMALL, 2, case)))
    assert (names(unmasked.input), names(masked.input)) == (inputs, inputs | {"mask__action"})
    for graph in (unmasked, masked):
        assert names(graph.output) == {"action__action", "log_prob"}
        assert any(node.op_type == "CumSum" for node in graph.node) == has_sampling


@pytest.mark.parametrize(
    ("case", "fixed"),
    [
        ("default", {"temperature": 1.0, "epsilon": 0.0}),
        ("deterministic", {"temperature": 0.0, "epsilon": 0.0}),
        ("exploring", {}),
    ],
)
def test_the_pruned_graphs_are_pythons(driver, vectors_of, case, fixed):
    path, vectors = stored("beta_lstm"), vectors_of("beta_lstm", 2, case) | {"extras": ["value", "probs__keys"]}
    whole = onnx.load(path).graph
    outputs = [name for name in names(whole.output) if name.startswith(("action__", "next_state__", "log_prob"))]
    all_allowed = {name: 1.0 for name in names(whole.input) if name.startswith("mask__")}
    for model, masks in zip(models_run(driver, path, vectors), (all_allowed, {}), strict=True):
        expected = prune(path.read_bytes(), fixed | masks, outputs + vectors["extras"])
        assert model == onnx.load_from_string(expected.SerializeToString())
        assert len(model.graph.node) < len(whole.node)


@pytest.mark.parametrize("name", every_kind())
def test_actions_and_extras_are_pythons_on_threads_that_share_a_policy(driver, vectors_of, name):
    """Every second step has masks. The threads ask at once for programs that the policy does not have yet."""
    policy = rlserve.load(stored(name), engine="onnxruntime")
    extras = json.loads(onnx.load(stored(name)).metadata_props[-1].value)["extras"]
    cases = [vectors_of(name, 8, case) for case in (CASES[:1] if name == "deterministic" else CASES)]
    cases += [case | {"extras": chosen} for case in cases for chosen in (extras, extras[-1:] * 2)]
    for vectors, results in zip(cases, build.in_cpp(driver, "threads", stored(name), cases), strict=True):
        judge.worst_gap(vectors, results)
        if "extras" not in vectors:
            continue
        group = Recording(judge.group_for(policy, vectors | {"extras": sorted(set(vectors["extras"]))}))
        judge.play(policy, group, vectors["steps"])
        for result, decision in zip(results, group.decisions, strict=True):
            assert result["extras"].keys() == decision.extras.keys()
            for extra, expected in decision.extras.items():
                gap = np.abs(np.reshape(result["extras"][extra], expected.shape) - expected)
                assert (gap <= 1e-5 * np.maximum(1, np.abs(expected))).all(), extra


class Recording:
    """A group that keeps its decisions."""

    def __init__(self, group):
        self._group, self.decisions = group, []

    def __len__(self):
        return len(self._group)

    def act(self, *arguments, **options):
        self.decisions.append(self._group.act(*arguments, **options))
        return self.decisions[-1]


def test_a_mask_for_only_some_actions_is_obeyed_and_leaves_the_others_free(driver, vectors_of):
    policy, vectors = rlserve.load(stored("nested")), vectors_of("nested", 8)
    steps = vectors["steps"]
    for step, action in zip(steps[1::2], ["keys", "arm.0", "arm.2", "keys"], strict=True):
        step["mask"] = {action: step["mask"][action]}
    for step, result in zip(steps, judge.play(policy, judge.group_for(policy, vectors), steps), strict=True):
        step["action"] |= {action: result["action"][action].tolist() for action in ("keys", "arm.0", "arm.2")}
        step["log_prob"] = result["log_prob"].tolist()
    judge.worst_gap(vectors, build.in_cpp(driver, "play", stored("nested"), vectors))


@pytest.mark.parametrize(
    ("name", "case", "opened_by_agents"),
    [(SMALL, "default", 0), (SMALL, "deterministic", 2), (SMALL, "exploring", 2), ("masked_lstm", "deterministic", 1)],
)
def test_agents_share_sessions_and_no_step_opens_one_or_allocates(driver, vectors_of, name, case, opened_by_agents):
    seen = build.in_cpp(driver, "sessions", stored(name), vectors_of(name, 4, case))
    assert seen["opened_by_agents"] == opened_by_agents
    assert [(step["opened"], step["allocations"]) for step in seen["steps"]] == [(0, 0)] * 4


def test_a_subgraph_keeps_what_it_reads_and_takes_the_shortcuts(driver, vectors_of, tmp_path):
    def inside_an_if(node, depth):
        inner = onnx.NodeProto()
        inner.CopyFrom(node)
        inner.output[0] += "_inner"
        result = helper.make_tensor_value_info(inner.output[0], onnx.TensorProto.FLOAT, None)
        body = helper.make_graph([inside_an_if(inner, depth - 1) if depth > 1 else inner], "body", [], [result])
        return helper.make_node("If", ["always"], node.output, then_branch=body, else_branch=body)

    def nest_the_softmax(graph):
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "always"))
        softmax = next(node for node in graph.node if node.op_type == "Softmax")
        softmax.CopyFrom(inside_an_if(softmax, depth=2))

    path, vectors = edited(stored(SMALL), tmp_path / "p.onnx", graph=nest_the_softmax), vectors_of(SMALL, 2)
    judge.worst_gap(vectors, build.in_cpp(driver, "play", path, vectors))
    assert names(models_run(driver, path, vectors)[0].graph.input) == {"obs__obs", "noise"}


def test_a_file_without_shortcuts_acts_the_same(driver, vectors_of, tmp_path):
    path, cases = with_shortcuts(tmp_path / "p.onnx", lambda _: None), [vectors_of(SMALL, 8, case) for case in CASES]
    for vectors, results in zip(cases, build.in_cpp(driver, "threads", path, cases), strict=True):
        judge.worst_gap(vectors, results)


def test_a_wrong_shortcut_is_refused_by_the_agent_that_would_take_it(driver, vectors_of, tmp_path):
    def skip_the_log_when_cold(shortcuts):
        (sampled,) = (node.input[0] for node in onnx.load(stored(SMALL)).graph.node if node.op_type == "Log")
        log_prob = shortcuts[-1]
        assert log_prob["when"] == {"temperature": 0.0, "epsilon": 0.0}
        log_prob["use"] = sampled  # A probability, in place of its logarithm.
        return json.dumps({"shortcuts": shortcuts})

    path = with_shortcuts(tmp_path / "p.onnx", skip_the_log_when_cold)
    default, deterministic = vectors_of(SMALL, 8), vectors_of(SMALL, 8, "deterministic")
    judge.worst_gap(default, build.in_cpp(driver, "play", path, default))
    refusal = build.in_cpp(driver, "play", path, deterministic)
    assert refusal["error"] == "InvalidModelError"
    assert "p.onnx does not act as its source did: output log_prob" in refusal["message"]
    assert build.in_cpp(driver, "play", path, deterministic | {"unverified": True})[0]["log_prob"] == [1, 1, 1]


DAMAGE = {
    "not JSON": lambda _: "{",
    "no list": lambda _: '{"shortcuts": 3}',
    "no tensor": lambda _: '{"shortcuts": [{"when": {}, "use": "noise"}]}',
    "text for a value": lambda all_: json.dumps({"shortcuts": [all_[0] | {"when": {"epsilon": "0"}}]}),
    "an unknown tensor": lambda all_: json.dumps({"shortcuts": [each | {"use": "absent"} for each in all_]}),
    "a cycle": lambda all_: json.dumps({"shortcuts": [each | {"use": "log_prob"} for each in all_]}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_shortcuts_are_refused_as_in_python(driver, vectors_of, tmp_path, damage):
    path = with_shortcuts(tmp_path / "p.onnx", DAMAGE[damage])
    with pytest.raises(rlserve.InvalidModelError):
        rlserve.load(path, engine="onnxruntime").agent()
    for options in ({}, {"unverified": True}):
        refusal = build.in_cpp(driver, "play", path, vectors_of(SMALL, 2) | {"ids": []} | options)
        assert (refusal["error"], "p.onnx" in refusal["message"]) == ("InvalidModelError", True)


def test_damaged_bytes_that_no_checksum_stops_are_never_read_out_of_bounds(driver, vectors_of, tmp_path):
    """The driver is built with the sanitizers, so a bad read ends it, and `in_cpp` fails."""
    data, path, vectors = stored(SMALL).read_bytes(), tmp_path / "p.onnx", vectors_of(SMALL, 2) | {"unverified": True}
    graph = onnx.load(stored(SMALL)).graph
    nodes = range(data.index(graph.node[0].SerializeToString()), data.index(graph.node[-1].SerializeToString()), 61)
    outcomes = set()
    for at in nodes:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        result = build.in_cpp(driver, "play", path, vectors)
        outcomes.add("loaded" if isinstance(result, list) else result["error"])
    assert outcomes - {"loaded"} == {"InvalidModelError"}
