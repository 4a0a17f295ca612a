"""Counter-based noise: a pure function of (seed, agent id, decision number, column).

`draw(key, i)` is output `i` of SplitMix64 seeded with `key`. Column `j` of decision `t` is the top 23
bits of `draw(draw(draw(seed, id), t), j)`, centred in their cell so that 0 and 1 never occur.
"""

import functools
import hashlib
import os
from collections.abc import Sequence

import numpy as np

from rlserve_runtime.errors import InputError
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief

AgentId = int | str

LIMIT = 2**53
"""Seeds, integer ids and decision numbers stay below this, so that JavaScript holds them exactly."""

# These are arrays, because numpy converts a scalar operand on every call.
_GAMMA, _MIX_1, _MIX_2, _30, _27, _31, _41 = (
    np.array(each, np.uint64) for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 30, 27, 31, 41)
)
_HALF, _CELL = np.array(0.5, np.float32), np.array(2.0**-23, np.float32)


def checked_counter(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 <= value < LIMIT:
        raise InputError(f"{name} is {brief(value)}, but must be a whole number from 0 to 2**53 - 1.")
    return int(value)


def checked_seed(seed: object) -> int:
    """Returns the seed as an int, or a random seed for None."""
    return int.from_bytes(os.urandom(8)) % LIMIT if seed is None else checked_counter("seed", seed)


def checked_id(agent_id: object) -> AgentId:
    if not isinstance(agent_id, str):
        return checked_counter("An id that is not a string", agent_id)
    try:
        agent_id.encode()
    except UnicodeEncodeError:
        raise InputError(f"The id {brief(agent_id)} has no UTF-8 form. Remove its lone surrogate.") from None
    return str(agent_id)


def draw(key: Array, index: Array) -> Array:
    """SplitMix64 over uint64 arrays, which broadcast."""
    z = _scramble(key + (index * _GAMMA + _GAMMA))
    z ^= z >> _31
    return z


def number_of(agent_id: AgentId) -> int:
    """Returns the integer that represents an id when noise is computed."""
    if isinstance(agent_id, str):
        return int.from_bytes(hashlib.sha256(agent_id.encode()).digest()[:8], "little")
    return agent_id


def agent_keys(seed: int | Array, ids: Sequence[AgentId]) -> Array:
    """Returns one uint64 key per agent, which determines all its noise. Each agent may have its own seed."""
    return draw(np.array(seed, np.uint64, ndmin=1), np.array(list(map(number_of, ids)), np.uint64))


def uniforms(keys: Array, t: Array, columns: int) -> Array:
    """Returns float32 noise `[..., columns]` for agent keys and int64 decision numbers, which broadcast."""
    # SplitMix64's last xor-shift does not change the top 31 bits, and only 23 are kept.
    z = _scramble(draw(keys, t.view(np.uint64))[..., None] + _column_steps(columns))
    z >>= _41
    noise: Array = z.astype(np.int32).astype(np.float32)
    noise += _HALF
    noise *= _CELL
    return noise


@functools.cache
def _column_steps(columns: int) -> Array:
    return np.arange(1, columns + 1, dtype=np.uint64) * _GAMMA


def _scramble(z: Array) -> Array:
    z ^= z >> _30
    z *= _MIX_1
    z ^= z >> _27
    z *= _MIX_2
    return z
