"""The network of Mnih and others (2015) for Atari games: four frames of 84 by 84 bytes, and six choices."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import rlserve
from rlserve_exporters.onnx_graph.builder import GraphBuilder

SHAPE, CHOICES, FEATURES, HIDDEN = (4, 84, 84), 6, 3136, 512
CONVOLUTIONS = [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]
"""The inputs, outputs, size and stride of each."""


def bare(folder):
    """Writes the network alone, as PyTorch would export it."""
    g, rng = GraphBuilder(), np.random.default_rng(0)

    def weights(outputs, *window):
        kernel = rng.normal(0, np.prod(window) ** -0.5, (outputs, *window))
        return kernel.astype(np.float32), rng.normal(0, 0.1, outputs).astype(np.float32)

    x = g("Div", g.to_float("obs"), 255.0)
    for inputs, outputs, size, stride in CONVOLUTIONS:
        x = g("Relu", g("Conv", x, *weights(outputs, inputs, size, size), strides=[stride, stride]))
    x = g("Relu", g("Gemm", g("Flatten", x), *weights(HIDDEN, FEATURES), transB=1))
    g("Gemm", x, *weights(CHOICES, HIDDEN), transB=1)
    g.nodes[-1].output[0] = "out"
    obs = helper.make_tensor_value_info("obs", TensorProto.UINT8, ["batch", *SHAPE])
    out = helper.make_tensor_value_info("out", TensorProto.FLOAT, ["batch", CHOICES])
    graph = helper.make_graph(g.nodes, "atari", [obs], [out], g.initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, path := Path(folder, "atari.bare.onnx"))
    return path


def policy(folder):
    return rlserve.adopt(bare(folder), Path(folder, "atari.onnx"), {"actions": [{"sizes": [CHOICES]}]}).path
