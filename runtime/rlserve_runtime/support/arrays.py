"""The array type, and the one check that every step makes."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def all_finite(array: Array) -> bool:
    finite = np.isfinite(array)
    return 0 not in finite.tobytes() if array.size < 16_384 else bool(finite.all())  # Each is twice as fast there.
