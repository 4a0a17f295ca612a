"""An environment's own statistics of an episode: the numbers in the `info` of its last step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

import numpy as np

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
# What RecordEpisodeStatistics and Stable-Baselines3's Monitor add: the return and length again, and the wall time.
_REDUNDANT = ("episode/r", "episode/l", "episode/t")


def episode_statistics(info: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """Returns the finite numbers and flags by name. A name inside a dict is like `outer/inner`."""
    found = {}
    for key, value in info.items():
        name = f"{prefix}{key}"
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, _NUMBERS):
            if math.isfinite(value) and name not in _REDUNDANT:
                found[name] = float(value)
        elif isinstance(value, Mapping):
            found |= episode_statistics(value, f"{name}/")
    return found


def mean_statistics(episodes: Iterable[Mapping[str, float]]) -> dict[str, tuple[float, int]]:
    """Returns each statistic's mean over the episodes that have it, and their number."""
    values = defaultdict(list)
    for episode in episodes:
        for name, value in episode.items():
            values[name].append(value)
    return {name: (fmean(each), len(each)) for name, each in sorted(values.items())}


def info_of(info: Any, row: int, count: int) -> dict[str, Any]:
    """Returns one environment's part of a vector environment's `info`, in which `_key` says who has `key`."""
    if not isinstance(info, Mapping):
        return dict(info[row])
    own = {}
    for key, value in info.items():
        if str(key).startswith("_") or (f"_{key}" in info and not info[f"_{key}"][row]):
            continue
        if isinstance(value, Mapping):
            own[key] = info_of(value, row, count)
        elif isinstance(value, list | tuple | np.ndarray) and np.iterable(value) and len(value) == count:
            own[key] = value[row]
    return own
