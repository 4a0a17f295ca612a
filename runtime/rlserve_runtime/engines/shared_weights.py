"""One copy of each array of weights, however many variants of a policy read it."""

import hashlib
from collections.abc import Callable
from typing import Generic, TypeVar

from rlserve_runtime.support.arrays import Array

_Placed = TypeVar("_Placed")


class SharedWeights(Generic[_Placed]):
    """`place` copies an array to where an engine reads it. Safe to share between threads."""

    def __init__(self, place: Callable[[Array], _Placed]) -> None:
        self._place = place
        self._placed: dict[bytes, _Placed] = {}

    def get(self, array: Array) -> _Placed:
        key = hashlib.sha256(array.data).digest()
        if key not in self._placed:
            self._placed.setdefault(key, self._place(array))
        return self._placed[key]
