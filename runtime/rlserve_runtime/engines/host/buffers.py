"""The arrays that a policy's graph reads and writes, laid out so that one pass can check them all."""

import functools
import math
import sys
from collections.abc import Callable, Sequence

import numpy as np

from rlserve_runtime.engines import Programs
from rlserve_runtime.format.manifest import NEXT_STATE, OBSERVATION, STATE
from rlserve_runtime.support.arrays import Array, all_finite

_ALIGNMENT = 16  # In floats: one cache line.
_FEW_FLOATS = 1024
_SMALL_SPAN = 16_384  # Checking this many floats costs about as much as a few more calls to check fewer.


class Buffers:
    """An array of `capacity` rows for each of the graph's tensors.

    A large network pushes numpy's own code out of the cache, after which each numpy call costs microseconds
    whatever its size. So all values that must be finite are in one block, between the two state buffers (sides):

        | state__X | float observations, actions, log_prob, extras | next_state__X |

    Attributes:
        checked: For each side that a step may read its state from, the tensors that must be finite after it.
    """

    def __init__(self, programs: Programs, extras: Sequence[str], capacity: int) -> None:
        manifest = programs.manifest
        types = {name: programs.types[name] for name in (*manifest.inputs, *manifest.outputs, *extras)}
        types.pop("noise", None)  # Each program has its own inputs for that.
        first, last = ([prefix + entry.tensor for entry in manifest.state] for prefix in (STATE, NEXT_STATE))
        middle = [OBSERVATION + entry.tensor for entry in manifest.observations]
        middle += [name for name in (*manifest.outputs, *extras) if name not in last]
        middle = [name for name in middle if types[name].dtype == "float32"]

        starts, end = {}, 0
        for name in (*first, *middle, *last):
            starts[name] = end
            end += -(-capacity * math.prod(types[name].shape) // _ALIGNMENT) * _ALIGNMENT
        self._memory = bytearray(4 * (end + _ALIGNMENT))
        self._floats = np.frombuffer(self._memory, np.float32)
        origin = -self._floats.ctypes.data // 4 % _ALIGNMENT
        block = self._floats[origin:]

        self.arrays: dict[str, Array] = {}
        for name, kind in types.items():
            shape = (capacity, *kind.shape)
            if name in starts:
                self.arrays[name] = block[starts[name] :][: math.prod(shape)].reshape(shape)
            else:
                self.arrays[name] = np.zeros(shape, kind.dtype)
        for entry in manifest.observations:
            if entry.start:  # Padding rows run too, and must hold values that the graph can look up.
                self.arrays[OBSERVATION + entry.tensor][...] = np.reshape(entry.start, entry.shape)
        self.checked = ([*middle, *last], [*first, *middle])
        self._capacity = capacity
        self._spans = (
            slice(origin + starts[middle[0]], origin + end),
            slice(origin, origin + (starts[last[0]] if last else end)),
        )

    def all_finite_test(self, side: int, rows: int) -> Callable[[], bool]:
        """Returns a fast test to run after a step. True means `checked[side]` is finite; False needs a full check."""
        span, memory = self._spans[side], self._memory
        if span.stop - span.start <= _FEW_FLOATS:
            # No numpy at all: the top byte of NaN or infinity is the sign and seven ones.
            top_bytes = slice(4 * span.start + (3 if sys.byteorder == "little" else 0), 4 * span.stop, 4)
            return lambda: 0x7F not in (tops := memory[top_bytes]) and 0xFF not in tops
        if 2 * rows > self._capacity or span.stop - span.start <= _SMALL_SPAN:
            return functools.partial(all_finite, self._floats[span])
        acting = [self.arrays[name][:rows] for name in self.checked[side]]
        return lambda: all(map(all_finite, acting))
