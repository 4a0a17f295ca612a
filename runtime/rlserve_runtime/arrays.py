"""The array type, and the one check that every step makes."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def all_finite(array: Array) -> bool:
    # Twice as fast as `.all()` on a few elements, and as fast on many.
    return 0 not in np.isfinite(array).tobytes()
