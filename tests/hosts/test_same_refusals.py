import copy
import json
import re

import onnx
import pytest

import rlserve
from rlserve_runtime.compatibility.compare import against_contract, read_contract
from rlserve_runtime.compatibility.report import Report, judged
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.format.policy_file import read_policy_file
from tests.support import vectors as judge
from tests.support.cli import ROOT
from tests.support.corpus import path_of
from tests.support.editing import edited, nudge_largest_weight
from tests.support.policies import stored
from tests.support.robot_keys import spec_of
from tests.support.walkers import SPEC, depth_camera, walker

both_hosts = pytest.mark.parametrize("host", ["node", "c++"], indirect=True)
GOOD = stored("recurrent")


def bad_files(folder):
    data, plain = GOOD.read_bytes(), onnx.load(GOOD)
    del plain.metadata_props[:]
    contents = [b"", b"version https://git-lfs.github.com/spec/v1", b"PK\x03\x04", plain.SerializeToString()]
    contents += [data[:length] for length in (1, 100, len(data) // 2, len(data) - 1)]
    contents += [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in range(3, len(data), 1009)]
    for number, content in enumerate(contents):
        (folder / f"{number}.onnx").write_bytes(content)
        yield folder / f"{number}.onnx"
    edits = [
        lambda m: m.update(model_format_version=2),
        lambda m: m.update(model_format_version="1"),
        lambda m: m.update(requires=["telepathy"]),
        lambda m: m.update(noise=m["noise"] + 1),
        lambda m: m.update(trainer_version="9.9.9"),
        lambda m: m.update(defaults={"temperature": 1.0}),
        lambda m: m.update(reference={"steps": []}),
        lambda m: m.pop("actions"),
        lambda m: m["observations"].pop(),
        lambda m: m["actions"].insert(0, m["actions"][0] | {"name": "twin", "sizes": [1000]}),
        lambda m: m["state"][0].update(shape=[9]),
        lambda m: m["actions"][0].update(sizes=[500]),
        lambda m: m["observations"][2].update(start=[]),
        lambda m: m["reference"]["steps"][0]["inputs"]["noise"].update(data="AAAA"),
    ]
    yield from (edited(GOOD, folder / f"edit{number}.onnx", manifest=edit) for number, edit in enumerate(edits))
    yield edited(GOOD, folder / "weights.onnx", graph=nudge_largest_weight)
    yield folder / "absent.onnx"


@both_hosts
def test_a_bad_file_gets_pythons_kind_of_error(host, vectors_of, tmp_path):
    paths, expected = list(bad_files(tmp_path)), {}
    for path in paths:
        with pytest.raises(rlserve.Error) as caught:
            rlserve.load(path)
        expected[path.name] = type(caught.value).__name__
    results = host(*((path, vectors_of("recurrent", 1)) for path in paths))
    assert {p.name: "error" in each and each["error"] for p, each in zip(paths, results, strict=True)} == expected
    assert all(path.name in each["message"] for path, each in zip(paths, results, strict=True))


@both_hosts
def test_unknown_manifest_keys_are_ignored(host, vectors_of, tmp_path):
    path = edited(GOOD, tmp_path / "later.onnx", manifest=lambda m: (m.update(new=1), m["actions"][0].update(new=1)))
    judge.worst_gap(vectors := vectors_of("recurrent", 5), host((path, vectors))[0])


@both_hosts
def test_a_bad_step_is_refused_and_changes_nothing(host, vectors_of):
    vectors, steps = vectors_of("recurrent", 20), []
    faults = [
        ("obs", "joints", [None, 0.0, 0.0]),
        ("obs", "joints", [1e39, 0.0, 0.0]),
        ("obs", "joints", [0.0, 0.0]),
        ("obs", "gear", [2]),
        ("obs", "gear", [-2]),
        ("obs", "gear", [0.5]),
        ("obs", "Camera", [256, 0, 0, 0]),
        ("obs", "Camera", [0.5, 0.5, 0.5, 0.5]),
        ("mask", "move", [0, 0, 0, 0, 0]),
        ("mask", "move", [2, 0, 0, 0, 0]),
        ("mask", "move", [None, 1, 1, 1, 1]),
        ("mask", "move", [1, 1]),
        ("mask", "aim", [1, 1]),
        ("mask", "move", None),
        ("obs", "gear", None),
    ]
    for step, (role, name, row) in zip(vectors["steps"], faults, strict=False):
        bad = copy.deepcopy(step) | {"reset": [False] * 3}
        bad[role][name] = [row] * 3
        if row is None:
            del bad[role][name]
        steps += [bad, step]
    policy = rlserve.load(GOOD)
    for bad in steps[:-2:2]:
        with pytest.raises((rlserve.InputError, ValueError)):  # A row of another length cannot even be shaped.
            judge.play(policy, judge.group_for(policy, vectors), [bad])
    (results,) = host((GOOD, vectors | {"steps": steps}))
    assert [each.get("error") for each in results[::2]] == ["InputError"] * len(faults)
    judge.worst_gap(vectors | {"steps": steps[1::2]}, results[1::2])


@both_hosts
def test_bad_options_and_unsound_results_are_refused(host, vectors_of):
    vectors = vectors_of("deterministic", 1)
    options = [{"seed": -1}, {"t": 2**53}, {"ids": [-1]}, {"temperature": 1.0}, {"epsilon": 2.0}, {"extras": ["x"]}]
    overflowing = vectors | {"steps": [vectors["steps"][0] | {"obs": {"obs": [[1e20, 0.0]] * 3}}]}
    *refused, (step,) = host(
        *((stored("deterministic"), each) for each in [*(vectors | o for o in options), overflowing])
    )
    assert [each["error"] for each in (*refused, step)] == ["InputError"] * 7
    assert "NaN or infinity" in step["message"]


@both_hosts
@pytest.mark.parametrize(("keys", "expected"), [({"clip": 5}, [[5, -5, 2]]), ({}, None)])
def test_infinity_is_taken_only_where_it_is_clipped(host, tmp_path, keys, expected):
    pixels = ([1e39, -1e39, 2.0], [None, 0.0, 0.0])  # Infinite as float32, and NaN.
    steps = [{"obs": {"obs": [each]}, "mask": {}, "reset": [False]} for each in pixels]
    ((first, second),) = host(
        (depth_camera(tmp_path / "p.onnx", **keys), {"seed": 0, "ids": [0], "t": 0, "steps": steps})
    )
    assert (first.get("action", {}).get("action"), second["error"]) == (expected, "InputError")


def changed_contracts(contract):
    top = {
        "control_period": [0.02, 0.0200001, 0.01],
        "recurrent": [True, False, "false", 0],
        "formats": [[2], [1, 2], 1],
        "trainer": ["rlserve", "other"],
        "trainer_version": [
            "0.0.0",
            "0.1",
            ">=0.1,<2",
            ">0.1",
            "<=0.1.0",
            "!=0.1",
            "0.*",
            "!=1.*",
            "~=0.1",
            "~=0.0.0",
            "new",
        ],
        "extras": [["absent"], []],
        "defaults": [{"temperature": 0.3}, {"epsilon": 0.1}, {"heat": 1}],
        "contol_period": [0.02],
        "terms": [["hip", "knee"], ["knee", "hip"], []],
        "wrappers": [["RescaleAction"], []],
        "history": [{}, {"order": "newest_first"}, {"layout": "by_entry"}, {"oder": "newest_first"}],
        "constants": [{"x": 1}],
        "state": [[{"name": "memory", "source": "h", "next": "next_h"}]],
        "metadata": [{"robot": "B"}],
    }
    yield from (contract | {key: value} for key, values in top.items() for value in values)
    yield {}
    waivers = [{rule: "Soon."} for rule in (*Rule.__members__, "format-not-accepted", "FORMAT_NOT_ACEPTED", "")]
    waivers += [{"FORMAT_NOT_ACCEPTED": " "}, ["FORMAT_NOT_ACCEPTED"], []]
    yield from (contract | {"formats": [2], "waivers": each} for each in waivers)
    keys = {
        "name": ["other", None], "tensor": ["other"], "path": [["other"]], "dtype": ["float64"],
        "shape": [[7], 3, None], "sizes": [[2], [9], None], "start": [[4]], "low": [-0.05, -99, [None], [0] * 7],
        "high": [0.05, 99],
        "units": ["m", "rad"], "labels": [["knee", "hip", "ankle"], ["a", "b", "c"]], "lables": [["a"]],
        "masked": [True, False, "false"], "kind": ["discrete", "continuous"], "distribution": ["beta"],
        "scale": [1, 0.25, [0.05, 0.05], 9], "offset": [0, [0.3, -0.6]], "clip": [5, 100], "mean": [0, 1],
        "stddev": [1, [0.3, 0.6]], "history": [1, 2], "outside": ["clip"], "source": ["x", "y"], "feedback": ["joints"],
        "stiffness": [[40, 90], 1], "damping": [[1, 1]], "greedy": [False, True],
        "delay": [0, 1], "smoothing": [0.5], "order": [["a", "b"]],
    }  # fmt: skip
    for role in ("observations", "actions"):
        entries = contract[role]
        yield from (contract | {role: each} for each in (entries[::-1], entries[1:], [*entries, {"name": "more"}]))
        own = {"signal": "joint_pos" if role == "observations" else "joint_torque"}
        yield from (contract | {role: [entries[0] | each, *entries[1:]]} for each in (own, {"from": "position"}))
        for index, entry in enumerate(entries[:3]):
            for changed in (entry | {key: value} for key, values in keys.items() for value in values):
                yield contract | {role: [*entries[:index], changed, *entries[index + 1 :]]}


@pytest.mark.parametrize("name", ["recurrent", "beta", "walker", "release 0.1", "robot/filtered"])
def test_a_contract_breaks_the_same_rules_in_javascript(node, cli, tmp_path, name):
    def verdict(kind, message=""):
        return kind, sorted(set(re.findall(r"\b([A-Z_]{8,}) at ", message)))

    def in_python(contract):
        try:
            stated = read_contract(contract)
            failures = Report("", judged(against_contract(stated, manifest), stated.waivers)).failures
        except rlserve.InputError:
            return verdict("InputError")
        return ("IncompatibleModelError" if failures else None), sorted({each.rule for each in failures})

    others = {"walker": walker(tmp_path / "p.onnx"), "release 0.1": ROOT / "tests/frozen/0.1.0/adopted/policy.onnx"}
    path = others.get(name) or path_of(name)
    manifest = read_policy_file(path).manifest
    contracts = [
        SPEC,
        spec_of("robot/filtered"),
        *changed_contracts(json.loads(cli("inspect", path, "--contract").out)),
    ]
    results = node(*({"policy": path, "vectors": {"contract": c, "ids": [], "steps": []}} for c in contracts))
    verdicts = [verdict(each.get("error"), each.get("message", "")) for each in results]
    assert [(c, ours) for c, ours in zip(contracts, verdicts, strict=True) if ours != in_python(c)] == []
    assert len({rule for _, rules in verdicts for rule in rules}) >= 15
