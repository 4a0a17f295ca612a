"""Compares how two policies behave, with no sampling noise.

Both act deterministically. KL is between their probabilities at each one's default temperature and epsilon, so it is
measured only if both explore by default.
"""

import copy
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rlserve_runtime.acting.policy import Policy, file_of, verified_of
from rlserve_runtime.compatibility.report import Finding, found
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.errors import IncompatibleModelError, InputError
from rlserve_runtime.format.manifest import PROBS, Action
from rlserve_runtime.format.nesting import layout_of, unpack
from rlserve_runtime.support import schema
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.schema import Count, Fraction, Natural, NonNegative, SchemaError

if TYPE_CHECKING:
    from rlserve.checking.recordings import Moment

_MOST_MOMENTS = 5_000
_SMALLEST_PROBABILITY = 1e-12  # Keeps KL finite where float32 has rounded a probability to 0.


@dataclass(frozen=True, kw_only=True)
class DriftSettings:
    """Limits for drift. Two good policies can often disagree, so by default only returns count when they are measured.

    Attributes:
        observations: An .npz file of observations to use instead of the older policy's own episodes.
        max_return_drop: A fraction of the absolute value of the older policy's mean return.
        min_agreement, max_distance: With no environment, their defaults are 0.9 and 0.1.
    """

    observations: str | None = None
    episodes: Count = 20
    seed: Natural = 0
    max_steps: Count = 10_000
    max_return_drop: NonNegative = 0.05
    min_agreement: Fraction | None = None
    max_kl: NonNegative | None = None
    max_distance: NonNegative | None = None


def drift_settings(drift: bool | Mapping[str, Any]) -> DriftSettings | None:
    if isinstance(drift, bool):
        return DriftSettings() if drift else None
    if isinstance(drift, Mapping):
        drift = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in drift.items()}
    try:
        return schema.parse(DriftSettings, drift, by_hand=True)
    except SchemaError as error:
        raise InputError(f"In the drift settings, {error}") from None


def measure(old: Policy, new: Policy, env: Any, settings: DriftSettings) -> tuple[dict[str, float], list[Finding]]:
    """Returns the measurements, and a finding for each exceeded limit.

    With neither `env` nor a recording, the observations are made up.
    """
    from rlserve.checking.recordings import made_up, read_recording

    moments, expected = [], None
    if settings.observations:  # If the older policy cannot run on the recording, that is an error and not a finding.
        moments = read_recording(settings.observations, file_of(old).manifest)
        expected = _responses(old, moments, settings.observations)
    elif env is None:
        expected = _responses(old, moments := made_up(verified_of(old), settings.seed), "made-up observations")
    playing = old
    try:
        old_episodes = _episodes(old, env, settings, None if moments else moments)
        expected = expected or _responses(old, moments, "its own episodes")
        playing = new
        actual = _responses(new, moments, settings.observations or "the older policy's episodes")
        results, worst = _differences(file_of(old).manifest.actions, expected, actual)
        new_episodes = _episodes(new, env, settings, None)
    except (InputError, IncompatibleModelError) as error:
        detail = f"With the {'older' if playing is old else 'new'} policy: {error}"
        return {}, [found(Rule.DRIFT_NOT_MEASURED, "drift", detail=detail)]

    findings = []
    if env is not None:
        returns = np.array([[each.total_reward for each in played] for played in (old_episodes, new_episodes)])
        before, after = returns.mean(axis=1).tolist()
        drops = returns[0] - returns[1]  # The returns are paired, since both policies used the same seeds.
        error_of_mean = float(drops.std(ddof=1) / math.sqrt(len(drops))) if len(drops) > 1 else 0.0
        results |= {"old_return": before, "new_return": after, "return_change_error": error_of_mean}
        if before - after > max(settings.max_return_drop * abs(before), 2 * error_of_mean):
            detail = f"The limit is a drop of {settings.max_return_drop:.0%}, over {len(drops)} episodes."
            findings.append(found(Rule.RETURN_DROPPED, "drift.return", round(before, 4), round(after, 4), detail))
        if cut := sum(each.cut_short for each in (*old_episodes, *new_episodes)):
            findings.append(found(Rule.EPISODES_CUT_OFF, "drift.max_steps", detail=f"{cut} of {returns.size} were."))
    for rule, key, limit, default, sign in (
        (Rule.AGREEMENT_LOW, "agreement", settings.min_agreement, 0.9, -1),
        (Rule.KL_HIGH, "kl", settings.max_kl, None, 1),
        (Rule.DISTANCE_HIGH, "distance", settings.max_distance, 0.1, 1),
    ):
        if limit is not None and key not in results:
            raise InputError(f"There is a threshold on {key}, but these policies have only {list(results)}. Remove it.")
        limit = default if limit is None and env is None else limit
        if limit is not None and key in results and sign * (results[key] - limit) > 0:
            detail = f"The furthest is {worst}." if key == "distance" else ""
            findings.append(found(rule, f"drift.{key}", limit, round(results[key], 4), detail))
    return results, findings


