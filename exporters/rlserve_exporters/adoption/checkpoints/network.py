"""Writes a checkpoint's layers as an ONNX graph, and makes sure that no weight of the actor is passed over."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from rlserve_exporters.adoption.checkpoints.tensors import Tensors
from rlserve_exporters.adoption.original import Family, Original
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_exporters.onnx_graph.write import OPSET
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format.onnx_proto import IR_VERSION
from rlserve_runtime.format.processing import StateSpec
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief, suggest

_OPS = {"relu": "Relu", "tanh": "Tanh", "elu": "Elu", "selu": "Selu", "leaky_relu": "LeakyRelu", "mish": "Mish"}
_OPS |= {"sigmoid": "Sigmoid", "softplus": "Softplus", "softsign": "Softsign", "none": "Identity"}
ACTIVATIONS = (*_OPS, "silu", "gelu")
"""Each has the settings that PyTorch gives it by default."""

_GATES = {4: ("LSTM", (0, 3, 1, 2)), 3: ("GRU", (1, 0, 2))}  # PyTorch's gates, in the order that ONNX has them.


def activations(given: str | None, name: str, *, with_last: bool) -> tuple[str, str]:
    """Returns the activation after the hidden layers, and the one after the last layer.

    Args:
        with_last: Whether the trainer lets its users choose the second too.
    """
    names = [each.strip().lower() for each in given.split(",")] if given else []
    if len(names) != 1 + with_last:
        what = "after its hidden layers and after its last" if with_last else "after its hidden layers"
        example = "elu,none or relu,tanh" if with_last else "elu"
        raise InputError(
            f"{name} does not state the activation {what}. Look in the training's config, and pass it as in "
            f"--activation {example}. The choices are: {', '.join(ACTIVATIONS)}."
        )
    for each in set(names) - set(ACTIVATIONS):
        raise InputError(f"There is no activation named {brief(each)}. {suggest(each, ACTIVATIONS)}")
    return names[0], names[1] if with_last else "none"


def under(prefix: str, tensors: Mapping[str, Array]) -> Tensors:
    return {key.removeprefix(prefix): each for key, each in tensors.items() if key.startswith(prefix)}


def natural_order(name: str) -> list[str | int]:
    """A key that sorts "net.2" before "net.10"."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]


