"""Chooses actions during training, with the same ONNX sampler that an export contains.

A call into TensorFlow costs over 200 µs, ten times what onnxruntime needs for a small policy's whole step.
So the network is converted once, with its weights as inputs. That also checks, before training starts, that
it can be exported.
"""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from onnx import TensorProto, helper

from rlserve.training.nn.network import Network
from rlserve.training.nn.weights import Variables, lookup
from rlserve.training.rollout.graph_format import Tensors
from rlserve_exporters.description.blueprint import NOISE_MARGIN
from rlserve_exporters.from_tensorflow.to_onnx import convert
from rlserve_exporters.from_tensorflow.tracing import batched_specs, trace
from rlserve_exporters.onnx_graph.write import policy_model
from rlserve_exporters.sampling.onnx.sampler import DRAW
from rlserve_runtime.engines import Program
from rlserve_runtime.engines.onnxruntime.engine import OnnxRuntimeEngine
from rlserve_runtime.format.manifest import MASK, NEXT_STATE, STATE, TensorType
from rlserve_runtime.support.arrays import Array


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
        self._types, self.draws = self.manifest.inputs | self.manifest.outputs | draws, list(draws)
        self._players: dict[object, Player] = {}

    def use(self, weights: Mapping[str, Array]) -> None:
        """Acts with these weights from now on."""
        for name, value in weights.items():
            self._weights[name][...] = value

    def initial_state(self, rows: int) -> Tensors:
        return {STATE + entry.tensor: np.zeros((rows, *entry.shape), np.float32) for entry in self.manifest.state}

    def next_state(self, outputs: Tensors) -> Tensors:
        return {STATE + entry.tensor: outputs[NEXT_STATE + entry.tensor] for entry in self.manifest.state}

    def player(self, rows: int, sampling: Mapping[str, float]) -> "Player":
        """Returns the step for `rows` rows. A temperature or epsilon of 0 or 1 is fixed in it, and needs no input."""
        fixed = {name: value for name, value in sampling.items() if value in (0, 1) and name in self._types}
        key = (rows, *fixed.items())
        if key not in self._players:
            fixed |= {MASK + a.tensor: 1.0 for a in self.manifest.discrete_actions if not a.masked}
            program = self._engine.prepare(fixed, [*self.manifest.outputs, *self.draws])
            arrays = {name: np.full((rows, *t.shape), fixed.get(name, 0), t.dtype) for name, t in self._types.items()}
            self._players[key] = Player(program, arrays, self._weights, fixed)
        return self._players[key]


class Player:
    """One variant of the policy's step, bound to its arrays."""

    def __init__(self, program: Program, arrays: Tensors, weights: Tensors, fixed: Container[str]) -> None:
        self._program, self._noise_shape = program, arrays["noise"].shape
        arrays |= program.noise_inputs(np.full(self._noise_shape, 0.5, np.float32))
        self._run = program.bind(arrays | weights)
        self._inputs = {name: arrays[name] for name in program.inputs if name in arrays and name not in fixed}
        self._outputs = {name: arrays[name] for name in program.outputs}

    def noise(self, rng: np.random.Generator, steps: int) -> list[Tensors]:
        """Returns the inputs that come from noise, for each of `steps` steps."""
        rows, columns = self._noise_shape
        block = self._program.noise_inputs(rng.random((steps * rows, columns), np.float32).clip(min=NOISE_MARGIN))
        return [{name: x[at : at + rows] for name, x in block.items()} for at in range(0, steps * rows, rows)]

    def act(self, inputs: Mapping[str, Any]) -> Tensors:
        """Takes the inputs by graph name. A deterministic step needs no noise."""
        for name, array in self._inputs.items():
            if name in inputs:
                array[...] = inputs[name]
        self._run()
        return {name: array.copy() for name, array in self._outputs.items()}
