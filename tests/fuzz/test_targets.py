"""A few seeded edits for each fuzzer's target, and the kinds of input with which the fuzzers found faults."""

import random

import onnx
import pytest

import rlserve
from tests.fuzz.edits import edited
from tests.fuzz.targets import RECURRENT, TARGETS
from tests.support import editing
from tests.support.originals import graph


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_only_our_own_errors_come_out(name, tmp_path):
    target, rng = TARGETS[name], random.Random(0)
    seeds = target.seeds()
    assert any(target.run(seed, tmp_path) for seed in seeds)
    drawn = (rng.choice(seeds) for _ in range(12 if name in ("spec", "original") else 60))
    outcomes = [target.run(edited(seed, rng) or seed[: rng.randrange(len(seed))], tmp_path) for seed in drawn]
    assert not all(outcomes)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (onnx.helper.make_node("Min", ["obs__obs", ""], ["least"]), "a Min node lacks an input"),
        (onnx.helper.make_node("Split", ["obs__obs"], ["part"], num_outputs=2**31), "miscounts its outputs"),
        (onnx.helper.make_node("Split", ["obs__obs"], ["a", "b"], num_outputs=1), "miscounts its outputs"),
    ],
)
def test_a_node_that_would_bring_onnxruntime_down_does_not_reach_it(node, message, tmp_path):
    with pytest.raises(rlserve.InvalidModelError, match=message):
        rlserve.load(editing.edited(RECURRENT, tmp_path / "p.onnx", graph=lambda graph: graph.node.append(node)))


def test_a_name_that_is_not_utf_8_is_damage(tmp_path):
    data = graph("g (float[N, 2] x) => (float[N, 2] out, float[N] lost) { out = Neg (x) }").SerializeToString()
    with pytest.raises(rlserve.InvalidModelError, match="not UTF-8"):
        rlserve.adopt(data.replace(b"lost", b"los\xff"), tmp_path / "p.onnx")
