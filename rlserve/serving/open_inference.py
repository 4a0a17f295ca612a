"""The Open Inference Protocol's messages, with Triton's extension for binary tensors."""

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from rlserve.serving.batching import Batch
from rlserve.serving.errors import Refusal
from rlserve.serving.mismatch import shown, suggestion
from rlserve.serving.served_policy import DecisionRequest, ServedPolicy
from rlserve_runtime.engines.decision import decision_id
from rlserve_runtime.format.labels import has_choice_labels
from rlserve_runtime.format.manifest import ACTION, MASK, NEXT_STATE, OBSERVATION, STATE, TensorType
from rlserve_runtime.format.nesting import pack
from rlserve_runtime.format.versions import RELEASE
from rlserve_runtime.support.arrays import Array, all_finite

SERVER = {"name": "rlserve", "version": RELEASE, "extensions": ["binary_tensor_data"]}
DATATYPES = {
    "BOOL": "bool",
    **{f"{name}{bits}": f"{name.lower()}{bits}" for name in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BYTES": "object",
}
_NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_TEXT, _WHOLE = TensorType("object", ()), TensorType("int64", ())
_FIELDS = {"snapshot": _TEXT, "id": _TEXT, "reset": TensorType("bool", ()), "seed": _WHOLE, "t": _WHOLE}
_CONVERTIBLE = {"float32": "fiub", "int32": "iub", "uint8": "iub", "int64": "iu", "bool": "b", "object": "O"}
_LENGTH = struct.Struct("<I")


class Inference(NamedTuple):
    """A parsed request. `outputs` maps each requested output to whether it is sent as binary."""

    asks: list[DecisionRequest]
    outputs: dict[str, bool]
    id: str | None


@functools.lru_cache(maxsize=2)  # The current policy, and the one that it replaced.
def input_types(model: ServedPolicy) -> dict[str, TensorType]:
    return {name: kind for name, kind in model.manifest.inputs.items() if name != "noise"} | _FIELDS


@functools.lru_cache(maxsize=2)
def _accepted_kinds(model: ServedPolicy) -> dict[str, str]:
    """Returns the numpy kinds that each input converts from. An id may be a number, and a choice may be its label."""
    labelled = [OBSERVATION + entry.tensor for entry in model.manifest.observations if has_choice_labels(entry)]
    kinds = {name: _CONVERTIBLE[kind.dtype] for name, kind in input_types(model).items()}
    return kinds | {"id": "Oiu"} | {name: kinds[name] + "O" for name in labelled}


@functools.lru_cache(maxsize=2)
def output_types(model: ServedPolicy) -> dict[str, TensorType]:
    extras = {name: model.types[name] for name in model.manifest.extras}
    return model.manifest.outputs | {"snapshot": _TEXT, "decision_id": _TEXT} | extras


def metadata(model: ServedPolicy, name: str) -> dict[str, Any]:
    inputs, outputs = (
        [{"name": key, "datatype": _NAMES[kind.dtype], "shape": [-1, *kind.shape]} for key, kind in types.items()]
        for types in (input_types(model), output_types(model))
    )
    return {"name": name, "versions": [model.manifest.id], "platform": "rlserve", "inputs": inputs, "outputs": outputs}


def read_request(model: ServedPolicy, request: Mapping[str, Any], binary: bytes, most: int) -> Inference:
    if not isinstance(id := request.get("id"), str | None) or (id and id.encode(errors="replace").decode() != id):
        raise Refusal("id", f"It is {shown(id)}, but must be a string.")
    _refuse_unheeded(model, _parameters("parameters", request))
    outputs = _wanted(model, request)
    tensors = _tensors(model, _named("inputs", request.get("inputs")), binary, most)
    manifest = model.manifest
    observations = [OBSERVATION + entry.tensor for entry in manifest.observations]
    states = [STATE + entry.tensor for entry in manifest.state]
    for name in observations + states * any(name in tensors for name in states):
        if name not in tensors:
            raise Refusal(name, "This input is missing. Send it, as the model's metadata describes it.")
    count = len(tensors[observations[0]])
    for name, tensor in tensors.items():
        if len(tensor) != count:
            raise Refusal(name, f"It has {len(tensor)} rows, but {observations[0]} has {count}.")
    masks = {action.name: tensors[MASK + action.tensor] for action in model.discrete if MASK + action.tensor in tensors}
    columns = {name: tensors[name].tolist() for name in (*_FIELDS, *manifest.sampling) if name in tensors}
    if "snapshot" in columns:  # A batch may mix new agents with others.
        columns["snapshot"] = [text or None for text in columns["snapshot"]]
    extras = [name for name in outputs if name in manifest.extras]
    has_state = bool(states) and states[0] in tensors
    asks = [
        model.ask(
            {name: column[row] for name, column in columns.items()}
            | {"obs": pack(model.layout, [tensors[name][row] for name in observations]), "extras": extras}
            | {"mask": {name: mask[row] for name, mask in masks.items()} or None},
            has_state,
        )
        for row in range(count)
    ]
    if has_state:
        asks = _with_state(asks, {name: tensors[name] for name in states}, any(columns.get("snapshot", ())))
        if "id" in tensors and "t" not in tensors:
            raise Refusal("t", "It is missing, so each step of an id would get the same noise. Send the step's number.")
    return Inference(asks, outputs, id)


def write_reply(model: ServedPolicy, name: str, inference: Inference, batch: Batch, first: int) -> tuple[bytes, bytes]:
    """Returns the reply's JSON, and the binary tensors that follow it."""
    manifest, outcome, types = model.manifest, batch.outcome, output_types(model)
    own = slice(first, first + len(inference.asks))
    arrays = {ACTION + entry.tensor: each for entry, each in zip(manifest.actions, outcome.actions, strict=True)}
    arrays |= {NEXT_STATE + entry.tensor: each for entry, each in zip(manifest.state, outcome.next_state, strict=True)}
    arrays |= {"log_prob": outcome.log_prob, **outcome.extras}
    ids = map(decision_id, batch.rows.seeds[own], batch.rows.ids[own], batch.rows.t[own])
    texts = {"snapshot": batch.snapshots[own], "decision_id": list(ids)}
    outputs, parts = [], []
    for key, as_binary in inference.outputs.items():
        kind = types[key]
        output = {"name": key, "datatype": _NAMES[kind.dtype], "shape": [len(inference.asks), *kind.shape]}
        if key in texts and not as_binary:
            output["data"] = texts[key]
        elif not as_binary:
            output["data"] = arrays[key][own].ravel().tolist()
        elif key in texts:
            parts.append(b"".join(_LENGTH.pack(len(each)) + each for each in map(str.encode, texts[key])))
        else:
            parts.append(arrays[key][own].astype(np.dtype(kind.dtype).newbyteorder("<")).tobytes())
        outputs.append(output | {"parameters": {"binary_data_size": len(parts[-1])}} if as_binary else output)
    reply = {"model_name": name, "model_version": manifest.id, "outputs": outputs}
    return orjson.dumps(reply if inference.id is None else reply | {"id": inference.id}), b"".join(parts)


def _with_state(
    asks: Sequence[DecisionRequest], states: Mapping[str, Array], has_snapshot: bool
) -> list[DecisionRequest]:
    parts = []
    for name, state in states.items():
        if has_snapshot:
            raise Refusal(name, "The snapshot holds the state too. Send only one of them.")
        with np.errstate(over="ignore"):
            if not all_finite(state := state.astype("<f4")):
                raise Refusal(name, "It must hold finite FP32 numbers.")
        parts.append(state.reshape(len(asks), -1))
    packed = np.concatenate(parts, axis=1)
    return [ask if ask.reset else ask._replace(state=row.tobytes()) for ask, row in zip(asks, packed, strict=True)]


def _refuse_unheeded(model: ServedPolicy, parameters: Mapping[str, Any]) -> None:
    """Refuses parameters that cannot safely be ignored, since the client expects them to change the decisions."""
    if parameters.get("sequence_id"):
        raise Refusal("parameters", "The server keeps no sequences. Send each reply's snapshot back as an input.")
    if misplaced := sorted(parameters.keys() & input_types(model).keys()):
        raise Refusal("parameters", f"{misplaced[0]} is an input. Send it as a tensor, with a value for each row.")


def _wanted(model: ServedPolicy, request: Mapping[str, Any]) -> dict[str, bool]:
    types, as_binary = output_types(model), bool(_parameters("parameters", request).get("binary_data_output"))
    if not request.get("outputs"):
        return dict.fromkeys(types, as_binary)
    wanted = {}
    for name, output in _named("outputs", request["outputs"]).items():
        if name not in types:
            raise Refusal("outputs", f"There is none named {shown(name)}. {suggestion(name, types)}")
        parameters = _parameters(name, output)
        if parameters.get("classification") or "shared_memory_region" in parameters:
            raise Refusal(name, "Classification and shared memory are not offered. Ask for the tensor itself.")
        wanted[name] = bool(parameters.get("binary_data", as_binary))
    return wanted


def _tensors(
    model: ServedPolicy, inputs: Mapping[str, Mapping[str, Any]], binary: bytes, most: int
) -> dict[str, Array]:
    types, kinds, tensors, at = input_types(model), _accepted_kinds(model), {}, 0
    for name, given in inputs.items():
        if name == "noise":
            raise Refusal(name, "The server makes it from the seed, id and t, so that it can be replayed. Send those.")
        if name not in types:
            raise Refusal("inputs", f"There is none named {shown(name)}. {suggestion(name, types)}")
        shape, datatype, row = given.get("shape"), given.get("datatype"), list(types[name].shape)
        if not isinstance(datatype, str) or datatype not in DATATYPES:
            raise Refusal(name, f"Its datatype is {shown(datatype)}. {suggestion(datatype, DATATYPES)}")
        counts = isinstance(shape, list) and shape and all(type(each) is int and each > 0 for each in shape)
        # Triton sends a scalar with shape [1].
        if not (isinstance(shape, list) and counts and shape[1:] in (row, row or [1])):
            raise Refusal(name, f"Its shape is {shown(shape)}, but must be {[-1, *row]}, where -1 is the row count.")
        if shape[0] > most:
            raise Refusal(
                name,
                f"It has {shape[0]:,} rows, and --max-batch and --max-queue allow {most:,}. Send fewer at once.",
                413,
            )
        size = _parameters(name, given).get("binary_data_size")
        try:
            if size is None:
                values = _from_json(given.get("data"), datatype)
            elif type(size) is int and 0 <= size <= len(binary) - at:
                values, at = _from_binary(binary[at : at + size], datatype), at + size
            else:
                raise ValueError(f"binary_data_size is {shown(size)}, and {len(binary) - at:,} bytes are left")
        except (UnicodeError, struct.error):
            raise Refusal(name, f"Its data is not {datatype}: each string needs its length, and then UTF-8.") from None
        except (ValueError, OverflowError) as error:
            raise Refusal(name, f"Its data is not {datatype}: {error}.") from None
        if values.dtype.kind not in kinds[name]:
            raise Refusal(name, f"Its datatype is {datatype}, but must be {_NAMES[types[name].dtype]}.")
        if values.size != math.prod(shape):
            raise Refusal(name, f"It has {values.size:,} values, but the shape {shape} has {math.prod(shape):,}.")
        if values.ndim > 1 and list(values.shape) != shape:
            raise Refusal(name, f"Its data is nested as {list(values.shape)}, but must be flat or nested as {shape}.")
        tensors[name] = values.reshape(shape[0], *row)
    if at != len(binary):
        raise Refusal("inputs", f"Their binary_data_size adds up to {at:,}, but {len(binary):,} bytes follow the JSON.")
    return tensors


def _from_json(data: object, datatype: str) -> Array:
    if not isinstance(data, list):
        raise ValueError(f"data is {shown(data)}, not an array")
    if datatype == "BYTES":
        values = np.array(data, object)
        if not all(isinstance(each, str) for each in values.ravel()):
            raise ValueError("not every value is a string")
        return values
    try:
        values = np.array(data)
    except ValueError:
        raise ValueError("its arrays are of different lengths, or nested too deeply") from None
    if values.dtype.kind not in {"F": "fiu", "B": "b"}.get(datatype[0], "iu"):
        raise ValueError(f"it holds {shown(data)}")
    return values


def _from_binary(data: bytes, datatype: str) -> Array:
    if datatype == "BOOL":
        return np.asarray(np.frombuffer(data, np.uint8) != 0)
    if datatype != "BYTES":
        if len(data) % np.dtype(DATATYPES[datatype]).itemsize:
            raise ValueError(f"{len(data):,} bytes are not a whole number of values")
        return np.frombuffer(data, np.dtype(DATATYPES[datatype]).newbyteorder("<"))
    texts, at = [], 0
    while at < len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        if at > len(data):
            raise ValueError("a string runs past its end")
        texts.append(data[start:at].decode())
    return np.array(texts, object)


def _named(field: str, items: object) -> dict[str, Mapping[str, Any]]:
    if not isinstance(items, list) or not all(isinstance(x, dict) and isinstance(x.get("name"), str) for x in items):
        raise Refusal(field, f"It is {shown(items)}, but must be an array of objects that each have a name.")
    named = {item["name"]: item for item in items}
    if len(named) != len(items):
        raise Refusal(field, "A name is repeated. Give each once.")
    return named


def _parameters(field: str, holder: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = holder.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise Refusal(field, f"The parameters are {shown(parameters)}, but must be an object.")
    return parameters
