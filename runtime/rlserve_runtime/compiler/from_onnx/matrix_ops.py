"""The ONNX ops that multiply matrices."""

import math

from rlserve_runtime.compiler import UnsupportedError, layers
from rlserve_runtime.compiler import builder as v
from rlserve_runtime.compiler.builder import Value
from rlserve_runtime.compiler.from_onnx.node import OnnxNode, Op

_Term = tuple[Value, str]
"""An operand of an Einsum, with a letter for each axis."""

_UNNAMED = "0123456789"  # The letters for the axes of an ellipsis.


def _matmul(a: Value, b: Value) -> Value:
    if b.ndim == 1:
        return v.part(_matmul(a, v.part(b, (..., None))), (..., 0))
    if a.ndim == 1:
        return v.part(_matmul(v.part(a, None), b), (..., 0, slice(None)))
    return layers.matmul(a, b)


def _gemm(node: OnnxNode) -> Value:
    flags = ("transA", "transB")
    a, b = (layers.swapped(x) if node.get(flag) else x for x, flag in zip(node.inputs, flags, strict=False))
    product, beta = v.mul(_matmul(a, b), node.get("alpha", 1.0)), node.get("beta", 1.0)
    return product if node.optional(2) is None or not beta else v.add(product, v.mul(node.inputs[2], beta))


def _einsum(node: OnnxNode) -> Value:
    given, arrow, result = node.get("equation").decode().replace(" ", "").partition("->")
    terms = [
        (x, letters.replace("...", _UNNAMED[len(_UNNAMED) - (x.ndim - len(letters) + 3) :]))
        for x, letters in zip(node.inputs, given.split(","), strict=True)
    ]
    if any(len(set(letters)) != x.ndim or len(letters) != x.ndim for x, letters in terms):
        raise UnsupportedError("an Einsum takes a diagonal")
    lengths = {each: n for x, letters in terms for each, n in zip(letters, x.shape, strict=True) if n > 1}
    terms = [(v.expand(x, [lengths.get(each, 1) for each in letters]), letters) for x, letters in terms]
    used = "".join(letters for _, letters in terms)
    if not arrow:
        result = "..." + "".join(sorted(each for each in used if each.isalpha() and used.count(each) == 1))
    result = result.replace("...", "".join(each for each in _UNNAMED if each in used))
    while len(terms) > 1:
        terms[:2] = [_contracted(terms[0], terms[1], result + "".join(letters for _, letters in terms[2:]))]
    return _grouped(_summed(terms[0], result), *result)


def _contracted(a: _Term, b: _Term, kept: str) -> _Term:
    """Multiplies two terms as stacks of matrices, and sums over the letters that are not kept."""
    a, b = _summed(a, kept + b[1]), _summed(b, kept + a[1])
    stack = [each for each in a[1] if each in b[1] and each in kept]
    inner = "".join(each for each in a[1] if each not in kept)
    rows, columns = ("".join(each for each in x[1] if each not in y[1]) for x, y in ((a, b), (b, a)))
    product = layers.matmul(_grouped(a, *stack, rows, inner), _grouped(b, *stack, inner, columns))
    lengths = [x.shape[letters.index(each)] for (x, letters), own in ((a, rows), (b, columns)) for each in own]
    return v.reshape(product, (*product.shape[:-2], *lengths)), "".join(stack) + rows + columns


def _summed(term: _Term, kept: str) -> _Term:
    x, letters = term
    axes = tuple(axis for axis, each in enumerate(letters) if each not in kept)
    total = v.rearrange(lambda array: array.squeeze(axes), v.reduce("reduce_sum", x, axes))
    return total, "".join(each for each in letters if each in kept)


def _grouped(term: _Term, *groups: str) -> Value:
    """Returns the term with one axis for each group of letters."""
    x, letters = term
    moved = v.transpose(x, [letters.index(each) for each in "".join(groups)])
    return v.reshape(moved, [math.prod(x.shape[letters.index(each)] for each in group) for group in groups])


OPS: dict[str, Op] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": lambda node: _matmul(*node.inputs)}
