"""Checks what a caller passes, and copies it into the graph's buffers.

A buffer has a leading row axis for a group and none for a single agent; `ids` has an id for each row, and
is empty for a value that belongs to no agent.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlserve_runtime.errors import InputError
from rlserve_runtime.format.labels import has_choice_labels, values_by_label
from rlserve_runtime.format.manifest import Action, Entry, Observation
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.format.snapshot import SAMPLING_LIMITS
from rlserve_runtime.support.arrays import Array, all_finite
from rlserve_runtime.support.messages import brief, suggest

Ids = Sequence[AgentId]


_FLOAT32 = np.dtype(np.float32)
_LARGEST = np.finfo(np.float32).max
_DIVERGED = 1e4  # Far above any normal value of a recurrent state or a fed-back action.


def write_observation(entry: Entry, value: Any, out: Array, ids: Ids) -> None:
    if type(value) is np.ndarray and value.dtype is out.dtype is _FLOAT32 and value.shape == out.shape:
        out[...] = value
        if all_finite(value):
            return
    what = f"Observation {entry.name!r}"
    if has_choice_labels(entry):
        value = _without_labels(what, entry, value, out.shape, ids)
    array = _shaped(what, value, out.shape, entry.shape, ids, may_be_bare=True)
    if out.dtype == _FLOAT32:
        with np.errstate(over="ignore"):
            out[...] = array
        if isinstance(entry, Observation) and entry.takes_infinity:
            np.clip(out, -_LARGEST, _LARGEST, out=out)  # The graph clips this like infinity, and a log can store it.
        if not all_finite(out):
            raise _bad_elements(what, array, ~np.isfinite(out), ids, "a finite float32", entry)
        return
    if array.dtype.kind == "f" and array.size:
        role = "discrete values" if entry.sizes else "uint8 values from 0 to 255, not scaled"
        raise InputError(f"{what} has dtype {array.dtype}, but the policy takes {role}. Pass integers.")
    if entry.sizes or array.dtype != np.uint8:
        low = np.reshape(entry.start, entry.shape) if entry.start else 0
        high = low + np.reshape(entry.sizes, entry.shape) - 1 if entry.sizes else 255
        bad = (array < low) | (array > high)
        if bad.any():
            limits = f"from {np.asarray(low).tolist()} to {np.asarray(high).tolist()}"
            raise _bad_elements(what, array, bad, ids, limits, entry)
    out[...] = array


def masks_by_action(actions: Sequence[Action], mask: Any) -> list[Any]:
    """Returns the caller's mask for each of the discrete `actions`, or None where there is none."""
    names = [action.name for action in actions]
    if mask is None or isinstance(mask, Mapping):
        for name in mask or ():
            if name not in names:
                raise InputError(f"The mask names {brief(name)}, not a discrete action. {suggest(name, names)}")
        masks = [mask.get(name) if mask else None for name in names]
    elif len(actions) == 1:
        masks = [mask]
    elif actions:
        raise InputError(f"The policy has several discrete actions. Pass the mask as a dict with keys {names}.")
    else:
        raise InputError("A mask was given, but the policy has no discrete action. Leave it out.")
    for action, given in zip(actions, masks, strict=True):
        if action.masked and given is None:
            raise InputError(
                f"Action {action.name!r} was trained with masks, but no mask was given. "
                f"Pass mask= with {action.choices} values, true where the action is allowed."
            )
    return masks


def write_mask(action: Action, value: Any, out: Array, ids: Ids) -> None:
    what = f"The mask of action {action.name!r}"
    array = _shaped(what, value, out.shape, (action.choices,), ids)
    if array.dtype != np.bool_:
        bad = (array != 0) & (array != 1)
        if bad.any():
            raise _bad_elements(what, array, bad, ids, "1 (allowed) or 0 (forbidden)")
        array = array != 0
    open_branches = np.logical_or.reduceat(array, action.branch_starts, axis=-1)
    if 0 in open_branches.tobytes():
        closed = ~open_branches.reshape(len(ids), -1)
        rows = np.flatnonzero(closed.any(axis=1))
        branch = f" in branch {closed[rows[0]].argmax()}" if action.size > 1 else ""
        raise InputError(
            f"{what} allows nothing{branch} in {name_rows(rows, ids)}. "
            "Allow at least one choice, or leave finished agents out of the call.",
            [ids[row] for row in rows.tolist()],
        )
    out[...] = array


