"""The tensor graph and its passes. The targets' tests hold its values to onnxruntime's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rlserve_runtime.compiler import builder
from rlserve_runtime.compiler.graph import Node
from rlserve_runtime.compiler.passes.memory import Allocation, place_by_size, place_in_order
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.format.policy_file import read_policy_file
from tests.support.cli import python
from tests.support.originals import graph as model_of
from tests.support.policies import stored


def step_of(name, fixed=()):
    file = read_policy_file(stored(name))
    return Compiler(file.content, file.manifest).graph(dict(fixed), list(file.manifest.outputs))


def ops_of(text, **weights):
    compiler = Compiler(model_of(text, 18, **weights).SerializeToString())
    return [node.op for node in compiler.graph({}, ["y"]).nodes if node.op != "constant"]


def test_it_compiles_without_the_extension_or_onnxruntime():
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["rlserve_runtime.engines", "onnxruntime", "onnx"]))
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.bytecode import Plan
graph = Compiler(open({str(stored("8-64-64-4"))!r}, "rb").read()).graph({{}}, ["log_prob"])
print([layer.shape for layer in graph.layers], len(Plan(graph).encode()) > 0)
"""
    assert python(code) == "[(1, 64), (1, 64), (1, 4)] True\n"


def test_biases_and_activations_are_fused_into_their_layers():
    layers = step_of("8-64-64-4").layers
    assert [layer.activation for layer in layers] == ["tanh", "tanh", None]
    assert all(layer.bias.all() for layer in layers)


def test_a_layer_that_is_read_twice_keeps_its_own_result():
    text = "g (float[B,3] x) => (float[B,2] y) { h = MatMul(x, w) a = Tanh(h) y = Add(a, h) }"
    assert ops_of(text, w=(3, 2)) == ["input", "dense", "tanh", "add", "output"]


def test_a_sum_of_two_layers_is_one_layer():
    text = """g (float[B,3] x, float[B,4] h) => (float[B,2] y) {
        a = MatMul(x, w) b = MatMul(h, r) both = Add(a, b) biased = Add(both, bias) y = Tanh(biased) }"""
    assert ops_of(text, w=(3, 2), r=(4, 2), bias=(2,)) == ["input", "input", "concat", "dense", "output"]


def test_views_add_no_node_and_nothing_is_computed_twice():
    text = """g (float[B,2,3] x) => (float[B,3,2] y) {
        both = Concat<axis=1>(x, x) first, second = Split<axis=1, num_outputs=2>(both)
        a = Exp(first) b = Exp(second) c = Add(a, b) y = Transpose<perm=[0,2,1]>(c) }"""
    assert ops_of(text) == ["input", "exp", "add", "output"]


def test_ports_carry_their_roles_and_a_fixed_input_has_none():
    graph = step_of("masked_lstm", {"epsilon": 0.0})
    assert sorted(port.role for port in graph.inputs) == ["mask", "noise", "observation", "setting", "state"]
    assert [port.role for port in graph.outputs] == ["action", "log_prob", "next_state"]


@settings(max_examples=200)
@given(st.data())
def test_a_chain_of_layout_ops_selects_what_numpy_does(data):
    def values_of(x):
        node = x.node
        if node.op == "concat":
            return np.concatenate([values_of(each) for each in node.inputs], node.axis).ravel()[x.indices()]
        if node.op == "gather_static":
            return values_of(node.inputs[0]).ravel()[node.data].ravel()[x.indices()]
        return x.indices()

    shape = data.draw(arrays.array_shapes(max_dims=3, max_side=4))
    ours, theirs = Node("input", (), shape).result(), np.arange(np.prod(shape)).reshape(shape)
    for _ in range(4):
        order, axis = data.draw(st.permutations(range(theirs.ndim))), data.draw(st.integers(0, theirs.ndim - 1))
        cut = data.draw(st.slices(theirs.shape[axis]).filter(lambda each, n=theirs.shape[axis]: range(n)[each]))
        move = data.draw(
            st.sampled_from(
                [lambda x, o=order: x.transpose(o), lambda x, c=(*[slice(None)] * axis, cut): x[c], np.ravel, None]
            )
        )
        if move is None:
            ours = builder.concat([ours, builder.rearrange(np.flip, ours)], axis)
            theirs = np.concatenate([theirs, np.flip(theirs)], axis)
        else:
            ours, theirs = builder.rearrange(move, ours), move(theirs)
        np.testing.assert_array_equal(values_of(ours), theirs)


@pytest.mark.parametrize("place", [place_in_order, place_by_size])
@given(drawn=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4), st.integers(1, 9)), max_size=12))
def test_blocks_that_are_alive_together_do_not_overlap(place, drawn):
    blocks = {key: Allocation(first, first + life, size) for key, (first, life, size) in enumerate(drawn)}
    starts, total = place(blocks)
    used = np.zeros((14, total), int)
    for key, block in blocks.items():
        used[block.first : block.last + 1, starts[key] : starts[key] + block.size] += 1
    assert used.max(initial=0) <= 1
    assert used.sum() == sum((life + 1) * size for _, life, size in drawn)
