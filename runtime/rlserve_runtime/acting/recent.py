"""Detects a decision id that is reused with different inputs. Both would get the same noise and the same reward."""

import itertools

import numpy as np

from rlserve_runtime.acting.batch import BatchInputs
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.support.messages import brief

REMEMBERED = 50_000
"""The minimum number of recent decisions that are remembered. The maximum is about twice this, plus one call."""


class ReusedIdError(InputError):
    """A recent seed, id and `t` were used again with different inputs, so the call is not a retry."""


class RecentDecisions:
    """Maps a hash of each decision's policy, seed, id and `t` to a hash of its inputs. It is not thread-safe."""

    def __init__(self) -> None:
        self._newer: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def checked(self, manifest: Manifest, rows: BatchInputs) -> dict[int, int]:
        """Returns the entries to `add` after these decisions succeed. Raises `ReusedIdError` for a reused id."""
        keys = list(map(hash, zip(itertools.repeat(manifest.id), rows.seeds, rows.ids, rows.t)))
        inputs = _hashes_of_inputs(manifest, rows)
        entries = dict(zip(keys, inputs, strict=True))
        if len(entries) < len(keys) or not (
            self._newer.keys().isdisjoint(keys) and self._older.keys().isdisjoint(keys)
        ):
            earlier = (self._newer.get(key, self._older.get(key, entries[key])) for key in keys)
            if reused := [row for row, each in enumerate(earlier) if each != inputs[row]]:
                raise _refusal(manifest, rows, reused)
        return entries

    def add(self, entries: dict[int, int]) -> None:
        if len(self._newer) >= REMEMBERED:
            self._older, self._newer = self._newer, {}
        self._newer.update(entries)


def _hashes_of_inputs(manifest: Manifest, rows: BatchInputs) -> list[int]:
    count = len(rows.ids)
    masks = [rows.masks.get(action.name, np.ones((count, action.choices))) != 0 for action in manifest.discrete_actions]
    sampling = [np.full(count, value, np.float64) for value in rows.sampling.values()]
    parts = (
        np.ascontiguousarray(each).reshape(count, -1).view(np.uint8)
        for each in (*rows.obs, *rows.state, *masks, *sampling)
    )
    packed = np.concatenate(list(parts), axis=1)
    return list(map(hash, packed.view(f"V{packed.shape[1]}").ravel().tolist()))


def _refusal(manifest: Manifest, rows: BatchInputs, reused: list[int]) -> ReusedIdError:
    advice = "Give each decision its own id or t, or keep its agent or snapshot."
    if manifest.state:
        advice = "Go on from the agent's latest snapshot, which holds its memory, or start one with a new id."
    return ReusedIdError(
        f"The id {brief(rows.ids[reused[0]])} already made decision t={rows.t[reused[0]]} from other inputs, "
        f"so this one would repeat its noise. {advice}",
        [rows.ids[row] for row in reused],
    )