def checked_setting(name: str, value: Any, ids: Ids | None) -> float | Array:
    """Checks a temperature or epsilon: one number or, given a group's `ids`, one for each row."""
    top = SAMPLING_LIMITS[name]
    if type(value) is float and 0.0 <= value <= top:
        return value
    expected = "from 0 to 1" if name == "epsilon" else "finite and at least 0"
    array = _numeric(name, value, (), ())
    if array.ndim == 0 or ids is None:
        if array.ndim or not 0.0 <= float(array) <= top:
            raise InputError(f"{name} is {brief(value)}, but must be one number, {expected}.")
        return float(array)
    array = _shaped(name, array, (len(ids),), (), ids).astype(np.float64)
    bad = ~((array >= 0.0) & (array <= top))
    if bad.any():
        raise _bad_elements(name, array, bad, ids, expected)
    return array


def checked_resets(reset: Any, ids: Ids) -> Array:
    """Returns the rows to reset. `reset` is one flag for all rows, or one flag for each row."""
    array = _numeric("reset", reset, (), ())
    array = np.full(len(ids), array) if array.ndim == 0 else _shaped("reset", array, (len(ids),), (), ids)
    if array.dtype != np.bool_ and (bad := (array != 0) & (array != 1)).any():
        raise _bad_elements("reset", array, bad, ids, "true or false")
    return array.nonzero()[0]


def failed_graph(error: Exception, ids: Ids) -> InputError:
    return InputError(f"The policy's graph failed on these observations: {error}", ids)


def refusal(entry: Observation, values: Array, ids: Ids) -> InputError | None:
    """Returns the error for finite values that the graph itself refuses, if there are any."""
    what, values = f"Observation {entry.name!r}", values.reshape(len(ids), -1)
    bad, expected = np.zeros(values.shape, np.bool_), "within its low and high"
    if entry.outside == "refuse":
        low, high = (np.array(each or np.nan, np.float32) for each in (entry.low, entry.high))
        bad = (values < low) | (values > high)
    if entry.signal == "base_quat" and not bad.any():
        bad, expected = bad | ~values.any(axis=1, keepdims=True), "a rotation, such as [1, 0, 0, 0], and not all zeros"
    return _bad_elements(what, values, bad, ids, expected, entry) if bad.any() else None


def non_finite_results(
    bad: Array, observations: Mapping[str, Array], states: Mapping[str, Array], ids: Ids
) -> InputError:
    """Returns the error for a step whose inputs were finite, but whose results are not in the `bad` rows."""
    rows = np.flatnonzero(bad)

    def largest(arrays: Mapping[str, Array]) -> tuple[float, str]:
        reaches = ((float(np.abs(x.reshape(len(ids), -1)[rows[0]]).max()), name) for name, x in arrays.items())
        return max(reaches, default=(0.0, ""))

    (reach, name), (state_reach, state) = largest(observations), largest(states)
    if state_reach > max(reach, _DIVERGED):
        cause = (
            f"state {state!r} has diverged to {state_reach:.3g}. Reset the agent, and check its earlier observations."
        )
    else:
        cause = f"observation {name!r} reaches {reach:.3g}. Check the observations' units and the temperature."
    return InputError(
        f"The policy computed NaN or infinity in {name_rows(rows, ids)}, where {cause}",
        [ids[row] for row in rows.tolist()],
    )


def check_shape(
    what: str, given: tuple[int, ...], shape: tuple[int, ...], row_shape: tuple[int, ...], ids: Ids
) -> None:
    if given == shape:
        return
    if shape == row_shape:
        hint = " An agent takes no batch axis; use policy.group() for batches." * bool(ids and given[1:] == shape)
        raise InputError(f"{what} has shape {given}, but must have shape {shape}.{hint}", ids)
    if given and given[1:] == row_shape:
        raise InputError(
            f"{what} has {given[0]} rows, but {len(ids)} agents are acting. "
            "Pass one row for each, or name the acting agents with ids=."
        )
    raise InputError(f"{what} has shape {given}, but must have shape {shape}: one row for each agent.")


def name_rows(rows: Array, ids: Ids) -> str:
    others = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
    return f"row {rows[0]} (agent {brief(ids[rows[0]])}){others}"


