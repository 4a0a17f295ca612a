"""Measures what smaller weights do to a policy's actions, and refuses them if that is too much."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlserve.checking.drift import DriftSettings, drift_settings, measure
from rlserve_runtime.acting.policy import Policy
from rlserve_runtime.engines.verified import VerifiedPolicy, run_once
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.reference import ReferenceStep
from rlserve_runtime.support.extras import require_extra

_BOUNDS = {"agreement": ("min_agreement", 0.95), "distance": ("max_distance", 0.01)}


def measured(exact: VerifiedPolicy, rounded: VerifiedPolicy, env: Any, drift: Mapping[str, Any]) -> dict[str, float]:
    """Returns the measurements of `check --drift`. Raises InputError if one is beyond its bound."""
    actions = exact.manifest.actions
    has = {"agreement": any(each.sizes for each in actions), "distance": not all(each.sizes for each in actions)}
    settings = drift_settings(dict(_BOUNDS[key] for key in has if has[key]) | dict(drift)) or DriftSettings()
    with contextlib.ExitStack() as stack:
        if env is not None:
            require_extra("gym", "Measuring in an environment")
            from rlserve.environments import from_factory, policy_env

            env = from_factory(env) if callable(env) else policy_env(exact.manifest, exact.file.name, env)[1]
            stack.callback(env.close)
        results, findings = measure(Policy(exact), Policy(rounded), env, settings)
    if breaking := [f"{each.place}: {each.change}" for each in findings if each.level == "breaking"]:
        advice = "Use float16, or" if rounded.weights == "int8" else "Keep float32, or"
        raise InputError(
            f"{rounded.weights} weights change the actions of {exact.file.name} too much ({'; '.join(breaking)}). "
            f"{advice} set your own bound with --min-agreement or --max-distance."
        )
    return results


def with_own_results(rounded: VerifiedPolicy, steps: Sequence[ReferenceStep]) -> list[ReferenceStep]:
    """Returns the reference trajectory with the results that the native engine gets from the smaller weights."""
    program, changed = rounded.program((), rounded.manifest.extras), []
    for step in steps:
        results = {name: np.zeros_like(step.outputs[name].value) for name in program.outputs}
        run_once(program, step.inputs, results)
        outputs = {name: dataclasses.replace(step.outputs[name], value=value) for name, value in results.items()}
        changed.append(ReferenceStep(step.inputs, outputs))
    return changed
