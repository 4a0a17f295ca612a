"""What a step on the fused engine asks of the driver, and how the engine is chosen."""

import gc
import json
import os
import pickle
import stat
import subprocess
import sys

import numpy as np
import pytest

import rlserve
from rlserve_runtime.compiler.from_onnx import walk
from tests.cuda.arrays import OnDevice, WithExchange, on_host
from tests.gpu.parity import compare, mapped
from tests.support.cli import ROOT, python
from tests.support.diverging import assert_the_state_is_blamed, diverging
from tests.support.graphs import uncompilable
from tests.support.originals import adopted
from tests.support.policies import stored
from tests.support.shop import VISITOR

LSTM, STATE_BYTES = "48-256-LSTM128-12", 4 * 256


def names_of(calls):
    return [name for name, *_ in calls]


def test_a_step_on_device_arrays_is_one_launch_and_one_wait(fused, calls):
    group, obs, reset = fused("recurrent").group(5), np.ones((5, 3), "f"), WithExchange(np.zeros(5, bool))
    obs = {
        "joints": WithExchange(obs),
        "Camera": OnDevice(np.ones((5, 2, 2), "u1")),
        "gear": OnDevice(np.ones(5, "i8")),
    }
    mask, steps = OnDevice(np.ones((5, 5), bool)), []
    for _ in range(140):
        calls()
        group.act(obs, mask, reset=reset, temperature=0.5, on_device=True)
        steps.append(names_of(calls()))
    assert {tuple(each) for each in steps[70:]} == {("launch", "wait"), ("launch", "wait_for_device")}


def test_steps_that_repeat_take_the_quick_way_and_any_other_leaves_it(fused, monkeypatch):
    from rlserve_runtime.engines.gpu.fused.repeat import RepeatedStep

    rng, run, quick = np.random.default_rng(0), RepeatedStep.run, []
    monkeypatch.setattr(RepeatedStep, "run", lambda *each: (results := run(*each), quick.append(bool(results)))[0])
    ours, theirs = fused(LSTM).group(4, 0), rlserve.load(stored(LSTM)).group(4, 0)

    def act(dtype="f", reset=True):
        obs, reset = rng.normal(size=(len(ours), 48)).astype(dtype), rng.random(len(ours)) < 0.3 if reset else None
        decision = ours.act(WithExchange(obs), reset=mapped(WithExchange, reset), on_device=True)
        np.testing.assert_allclose(on_host(decision.action), theirs.act(obs, reset=reset).action, atol=1e-5)

    act(), act(), act(), act("d"), act("d"), act(reset=False), act(), act()
    assert quick == [True, True, False, True, False, False, True]
    reset, good = WithExchange(np.ones(4, bool)), np.ones((4, 48), np.float32)
    for obs, message in [
        (WithExchange(good * np.nan), "is nan at element 0 in row 0"),
        (WithExchange(good[:3]), "has 3 rows"),
        (WithExchange(good, strides=(4, 16)), "not contiguous"),
        (WithExchange(good, index=1), "is on cuda:1"),
    ]:
        with pytest.raises(rlserve.InputError, match=message):
            ours.act(obs, reset=reset, on_device=True)
        act(), act()
    ours.remove([1]), theirs.remove([1])
    ours.act(good[:3]), theirs.act(good[:3])
    with pytest.raises(rlserve.InputError, match="has 4 rows, but 3 agents"):
        ours.act(WithExchange(good), reset=reset, on_device=True)
    act(), act()
    assert quick[-1]


def test_a_group_and_its_policy_free_the_device_as_soon_as_they_go(calls):
    gc.collect(), gc.disable(), calls()
    try:
        group = rlserve.load(stored(LSTM), device="cuda").group(4)
        for _ in range(2):
            group.act(WithExchange(np.ones((4, 48), np.float32)), on_device=True)
        del group
        made = names_of(calls())
    finally:
        gc.enable()
    assert made.count("free") == made.count("allocate")


