"""Observations on which two policies are compared: recorded from an environment, read from an .npz file, or made up."""

import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import reference
from rlserve_runtime.format.manifest import MASK, OBSERVATION, Manifest
from rlserve_runtime.format.nesting import layout_of, pack
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import suggest

_MADE_UP_STEPS, _MADE_UP_EPISODE = 500, 20


@dataclass(frozen=True)
class Moment:
    obs: Any
    mask: dict[str, Array] | None
    starts_episode: bool


def typical_observations(verified: VerifiedPolicy) -> dict[str, tuple[Array, Array]]:
    """Returns the mean and stddev of the reference trajectory's observations, which suit the policy's normaliser."""
    manifest = verified.manifest
    steps = reference.decode(manifest.reference, verified.types)
    seen = {e.name: np.concatenate([s.inputs[OBSERVATION + e.tensor] for s in steps]) for e in manifest.observations}
    return {name: (values.mean(axis=0), values.std(axis=0)) for name, values in seen.items()}


def made_up(verified: VerifiedPolicy, seed: int) -> list[Moment]:
    """Returns random observations of the typical size, in short episodes."""
    from rlserve_exporters.verification.trajectory import draw_inputs

    manifest, layout = verified.manifest, layout_of(verified.manifest.observations)
    drawn = draw_inputs(np.random.default_rng(seed), manifest, typical_observations(verified), {}, _MADE_UP_STEPS)
    return [
        Moment(
            pack(layout, [drawn[OBSERVATION + entry.tensor][step] for entry in manifest.observations]),
            {a.name: drawn[MASK + a.tensor][step] for a in manifest.discrete_actions if a.masked} or None,
            starts_episode=step % _MADE_UP_EPISODE == 0,
        )
        for step in range(_MADE_UP_STEPS)
    ]


def read_recording(path: str | os.PathLike[str], manifest: Manifest) -> list[Moment]:
    """Reads one agent's steps in order, from an array `[steps, ...]` for each observation, `mask__X` and `reset`."""
    arrays = _arrays(path)
    if len(arrays) == len(manifest.observations) == 1:  # A single array may have any name.
        arrays = {manifest.observations[0].name: next(iter(arrays.values()))}
    names = {OBSERVATION + entry.tensor: entry.name for entry in manifest.observations}
    arrays = {names.get(key, key): array for key, array in arrays.items()}
    masks = {MASK + action.tensor: action.name for action in manifest.discrete_actions}
    known = [*names.values(), *masks, "reset"]
    for key in arrays:
        if key not in known:
            raise InputError(f"{path} has the array {key!r}, which the policy has no use for. {suggest(key, known)}")
    for name in names.values():
        if name not in arrays:
            raise InputError(
                f"{path} lacks the observation {name!r}. Save it as np.savez(path, **{{{name!r}: steps}})."
            )
    lengths = {key: len(array) if array.ndim else 0 for key, array in arrays.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values() or np.ndim(arrays.get("reset", [])) != 1:
        raise InputError(f"The arrays in {path} must each have one row for every step, but their rows are {lengths}.")
    limits.RECORDED_STEPS.check(max(lengths.values()), str(path))
    layout = layout_of(manifest.observations)
    return [
        Moment(
            pack(layout, [arrays[name][step] for name in names.values()]),
            {name: arrays[key][step] for key, name in masks.items() if key in arrays} or None,
            "reset" in arrays and bool(arrays["reset"][step]),
        )
        for step in range(max(lengths.values()))
    ]


def _arrays(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with Path(path).open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"": loaded}
            limits.RECORDING.check(sum(member.file_size for member in loaded.zip.infolist()), str(path))
            return {key: np.asarray(value) for key, value in loaded.items()}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except (ValueError, EOFError, MemoryError, RuntimeError, OverflowError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is damaged, or is not an .npz of plain arrays: pickled objects are never loaded. "
            "Write it with np.savez, one numeric array for each observation."
        ) from None
