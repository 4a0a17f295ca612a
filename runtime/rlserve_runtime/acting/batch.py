"""Computes decisions from explicit inputs, for the server and the log, which keep no `Agent` objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve_runtime.engines.inputs import write_mask, write_observation
from rlserve_runtime.engines.members import Members, keys_of
from rlserve_runtime.engines.options import Sampling, resolve
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Action, Entry
from rlserve_runtime.format.nesting import pack, unpack
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.format.snapshot import RequestedOptions
from rlserve_runtime.support.arrays import Array


@dataclass(frozen=True)
class BatchInputs:
    """All inputs of a batch of decisions, with one row per decision. Unlike in a group, ids may repeat.

    Attributes:
        sampling: For each sampling setting that the graph takes: one number, or one for each row.
        state: `[rows, ...]` for each of the manifest's state entries, after any reset.
        obs: `[rows, ...]` for each of the manifest's observations.
        masks: `[rows, choices]` by action name, for the actions that have one.
    """

    seeds: Sequence[int]
    ids: Sequence[AgentId]
    t: Sequence[int]
    sampling: Sampling
    state: Sequence[Array]
    obs: Sequence[Array]
    masks: Mapping[str, Array]


@dataclass(frozen=True)
class BatchOutputs:
    """The results for a `BatchInputs`. The actions and the next state are in the manifest's order."""

    actions: Sequence[Array]
    log_prob: Array
    next_state: Sequence[Array]
    extras: Mapping[str, Array]


class BatchRunner:
    """Computes decisions for `BatchInputs`, and reuses its buffers. Only one thread may use it at a time."""

    def __init__(self, verified: VerifiedPolicy, extras: tuple[str, ...] = ()) -> None:
        self._verified, self._options = verified, resolve(verified.manifest, RequestedOptions(extras=extras))
        self._stepper = verified.stepper(self._options, 1)

    def decide(self, rows: BatchInputs) -> BatchOutputs:
        signature, count = self._verified.signature, len(rows.ids)
        if count > self._stepper.capacity:
            self._stepper = self._verified.stepper(self._options, max(count, 2 * self._stepper.capacity))
        stepper, seeds = self._stepper, np.array(rows.seeds, np.int64)
        members = Members(seeds, keys_of(seeds, rows.ids), np.array(rows.t, np.int64))
        stepper.write_state(slice(count), rows.state)
        obs = pack(signature.observation_layout, rows.obs)
        made = stepper.act_many(obs, rows.masks or None, rows.sampling, members, rows.ids, None, None, False)
        next_state = [state.copy() for state in stepper.read_state(slice(count))]
        return BatchOutputs(
            leaves(signature.action_layout, made.action, "action"), made.log_prob, next_state, made.extras
        )


def leaves(layout: Any, value: Any, place: str) -> list[Any]:
    """Flattens a value in the environment's structure into a list in the manifest's order."""
    return [value] if layout == 0 else [leaf for _, leaf in sorted(unpack(layout, value, place), key=lambda x: x[0])]


def stacked_observations(entry: Entry, values: Sequence[Any]) -> Array:
    """Stacks one observation per row into a graph input. An error describes only the first bad row."""
    return _stacked(write_observation, entry, values, np.empty((len(values), *entry.shape), entry.tensor_type.dtype))


def stacked_masks(action: Action, values: Sequence[Any]) -> Array:
    """Stacks one mask per row, like `stacked_observations`. A mask of None allows every choice."""
    everything = [1] * action.choices
    given = [everything if value is None else value for value in values]
    return _stacked(write_mask, action, given, np.empty((len(values), action.choices), np.bool_))


def setting_column(values: Sequence[float]) -> float | Array:
    """Returns one number if all rows are equal, so that the runtime can prune the graph. Otherwise returns an array."""
    return values[0] if len(set(values)) == 1 else np.array(values)


def _stacked(write: Any, entry: Entry, values: Sequence[Any], out: Array) -> Array:
    try:
        write(entry, values, out, range(len(values)))
    except InputError:
        for row, value in enumerate(values):
            try:
                write(entry, value, out[row, ...], (row,))
            except InputError as error:
                raise InputError(
                    str(error).replace(f" in row 0 (agent {row})", "").partition(" An agent")[0], [row]
                ) from None
    return out
