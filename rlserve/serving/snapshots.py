"""One agent's snapshot as base64 text, in the runtime's own format.

The runtime's codec takes longer than a whole request may. Snapshots of one policy's agents differ only in their id
and numbers, so it reads each kind of header once, and what is left here is slicing.
"""

import binascii
import functools
import hashlib
import json
import math
import struct
from typing import NamedTuple

import numpy as np
import orjson

from rlserve.serving.errors import Refusal
from rlserve_runtime.errors import Error
from rlserve_runtime.format import snapshot
from rlserve_runtime.format.noise import LIMIT, AgentId
from rlserve_runtime.format.snapshot import Header, RequestedOptions, Snapshot, new_records

Shapes = tuple[tuple[str, tuple[int, ...]], ...]

_PREFIX = struct.Struct("<8sI")  # The magic with the version, and the header's length.
_AFTER_ID = struct.Struct("<2sqq16s")  # The header's closing brackets, the seed, `t` and the sampling settings.
_DIGEST = 32
_IDS = b'"ids":['
_MOST_FORMS = 1024


class Form(NamedTuple):
    """All of a snapshot but its id, `t` and state.

    Attributes:
        magic, opening, sampling: Its bytes before the header's length, before the id, and after `t`.
        size: Of the state, in bytes.
    """

    header: Header
    magic: bytes
    opening: bytes
    sampling: bytes
    size: int


Saved = tuple[Form, AgentId, int, bytes]
"""A snapshot's form, id, `t` and state."""

_known: dict[bytes, Form] = {}


@functools.lru_cache(maxsize=_MOST_FORMS)
def form_of(policy_id: str, shapes: Shapes, seed: int, requested: RequestedOptions) -> Form:
    header = Header(kind="agent", policy_id=policy_id, seed=seed, requested=requested, state=dict(shapes), ids=(0,))
    state = {key: np.zeros((1, *shape), np.float32) for key, shape in shapes}
    data = snapshot.encode(Snapshot(header, new_records(1, seed, 0, requested), state))
    magic, length = _PREFIX.unpack_from(data)
    end, size = _PREFIX.size + length, 4 * sum(math.prod(shape) for _, shape in shapes)
    opening = data[_PREFIX.size : end].removesuffix(b"0]}")
    return Form(header, magic, opening, _AFTER_ID.unpack_from(data, end - 2)[-1], size)


def write(form: Form, id: AgentId, t: int, state: bytes) -> str:
    header, magic, opening, sampling, _ = form
    name = orjson.dumps(id)
    if not name.isascii():
        name = json.dumps(id).encode()  # As the runtime escapes it.
    prefix = _PREFIX.pack(magic, len(opening) + len(name) + 2)
    body = b"".join((prefix, opening, name, _AFTER_ID.pack(b"]}", header.seed, t, sampling), state))
    return binascii.b2a_base64(body + hashlib.sha256(body).digest(), newline=False).decode()


def read(text: object) -> Saved:
    """The state is not yet known to be finite."""
    try:
        data = binascii.a2b_base64(text, strict_mode=True)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise Refusal("snapshot", "It is not base64 text. Send it exactly as the last reply gave it.") from None
    return _read_known(data) or _read_any(data)


def _read_known(data: bytes) -> Saved | None:
    start = data.find(_IDS) + len(_IDS)
    form = _known.get(data[_PREFIX.size : start])
    if form is None or hashlib.sha256(data[:-_DIGEST]).digest() != data[-_DIGEST:]:
        return None
    header, magic, _, sampling, size = form
    end = len(data) - _DIGEST - size - _AFTER_ID.size
    if end < start or _PREFIX.unpack_from(data) != (magic, end + 2 - _PREFIX.size):
        return None
    try:
        id = orjson.loads(data[start:end])
    except ValueError:
        return None
    closing, seed, t, own_sampling = _AFTER_ID.unpack_from(data, end)
    state = data[end + _AFTER_ID.size : -_DIGEST]
    sound = (closing, seed, own_sampling) == (b"]}", header.seed, sampling) and 0 <= t < LIMIT
    return (form, id, t, state) if sound and (type(id) is str or (type(id) is int and 0 <= id < LIMIT)) else None


def _read_any(data: bytes) -> Saved:
    try:
        saved = snapshot.decode(data)
    except Error as error:
        raise Refusal("snapshot", str(error)) from None
    header = saved.header
    if len(header.ids) != 1:
        raise Refusal("snapshot", f"It holds {len(header.ids)} agents, but must hold one. Use group.snapshot([id]).")
    seed, t, *sampling = saved.records[0].tolist()
    temperature, epsilon = (None if math.isnan(setting) else setting for setting in sampling)
    form = form_of(
        header.policy_id,
        tuple(header.state.items()),
        seed,
        RequestedOptions(temperature, epsilon, header.requested.extras),
    )
    if len(_known) >= _MOST_FORMS:
        _known.clear()
    _known[form.opening] = form
    return (form, header.ids[0], t, b"".join(each.astype("<f4").tobytes() for each in saved.state.values()))
