"""Seeded random ONNX graphs, of every op that the native engine has, whose rows never influence one another."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from rlserve_exporters.onnx_graph.builder import GraphBuilder

SMOOTH = "Abs Celu Cos Elu Erf Gelu HardSigmoid HardSwish Identity LeakyRelu Mish Neg Relu Selu Sigmoid Sin Softplus"
REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"


@dataclass(frozen=True)
class Tensor:
    """`shape` leaves out the batch. Both engines have the same bits in an `exact` tensor, so they agree on ties."""

    name: str
    shape: tuple
    exact: bool = False


def model_of(graph, inputs, outputs, opset=20):
    """`inputs` and `outputs` are float32 `Tensor`s."""
    values = [
        [helper.make_tensor_value_info(each.name, TensorProto.FLOAT, ["batch", *each.shape]) for each in side]
        for side in (inputs, outputs)
    ]
    body = helper.make_graph(graph.nodes, "test", *values, graph.initializers)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=10).SerializeToString()


def random_graph(seed, count=12):
    """The model, and inputs of 61 rows: that takes tiles of several sizes on every instruction set."""
    maker = _Maker(seed)
    inputs = [Tensor(f"x{i}", maker.shape(rank), exact=True) for i, rank in enumerate((1, 2, 3))]
    tensors = list(inputs)
    for _ in range(count):
        x = maker.choose(tensors)
        step = maker.choose(_STEPS)
        y = step(maker, maker.choose([each for each in tensors if each.exact]) if step in _JUMPS else x)
        if math.prod(y.shape) <= 600:
            tensors.append(y)
    # Some results are only read by other nodes, so that they can be fused.
    shown = [each for each in tensors[3:-1] if maker.flip()] + tensors[-1:]
    outputs = [Tensor(maker.g("Identity", each.name), each.shape) for each in shown]
    feed = {each.name: np.round(maker.normal(61, *each.shape) * 16) / 8 for each in inputs}
    return model_of(maker.g, inputs, outputs), feed


class _Maker:
    def __init__(self, seed):
        self.rng, self.g = np.random.default_rng(seed), GraphBuilder()

    def choose(self, options):
        options = options.split() if isinstance(options, str) else options
        return options[self.rng.integers(len(options))]

    def flip(self):
        return int(self.rng.integers(2))

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, rank):
        return tuple(self.between(1, (40, 9, 5)[rank - 1]) for _ in range(rank))

    def normal(self, *shape):
        return np.asarray(self.rng.normal(size=shape), np.float32)

    def weights(self, *shape, inputs):
        return self.normal(*shape) / np.float32(inputs**0.5)

    def axis(self, x):
        """An axis other than the batch's, as ONNX counts it either way, and its place in `x.shape`."""
        place = self.between(0, len(x.shape) - 1)
        return place + 1 if self.flip() else place - len(x.shape), place

    def flat(self, x):
        return self.g("Flatten", x.name), math.prod(x.shape)

    def other(self, x):
        """A constant that broadcasts, or x with its elements in another order."""
        if self.flip():
            return self.normal(*(length if self.flip() else 1 for length in x.shape[self.between(0, len(x.shape)) :]))
        axis, place = self.axis(x)
        return self.g("Gather", x.name, self.rng.permutation(x.shape[place])[: 1 if self.flip() else None], axis=axis)

    def several(self, op, count, *operands, **attributes):
        self.g(op, *operands, **attributes)
        self.g.nodes[-1].output.extend(self.g.new_name() for _ in range(count - 1))
        return list(self.g.nodes[-1].output)


def _with(shape, place, *lengths):
    return (*shape[:place], *lengths, *shape[place + 1 :])


def _smooth(m, x):
    op = m.choose(SMOOTH + " Softsign Tanh Dropout")
    attributes = {"alpha": 0.7} if op in ("Celu", "Elu", "LeakyRelu", "HardSigmoid") and m.flip() else {}
    return Tensor(m.g(op, x.name, **({"approximate": "tanh"} if op == "Gelu" and m.flip() else attributes)), x.shape)


def _positive(m, x):
    above = m.g("Add", m.g("Sigmoid", x.name), 0.5)
    op = m.choose("Exp Log Sqrt Reciprocal Pow Div")
    more = {"Pow": [m.choose([2.0, 3.0, -0.5, above])], "Div": [m.g("Exp", above)]}.get(op, [])
    return Tensor(m.g(op, above, *more), x.shape)


