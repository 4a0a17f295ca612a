"""The C side's defences against a bad plan, and the Python side's fusing."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.format.policy_file import read_policy_file
from tests.support.native import HERE, _core, engine, need_extension
from tests.support.policies import stored

CELLS, POOL = 40, 64


@pytest.fixture(autouse=True)
def _extension():
    need_extension()


def encoded(op, *, width=4, out=0, a=0, b=0, c=0, n=0, then="none", table=(0, 1, 2, 3), cells=CELLS):
    """A plan of one step, with one input and one output of width 4."""
    codes = [*_core.OPS.split(), "unknown"]
    step = [codes.index(op), width, out, a, b, c, n, codes.index(then)]
    return np.array([cells, 1, 1, 1, len(table), POOL, 4, 4, *step, *table, *[0] * POOL], np.uint32).tobytes()


@pytest.mark.parametrize(
    ("op", "fits", "field"),
    [
        ("tanh", {"out": 36}, "out"),
        ("tanh", {"a": 36}, "a"),
        ("copy", {"width": 40}, "width"),
        ("add", {"b": 36}, "b"),
        ("where", {"c": 36}, "c"),
        ("sum", {"n": 10}, "n"),
        ("argmax", {"n": 9, "a": 4}, "a"),
        ("pick", {"n": 2, "b": 36}, "b"),
        ("cumsum", {"n": 2, "out": 32}, "out"),
        ("spread", {"a": 39}, "a"),
        ("load", {"b": 0}, "b"),
        ("load", {"width": 4}, "width"),
        ("store", {"b": 0}, "b"),
        ("store", {"a": 36}, "a"),
        ("constant", {"b": 60}, "b"),
        ("take", {"b": 0}, "b"),
        ("lookup", {"n": 16}, "n"),
        ("lookup", {"n": 1, "a": 39}, "a"),
        ("dense", {"n": 3}, "n"),
        ("dense", {"n": 3, "width": 16}, "width"),
        ("dense", {"n": 3, "a": 37}, "a"),
        ("finite", {"n": 2}, "n"),
        ("require", {"n": 1, "a": 36}, "a"),
    ],
)
def test_a_step_may_reach_the_edge_but_not_pass_it(op, fits, field):
    for name in HERE:
        for rows in (1, 5, 48):
            arrays = np.ones((2, rows, 4), np.float32)
            _core.Runner(encoded(op, **fits), name, 1).run((arrays[0],), (arrays[1],), rows)
    for beyond in (fits[field] + 1, 2**31, 2**32 - 1):
        with pytest.raises(ValueError, match="out of bounds"):
            _core.Runner(encoded(op, **fits | {field: beyond}), HERE[0], 1)


def test_other_faults_are_named():
    plans = {
        "unknown": [encoded("unknown"), encoded("dense", n=1, then="add"), encoded("sum"), encoded("add", width=0)],
        "table names a cell": [encoded("take", table=(0, 1, 2, CELLS))],
        "too many cells": [encoded("add", cells=2**31)],
        "length": [b"", encoded("add")[:-1], encoded("add") + bytes(4)],
    }
    for message, faulty in plans.items():
        for plan in faulty:
            with pytest.raises(ValueError, match=message):
                _core.Runner(plan, HERE[0], 1)
    with pytest.raises(ValueError, match="lacks its instruction set"):
        _core.Runner(encoded("add"), "vax", 1)


def test_arrays_must_fit_the_plan():
    runner, good = _core.Runner(encoded("store"), HERE[0], 1), np.zeros((2, 4), np.float32)
    frozen = np.frombuffer(good.tobytes(), np.float32).reshape(2, 4)
    for outputs in [(), (good[:1],), (good[:, :3],), (good.astype("f2"),), (good[:, ::-1],), (frozen,), (None,)]:
        with pytest.raises(ValueError, match="do not fit"):
            runner.run((good,), outputs, 2)


def lowered(name):
    return engine.NativeEngine(stored(name).read_bytes(), 1).lower({}, ["log_prob"])


def test_biases_and_activations_are_fused_into_dense_steps():
    steps = [step for step in lowered("8-64-64-4").steps if step.op != "load"][:3]
    assert [(step.op, step.then) for step in steps] == [("dense", "tanh"), ("dense", "tanh"), ("dense", "none")]
    assert all(step.bias.all() for step in steps)


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_graph_is_lowered_or_refused_with_a_reason(data):
    from rlserve_runtime.compiler.from_onnx import walk

    model = onnx_proto.Model.FromString(stored("recurrent").read_bytes())
    node = data.draw(st.sampled_from(range(len(model.graph.node))).map(model.graph.node.__getitem__))
    node.op_type = data.draw(st.sampled_from([node.op_type, *sorted(walk.OPS), "Loop", "If", "Scan"]))
    names = ["", *(tensor.name for tensor in model.graph.initializer), *node.input]
    node.input[:] = data.draw(st.lists(st.sampled_from(names), max_size=4) | st.just(list(node.input)))
    opened = engine.NativeEngine(model.SerializeToString(), 1, read_policy_file(stored("recurrent")).manifest)
    with contextlib.suppress(UnsupportedError):
        assert set(opened.prepare({}, list(opened.outputs)).outputs) == set(opened.outputs)
