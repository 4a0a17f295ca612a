"""Compares a policy with an environment, by describing the environment as a contract."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlserve.environments import Env
from rlserve.environments.masks import masked_actions
from rlserve.environments.spaces import control_period, describe_observations
from rlserve.environments.wrappers import describe_wrappers
from rlserve_runtime.compatibility.compare import against_contract
from rlserve_runtime.compatibility.report import Finding
from rlserve_runtime.format.manifest import Action, Entry, Manifest
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec, Spec


def against_env(env: Env, manifest: Manifest) -> Iterator[Finding]:
    """Yields the mismatches. It resets the environment once, to see whether the environment gives masks."""
    actions = masked_actions(env)
    observations = describe_observations(env.observation_space)
    contract = Spec(
        observations=tuple(ObservationSpec(**keys) for keys in _relied_on(observations, manifest.observations)),
        actions=tuple(ActionSpec(**keys) for keys in _relied_on(actions, manifest.actions)),
        control_period=control_period(env) if manifest.control_period else None,
        wrappers=None if manifest.wrappers is None else describe_wrappers(env),
    )
    return against_contract(contract, manifest)


def _relied_on(theirs: Sequence[Entry], ours: Sequence[Entry]) -> Iterator[dict[str, Any]]:
    """Yields contract keys for each entry.

    Entries match by path, so names, order and convertible dtypes are ignored.
    """
    positions = {entry.path: position for position, entry in enumerate(ours)}
    for entry in sorted(theirs, key=lambda entry: positions.get(entry.path, len(ours))):
        keys = {key: value for key, value in vars(entry).items() if value is not None} | {"tensor": None}
        if entry.path in positions:
            own = ours[positions[entry.path]]
            keys["name"] = own.name
            if isinstance(entry, Action):
                converts = bool(entry.sizes) or np.can_cast(own.dtype, entry.dtype)
            else:
                converts = entry.tensor_type.dtype == own.tensor_type.dtype
                keys |= {key: None for key in ("low", "high") if not own.sizes and getattr(own, key) is None}
            keys["dtype"] = None if converts else entry.dtype
        yield keys
