"""Encodes and decodes snapshots of agents. docs/format.md describes the format. Decoding runs no code."""

import functools
import hashlib
import json
import math
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii as _quoted
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from rlserve_runtime.errors import IncompatibleModelError, InputError
from rlserve_runtime.format.noise import LIMIT, AgentId, checked_id
from rlserve_runtime.format.versions import RELEASE
from rlserve_runtime.support import limits, schema
from rlserve_runtime.support.arrays import Array, all_finite
from rlserve_runtime.support.schema import Count, Fraction, NonNegative, Range, SchemaError

VERSION = 1

SAMPLING_LIMITS = {"temperature": 1e30, "epsilon": 1.0}

RECORD = np.dtype([("seed", "<i8"), ("t", "<i8"), ("temperature", "<f8"), ("epsilon", "<f8")])
"""An agent's data apart from its id and state. Temperature or epsilon is NaN where the policy's default applies."""

PACKED_RECORD = struct.Struct("<qqdd")

_MAGIC = b"RLSS"
_PREFIX = struct.Struct("<4sII")  # The magic, the version and the header's length.
_DIGEST = 32
_MOST_CACHED, _LONGEST_CACHED = 1024, 2048
_COUNTERS = struct.Struct("<qq")  # A record's seed and t.
# An id that needs no escapes, the end of the header, and the two halves of a `RECORD`.
_PLAIN_AGENT = re.compile(rb'(?:"([ !#-\[\]-~]*)"|(0|[1-9][0-9]{0,14}))\]}(.{16})(.{16})', re.DOTALL)

_to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class RequestedOptions:
    """The caller's options, kept across a swap. A temperature or epsilon of None means the current policy's default."""

    temperature: NonNegative | None = None
    epsilon: Fraction | None = None
    extras: tuple[str, ...] = ()


_Counter = Annotated[int, Range(0, LIMIT - 1)]


@dataclass(frozen=True)
class Departed:
    """The next `t` of each id that a group removed, oldest first. `first_t` is used for ids that are not listed."""

    ids: tuple[AgentId, ...]
    t: tuple[_Counter, ...]
    first_t: _Counter

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.t):
            raise SchemaError("it must have a t for each id.")


@dataclass(frozen=True, kw_only=True)
class Header:
    """The JSON part of a snapshot, without the ids. Many snapshots share one, so it is parsed and written once.

    Attributes:
        seed, wishes: The agent's seed and options, or those that a group gives to its new members.
        state: The shape of each state entry by `tensor` key, in the order of the data.
    """

    kind: Literal["agent", "group"]
    policy_id: str
    seed: _Counter
    wishes: RequestedOptions
    state: dict[str, tuple[Count, ...]]

    def __post_init__(self) -> None:
        for shape in self.state.values():
            limits.check_shape(shape, "its state", SchemaError)

    @functools.cached_property
    def state_size(self) -> int:
        """The size of one agent's state, in bytes."""
        return 4 * sum(map(math.prod, self.state.values()))

    @functools.cached_property
    def opening(self) -> str:
        """The header's JSON, without the closing brace."""
        return _to_json(schema.plain(self))[:-1]

    @functools.cached_property
    def agent_codec(self) -> "AgentCodec":
        return AgentCodec(self)


class Snapshot(NamedTuple):
    """Saved agents, independent of any policy or engine. The numbers stay as bytes: the server only passes them on.

    Attributes:
        record_bytes: A `RECORD` for each agent.
        state_bytes: float32 `[agents, ...]` for each state entry, one after another.
    """

    header: Header
    ids: tuple[AgentId, ...]
    record_bytes: bytes
    state_bytes: bytes
    departed: Departed | None = None

    @property
    def records(self) -> Array:
        return np.frombuffer(self.record_bytes, RECORD)

    @property
    def state(self) -> dict[str, Array]:
        """The arrays by `tensor` key. Raises `InputError` unless they are finite, which `decode` does not check."""
        if not all_finite(values := np.frombuffer(self.state_bytes, "<f4")):
            raise _damaged("its state is not finite.")
        shapes = {key: (len(self.ids), *shape) for key, shape in self.header.state.items()}
        parts = np.split(values, np.cumsum([*map(math.prod, shapes.values())], dtype=int))
        return {key: part.reshape(shape) for (key, shape), part in zip(shapes.items(), parts, strict=False)}


def new_record(seed: int, t: int, requested: RequestedOptions) -> bytes:
    temperature, epsilon = requested.temperature, requested.epsilon
    return PACKED_RECORD.pack(
        seed, t, math.nan if temperature is None else temperature, math.nan if epsilon is None else epsilon
    )


def state_as_bytes(state: Iterable[Array]) -> bytes:
    return b"".join(np.ascontiguousarray(each, "<f4").ravel().data for each in state)


