"""Whole policies on the native engine, against the same files on onnxruntime."""

import concurrent.futures
import gc
import os
import signal
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import onnx
import pytest

import rlserve
from rlserve_runtime.format.policy_file import read_policy_file
from tests.support import editing
from tests.support.graphs import uncompilable
from tests.support.inputs import first_row
from tests.support.native import BUILDS, assert_agree, need_extension, on_both
from tests.support.policies import every_kind, random_inputs, stored

KINDS = every_kind()
LSTM, SMALL = stored("48-256-LSTM128-12"), stored("8-64-64-4")


@pytest.fixture(autouse=True)
def _extension():
    need_extension()


def both(path):
    return [rlserve.load(path, engine=engine) for engine in ("native", "onnxruntime")]


def assert_alike(ours, theirs):
    """The same structure, types and shapes, and values that agree."""
    assert type(ours) is type(theirs)
    if isinstance(ours, rlserve.Decision):
        assert (ours.policy_id, ours.id) == (theirs.policy_id, theirs.id)
        for name in ("action", "log_prob", "extras", "seed", "t"):
            assert_alike(getattr(ours, name), getattr(theirs, name))
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_alike(tuple(ours.values()), tuple(theirs.values()))
    elif isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    else:
        tolerance = 1e-3 if np.asarray(ours).dtype == np.float16 else 1e-5
        assert (np.shape(ours), np.asarray(ours).dtype) == (np.shape(theirs), np.asarray(theirs).dtype)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


def outcome(act, *arguments, **options):
    try:
        return act(*arguments, **options)
    except rlserve.InputError as error:
        return str(error), error.ids


def assert_same_outcome(ours, theirs):
    if isinstance(theirs, tuple):
        assert ours == theirs
    else:
        assert_alike(ours, theirs)


@pytest.mark.parametrize("build", BUILDS)
def test_every_kind_of_policy_agrees_with_onnxruntime(build):
    for name in KINDS:
        assert_agree(*on_both(stored(name), build))


@pytest.mark.parametrize("name", KINDS)
def test_agents_and_groups_decide_as_on_onnxruntime(name):
    rng, manifest = np.random.default_rng(0), read_policy_file(stored(name)).manifest
    masked = any(action.masked for action in manifest.actions)
    for options in ({}, {"deterministic": True, "extras": manifest.extras}):
        policies = both(stored(name))
        agents = [policy.agent(7, id="one", t=5, **options) for policy in policies]
        groups = [policy.group(30, 7, **options) for policy in policies]
        for step in range(6):
            ids = rng.permutation(30)[: (0, 1, 11)[step // 2]] if step % 2 else None
            rows = 30 if ids is None else len(ids)
            obs, mask = random_inputs(manifest, rng, rows)
            call = {"mask": mask if masked or step > 2 else None, "ids": ids, "reset": rng.random(rows) < 0.3}
            if step > 3:
                call |= {setting: rng.choice([0, 0.5, 1], rows) for setting in manifest.sampling}
            assert_alike(*(group.act(obs, **call) for group in groups))
            if rows:
                call = {key: first_row(call[key]) for key in call.keys() - {"ids", "reset"}}
                assert_alike(*(agent.act(first_row(obs), **call) for agent in agents))


def odd_forms(array):
    """The same values in every dtype and layout, and then wrong ones."""
    kinds = ["?", "u1", "i1", "i2", "u4", "i4", "i8", "u8", "f2", "f4", "f8", ">f4", ">i4", "c8", "O"]
    unaligned = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    yield from (array.astype(kind) for kind in kinds)
    yield from (np.asfortranarray(array), np.flip(array), np.stack([array, array], -1)[..., 0], unaligned)
    yield from (array.tolist(), array[()], array[None], array[..., None], array.ravel()[1:], np.ma.array(array))
    yield from (None, "1", b"1234", 1, 1.0, True, 10**30, np.int64(1), np.broadcast_to(array.flat[0], array.shape))
    for wrong in (2, -2, 256, 2**32, 0.5, 1 + 1e-12, 1e39, np.nan, -np.inf):
        changed = array.astype(type(wrong))
        changed.flat[-1] = wrong
        yield changed
    yield np.zeros_like(array)


@pytest.mark.parametrize("rows", [None, 1, 26])
def test_odd_arguments_get_the_same_decision_or_the_same_error(rows):
    policies, rng = both(stored("recurrent")), np.random.default_rng(0)
    actors = [policy.agent(0) if rows is None else policy.group(rows, 0) for policy in policies]
    lead = () if rows is None else (rows,)
    shapes = {"joints": (3,), "Camera": (2, 2), "gear": (), "mask": (5,)} | ({} if rows is None else {"reset": ()})
    usual = {name: np.asarray(rng.integers(2, size=lead + shape), np.uint8) for name, shape in shapes.items()}
    usual["mask"][..., 2] = 1
    usual |= {"joints": usual["joints"].astype(np.float32)} | ({"reset": usual["reset"] > 0} if rows else {})
    for name, array in usual.items():
        for form in odd_forms(array):
            obs = usual | {name: form}
            options = {key: obs.pop(key) for key in ("mask", "reset") if key in obs}
            assert_same_outcome(*(outcome(actor.act, obs, **options) for actor in actors))


def test_results_that_are_not_finite_name_their_agents_and_change_nothing():
    groups = [policy.group(list("abcdefghijklmnopqrstuvwxyz"), 0) for policy in both(stored("gaussian"))]
    obs = np.ones((26, 4), np.float32)
    obs[[3, 25], 2] = -1  # A negative standard deviation.
    before = groups[0].snapshot()
    ours, theirs = (outcome(group.act, obs[::-1], ids=group.ids[::-1]) for group in groups)
    assert ours == theirs
    assert (ours[1], groups[0].snapshot()) == (("z", "d"), before)


def test_noise_has_the_documented_bits(tmp_path):
    def show_noise(graph):
        node = next(node for node in graph.node if "log_prob" in node.output)
        node.CopyFrom(onnx.helper.make_node("ReduceMax", ["noise", "axis"], ["log_prob"], keepdims=0))
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "axis"))

    policy = rlserve.load(editing.edited(SMALL, tmp_path / "p.onnx", graph=show_noise), engine="native", verify=False)
    obs = np.zeros((1, 8), np.float32)
    for agent, t, bits in [(0, 0, 5111971), (3, 1000, 2330448), ("player-1", 0, 7713056)]:
        assert policy.agent(7, id=agent, t=t).act(obs[0]).log_prob == (bits + 0.5) / 2**23
        assert policy.group([agent], 7, t=t).act(obs).log_prob[0] == (bits + 0.5) / 2**23


