"""Writes actor.onnx, which stands in for a trainer's export in docs/guides/robot.md.

It is one layer, set by hand to ease a two-joint arm towards a goal. As in a real export, nothing in the file says what
its numbers mean: in go the angles, the goal and its own last output, and out comes a pose, in half-radians from rest.
"""

import numpy as np
import onnx
import onnx.parser

REST, SCALE, EASING = np.array([0.0, 0.9]), 0.5, 0.2

weights = np.kron([[0], [EASING / SCALE], [1 - EASING]], np.eye(2))
bias = -EASING * REST / SCALE
model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 13]>
    actor (float[1, 6] obs) => (float[1, 2] actions) { actions = Gemm(obs, weights, bias) }
""")
for name, value in {"weights": weights, "bias": bias}.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(value.astype(np.float32), name))
onnx.save(model, "actor.onnx")