class Network:
    """Builds the graph. Each layer takes a tensor's name, and returns its result's."""

    def __init__(self, name: str, weights: Tensors, passed_over: str) -> None:
        """`passed_over` matches the start of the weights' names that acting does not need, such as the critic's."""
        self.name, self.weights, self.graph = name, weights, GraphBuilder()
        self.state: tuple[StateSpec, ...] = ()
        self._unused = {key for key in weights if not re.match(passed_over, key)}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: dict[str, str] = {}
        self.widths: dict[str, int] = {}

    def take(self, key: str) -> Array:
        if key not in self.weights:
            raise self.refusal(f"it lacks {key!r}")
        self._unused.discard(key)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(self.weights[key], np.float32)

    def layers(self, prefix: str) -> list[str]:
        """Returns the linear layers of the `nn.Sequential` with this name, in order."""
        found = (re.fullmatch(rf"({re.escape(prefix)}\.[0-9]+)\.weight", key) for key in self.weights)
        return sorted((x[1] for x in found if x and self.weights[x[0]].ndim == 2), key=natural_order)

    def input(self, name: str, shape: Sequence[int], dtype: str = "float32") -> str:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, element, ["batch", *shape]))
        return name if dtype == "float32" else self.graph.to_float(name)

    def input_for(self, layers: Sequence[str], recurrent: str = "") -> str:
        """Adds the input `obs`, as wide as the first layer."""
        if not layers:
            raise self.refusal("it has no linear layers")
        width = self.weights.get(f"{recurrent}.weight_ih_l0", self.take(f"{layers[0]}.weight")).shape[1]
        return self.sized(self.input("obs", [width]), width)

    def output(self, name: str, tensor: str) -> str:
        self._outputs[name] = tensor
        return name

    def sized(self, tensor: str, width: int) -> str:
        self.widths[tensor] = width
        return tensor

    def normalised(self, x: str, mean: Array, stddev: Array, clip: float | None = None) -> str:
        if x in self.widths and not mean.size == stddev.size == self.widths[x]:
            raise self.refusal(f"its normaliser has {mean.size} values, and its first layer takes {self.widths[x]}")
        y = self.graph("Div", self.graph("Sub", x, mean), stddev)
        y = self.graph("Clip", y, -clip, clip) if clip else y
        return self.sized(y, self.widths[x]) if x in self.widths else y

    def linear(self, x: str, layer: str) -> str:
        weight = self.take(f"{layer}.weight")
        if weight.shape[1:] != (self.widths[x],):
            raise self.refusal(f"{layer!r} has the shape {list(weight.shape)}, but gets {self.widths[x]} values")
        bias = [self.take(f"{layer}.bias")] if f"{layer}.bias" in self.weights else []
        return self.sized(self.graph("Gemm", x, weight, *bias, transB=1), len(weight))

    def activated(self, x: str, activation: str) -> str:
        graph = self.graph
        if activation == "silu":
            y = graph("Mul", x, graph("Sigmoid", x))
        elif activation == "gelu":
            y = graph("Mul", graph("Mul", x, 0.5), graph("Add", graph("Erf", graph("Mul", x, 0.5**0.5)), 1.0))
        else:
            y = graph(_OPS[activation], x)
        return self.sized(y, self.widths[x])

    def mlp(self, x: str, layers: Sequence[str], hidden: str, last: str) -> str:
        for position, layer in enumerate(layers, 1):
            x = self.activated(self.linear(x, layer), last if position == len(layers) else hidden)
        return x

    def recurrent(self, x: str, prefix: str) -> str:
        """Adds one step of an `nn.LSTM` or `nn.GRU`, if there is one with this name. Its state becomes `memory`."""
        count = sum(key.startswith(f"{prefix}.weight_hh_l") for key in self.weights)
        if not count:
            return x
        graph, (rows, size) = self.graph, self.take(f"{prefix}.weight_hh_l0").shape
        if rows // size not in _GATES:
            raise self.refusal(f"{prefix!r} is neither an LSTM nor a GRU")
        op, order = _GATES[rows // size]
        names, options = (("h", "c"), {}) if op == "LSTM" else (("h",), {"linear_before_reset": 1})
        starts, ends, x = [self.input(each, [count, size]) for each in names], [], graph("Unsqueeze", x, [0])
        for layer in range(count):
            w, r, *biases = (
                np.concatenate([np.split(self.take(f"{prefix}.{key}_l{layer}"), len(order))[i] for i in order])[None]
                for key in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            before = [graph("Unsqueeze", graph("Gather", each, layer, axis=1), [0]) for each in starts]
            after, constants = [graph.new_name() for _ in names], map(graph.constant, (w, r, np.hstack(biases)))
            attributes: dict[str, Any] = {"hidden_size": size, **options}
            graph.nodes.append(helper.make_node(op, [x, *constants, "", *before], ["", *after], **attributes))
            x = after[0]
            ends.append([graph.reshape(each, 1, size) for each in after])
        nexts = [self.output(f"next_{name}", graph.concat([end[i] for end in ends])) for i, name in enumerate(names)]
        self.state = (StateSpec(name="memory", source=names, next=tuple(nexts)),)
        return self.sized(graph.reshape(x, size), size)

    def refusal(self, reason: str) -> InvalidModelError:
        return InvalidModelError(
            f"{self.name} has a network that rlserve cannot rebuild from its weights: {reason}. "
            "Export it as ONNX, or load it yourself and pass it to rlserve.adopt in Python."
        )

    def finished(self, family: Family) -> Original:
        if self._unused:
            raise self.refusal(f"it has no place for {brief(sorted(self._unused, key=natural_order))}")
        nodes = [*self.graph.nodes, *(helper.make_node("Identity", [x], [key]) for key, x in self._outputs.items())]
        outputs = [onnx.ValueInfoProto(name=name) for name in self._outputs]
        graph = helper.make_graph(nodes, "checkpoint", self._inputs, outputs, self.graph.initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
        changes = ("Rebuilt the network from its weights. The policy was verified against that network.",)
        return Original(name=self.name, model=model, family=lambda probe: family, changes=changes)
