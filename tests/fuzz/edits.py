"""Edits that keep a file well formed, which random bytes seldom do, so that they reach the checks behind the syntax."""

import copy
import json
import tomllib

from google.protobuf.message import DecodeError

from rlserve_runtime.compiler.from_onnx.walk import OPS
from rlserve_runtime.format import onnx_proto

_NUMBERS = [0, 1, -1, 2, 3, 7, 255, 2**24 + 1, 2**31 - 1, 2**31, -(2**31), 2**53 - 1, 2**53, 2**63 - 1, -(2**63)]
_VALUES = [
    *_NUMBERS,
    *(2**64, 10**400, 0.5, -0.0, 1e-320, 1e-40, 1e30, 1e39, 1e307, -1e307, float("inf"), float("nan")),
    *(None, True, False, "", " ", "x", "1", "\ud800", "\0", "é\n", "{0}", "../x", [], {}, [[]], [None], {"": {}}),
]
_KEYS = """name tensor source path dtype shape sizes start low high labels units mean stddev clip history feedback kind
masked mask greedy probabilities distribution log_stddev scale offset next initial extras defaults temperature epsilon
recurrent formats trainer trainer_version waivers constants noise metadata requires state lessons reward"""
_WORDS = """discrete continuous gaussian tanh_gaussian beta deterministic float16 float64 uint8 int8 int64 bool group
agent >=1 SHAPE_CHANGED lstm"""
_OPS = [*sorted(OPS), "Loop", "If", "Scan", "Conv", "Pad", "Resize", "Tile", "Range", "NonZero", "OneHot", "TopK"]


def edited(data, rng):
    """The same JSON, TOML, first line of JSON or ONNX with one part changed. None if it is none of those."""
    if data.startswith(b"\x08"):
        return _edited_model(data, rng)
    line, end, rest = data.partition(b"\n")
    for parse, text, tail in ((json.loads, data, b""), (tomllib.loads, data, b""), (json.loads, line, end + rest)):
        try:
            document = [parse(text.decode())]
            _edit(document, rng)
            return json.dumps(document[0], separators=(",", ":")).encode() + tail
        except (ValueError, RecursionError, IndexError):
            continue
    return None


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _edit(document, rng):
    places = list(_places(document))
    # A manifest is mostly its reference trajectory, so half of the edits keep to what comes first.
    (holder, key), (other, other_key) = (rng.choice(rng.choice([places, places[:90]])) for _ in range(2))
    value = copy.deepcopy(rng.choice([other[other_key], rng.choice(_VALUES), rng.choice(_VALUES + _WORDS.split())]))
    match rng.randrange(8):
        case 0:
            del holder[key]
        case 1:
            holder[key] = [value] * rng.choice([1, 2, 4])
        case 2 | 3 if isinstance(holder, dict):
            holder[rng.choice(_KEYS.split())] = rng.choice([value, [value]])
        case 2:
            holder.append(copy.deepcopy(holder[key]))
        case _:
            holder[key] = value


def _edited_model(data, rng):
    try:
        model = onnx_proto.Model.FromString(data)
        graph = rng.choice(onnx_proto.graphs(model))
        node, other = rng.choice(graph.node), rng.choice(graph.node)
        match rng.randrange(8):
            case 0:
                node.op_type = rng.choice(_OPS)
            case 1:
                node.input[rng.randrange(len(node.input))] = rng.choice(["", *other.input, *other.output])
            case 2:
                del rng.choice([node.input, node.output, node.attribute, graph.node, graph.output])[-1:]
            case 3:
                rng.choice(node.attribute).i = rng.choice(_NUMBERS)
            case 4:
                rng.choice(node.attribute).ints[0] = rng.choice(_NUMBERS)
            case 5:
                rng.choice(graph.initializer).dims[rng.choice([0, -1])] = rng.choice(_NUMBERS)
            case 6:
                tensor = rng.choice([each for each in graph.initializer if each.data_type == onnx_proto.CODES["int64"]])
                tensor.raw_data = tensor.raw_data[:-8] + rng.choice(_NUMBERS).to_bytes(8, "little", signed=True)
            case _:
                axes = rng.choice([*graph.input, *graph.output]).type.tensor_type.shape.dim
                rng.choice(axes).dim_value = rng.choice(_NUMBERS)
        return model.SerializeToString()
    except (DecodeError, IndexError, ValueError, TypeError, AttributeError):  # It lacks the part that was drawn.
        return None
