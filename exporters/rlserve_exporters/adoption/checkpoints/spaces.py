"""Reads a pickled space of Gymnasium or Gym as the keys of a spec's entry."""

import math
from typing import Any

from rlserve_exporters.adoption.checkpoints.pickles import Record, array_of, dtype_of, integers
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.support import limits


def parts_of(space: Record) -> dict[str | None, Record]:
    """Returns a Dict's spaces by key, or any other space under None."""
    return dict(space.state["spaces"]) if space.short_name == "Dict" else {None: space}


def keys_of(space: Record) -> dict[str, Any]:
    state = space.state
    shape = integers(state["_shape" if "_shape" in state else "shape"])
    limits.check_shape(shape, "A space", InvalidModelError)
    keys: dict[str, Any] = {"shape": shape, "dtype": dtype_of(state["dtype"]).name}
    match space.short_name:
        case "Box":
            return keys | {key: _bounds(state[key]) for key in ("low", "high")}
        case "Discrete":
            sizes = integers([state["n"]])
        case "MultiDiscrete":
            sizes = integers(array_of(state["nvec"]).ravel().tolist())
        case "MultiBinary":
            sizes = (2,) * math.prod(shape)
        case other:
            raise InvalidModelError(f"The model has a space of the kind {other!r}, which rlserve does not know.")
    limits.ENTRY.check(sum(map(abs, sizes)), "A space", InvalidModelError)
    return keys | {"sizes": sizes}


def _bounds(value: Any) -> tuple[float | None, ...]:
    # Some environments write the largest float32 for "unbounded".
    return tuple(each if abs(each) < 3e38 else None for each in array_of(value).astype(float).ravel().tolist())
