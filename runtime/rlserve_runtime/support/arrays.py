"""The array type, and the check for NaN and infinity that every step makes."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def all_finite(array: Array) -> bool:
    finite = np.isfinite(array)
    # Each method is twice as fast as the other in its own size range.
    return 0 not in finite.tobytes() if array.size < 16_384 else bool(finite.all())
