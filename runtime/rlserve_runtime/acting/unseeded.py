"""Tracks agents and groups that have no explicit seed, so that a copy or a forked process gets new noise."""

import os
import weakref
from typing import Protocol, TypeVar

from rlserve_runtime.format.noise import checked_seed


class _Seeded(Protocol):
    def _replace_seed(self, seed: int) -> None: ...


S = TypeVar("S", bound=_Seeded)

_UNSEEDED: "weakref.WeakSet[_Seeded]" = weakref.WeakSet()


def track(actor: S) -> S:
    _UNSEEDED.add(actor)
    return actor


def copied(original: S, copy: S) -> S:
    if original in _UNSEEDED:
        track(copy)._replace_seed(checked_seed(None))
    return copy


def _replace_all_seeds() -> None:
    for actor in list(_UNSEEDED):
        actor._replace_seed(checked_seed(None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_all_seeds)