def _episodes(policy: Policy, env: Any, settings: DriftSettings, record: "list[Moment] | None") -> list[Any]:
    if env is None:
        return []
    from rlserve.checking.recordings import Moment
    from rlserve.evaluation.episodes import play

    started = set()

    def watch(episode: int, obs: Any, mask: Any) -> None:
        if record is not None and len(record) < _MOST_MOMENTS:
            record.append(Moment(copy.deepcopy(obs), mask, starts_episode=episode not in started))
            started.add(episode)

    limits = {"episodes": settings.episodes, "seed": settings.seed, "max_steps": settings.max_steps}
    return list(play(policy, env, deterministic=True, watch=watch, **limits))


def _responses(policy: Policy, moments: "Sequence[Moment]", origin: str) -> dict[Any, Array]:
    """Returns arrays `[steps, ...]`: each action by its path, and its default probabilities by `(PROBS, path)`."""
    manifest = file_of(policy).manifest
    layout, sampling = layout_of(manifest.actions), manifest.sampling
    sampled = [
        action for action in manifest.actions if PROBS + action.tensor in manifest.extras and any(sampling.values())
    ]
    greedy = policy.agent(0, deterministic=True)
    usual = policy.agent(0, extras=[PROBS + action.tensor for action in sampled])
    columns: defaultdict[Any, list[Array]] = defaultdict(list)
    for step, moment in enumerate(moments):
        if moment.starts_episode:
            greedy.reset()
            usual.reset()
        try:
            chosen = greedy.act(moment.obs, moment.mask).action
            extras = usual.act(moment.obs, moment.mask).extras if sampled else {}
        except InputError as error:
            raise InputError(f"At step {step} of {origin}: {error}") from error
        for position, value in unpack(layout, chosen, "action"):
            columns[manifest.actions[position].path].append(np.ravel(value))
        for action in sampled:
            columns[PROBS, action.path].append(extras[PROBS + action.tensor])
    return {key: np.array(rows, np.float64) for key, rows in columns.items()}


def _differences(
    actions: Sequence[Action], old: Mapping[Any, Array], new: Mapping[Any, Array]
) -> tuple[dict[str, float], str]:
    """Returns the metrics that apply, and the continuous element that differs most (a mean would hide a bad joint)."""
    same, kls = [], []
    gaps: dict[str, float] = {}
    for action in actions:
        before, after = old[action.path], new.get(action.path)
        if after is None or after.shape != before.shape:
            raise IncompatibleModelError(f"It has no action like {action.name!r}.")
        if action.sizes:
            same.append(before == after)
        else:
            low, high = (np.array(each or np.nan, np.float64) for each in (action.low, action.high))
            # For an unbounded action, use the range of the older policy's values.
            spread = np.where(high > low, high - low, np.ptp(before, axis=0))
            each_gap = np.abs(after - before).mean(axis=0) / np.where(spread > 0, spread, 1)
            gaps |= {f"{action.name}[{index}]": gap for index, gap in enumerate(each_gap.tolist())}
        p, q = old.get((PROBS, action.path)), new.get((PROBS, action.path))
        if p is not None and q is not None and p.shape == q.shape:
            ratio = np.maximum(p, _SMALLEST_PROBABILITY) / np.maximum(q, _SMALLEST_PROBABILITY)
            kls.append((p * np.log(ratio)).sum(axis=1).mean())
    results: dict[str, float] = {"steps": len(old[actions[0].path])}
    if same:
        results["agreement"] = float(np.hstack(same).all(axis=1).mean())
    if kls:
        results["kl"] = max(0.0, float(sum(kls)))
    if gaps:
        results["distance"] = max(gaps.values())
    return results, max(gaps, key=gaps.__getitem__, default="")