def test_an_agent_has_the_same_bits_alone_and_in_a_group_on_any_number_of_threads():
    obs = np.random.default_rng(0).standard_normal((3, 300, 48), np.float32)
    groups = [rlserve.load(LSTM, engine="native", threads=threads).group(300, 1) for threads in (1, 4)]
    agent = rlserve.load(LSTM, engine="native").agent(1, id=299)
    for each in obs:
        one, four = (group.act(each).action for group in groups)
        np.testing.assert_array_equal(one, four)
        np.testing.assert_array_equal(one[299], agent.act(each[299]).action)


def test_threads_can_share_one_policy():
    policy, obs = rlserve.load(LSTM, engine="native"), np.random.default_rng(0).standard_normal((4, 40, 48), np.float32)

    def play(index):
        group = policy.group(40, index)
        return [group.act(obs[index]).action for _ in range(30)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(play, range(4))), list(map(play, range(4))))


def test_a_long_call_lets_other_threads_run():
    group, obs = rlserve.load(LSTM, engine="native").group(2000), np.zeros((2000, 48), np.float32)
    go, interval = threading.Event(), sys.getswitchinterval()
    other = threading.Thread(target=go.wait)
    other.start()
    sys.setswitchinterval(1000)  # So that the other thread can only run if the GIL is given up.
    try:
        go.set()
        assert any(group.act(obs) and not other.is_alive() for _ in range(100))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_goes_on_with_threads_and_without_onnxruntime():
    script = f"""
import os, sys, numpy, rlserve
group, obs = rlserve.load({str(LSTM)!r}, threads=2).group(500, 0), numpy.ones((500, 48), "f")
group.act(obs)
child = os.fork()
os.write(1, b"%f %r\\n" % (group.act(obs).action.sum(), "onnxruntime" in sys.modules))  # Lines cannot mix.
del group
sys.exit(child and os.wait()[1])
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=True)
    first, second = run.stdout.splitlines()
    assert first == second
    assert first.endswith("False")


def test_calls_leak_nothing_whether_they_succeed_or_fail():
    policy, manifest = rlserve.load(stored("beta_lstm")), read_policy_file(stored("beta_lstm")).manifest
    good, mask = random_inputs(manifest, np.random.default_rng(0), 3)

    def use():
        for _ in range(100):
            agent, group = policy.agent(extras=manifest.extras), policy.group(300)
            for values in (good, good * np.nan, good[1:]):
                outcome(agent.act, values[0], first_row(mask))
                outcome(group.act, values, mask, ids=[299, 0, 1], reset=np.ones(3, bool))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], sys.getrefcount(good)

    tracemalloc.start()
    try:
        (before, references), (after, references_after) = use(), use()
    finally:
        tracemalloc.stop()
    assert after - before < 100 * 16
    assert references_after == references


def test_auto_leaves_an_unknown_op_to_onnxruntime_and_native_refuses_it(cli):
    assert rlserve.load(uncompilable()).engine == "onnxruntime"
    assert "onnxruntime, not native, because it uses Atan" in cli("inspect", uncompilable()).out
    assert "native (" in cli("inspect", SMALL).out
    with pytest.raises(rlserve.DeviceError, match=r"'native' cannot run .*: it uses Atan\. Use engine 'onnxruntime'"):
        rlserve.load(uncompilable(), engine="native")
    with pytest.raises(rlserve.DeviceError, match="runs on 'cpu' only"):
        rlserve.load(SMALL, engine="native", device="webgpu")
    assert rlserve.load(SMALL, engine="native", device="auto").device == "cpu"


def test_a_native_engine_that_fails_the_replay_is_not_used(monkeypatch):
    from rlserve_runtime.compiler.from_onnx import walk

    monkeypatch.setitem(walk.OPS, "Tanh", walk.OPS["Sigmoid"])
    assert rlserve.load(SMALL).engine == "onnxruntime"
    with pytest.raises(rlserve.InvalidModelError, match="does not act as its source did on native"):
        rlserve.load(SMALL, engine="native")


def test_without_the_extension_native_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "rlserve_runtime.engines.native.engine", None)
    with pytest.raises(rlserve.DeviceError, match="without its C extension, which needs gcc or clang"):
        rlserve.load(SMALL, engine="native")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="It needs a timer's signal.")
def test_a_call_that_a_signal_interrupts_changes_nothing():
    def interrupt(*_):
        raise TimeoutError

    group, obs = rlserve.load(LSTM, engine="native").group(20_000), np.ones((20_000, 48), np.float32)
    before, handler = group.snapshot(), signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)  # CPU time, of which the call needs far more.
        with pytest.raises(TimeoutError):
            group.act(obs)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    assert group.snapshot() == before
