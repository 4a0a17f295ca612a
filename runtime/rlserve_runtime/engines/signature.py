"""Maps the arguments and results of `act` to the graph's named tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rlserve_runtime.engines import inputs
from rlserve_runtime.engines.decision import Origin
from rlserve_runtime.engines.inputs import Ids
from rlserve_runtime.engines.options import ResolvedOptions, Sampling, Specialization
from rlserve_runtime.format.manifest import MASK, OBSERVATION, QUEUED, STATE, Manifest
from rlserve_runtime.format.nesting import layout_of, unpack
from rlserve_runtime.support.arrays import Array

_PRUNABLE = frozenset({("temperature", 0.0), ("temperature", 1.0), ("epsilon", 0.0)})

FROM_QUEUE: Specialization = ((STATE + QUEUED, 1.0),)
"""The fixed inputs of a step in which every row has actions queued. Such a policy has no masks and does not sample."""


class Signature:
    """The signature of one policy. Safe to share between threads.

    Attributes:
        observations, masks: The manifest's entries, by the name of their input.
        queue: Which state entry says that a chunk has actions left, or None. With `FROM_QUEUE`, the network is skipped.
    """

    def __init__(self, manifest: Manifest) -> None:
        self.observation_layout, self.action_layout = layout_of(manifest.observations), layout_of(manifest.actions)
        self.origin = Origin(manifest.id, manifest.actions)
        self._types, self._discrete = manifest.inputs, manifest.discrete_actions
        self.observations = {OBSERVATION + entry.tensor: entry for entry in manifest.observations}
        self.masks = {MASK + action.tensor: action for action in self._discrete}
        self._states = [entry.name for entry in manifest.state]
        self.queue = next((i for i, entry in enumerate(manifest.state) if entry.tensor == QUEUED), None)
        self._names = list(self.observations)
        self._all_allowed = [(name, 1.0) for name in self.masks]
        self._needs_mask = any(action.masked for action in self._discrete)

    def by_tensor(self, obs: Any, mask: Any) -> dict[str, Any]:
        """Returns the caller's arrays, unchecked, by the name of their input. An absent mask is left out."""
        if self.observation_layout == 0:
            given = {self._names[0]: obs}
        else:
            found = dict(unpack(self.observation_layout, obs, "obs"))
            given = {name: found[position] for position, name in enumerate(self._names)}
        if mask is not None or self._needs_mask:
            for name, value in zip(self.masks, inputs.masks_by_action(self._discrete, mask), strict=True):
                if value is not None:
                    given[name] = value
        return given

    def specialization(self, masks: Iterable[Any], sampling: Sampling) -> Specialization:
        """Returns the fixed inputs of a call with these sampling settings, and a mask or None per discrete action."""
        fixed = []
        for each, mask in zip(self._all_allowed, masks, strict=True):
            if mask is None:
                fixed.append(each)
        for name, value in sampling.items():
            if type(value) is float and (name, value) in _PRUNABLE:
                fixed.append((name, value))
        return tuple(fixed)

    def usual(self, options: ResolvedOptions) -> Specialization:
        """Returns the fixed inputs of a call with the options' sampling settings and only the required masks."""
        return self.specialization([action.masked or None for action in self._discrete], options.sampling)

    def implied(self, options: ResolvedOptions) -> list[Specialization]:
        """Returns the specializations that these options imply: the usual one, and the one with every mask."""
        return [self.usual(options), self.specialization(self._discrete, options.sampling)]

    def write(self, name: str, value: Any, out: Array, ids: Ids) -> None:
        """Checks an observation or a mask, and copies it."""
        if name in self.observations:
            inputs.write_observation(self.observations[name], value, out, ids)
        else:
            inputs.write_mask(self.masks[name], value, out, ids)

    def converted(self, given: Mapping[str, Any], ids: Ids, unbatched: bool) -> dict[str, Array]:
        """Returns checked copies of observations and masks, `[len(ids), ...]` in the graph's dtypes."""
        arrays = {name: np.empty((len(ids), *self._types[name].shape), self._types[name].dtype) for name in given}
        for name, array in arrays.items():
            self.write(name, given[name], array[0, ...] if unbatched else array, ids)
        return arrays

    def non_finite(self, bad: Array, arrays: Mapping[str, Array], states: Sequence[Array], ids: Ids) -> Exception:
        """Returns the error for a step whose results are not finite in the `bad` rows."""
        for name, entry in self.observations.items():
            if error := inputs.refusal(entry, arrays[name], ids):
                return error
        observations = {entry.name: arrays[name] for name, entry in self.observations.items()}
        return inputs.non_finite_results(bad, observations, dict(zip(self._states, states, strict=True)), ids)