def _arithmetic(m, x):
    op = m.choose("Add Sub Mul Min Max Sum Mean PRelu Clip")
    if op == "Clip":
        return Tensor(m.g(op, x.name, m.choose(["", -0.5]), 0.75), x.shape, x.exact)
    operands = [x.name, m.other(x)]
    return Tensor(m.g(op, *operands[:: 1 if op == "PRelu" or m.flip() else -1]), x.shape)


def _dense(m, x):
    (flat, n), width = m.flat(x), m.between(1, 150)
    if m.flip():
        transposed = m.flip()
        weights = m.weights(*(n, width)[:: -1 if transposed else 1], inputs=n)
        scales = {"alpha": 0.5, "beta": 2.0} if m.flip() else {}
        y = Tensor(m.g("Gemm", flat, weights, m.normal(width), transB=transposed, **scales), (width,))
    else:
        product = m.g("MatMul", x.name, m.weights(x.shape[-1], width % 20 + 1, inputs=x.shape[-1]))
        y = Tensor(m.g("Add", m.normal(width % 20 + 1), product), (*x.shape[:-1], width % 20 + 1))
    return _smooth(m, y) if m.flip() else y


def _products(m, x):
    if len(x.shape) == 1:
        return Tensor(m.g("Unsqueeze", m.g("MatMul", x.name, m.weights(*x.shape, inputs=x.shape[0])), [1]), (1,))
    *outer, rows, columns = x.shape
    if m.flip():
        return Tensor(m.g("MatMul", m.weights(3, rows, inputs=rows), x.name), (*outer, 3, columns))
    soft, order = m.g("Tanh", x.name), [*range(len(x.shape) - 1), len(x.shape), len(x.shape) - 1]
    return Tensor(m.g("MatMul", soft, m.g("Transpose", soft, perm=order)), (*outer, rows, rows))


def _reduction(m, x):
    (axis, place), op = m.axis(x), m.choose(REDUCTIONS)
    soft = m.g("Tanh", x.name)
    if len(x.shape) > 1 and m.flip():
        return Tensor(m.g(f"Reduce{op}", soft, [axis], keepdims=0), _with(x.shape, place))
    return Tensor(
        m.g(f"Reduce{op}", soft, list(range(place + 1, len(x.shape) + 1))),
        (*x.shape[:place], *[1] * len(x.shape[place:])),
    )


def _along_an_axis(m, x):
    (axis, place), op = m.axis(x), m.choose("Softmax LogSoftmax CumSum LayerNormalization BatchNormalization")
    if op == "LayerNormalization" and math.prod(x.shape[place:]) == 1:  # The oldest onnxruntime refuses that.
        op = "Softmax"
    if op == "CumSum":
        y = m.g(op, m.g("Tanh", x.name), axis, exclusive=m.flip(), reverse=m.flip())
    elif op == "LayerNormalization":
        y = m.g(op, x.name, m.normal(*x.shape[place:]), m.normal(*x.shape[place:]), axis=axis, epsilon=0.1)
    elif op == "BatchNormalization":
        y = m.g(op, x.name, *m.normal(3, x.shape[0]), np.exp(m.normal(x.shape[0])))
    else:
        y = m.g(op, x.name, axis=axis)
    return Tensor(y, x.shape)


