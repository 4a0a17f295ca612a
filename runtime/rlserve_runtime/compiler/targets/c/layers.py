"""Renders a layer or a product of matrices as a C function, which holds its weights and tables."""

import numpy as np

from rlserve_runtime.compiler.graph import Node
from rlserve_runtime.compiler.layers import padded_panels, windows_of
from rlserve_runtime.compiler.targets.c.text import indented, numbers, wrapped
from rlserve_runtime.support.arrays import Array

PANEL = 64
MOST_LANES = 8

_CONV_PANEL = 16
_C_TYPES = {"float32": "float", "int16": "int16_t", "int8": "int8_t", "uint32": "uint32_t"}


class Layer:
    """A function of `out` and `x`, and for a matmul of `weights` too. It leaves a residual to its caller.

    Attributes:
        first: The element of its input's node that `x` must point to, for a conv or a matmul.
        key: The same for layers that can share a function.
    """

    def __init__(self, node: Node) -> None:
        self.parameters, self.first = "float *out, const float *x", 0
        self._arrays: dict[str, Array] = {}
        self._lines = self._dense(node) if node.op == "dense" else self._conv(node)
        if node.activation and len(node.inputs) == 1:
            size = len(node.bias) if node.op == "dense" else node.size
            self._lines.append(f"FOR_VECTORS({size}) store(out + i, v_{node.activation}(load(out + i)));")
        self.key = (*self._lines, *(array.tobytes() for array in self._arrays.values()))
        self.constant_bytes = sum((len(array) + MOST_LANES) * array.itemsize for array in self._arrays.values())

    def definition(self, name: str) -> str:
        lines = [*(declared(*each) for each in self._arrays.items()), *self._lines]
        return f"RARE void {name}({self.parameters}) {{\n{indented(lines)}\n}}"

    def _dense(self, node: Node) -> list[str]:
        (n, width), size = node.data.shape, node.data.itemsize
        panels = np.concatenate([node.data[:, left : left + PANEL].ravel() for left in range(0, width, PANEL)])
        bias, weights = self._array("bias", node.bias), self._array("weights", panels)
        return [f"const Dense layer = {{{bias}, {weights}, {n}, {width}, {size}}};", "dense(&layer, out, x);"]

    def _conv(self, node: Node) -> list[str]:
        self.first, parts, taps = windows_of(node)
        fields = [self._array("parts", parts.astype(np.uint32)), self._array("taps", taps.astype(np.uint32))]
        fields.append(f"{len(parts)}, {len(taps)}, {node.shape[-1]}")
        if node.op == "matmul":
            self.parameters += ", const float *weights"
            fields.append(f"NULL, weights, {node.inputs[1].strides[0]}, {_CONV_PANEL}, 4, 0")
        else:
            fields += self._array("bias", node.bias), self._array("weights", padded_panels(node.data, _CONV_PANEL))
            fields.append(f"{_CONV_PANEL}, {_CONV_PANEL * len(taps)}, {node.data.itemsize}, {node.op == 'depthwise':d}")
        return [f"const Conv layer = {{out, x, {', '.join(fields)}}};", "conv(&layer);"]

    def _array(self, name: str, values: Array) -> str:
        flat = self._arrays[name] = values.ravel().view(np.int16) if values.dtype == np.float16 else values.ravel()
        return elements_of(name, flat)


def elements_of(name: str, flat: Array) -> str:
    """C has no constant expression for infinity, so an array that has one is a union with its bits."""
    return name if np.isfinite(flat).all() else f"{name}.numbers"


def declared(name: str, flat: Array) -> str:
    """Renders an array that is longer than its values, since a vector may read past their end."""
    size = len(flat) + MOST_LANES
    if elements_of(name, flat) != name:
        bits = wrapped(f"{each:#x}" for each in flat.view(np.uint32).tolist())
        return f"static const union {{ uint32_t bits[{size}]; float numbers[{size}]; }} {name} = {{{{\n{bits}\n}}}};"
    return f"static const ALIGNED {_C_TYPES[flat.dtype.name]} {name}[{size}] = {{\n{wrapped(numbers(flat))}\n}};"
