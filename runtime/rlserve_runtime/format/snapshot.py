"""Agents as bytes, which docs/format.md lays out. Reading them runs no code."""

import hashlib
import json
import math
import struct
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from rlserve_runtime.errors import IncompatibleModelError, InputError
from rlserve_runtime.format.noise import LIMIT, AgentId, checked_counter, checked_id
from rlserve_runtime.format.versions import RELEASE
from rlserve_runtime.support import limits, schema
from rlserve_runtime.support.arrays import Array, all_finite
from rlserve_runtime.support.schema import Count, Fraction, NonNegative, Range, SchemaError

VERSION = 1

SAMPLING_LIMITS = {"temperature": 1e30, "epsilon": 1.0}

RECORD = np.dtype([("seed", "<i8"), ("t", "<i8"), ("temperature", "<f8"), ("epsilon", "<f8")])
"""What each agent has beside its id and state. A sampling setting is NaN where the policy's default applies."""

_MAGIC = b"RLSS"
_PREFIX = struct.Struct("<4sII")  # The magic, the version and the header's length.
_DIGEST = 32


@dataclass(frozen=True)
class RequestedOptions:
    """What the caller asked for. It outlives a policy: a sampling setting that is None takes each policy's default."""

    temperature: NonNegative | None = None
    epsilon: Fraction | None = None
    extras: tuple[str, ...] = ()


_Counter = Annotated[int, Range(0, LIMIT - 1)]


@dataclass(frozen=True)
class Departed:
    """How far the ids that a group removed had come, oldest first. `first_t` covers those that it has forgotten."""

    ids: tuple[AgentId, ...]
    t: tuple[_Counter, ...]
    first_t: _Counter

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.t):
            raise SchemaError("it must have a t for each id.")


@dataclass(frozen=True, kw_only=True)
class Header:
    """The JSON part of a snapshot.

    Attributes:
        seed, requested: The agent's, or those that a group gives to its new members.
        state: The shape of each state entry by `tensor` key, in the order of the data.
    """

    kind: Literal["agent", "group"]
    policy_id: str
    seed: int
    requested: RequestedOptions
    state: dict[str, tuple[Count, ...]]
    ids: tuple[AgentId, ...]
    departed: Departed | None = None

    def __post_init__(self) -> None:
        for shape in self.state.values():
            limits.check_shape(shape, "its state", SchemaError)


@dataclass(frozen=True)
class Snapshot:
    """Agents apart from any policy or engine.

    Attributes:
        records: A `RECORD` for each agent.
        state: `[agents, ...]` for each state entry, by `tensor` key.
    """

    header: Header
    records: Array
    state: dict[str, Array]


def new_records(count: int, seed: int, t: int, requested: RequestedOptions) -> Array:
    sampling = (math.nan if setting is None else setting for setting in (requested.temperature, requested.epsilon))
    return np.full(count, np.array((seed, t, *sampling), RECORD))


def encode(snapshot: Snapshot) -> bytes:
    header = json.dumps(schema.plain(snapshot.header), separators=(",", ":")).encode()
    arrays = [snapshot.records, *(snapshot.state[key].astype("<f4") for key in snapshot.header.state)]
    size = _PREFIX.size + len(header) + sum(array.nbytes for array in arrays) + _DIGEST
    limits.SNAPSHOT.check(size, "The snapshot")
    body = b"".join([_PREFIX.pack(_MAGIC, VERSION, len(header)), header, *(array.tobytes() for array in arrays)])
    return body + hashlib.sha256(body).digest()


def decode(data: object) -> Snapshot:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"A snapshot is the bytes that snapshot() returned, not a {type(data).__name__}.")
    limits.SNAPSHOT.check(memoryview(data).nbytes, "The snapshot")
    data = bytes(data)
    if len(data) < _PREFIX.size or not data.startswith(_MAGIC):
        raise InputError(f"This is not a snapshot: it begins with {data[:8]!r}. Pass what snapshot() returned.")
    _, version, length = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise IncompatibleModelError(
            f"The snapshot has version {version}, but rlserve {RELEASE} reads version {VERSION}. Upgrade rlserve."
        )
    body = data[:-_DIGEST]
    if hashlib.sha256(body).digest() != data[-_DIGEST:]:
        raise _damaged("it does not match its checksum.")
    start = _PREFIX.size + length
    try:
        header = schema.parse(Header, json.loads(body[_PREFIX.size : start]), by_hand=False)
        return _with_arrays(header, body[start:])
    except (ValueError, RecursionError, InputError) as error:
        raise _damaged(str(error)) from None


def _with_arrays(header: Header, data: bytes) -> Snapshot:
    checked_counter("seed", header.seed)
    count = len(header.ids)
    if len(set(map(checked_id, header.ids))) != count or (header.kind == "agent" and count != 1):
        raise SchemaError("its ids are repeated, or are not one for an agent.")
    sizes = [count * RECORD.itemsize, *(4 * count * math.prod(shape) for shape in header.state.values())]
    if sum(sizes) != len(data):
        raise SchemaError(f"it holds {len(data)} bytes of agents, but its header describes {sum(sizes)}.")
    first, *rest = np.split(np.frombuffer(data, np.uint8), np.cumsum(sizes)[:-1])
    records = first.copy().view(RECORD)
    state = {
        key: part.copy().view("<f4").astype(np.float32).reshape(count, *shape)
        for (key, shape), part in zip(header.state.items(), rest, strict=True)
    }
    for key, top in (("seed", LIMIT - 1), ("t", LIMIT - 1), *SAMPLING_LIMITS.items()):
        if ((records[key] < 0) | (records[key] > top)).any():
            raise SchemaError(f"an agent's {key} is out of range.")
    if not all(map(all_finite, state.values())):
        raise SchemaError("its state is not finite.")
    return Snapshot(header, records, state)


def _damaged(fault: str) -> InputError:
    return InputError(f"The snapshot is damaged: {fault} Restore an earlier one, or start a new agent.")