@pytest.mark.parametrize("ids", [None, [5, 2, 7]])
def test_a_step_on_host_arrays_adds_one_copy_each_way_and_moves_no_state(fused, calls, ids):
    group, rows = fused(LSTM).group(8), 8 if ids is None else 3
    for _ in range(3):
        calls()
        group.act(np.ones((rows, 48)), ids=ids, reset=np.arange(rows) == 1, temperature=np.ones(rows))
    made = calls()
    assert names_of(made) == ["upload", "launch", "download", "wait"]
    assert made[0][1] + made[2][1] < rows * STATE_BYTES


def test_resets_and_removals_touch_no_device_and_growing_stays_within_it(fused, calls):
    group = fused(LSTM).group(8)
    group.act(np.ones((8, 48)))
    calls()
    group.reset([3]), group.remove([1, 2])
    assert names_of(calls()) == []
    group.add(["a"])
    assert set(names_of(calls())) == {"allocate", "within", "wait", "free"}
    group.add(["b", "c"])
    assert names_of(calls()) == []


def test_the_variants_of_a_policy_share_one_copy_of_the_weights(calls):
    policy = rlserve.load(stored(LSTM), device="cuda")
    weights = sum(size for name, size, _ in calls() if name == "allocate")
    policy.agent(deterministic=True), policy.agent(temperature=0.5)
    assert sum(size for name, size, _ in calls() if name == "allocate") < weights / 8


def test_a_groups_seeds_and_t_are_those_of_its_step_whenever_they_are_read(fused):
    group, obs = fused("gaussian").group(3, seed=9, t=5), np.ones((3, 4), np.float32)
    first, second = group.act(obs), group.act(obs)
    group.act(obs[:1], ids=[1]), group.remove([0])
    second.seed[:] = second.t[:] = 0
    assert (first.seed.tolist(), pickle.loads(pickle.dumps(first)).t.tolist()) == ([9] * 3, [5] * 3)
    assert group.act(obs[:2]).decision_id == ["s9-t8:1", "s9-t7:2"]
    assert repr(first).startswith("Decision(action=")


def test_an_interrupt_after_the_launch_changes_nothing(fused, monkeypatch):
    (ours, theirs), obs = (fused(LSTM).group(3, 0) for _ in range(2)), np.ones((3, 48), np.float32)
    ours.act(obs), theirs.act(obs)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("rlserve_runtime.engines.gpu.fused.transfers.Staging.queue_download", interrupt)
        ours.act(-obs, reset=True)
    np.testing.assert_array_equal(ours.act(obs).action, theirs.act(obs).action)


def test_a_group_that_the_card_has_no_room_for_is_refused_and_nothing_changes(fused):
    group = fused(LSTM).group(2, 0)
    before = group.snapshot()
    with pytest.raises(rlserve.DeviceError, match=r"OUT_OF_MEMORY\. Use a smaller group"):
        group.add(range(2, 4_300_000))
    assert group.snapshot() == before


def test_it_is_taken_where_it_can_be_and_says_so(cli):
    policy = rlserve.load(stored("gaussian"), device="auto")
    assert (policy.engine, policy.device) == ("fused", "cuda:0")
    assert "fused, in one launch a step" in cli("inspect", stored("gaussian")).out
    assert "onnxruntime, not fused, because it uses Atan" in cli("inspect", uncompilable()).out
    assert "on cuda:0" in cli("check", stored("gaussian"), "--device=cuda").out
    shown = json.loads(cli("devices", "--json").out)["devices"]
    assert [(each["device"], each["usable"]) for each in shown[1:4]] == [(f"cuda:{index}", True) for index in range(3)]
    assert shown[1]["detail"].startswith("Shim of an H100 (sm_90), with NVRTC 1")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (None, {"device": "cuda"}, r"needs onnxruntime's CUDA provider, because it uses Atan\. .* built without CUDA"),
        (None, {"device": "cuda", "engine": "fused"}, "'fused' cannot run .*: it uses Atan"),
        ("gaussian", {"engine": "fused"}, "'fused' runs on 'cuda' only, not on 'cpu'"),
        ("gaussian", {"device": "cuda:3"}, "The driver sees 3 GPUs"),
    ],
)
def test_nothing_falls_back_silently(name, options, message):
    with pytest.raises(rlserve.DeviceError, match=message):
        rlserve.load(stored(name) if name else uncompilable(), **options)


