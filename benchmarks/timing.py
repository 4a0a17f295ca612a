"""Times contenders in short turns, so that a noisy machine slows them all alike."""

import itertools
import time
from dataclasses import dataclass

import numpy as np

TURN_SECONDS = 0.005


@dataclass(frozen=True)
class Timing:
    """Seconds for one call. `ratio` is the median, over the turns, of this one's time over the first contender's."""

    p50: float
    p99: float
    ratio: float


def burst(call, inputs):
    """The time of each call, with that of reading the clock."""
    clock = time.perf_counter
    stamps = [clock()]
    for each in inputs:
        call(each)
        stamps.append(clock())
    return np.diff(stamps)


def race(contenders, seconds):
    """A Timing for each contender, which is a function and the inputs to call it with."""
    batches = []
    for call, inputs in contenders:
        count = max(2, int(TURN_SECONDS / min(burst(call, inputs[:1] * 3))))
        batches.append((call, list(itertools.islice(itertools.cycle(inputs), count))))
    turns = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(turns) < 11:
        # A turn's first call refills the caches that the others emptied, and is not counted.
        turns.append([burst(call, inputs)[1:] for call, inputs in batches])
    sides = list(zip(*turns, strict=True))
    medians = np.array([[np.median(turn) for turn in side] for side in sides])
    return [
        Timing(*np.percentile(np.concatenate(side), [50, 99]), np.median(own / medians[0]))
        for side, own in zip(sides, medians, strict=True)
    ]
