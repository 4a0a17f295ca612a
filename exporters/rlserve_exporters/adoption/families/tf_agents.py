"""TF-Agents' PolicySaver: the signature `action`, from a time step and the policy's state to a policy step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.families.common import observations_of
from rlserve_exporters.adoption.original import Family
from rlserve_runtime.format.processing import StateSpec
from rlserve_runtime.format.spec import ActionSpec, Spec
from rlserve_runtime.support.arrays import Array

Bounds = dict[str, tuple[Array, Array]]

# A step in mid-episode. A first step would only clear the state, which rlserve does itself.
_TIME_STEP = {"step_type": 1.0, "reward": 0.0, "discount": 1.0}
_UNBOUNDED = 1e38


def describe(probe: Probe, bounds: Bounds) -> Family:
    # The signature's two arguments are the time step and the state: "0/observation", "1/0".
    step = {name.partition("/")[2]: name for name in probe.inputs if name.startswith(("0/", "time_step/"))}
    seen = [key for key in step if key.startswith("observation")]
    observations = tuple(
        dataclasses.replace(each, **_bounded(probe, step[key], bounds.get(key)))
        for key, each in zip(seen, observations_of([step[key] for key in seen], _leaves(seen)), strict=True)
    )
    taken = [name for name in probe.outputs if name.startswith("action")]
    actions = tuple(
        _action(probe, source, name if len(taken) > 1 else None, bounds)
        for source, name in zip(taken, _leaves(taken), strict=True)
    )
    nexts = {name.partition("/")[2]: name for name in probe.outputs if name.startswith("state")}
    state = tuple(
        StateSpec(name=f"memory/{key}".rstrip("/"), source=(name,), next=(nexts[key],))
        for name in probe.inputs
        if name not in step.values() and (key := name.partition("/")[2]) in nexts
    )
    constants = {name: _TIME_STEP[key] for key, name in step.items() if key in _TIME_STEP}
    spec = Spec(observations=observations, actions=actions, state=state, constants=constants)
    return Family(title="TF-Agents", spec=spec, source={"trainer": "tf-agents"})


def _leaves(keys: list[str]) -> list[str]:
    return [key.partition("/")[2] or key for key in keys]


def _action(probe: Probe, source: str, name: str | None, bounds: Mapping[str, tuple[Array, Array]]) -> ActionSpec:
    if probe.values[source].dtype.kind != "f":
        return ActionSpec(name=name, source=source)  # Tracing finds its sizes later.
    distribution: Any = None if probe.is_random(source) else "deterministic"
    return ActionSpec(
        name=name, source=source, distribution=distribution, **_bounded(probe, source, bounds.get(source))
    )


def _bounded(probe: Probe, tensor: str, bounds: tuple[Array, Array] | None) -> dict[str, Any]:
    shape = probe.row_shape(tensor)
    if bounds is None or len(shape) > 1:  # A bound for each of an image's elements would bloat the manifest.
        return {}
    low, high = (np.broadcast_to(each, shape).ravel().tolist() for each in bounds)
    if probe.values[tensor].dtype.kind == "i":
        return {"sizes": tuple(b - a + 1 for a, b in zip(low, high, strict=True)), "start": tuple(low), "shape": shape}
    return {
        key: tuple(bound if abs(bound) < _UNBOUNDED else None for bound in side)
        for key, side in (("low", low), ("high", high))
    }
