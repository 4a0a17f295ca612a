import functools
import tempfile
from pathlib import Path

import onnx

from rlserve_exporters.adoption.gpu_ops import ops_off_device
from tests.support.editing import edited
from tests.support.policies import stored

VIEW_OPS = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}

_FOLDER = tempfile.TemporaryDirectory()


def assert_fit_for_a_gpu(path):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    outputs = {value.name for value in model.graph.output}
    assert ([(o.domain, o.version) for o in model.opset_import], model.ir_version) == ([("", 18)], 10)
    assert [ops_off_device(path.read_bytes(), kind) for kind in ("cuda", "webgpu")] == [[], []]
    assert {node.op_type for node in model.graph.node if outputs & set(node.output)} & VIEW_OPS == set()
    assert onnx.TensorProto.DOUBLE not in {tensor.data_type for tensor in model.graph.initializer}


def assert_stored_for_gpu_tests(path, name):
    """The GPU tests need no TensorFlow, so they use stored exports. Those must be what the exporter now writes."""
    now, then = (sorted(node.op_type for node in onnx.load(each).graph.node) for each in (path, stored(name)))
    assert now == then, "Run: python -m tests.policies.export"


def with_op(op, out):
    """A policy that acts as the stored Gaussian one does, but also computes `op` of its observation."""

    def insert(graph):
        obs, make = graph.input[0].name, onnx.helper.make_node
        for node in graph.node:
            node.input[:] = ["same" if name == obs else name for name in node.input]
        added = [make(op, [obs], ["odd"]), make("Sub", ["odd", "odd"], ["zero"]), make("Add", [obs, "zero"], ["same"])]
        for node in reversed(added):
            graph.node.insert(0, node)

    return edited(stored("gaussian"), out, graph=insert)


@functools.cache
def uncompilable(op="Atan"):
    """The path of a policy with an op that the compiler lacks."""
    return with_op(op, Path(_FOLDER.name, f"{op}.onnx"))
