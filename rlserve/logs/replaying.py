"""Recomputes logged decisions with the policy file. Each needs only its own log line."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlserve.logs import reading
from rlserve.logs.reading import Line
from rlserve.logs.tally import Tally
from rlserve_runtime.acting.batch import BatchInputs, BatchRunner, setting_column
from rlserve_runtime.acting.log import by_row
from rlserve_runtime.engines.inputs import checked_setting
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Action, Manifest
from rlserve_runtime.format.noise import checked_counter, checked_id
from rlserve_runtime.support.arrays import Array

_SHOWN = 20


@dataclass
class Replay:
    """What a replay found.

    Attributes:
        differences: Details of the first few decisions that differ.
        other_policies: How many lines each other policy made. They are not replayed.
    """

    replayed: int = 0
    differ: int = 0
    differences: list[dict[str, Any]] = field(default_factory=list)
    other_policies: Counter[str] = field(default_factory=Counter)
    torn: Tally = field(default_factory=Tally)


def replay(verified: VerifiedPolicy, paths: Sequence[Path], tolerance: float) -> Replay:
    manifest, found = verified.manifest, Replay()
    compare = functools.partial(_differences, manifest, BatchRunner(verified), tolerance)
    for chunk in reading.read_log(paths, found.torn):
        found.other_policies.update(each for each in reading.column("policy_id", chunk) if each != manifest.id)
        if own := [line for line in chunk if line.record["policy_id"] == manifest.id]:
            differences = reading.blaming_line(own, lambda lines: list(compare(lines)))
            found.replayed += len(own)
            found.differ += len(differences)
            found.differences += differences[: _SHOWN - len(found.differences)]
    if not found.replayed:
        others = ", ".join(map(repr, found.other_policies))
        advice = f"Its lines are from {others}: pass one of those files." if others else "It is empty."
        raise InputError(f"The log has no decision of {verified.file.name}, which is policy {manifest.id}. {advice}")
    return found


def _differences(
    manifest: Manifest, runner: BatchRunner, tolerance: float, lines: Sequence[Line]
) -> Iterator[dict[str, Any]]:
    rows = BatchInputs(
        seeds=[checked_counter("seed", each) for each in reading.column("seed", lines)],
        ids=list(map(checked_id, reading.column("id", lines))),
        t=[checked_counter("t", each) for each in reading.column("t", lines)],
        sampling={
            name: setting_column([float(checked_setting(name, line.record.get(name), None)) for line in lines])
            for name in manifest.sampling
        },
        state=reading.states(manifest.state, lines),
        obs=reading.observations(manifest.observations, lines),
        masks=reading.masks(manifest.actions, lines),
    )
    outcome = runner.decide(rows)
    log_probs = np.array(reading.column("log_prob", lines), np.float64)
    same = np.isclose(outcome.log_prob, log_probs, rtol=tolerance, atol=tolerance, equal_nan=True)
    logged = reading.actions(manifest.actions, lines)
    for action, then, now in zip(manifest.actions, logged, outcome.actions, strict=True):
        same &= _same_action(action, then, now, tolerance)
    for row in np.flatnonzero(~same).tolist():
        record = lines[row].record
        again = by_row(manifest.actions, [each[row : row + 1] for each in outcome.actions])[0]
        yield {
            "place": lines[row].place,
            "decision_id": record["decision_id"],
            "logged": {"action": record["action"], "log_prob": record["log_prob"]},
            "replayed": {"action": again, "log_prob": float(outcome.log_prob[row]) if manifest.has_log_prob else None},
        }


def _same_action(action: Action, then: Array, now: Array, tolerance: float) -> Any:
    then, now = (each.reshape(len(each), -1).astype(np.float64) for each in (then, now))
    if action.sizes:
        return (then == now).all(axis=1)
    unbounded = (None,) * action.size
    bounds = zip(action.low or unbounded, action.high or unbounded, strict=True)
    ranges = [1.0 if low is None or high is None else max(1.0, high - low) for low, high in bounds]
    step = np.finfo(action.dtype).eps  # A float16 action may round either way.
    return (np.abs(then - now) <= np.maximum(tolerance * np.maximum(ranges, np.abs(then)), step * np.abs(then))).all(
        axis=1
    )