def _layout(m, x):
    g, (axis, place), rank = m.g, m.axis(x), len(x.shape)
    n = x.shape[place]
    match m.choose("Slice Split Concat Transpose Tile Pad Expand GatherElements"):
        case "Slice":
            start, end, step = m.choose([(0, 2**63 - 1, 2), (-1, -(2**63), -1), (n // 2, n + 3, 1), (-99, 1, 1)])
            y, n = g("Slice", x.name, [start], [end], [axis], [step]), len(range(n)[start:end:step])
        case "Split" if n > 1:
            halves = m.several("Split", 2, x.name, axis=axis, num_outputs=2)
            y, n = halves[1], n // 2
        case "Transpose":
            order = m.rng.permutation(rank)
            y = g("Transpose", x.name, perm=[0, *(order + 1).tolist()])
            return Tensor(y, tuple(x.shape[each] for each in order), x.exact)
        case "Tile":
            y, n = g("Tile", x.name, [1, *_with((1,) * rank, place, 2)]), 2 * n
        case "Pad":
            y, n = g("Pad", x.name, [1, 2], 0.5, [axis], mode=m.choose("constant edge")), n + 3
        case "Expand":
            y = g("Expand", g("Unsqueeze", x.name, [1]), [1, 2, *[1] * rank])
            return Tensor(g("Reshape", y, [0, -1, *x.shape[1:]]), (2 * x.shape[0], *x.shape[1:]), x.exact)
        case "GatherElements":
            y = g("GatherElements", x.name, g("Expand", m.rng.integers(-n, n, x.shape), g("Shape", x.name)), axis=axis)
        case _:
            fill = g("ConstantOfShape", g("Shape", x.name), value=helper.make_tensor("", TensorProto.FLOAT, [1], [2]))
            y, n = g("Concat", x.name, fill, x.name, axis=axis), 3 * n
    return Tensor(y, _with(x.shape, place, n), x.exact)


def _shape_arithmetic(m, x):
    """As PyTorch writes `x.view(x.size(0), -1)`, and then an arange along the new axis."""
    g, shape = m.g, m.g("Shape", x.name)
    width = g("Div", g("Size", x.name), g("Gather", shape, 0))
    lengths = g("Concat", g("Slice", shape, [0], [1]), g("Unsqueeze", g("Add", g("Mod", width, 1), width), [0]), axis=0)
    ramp = g("CastLike", g("Range", g("Constant", value_int=0), width, 1), x.name)
    y = g("Unsqueeze", g("Add", g("Reshape", x.name, lengths), g("Div", ramp, 64.0)), [0])
    return Tensor(g("Squeeze", y, [0]), (math.prod(x.shape),))


def _recurrent(m, x):
    g, op, size, direction = m.g, m.choose("LSTM GRU RNN"), m.between(1, 20), m.choose("forward reverse bidirectional")
    steps, n = (x.shape[0], math.prod(x.shape[1:])) if len(x.shape) > 1 else (1, x.shape[0])
    sequence = g("Transpose", g("Reshape", x.name, [0, steps, n]), perm=[1, 0, 2])
    ways, width, states = (
        1 + (direction == "bidirectional"),
        size * {"LSTM": 4, "GRU": 3, "RNN": 1}[op],
        1 + (op == "LSTM"),
    )
    operands = [sequence, m.weights(ways, width, n, inputs=n), m.weights(ways, width, size, inputs=size)]
    if m.flip():
        flat, count = m.flat(x)
        initial = [g("Tanh", g("MatMul", flat, m.weights(count, ways * size, inputs=count))) for _ in range(states)]
        initial = [g("Transpose", g("Reshape", each, [0, ways, size]), perm=[1, 0, 2]) for each in initial]
        operands += [m.normal(ways, 2 * width), "", *initial]
    attributes = {"linear_before_reset": m.flip()} if op == "GRU" else {}
    every, *last = m.several(op, 1 + states, *operands, hidden_size=size, direction=direction, **attributes)
    y = g("Concat", g("Reshape", every, [steps * ways, -1, size]), *last, axis=0)
    return Tensor(g("Transpose", y, perm=[1, 0, 2]), ((steps + states) * ways, size))


def _control(m, x):
    def body(inputs, outputs, *nodes):
        kinds = {"i": (TensorProto.INT64, []), "go": (TensorProto.BOOL, [])}
        row = (TensorProto.FLOAT, ["batch", *x.shape])
        values = [
            [helper.make_tensor_value_info(name + tag, *kinds.get(name.strip("2"), row)) for name in side.split()]
            for side in (inputs, outputs)
        ]
        named = [
            helper.make_node(op, [x.name if name == "x" else name + tag for name in reads], [out + tag])
            for out, op, *reads in map(str.split, nodes)
        ]
        return helper.make_graph(named, "body", *values)

    g, tag, op = m.g, m.g.new_name(), m.choose("If Loop Scan")
    if op == "If":
        branches = {"then_branch": body("", "a", "a Tanh x"), "else_branch": body("", "b", "b Neg x")}
        return Tensor(g(op, np.array(bool(m.flip())), **branches), x.shape)
    steps = ("sum Add h each", "h2 Tanh sum", "shown Neg h2")
    if op == "Loop":
        loop = body("i go h", "go2 h2 shown", "go2 Identity go", "each Identity x", *steps)
        last, every = m.several(op, 2, 2, np.array(True), x.name, body=loop)
    else:
        pair = g("Concat", g("Unsqueeze", x.name, [0]), g("Unsqueeze", g("Neg", x.name), [0]), axis=0)
        last, every = m.several(op, 2, x.name, pair, body=body("h each", "h2 shown", *steps), num_scan_inputs=1)
    return Tensor(g("Sub", last, g("ReduceSum", every, [0], keepdims=0)), x.shape)


def random_image_graph(seed, rows=7):
    """Like `random_graph`, for a network over an image, a sequence or a set."""
    m = _Maker(seed)
    shape = (m.between(1, 6), *(m.between(5, 14) for _ in range(m.choose([1, 2, 2]))))
    is_channels_last = m.flip()
    x = given = Tensor("x", (*shape[1:], shape[0]) if is_channels_last else shape)
    if is_channels_last:
        x = Tensor(m.g("Transpose", x.name, perm=[0, len(shape), *range(1, len(shape))]), shape)
    x = _convolution(m, Tensor(m.g(m.choose("Mul Div"), x.name, 1.5), shape) if m.flip() else x)
    for _ in range(3):
        step = m.choose([_convolution, _residual, _pooling, _attention, _smooth, _normalised, _layout, _arithmetic])
        x = y if len((y := step(m, x)).shape) > 1 and math.prod(y.shape) < 6000 else x
    flat, n = m.flat(x)
    pooled = Tensor(m.g(m.choose("GlobalAveragePool GlobalMaxPool"), x.name), (x.shape[0], *[1] * len(x.shape[1:])))
    head = Tensor(m.g("MatMul", flat, m.weights(n, 5, inputs=n)), (5,))
    return model_of(m.g, [given], [head, pooled, *[x] * m.flip()]), {"x": m.normal(rows, *given.shape)}


def _window(m, x, can_dilate=True):
    """A window's attributes, and the lengths that it leaves."""
    lengths = np.array(x.shape[1:])
    kernel, strides = np.minimum(m.rng.integers(1, 4, len(lengths)), lengths), m.rng.integers(1, 3, len(lengths))
    attributes = {"kernel_shape": kernel.tolist(), "strides": strides.tolist()}
    if m.between(0, 3) == 0 and (kernel >= strides).all():
        return attributes | {"auto_pad": m.choose("SAME_UPPER SAME_LOWER")}, (-(-lengths // strides)).tolist()
    dilations = 1 + (m.flip() * can_dilate) * (2 * kernel <= lengths)
    pads = m.rng.integers(kernel, size=(2, len(lengths))) * m.flip()
    attributes |= {"dilations": dilations.tolist(), "pads": pads.ravel().tolist()}
    return attributes, ((lengths + pads.sum(0) - (kernel - 1) * dilations - 1) // strides + 1).tolist()


def _convolution(m, x):
    (attributes, lengths), channels = _window(m, x), x.shape[0]
    groups = m.choose([1, 1, channels, math.gcd(channels, 6)])
    outputs = groups * (m.between(1, 70) if groups == 1 else m.choose([1, 1, 3]))
    shape = (outputs, channels // groups, *attributes["kernel_shape"])
    operands = [m.weights(*shape, inputs=math.prod(shape[1:])), *[m.normal(outputs)] * m.flip()]
    return Tensor(m.g("Conv", x.name, *operands, group=groups, **attributes), (outputs, *lengths))


def _normalised(m, x):
    x = _convolution(m, x)
    if m.between(0, 2):
        y = m.g("BatchNormalization", x.name, *m.normal(3, x.shape[0]), np.exp(m.normal(x.shape[0])))
    else:
        y = m.g("InstanceNormalization", x.name, *m.normal(2, x.shape[0]), epsilon=0.1)
    return Tensor(m.g("Relu", y), x.shape)


def _residual(m, x):
    channels, rank = x.shape[0], len(x.shape) - 1
    weights = m.weights(channels, channels, *[3] * rank, inputs=channels * 3**rank)
    y = m.g("Add", m.g("Conv", x.name, weights, m.normal(channels), pads=[1] * 2 * rank), x.name)
    return Tensor(m.g("Relu", y) if m.flip() else y, x.shape)


def _pooling(m, x):
    op, (attributes, lengths) = m.choose("MaxPool AveragePool"), _window(m, x, can_dilate=False)
    attributes |= {"count_include_pad": m.flip()} if op == "AveragePool" else {}
    return Tensor(m.g(op, x.name, **attributes), (x.shape[0], *lengths))


def _attention(m, x):
    """Each pixel attends to the others."""
    g, channels, heads, size = m.g, x.shape[0], m.between(1, 3), m.between(3, 20)
    tokens = g("Transpose", g("Reshape", x.name, [0, channels, -1]), perm=[0, 2, 1])
    q, k, v = (
        g("Reshape", g("MatMul", tokens, m.weights(channels, heads * size, inputs=4 * channels)), [0, 0, heads, size])
        for _ in range(3)
    )
    if m.flip():
        y = g(
            "Einsum", g("Softmax", g("Einsum", q, k, equation="bqhd,bkhd->bhqk")), v, equation="...hqk,...khd->...hdq"
        )
    else:
        scores = g("MatMul", g("Transpose", q, perm=[0, 2, 1, 3]), g("Transpose", k, perm=[0, 2, 3, 1]))
        y = g("MatMul", g("Softmax", scores), g("Transpose", v, perm=[0, 2, 1, 3]))
        y = g("Transpose", y, perm=[0, 1, 3, 2])
    return Tensor(g("Reshape", y, [0, heads * size, *x.shape[1:]]), (heads * size, *x.shape[1:]))


def _ranked(m, x):
    axis, place = m.axis(x)
    k = m.between(1, min(4, x.shape[place]))
    values, indices = m.several("TopK", 2, x.name, [k], axis=axis, largest=m.flip())
    return Tensor(m.g("Add", values, m.g.to_float(indices)), _with(x.shape, place, k), True)


def _quantised(m, x):
    axis, place = m.axis(x)
    shape = m.choose([(), (x.shape[place],)])
    scale, zero = np.full(shape, 2.0 ** -m.between(1, 7), np.float32), m.rng.integers(9, size=shape)
    operands = scale, np.asarray(zero, m.choose("int8 uint8"))
    y = m.g("DequantizeLinear", m.g("QuantizeLinear", x.name, *operands, axis=axis), *operands, axis=axis)
    return Tensor(y, x.shape, True)


def _logic(m, x):
    g = m.g
    a, b = (g(m.choose("Less Greater LessOrEqual GreaterOrEqual Equal"), x.name, m.other(x)) for _ in range(2))
    odd = g(m.choose("IsNaN IsInf"), g("Div", g("Floor", x.name), g("Round", x.name)))
    condition = g("Or", g(m.choose("And Or Xor"), a, g("Not", b)), odd)
    condition = g("Xor", condition, g("Cast", g("Floor", x.name), to=TensorProto.BOOL))
    return Tensor(g("Where", condition, x.name, m.other(x)) if m.flip() else g.to_float(condition), x.shape, True)


def _whole_numbers(m, x):
    g = m.g
    if m.flip():
        return Tensor(g(m.choose("Floor Ceil Round Sign"), x.name), x.shape, True)
    whole = g("Clip", g("Cast", g("Mul", x.name, 3.0), to=TensorProto.INT64), -20, 20)
    op = m.choose("Add Sub Mul Div Mod")
    return Tensor(
        g.to_float(g(op, whole, m.choose([3, -4]), **({"fmod": m.flip()} if op == "Mod" else {}))), x.shape, True
    )


def _indexing(m, x):
    g, (axis, place) = m.g, m.axis(x)
    n, narrow = x.shape[place], _with(x.shape, place, 1)
    index = g(m.choose("ArgMax ArgMin"), x.name, axis=axis, select_last_index=m.flip())
    index = g("Sub", index, n) if m.flip() else index
    match m.choose("GatherElements OneHot Gather"):
        case "GatherElements":
            return Tensor(g("GatherElements", g("Neg", x.name), index, axis=axis), narrow, True)
        case "OneHot":
            return Tensor(g("OneHot", index, n, [0.5, 2.0]), (*narrow, n), True)
    if m.flip():
        return Tensor(g("Gather", m.normal(n, 3), index), (*narrow, 3), True)
    found = g("Gather", m.normal(2, n), index, axis=1)
    return Tensor(g("Transpose", found, perm=[*range(1, len(narrow) + 2), 0]), (*narrow, 2), True)


_JUMPS = [_logic, _whole_numbers, _indexing, _ranked, _quantised]
_STEPS = [
    *(_smooth, _arithmetic, _dense, _layout) * 2,
    *(_positive, _products, _reduction, _along_an_axis, _shape_arithmetic, _recurrent, _control),
    *_JUMPS,
]


def ops_in(model):
    return {node.op_type for node in onnx.load_from_string(model).graph.node}
