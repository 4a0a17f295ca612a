"""The C side's defences against a bad plan, and what plans share."""

import contextlib
import gc
import runpy
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlserve
from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.format.policy_file import read_policy_file
from tests.support.native import HERE, _core, engine, need_extension
from tests.support.policies import stored

SLOTS, CONSTANT = 40, np.zeros(64, np.float32)


@pytest.fixture(autouse=True)
def _extension():
    need_extension()


def encoded(op, *, width=4, out=0, a=0, b=0, c=4, n=0, activation="none", count=1, table=0, entry=0, slots=SLOTS):
    """A plan of one step, with one input and one output of width 4, one constant, and a table of four equal entries."""
    codes = [*_core.OPS.split(), "unknown"]
    step = [codes.index(op), width, out, a, b, c, n, codes.index(activation), count, table]
    return np.array([slots, 0, 1, 1, 1, 1, 4, 4, 4, len(CONSTANT), *step, *[entry] * 4], np.uint32).tobytes()


def runner_of(plan, instruction_set=HERE[0], constants=(CONSTANT,)):
    return _core.Runner(plan, constants, instruction_set, 1)


def test_an_extension_that_numbers_the_steps_differently_is_refused(monkeypatch):
    monkeypatch.setattr(_core, "OPS", _core.OPS.replace("sin cos", "cos sin"))
    with pytest.raises(RuntimeError, match="install again"):
        runpy.run_path(engine.__file__)


@pytest.mark.parametrize(
    ("op", "fits", "field"),
    [
        ("tanh", {"out": 36}, "out"),
        ("tanh", {"a": 36}, "a"),
        ("copy", {"width": 40}, "width"),
        ("add", {"b": 36}, "b"),
        ("where", {"c": 36}, "c"),
        ("reduce_sum", {"n": 10}, "n"),
        ("argmax", {"n": 9, "a": 4}, "a"),
        ("gather", {"n": 2, "b": 36}, "b"),
        ("cumsum", {"n": 2, "out": 32}, "out"),
        ("broadcast", {"a": 39}, "a"),
        ("input", {"b": 0}, "b"),
        ("input", {"width": 4}, "width"),
        ("output", {"b": 0}, "b"),
        ("output", {"a": 36}, "a"),
        ("constant", {"b": 0}, "b"),
        ("lookup", {"n": 1, "b": 0}, "b"),
        ("dense", {"n": 1, "b": 0}, "b"),
        ("gather_static", {"table": 3}, "table"),
        ("gather_static", {"entry": 39}, "entry"),
        ("gather_static", {"n": 13}, "n"),
        ("gather_static", {"count": 4, "out": 24}, "out"),
        ("conv", {"n": 3}, "n"),
        ("conv", {"n": 2, "count": 2}, "count"),
        ("conv", {"n": 1, "a": 1, "entry": 19}, "a"),
        ("conv", {"n": 1, "count": 3, "out": 28}, "out"),
        ("conv", {"n": 1, "width": 32, "c": 2**32 - 1}, "width"),
        ("depthwise", {"n": 1, "a": 36}, "a"),
        ("matmul", {"n": 3, "c": 18}, "c"),
        ("matmul", {"n": 2, "b": 32}, "b"),
        ("dense", {"n": 12, "c": 1}, "n"),
        ("lookup", {"n": 16}, "n"),
        ("lookup", {"n": 1, "a": 39}, "a"),
        ("dense", {"n": 3}, "n"),
        ("dense", {"n": 3, "width": 16}, "width"),
        ("dense", {"n": 3, "a": 37}, "a"),
        ("check_finite", {"n": 2}, "n"),
        ("check_true", {"n": 1, "a": 36}, "a"),
    ],
)
def test_a_step_may_reach_the_edge_but_not_pass_it(op, fits, field):
    for name in HERE:
        for rows in (1, 5, 48):
            arrays = np.ones((2, rows, 4), np.float32)
            runner_of(encoded(op, **fits), name).run((arrays[0],), (arrays[1],), rows)
    for beyond in (fits[field] + 1, 2**31, 2**32 - 1):
        with pytest.raises(ValueError, match="out of bounds"):
            runner_of(encoded(op, **fits | {field: beyond}))


def test_other_faults_are_named():
    plans = {
        "unknown": [
            encoded("unknown"),
            encoded("dense", n=1, activation="add"),
            encoded("reduce_sum"),
            encoded("add", width=0),
        ],
        "out of bounds": [encoded("conv", n=1, c=37), encoded("dense", n=1, c=3)],
        "too many slots": [encoded("add", slots=2**31)],
        "length": [b"", encoded("add")[:-1], encoded("add") + bytes(4)],
    }
    for message, faulty in plans.items():
        for plan in faulty:
            with pytest.raises(ValueError, match=message):
                runner_of(plan)
    with pytest.raises(ValueError, match="lacks its instruction set"):
        runner_of(encoded("add"), "vax")


def test_arrays_must_fit_the_plan():
    runner, good = runner_of(encoded("output")), np.zeros((2, 4), np.float32)
    frozen = np.frombuffer(good.tobytes(), np.float32).reshape(2, 4)
    for outputs in [(), (good[:1],), (good[:, :3],), (good.astype("f2"),), (good[:, ::-1],), (frozen,), (None,)]:
        with pytest.raises(ValueError, match="do not fit"):
            runner.run((good,), outputs, 2)


def test_constants_must_fit_the_plan():
    for constants in [(), (CONSTANT[1:],), (CONSTANT.astype("i4"),), (CONSTANT[::-1],), (None,), (CONSTANT,) * 2]:
        with pytest.raises(ValueError, match="constants are not of the sizes"):
            runner_of(encoded("add"), constants=constants)


def test_the_variants_of_a_policy_share_one_copy_of_the_weights():
    policy, obs = rlserve.load(stored("48-256-LSTM128-12"), engine="native"), np.zeros(48, np.float32)
    tracemalloc.start()
    try:
        for extras in ([], policy.manifest["extras"]):
            for temperature in (0.0, 0.5, 1.0):
                policy.agent(extras=extras, temperature=temperature).act(obs)
        gc.collect()
        gained = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(policy._verified._programs) == 6
    assert gained < stored("48-256-LSTM128-12").stat().st_size / 4


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_graph_is_lowered_or_refused_with_a_reason(data):
    from rlserve_runtime.compiler.from_onnx import walk

    model = onnx_proto.Model.FromString(stored("recurrent").read_bytes())
    node = data.draw(st.sampled_from(range(len(model.graph.node))).map(model.graph.node.__getitem__))
    node.op_type = data.draw(st.sampled_from([node.op_type, *sorted(walk.OPS), "Loop", "If", "Scan"]))
    names = ["", *(tensor.name for tensor in model.graph.initializer), *node.input]
    node.input[:] = data.draw(st.lists(st.sampled_from(names), max_size=4) | st.just(list(node.input)))
    opened = engine.NativeEngine(Compiler(model.SerializeToString(), read_policy_file(stored("recurrent")).manifest))
    with contextlib.suppress(UnsupportedError):
        assert set(opened.prepare({}, list(opened.outputs)).outputs) == set(opened.outputs)