def encode(snapshot: Snapshot) -> bytes:
    header, ids, records, state, departed = snapshot
    more = f',"departed":{_to_json(schema.plain(departed))}' if departed else ""
    return _sealed(f'{header.opening},"ids":{_to_json(ids)}{more}}}'.encode(), records, state)


class AgentCodec:
    """Encodes and decodes single agents that have one header's seed and options, as a server does for each request."""

    def __init__(self, header: Header) -> None:
        self._opening, self._seed, self._size = f'{header.opening},"ids":['.encode(), header.seed, header.state_size
        self._sampling = new_record(0, 0, header.wishes)[_COUNTERS.size :]

    def encode(self, id: AgentId, t: int, state: bytes) -> bytes:
        text = self._opening + f"{_quoted(id) if isinstance(id, str) else id}]}}".encode()
        return _sealed(text, _COUNTERS.pack(self._seed, t) + self._sampling, state)

    def decode(self, data: bytes) -> tuple[AgentId, int, bytes] | None:
        """Returns the id, `t` and state that `encode` made this from, or None if only the full decoder can tell."""
        found = _PLAIN_AGENT.match(data, _PREFIX.size + len(self._opening))
        if found is None:
            return None
        name, number, counters, sampling = found.groups()
        (seed, t), state = _COUNTERS.unpack(counters), data[found.end() : -_DIGEST]
        is_valid = (
            data.startswith(_PREFIX.pack(_MAGIC, VERSION, found.start(3) - _PREFIX.size) + self._opening)
            and (seed, sampling, len(data)) == (self._seed, self._sampling, found.end() + self._size + _DIGEST)
            and 0 <= t < LIMIT
            and hashlib.sha256(data[:-_DIGEST]).digest() == data[-_DIGEST:]
        )
        return (int(number) if number else name.decode(), t, state) if is_valid else None


def _sealed(text: bytes, records: bytes, state: bytes) -> bytes:
    limits.SNAPSHOT.check(_PREFIX.size + len(text) + len(records) + len(state) + _DIGEST, "The snapshot")
    body = b"".join((_PREFIX.pack(_MAGIC, VERSION, len(text)), text, records, state))
    return body + hashlib.sha256(body).digest()


def decode(data: object) -> Snapshot:
    if not isinstance(data, (bytes, bytearray, memoryview)):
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
    body, start = data[:-_DIGEST], _PREFIX.size + length
    if hashlib.sha256(body).digest() != data[-_DIGEST:]:
        raise _damaged("it does not match its checksum.")
    try:
        return _parsed(body, start)
    except (ValueError, RecursionError, InputError) as error:
        raise _damaged(str(error)) from None


def _parsed(body: bytes, start: int) -> Snapshot:
    header, document = _header(body[_PREFIX.size : start].decode())
    if type(listed := document.get("ids")) is not list:
        raise SchemaError("its header has no list of ids.")
    ids, count, departed = tuple(map(checked_id, listed)), len(listed), document.get("departed")
    if count != 1 and (header.kind == "agent" or len(set(ids)) != count):
        raise SchemaError("its ids are repeated, or an agent has several.")
    middle, size = start + count * RECORD.itemsize, count * (RECORD.itemsize + header.state_size)
    if len(body) - start != size:
        raise SchemaError(f"it holds {len(body) - start} bytes of agents, but its header describes {size}.")
    records, state = body[start:middle], body[middle:]
    most_temperature, most_epsilon = SAMPLING_LIMITS.values()
    for seed, t, temperature, epsilon in PACKED_RECORD.iter_unpack(records):  # NaN fails every comparison.
        is_out_of_range = temperature < 0 or temperature > most_temperature or epsilon < 0 or epsilon > most_epsilon
        if is_out_of_range or not (0 <= seed < LIMIT and 0 <= t < LIMIT):
            raise SchemaError("an agent's seed, t, temperature or epsilon is out of range.")
    if departed is not None:
        departed = schema.parse(Departed, departed, by_hand=False)
    return Snapshot(header, ids, records, state, departed)


_headers: dict[str, Header] = {}


def _header(text: str) -> tuple[Header, dict[str, Any]]:
    """Returns the header, and a document with the keys that follow it.

    Parsing a header takes longer than a complete request to the server, so it is cached by its text up to the ids.
    """
    opening, separator, rest = text.partition(',"ids":')
    if separator and (header := _headers.get(opening)):
        return header, json.loads('{"ids":' + rest)
    document = json.loads(text)
    header = schema.parse(Header, document, by_hand=False)
    if opening == header.opening and len(opening) <= _LONGEST_CACHED:
        if len(_headers) >= _MOST_CACHED:
            _headers.clear()
        _headers[opening] = header
    return header, document


def _damaged(fault: str) -> InputError:
    return InputError(f"The snapshot is damaged: {fault} Restore an earlier one, or start a new agent.")