def test_a_kernel_that_fails_its_replay_is_refused(monkeypatch):
    monkeypatch.setitem(walk.OPS, "Tanh", walk.OPS["Sigmoid"])
    with pytest.raises(rlserve.DeviceError, match=r"does not act as its source did on fused \(cuda:0\)"):
        rlserve.load(stored("8-64-64-4"), device="cuda")


def test_it_needs_neither_the_c_extension_nor_onnxruntime_and_a_forked_child_is_refused():
    code = f"""
import os, sys
sys.modules.update(dict.fromkeys(["onnxruntime", "rlserve_runtime.engines.native._core"]))
import rlserve, tests.cuda.shim
tests.cuda.shim.install()
agent = rlserve.load({str(stored("gaussian"))!r}, device="cuda").agent()
if not os.fork():
    try:
        agent.act([0, 0, 1, 1])
    except rlserve.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(agent.act([0, 0, 1, 1]).t)
"""
    refusal, t = python(code).splitlines()
    assert ("'spawn'" in refusal, t) == (True, "0")


def test_a_published_lstm_samples_for_4096_agents(cli, calls):
    result = cli(
        "bench", adopted("isaaclab/b2w_lstm.onnx").path, "--device=cuda", "--batch=4096", "--seconds=0", "--json"
    )
    shown = json.loads(result.out)
    assert (shown["engine"], shown["device"], shown["results"][0]["batch"]) == ("fused", "cuda:0", 4096)
    assert [size for name, size, _ in calls() if name == "launch"][-13:] == [256] * 13


SANITIZER = """#!/bin/sh
[ "$2" = synccheck ] && echo "========= Error: Device not supported." && exit 1
while [ "${1#--}" != "$1" ]; do shift 2; done
exec "$@"
"""


def test_the_script_for_a_card_runs_over_the_shim(tmp_path):
    (tool := tmp_path / "compute-sanitizer").write_text(SANITIZER)
    tool.chmod(stat.S_IRWXU)
    for name in ("tensorflow", "onnx", "typer", "pytest"):  # A card's machine need not have these.
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    environment = {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [ROOT / ".ci/on-gpu", "--shim", "--quick", "-o", tmp_path / "report.md"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report.count("| ok |") >= 12
    assert "| compute-sanitizer synccheck | skipped | Device not supported |" in report
    assert report.count("| 48-256-LSTM128-12 | 8 |") == 2


def test_the_atari_network_matches_onnxruntime_and_is_timed_beside_pytorch(tmp_path):
    from benchmarks import atari
    from benchmarks.gpu import jobs

    path = atari.policy(tmp_path)
    assert compare(path, rlserve.load(path, device="cuda", engine="fused"), agents=3, steps=2).holds
    (row,) = jobs.on_atari([1], 0)
    assert list(row["ratios"]) == ["eager", "CUDA graphs"]


@pytest.mark.parametrize("engine", ["fused", "onnxruntime"])
def test_a_state_that_diverged_is_named(engine, provider_on_cpu, tmp_path):
    assert_the_state_is_blamed(rlserve.load(diverging(tmp_path), device="cuda", engine=engine))


@pytest.mark.parametrize("engine", ["fused", "onnxruntime"])
def test_labels_and_bare_numbers_act_as_on_the_cpu(shop, provider_on_cpu, engine):
    obs = {"country": ["US", "DE", "FR"], "basket": [1, 2, 3]}
    on_gpu, on_cpu = rlserve.load(shop, device="cuda", engine=engine), rlserve.load(shop)
    assert on_gpu.group(3, 0).act(obs).label == on_cpu.group(3, 0).act(obs).label
    assert on_gpu.decide(VISITOR, id=1).label == on_cpu.decide(VISITOR, id=1).label
