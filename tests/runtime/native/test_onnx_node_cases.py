"""ONNX's own test cases for its ops. The compiler may refuse one, but may not give another answer."""

import itertools
import warnings

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.from_onnx import image_ops
from rlserve_runtime.compiler.from_onnx.walk import CONTROL_OPS, OPS
from tests.support.native import HERE, need_extension, on_native
from tests.support.random_graphs import ops_in

pytestmark = pytest.mark.slow

NEWEST_OPSET = 24  # Later ones admit more types.
# ONNX divides some of its windows by another count than onnxruntime does, and we act as onnxruntime does.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
FOR_IMAGES = {*image_ops.OPS, "DequantizeLinear", "Einsum", "MatMul", "QuantizeLinear", "TopK"}


def is_plain(value):
    kinds = ("float32", "int8", "uint8", "int32", "int64", "bool")
    return isinstance(value, np.ndarray | np.generic) and value.dtype.name in kinds


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    return [
        case
        for case in found
        if ops_in(case.model.SerializeToString()) <= OPS.keys() | CONTROL_OPS
        and case.name != DISPUTED
        and all(map(is_plain, itertools.chain(*case.data_sets[0])))
    ]


def for_one_row(case, varying):
    """The case as a graph of float32 rows, and its feed. The inputs from number `varying` on are constants."""
    (given, expected), source = case.data_sets[0], case.model.graph
    nodes, inputs, outputs, weights, feed = [], [], [], list(source.initializer), {}

    def constant(value):
        weights.append(numpy_helper.from_array(np.asarray(value), f"constant {len(weights)}"))
        return weights[-1].name

    def declared(name, value):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["B", value.size])

    for position, (name, value) in enumerate(zip((each.name for each in source.input), given, strict=True)):
        if position >= varying or not value.size:
            weights.append(numpy_helper.from_array(np.asarray(value), name))
            continue
        row, kind = f"{name} row", helper.np_dtype_to_tensor_dtype(value.dtype)
        inputs.append(declared(row, value))
        feed[row] = np.reshape(value, (1, -1)).astype(np.float32)
        if value.dtype.kind == "i":  # The compiler takes only integers whose range it knows.
            nodes.append(helper.make_node("Max", [row, constant(feed[row].min())], [f"{name} above"]))
            nodes.append(
                helper.make_node("Min", [f"{name} above", constant(feed[row].max())], [row := f"{name} within"])
            )
        nodes.append(helper.make_node("Reshape", [row, constant(np.int64(value.shape))], [f"{name} shaped"]))
        if value.dtype.name in ("int8", "uint8"):
            operands = [f"{name} shaped", constant(np.float32(1)), constant(np.zeros((), value.dtype))]
            nodes.append(helper.make_node("QuantizeLinear", operands, [name]))
        else:
            nodes.append(helper.make_node("Cast", [f"{name} shaped"], [name], to=kind))
    nodes += source.node
    for name, value in zip((each.name for each in source.output), expected, strict=True):
        nodes.append(helper.make_node("Cast", [name], [f"{name} float"], to=TensorProto.FLOAT))
        nodes.append(helper.make_node("Shape", [name], [f"{name} shape"]))
        nodes.append(helper.make_node("Cast", [f"{name} shape"], [f"{name} sizes"], to=TensorProto.FLOAT))
        nodes.append(helper.make_node("Reshape", [f"{name} float", constant(np.int64([-1]))], [f"{name} flat"]))
        nodes.append(helper.make_node("Concat", [f"{name} sizes", f"{name} flat"], [f"{name} both"], axis=0))
        nodes.append(helper.make_node("Reshape", [f"{name} both", constant(np.int64([1, -1]))], [f"{name} result"]))
        outputs.append(declared(f"{name} result", shape_and_values(value)))
    inputs.append(declared("unused", feed.setdefault("unused", np.zeros((1, 1), np.float32))))
    opset = helper.make_opsetid("", min(case.model.opset_import[0].version, NEWEST_OPSET))
    model = helper.make_model(helper.make_graph(nodes, case.name, inputs, outputs, weights), opset_imports=[opset])
    return model.SerializeToString(), feed


def shape_and_values(value):
    return np.concatenate([value.shape, np.ravel(value)]).astype(np.float32)


@pytest.mark.parametrize(("varying", "share"), [(0, 0.88), (1, 0.84), (99, 0.65)], ids=["folded", "first", "all"])
def test_the_compiler_gives_the_standards_answer_or_refuses(cases, varying, share):
    need_extension()
    right, wrong, refused = [], [], {}
    for case in cases:
        try:
            results = on_native(*for_one_row(case, varying), HERE[0])
        except UnsupportedError as reason:
            if varying == 1 and ops_in(case.model.SerializeToString()) <= FOR_IMAGES:
                refused[case.name] = str(reason)
            continue
        pairs = zip(results.values(), map(shape_and_values, case.data_sets[0][1]), strict=True)
        agrees = all(np.allclose(ours[0], theirs, case.rtol, 1e-6, equal_nan=True) for ours, theirs in pairs)
        (right if agrees else wrong).append(case.name)
    assert wrong == []
    assert set(refused.values()) <= {"it uses an optional output of MaxPool"}, refused
    assert len(right) >= share * len(cases)