def _numeric(what: str, value: Any, row_shape: tuple[int, ...], ids: Ids) -> Array:
    if _has_missing_values(value):
        raise InputError(f"{what} is a masked array with missing values. Pass its .filled(value).", ids)
    if type(value) is not np.ndarray and hasattr(value, "__dlpack__"):
        from rlserve_runtime.support import dlpack

        value = dlpack.on_host(what, value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(value, list | tuple) and len(value) == len(ids) > 1:
            for row, item in enumerate(value):
                _shaped(
                    f"{what} in row {row} (agent {brief(ids[row])})",
                    item,
                    row_shape,
                    row_shape,
                    ids[row:][:1],
                )
        raise InputError(f"{what} is not a rectangular array of numbers: {error}") from None
    if isinstance(value, Mapping):
        raise InputError(f"{what} is {brief(value)}, but must be the value alone, with no key.")
    if array.dtype.kind not in "fiub":
        raise InputError(f"{what} is {brief(value)} (dtype {array.dtype}). Pass an array of real numbers.")
    return array


def _has_missing_values(value: Any) -> bool:
    """Whether a masked array, or a list of them, has masked values.

    `np.asarray` would drop the mask. This avoids numpy.ma, which is slow to import.
    """
    rows = value if isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray) else [value]
    return any(isinstance(row, np.ndarray) and hasattr(row, "mask") and row.mask.any() for row in rows)


def _without_labels(what: str, entry: Entry, value: Any, shape: tuple[int, ...], ids: Ids) -> Any:
    """Replaces each label by the number of its choice. Anything else is left for the checks of numbers."""
    is_numeric = hasattr(value, "dtype") and getattr(value.dtype, "kind", "i") in "fiub"  # A tensor's has no kind.
    if is_numeric or _has_missing_values(value):
        return value
    try:
        cells = np.array(value, object)
    except (ValueError, TypeError, RuntimeError):
        return value
    items, tables = cells.ravel().tolist(), values_by_label(entry)
    if not _is_bare(cells.shape, shape, entry.shape) and any(isinstance(item, str) for item in items):
        check_shape(what, cells.shape, shape, entry.shape, ids)
    for position, item in enumerate(items):
        row, branch = divmod(position, len(tables))
        if isinstance(item, str) or (isinstance(item, bool) and len(tables[branch]) != 2):
            if isinstance(item, bool) or item not in tables[branch]:
                element = f" at element {branch}" * (len(tables) > 1)
                place = f" in {name_rows(np.array([row]), ids)}" if ids else ""
                raise InputError(
                    f"{what} is {brief(item)}{element}{place}, which is not the label of one choice. "
                    f"{suggest(item, tables[branch])}",
                    ids[row : row + 1],
                )
            cells.flat[position] = tables[branch][item]
    return cells.tolist()


def _is_bare(given: tuple[int, ...], shape: tuple[int, ...], row_shape: tuple[int, ...]) -> bool:
    """Whether each row holds one value, and is given without its axes of length 1."""
    return given + row_shape == shape and math.prod(row_shape) == 1


def _shaped(
    what: str, value: Any, shape: tuple[int, ...], row_shape: tuple[int, ...], ids: Ids, may_be_bare: bool = False
) -> Array:
    array = _numeric(what, value, row_shape, ids if shape != row_shape else ())
    if array.shape == shape:
        return array
    if array.shape == (0,) == shape[:1] or (may_be_bare and _is_bare(array.shape, shape, row_shape)):
        return array.reshape(shape)
    check_shape(what, array.shape, shape, row_shape, ids)
    return array


def _bad_elements(
    what: str, array: Array, bad: Array, ids: Ids, expected: str, entry: Entry | None = None
) -> InputError:
    array, bad = array.reshape(len(ids) or 1, -1), bad.reshape(len(ids) or 1, -1)
    rows = np.flatnonzero(bad.any(axis=1))
    column = int(bad[rows[0]].argmax())
    element = f" at element {column}" if bad.shape[1] > 1 else ""
    if element and entry and entry.labels and len(entry.labels) == entry.size:
        element += f" ({entry.labels[column]!r})"
    place = f"{element} in {name_rows(rows, ids)}" if ids else element
    return InputError(
        f"{what} is {array[rows[0], column]}{place}. It must be {expected}.",
        [ids[row] for row in rows.tolist() if ids],
    )
