"""Chooses actions during training, with the same ONNX sampler that an export contains.

A call into TensorFlow costs over 200 µs, ten times what onnxruntime needs for a small policy's whole step.
So the network is converted once, with its weights as inputs. That also checks, before training starts, that
it can be exported.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from onnx import TensorProto, helper

from rlserve.training.nn.network import Network
from rlserve.training.nn.weights import Variables, lookup
from rlserve_exporters.from_tensorflow.to_onnx import convert
from rlserve_exporters.from_tensorflow.tracing import batched_specs, trace
from rlserve_exporters.onnx_graph.write import policy_model
from rlserve_exporters.sampling.onnx.sampler import DRAW
from rlserve_runtime.engines.onnxruntime.engine import OnnxRuntimeEngine
from rlserve_runtime.format.manifest import MASK, TensorType
from rlserve_runtime.support.arrays import Array

Act = Callable[[Mapping[str, Any]], dict[str, Array]]


class Actor:
    def __init__(self, network: Network, variables: Variables, threads: int) -> None:
        blueprint = network.blueprint
        self.manifest = blueprint.manifest()
        self._weights = {name: np.array(variable.numpy()) for name, variable in variables.items()}
        shapes = {name: value.shape for name, value in self._weights.items()}
        specs = batched_specs(blueprint.network_inputs)
        specs |= {name: tf.TensorSpec(shape, tf.float32, name) for name, shape in shapes.items()}
        draws = {
            DRAW + action.tensor: TensorType(action.tensor_type.dtype, (action.size,))
            for action in self.manifest.actions
        }
        model = policy_model(
            *convert(trace(lambda inputs: network.step(lookup(inputs), inputs), specs)),
            blueprint,
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()],
            draws,
        )
        self._engine = OnnxRuntimeEngine(model.SerializeToString(), threads)
        self._types = self.manifest.inputs | self.manifest.outputs | draws
        self._outputs = [*self.manifest.outputs, *draws]
        self._acts: dict[object, Act] = {}

    def use(self, weights: Mapping[str, Array]) -> None:
        """Acts with these weights from now on."""
        for name, value in weights.items():
            self._weights[name][...] = value

    def bind(self, rows: int, fixed: Mapping[str, float]) -> Act:
        """Returns a step function for `rows` rows. It takes every input that is not in `fixed`, by graph name.

        Actions that are trained without masks need none, and a deterministic step needs no noise.
        """
        key = (rows, tuple(fixed.items()))
        if key not in self._acts:
            self._acts[key] = self._bind(rows, fixed)
        return self._acts[key]

    def _bind(self, rows: int, fixed: Mapping[str, float]) -> Act:
        unmasked = {MASK + a.tensor: 1.0 for a in self.manifest.discrete_actions if not a.masked}
        fixed = unmasked | dict(fixed)
        program = self._engine.prepare(fixed, self._outputs)
        arrays = {
            name: np.full((rows, *kind.shape), fixed.get(name, 0), kind.dtype) for name, kind in self._types.items()
        }
        noise = program.noise_inputs(np.full((rows, self.manifest.noise), 0.5, np.float32))
        run = program.bind(arrays | noise | self._weights)
        free = [name for name in program.inputs if name in arrays and name not in fixed and name not in noise]

        def act(inputs: Mapping[str, Any]) -> dict[str, Array]:
            for name in free:
                arrays[name][...] = inputs[name]
            for name, value in program.noise_inputs(inputs["noise"]).items() if "noise" in inputs else ():
                noise[name][...] = value
            run()
            return {name: arrays[name].copy() for name in program.outputs}

        return act
