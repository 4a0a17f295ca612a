"""Checks how a policy walks on a simulated robot, beside the older policy if there is one."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlserve.robots.simulation import Simulation
from rlserve.robots.trials import Trial, run_trials
from rlserve_runtime.acting.policy import Policy, file_of
from rlserve_runtime.compatibility.report import Finding, found
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.errors import InputError

# An error is clearly worse if it is this many times the older one, and also higher by this many m/s or rad/s.
_WORSE_RATIO, _WORSE_BY = 1.25, 0.03


def compare_walks(robot: Path, old: Policy | None, new: Policy) -> tuple[dict[str, float], list[Finding]]:
    """Returns the measurements and the findings. Both policies get the same commands and the same pushes."""
    try:
        before = _trials(robot, old) if old else None
    except InputError as error:
        raise InputError(f"With the older policy: {error}") from error
    try:
        after = _trials(robot, new)
    except InputError as error:
        if before is None:
            raise
        return {}, [found(Rule.DRIFT_NOT_MEASURED, "robot", detail=f"With the new policy: {error}")]
    results = {f"old_{key}": value for key, value in _summary(before).items()} if before else {}
    results |= {f"new_{key}": value for key, value in _summary(after).items()}
    return results, [*_falls(before, after), *(_worse_tracking(before, after) if before else ())]


def _trials(robot: Path, policy: Policy) -> list[Trial]:
    return list(run_trials(Simulation(robot, file_of(policy).manifest), policy))


def _summary(trials: Sequence[Trial]) -> dict[str, float]:
    return {"falls": len(_fallen(trials)), "tracking_error": statistics.fmean(each.tracking_error for each in trials)}


def _fallen(trials: Sequence[Trial]) -> list[Trial]:
    return [each for each in trials if each.fell_at is not None]


def _falls(before: Sequence[Trial] | None, after: Sequence[Trial]) -> Iterator[Finding]:
    """Any fall without a push fails. A fall after one fails only if the older policy falls less often."""
    fallen, earlier = _fallen(after), len(_fallen(before)) if before else None
    if fallen and (not fallen[0].push or (earlier is not None and len(fallen) > earlier)):
        first = fallen[0]
        detail = (
            f"It fell in {len(fallen)} of {len(after)} trials: first after {first.fell_at:g} s at the command "
            f"{','.join(f'{each:g}' for each in first.command)}{', with pushes' * bool(first.push)}."
        )
        yield found(Rule.ROBOT_FELL, "robot.falls", earlier, len(fallen), detail)


def _worse_tracking(before: Sequence[Trial], after: Sequence[Trial]) -> Iterator[Finding]:
    pairs = [pair for pair in zip(before, after, strict=True) if not _fallen(pair)]
    for key, unit in (("tracking_error", "m/s"), ("turn_error", "rad/s")) if pairs else ():
        old, new = (statistics.fmean(getattr(each, key) for each in trials) for trials in zip(*pairs, strict=True))
        if new > max(_WORSE_RATIO * old, old + _WORSE_BY):
            detail = f"That is the mean error in {unit}, over the {len(pairs)} trials in which neither fell."
            yield found(Rule.TRACKING_WORSE, f"robot.{key}", round(old, 3), round(new, 3), detail)
