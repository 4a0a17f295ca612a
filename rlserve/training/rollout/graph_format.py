"""Converts between an environment's values and the graph's: flat dicts of batched arrays, masks among them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rlserve.environments.masks import masks_of
from rlserve_exporters.description.spaces import Spaces
from rlserve_runtime.engines.inputs import write_observation
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import ACTION, MASK, OBSERVATION, TensorType
from rlserve_runtime.format.nesting import layout_of, pack, unpack
from rlserve_runtime.support.arrays import Array

Tensors = dict[str, Array]


class GraphFormat:
    """Observations pass the runtime's own checks, so training and serving see the same."""

    def __init__(self, spaces: Spaces) -> None:
        self._actions, self._masked = spaces.actions, [action for action in spaces.actions if action.masked]
        self._observations = [(entry, OBSERVATION + entry.tensor) for entry in spaces.observations]
        self._observation_layout, self._action_layout = layout_of(spaces.observations), layout_of(spaces.actions)
        self._types = {name: entry.tensor_type for entry, name in self._observations}
        self._types |= {MASK + action.tensor: TensorType("float32", (action.choices,)) for action in self._masked}

    def blank(self, count: int) -> Tensors:
        return {name: np.empty((count, *kind.shape), kind.dtype) for name, kind in self._types.items()}

    def write_observation(self, obs: Any, out: Tensors, row: int | slice) -> None:
        """Writes one environment's observation or, given a slice, a batch of them."""
        layout = self._observation_layout
        for position, value in [(0, obs)] if layout == 0 else unpack(layout, obs, "The observation"):
            entry, name = self._observations[position]
            write_observation(entry, value, out[name][row, ...], ())

    def write_masks(self, given: Any, out: Tensors, row: int, ended: bool) -> None:
        masks = masks_of(given, self._actions)
        if len(masks) > len(self._masked):
            raise InputError("It gave a mask that its first reset did not. Give every mask from the start.")
        for action in self._masked:
            mask = masks.get(action.name, np.zeros(action.choices, np.bool_))
            if not np.logical_or.reduceat(mask, action.branch_starts).all():
                if not ended:
                    raise InputError(f"The mask of action {action.name!r} is missing, or allows nothing.")
                mask = np.ones_like(mask)  # Nobody acts on an episode's last observation.
            out[MASK + action.tensor][row] = mask

    def batched_action(self, actions: Tensors) -> Any:
        return pack(self._action_layout, self._leaves(actions))

    def each_action(self, actions: Tensors) -> Iterable[Any]:
        """Returns each environment's action. A Discrete one is a scalar, and a Box is an array even with no axes."""
        columns = [
            x if action.shape or action.sizes else [x[row, ...] for row in range(len(x))]
            for action, x in zip(self._actions, self._leaves(actions), strict=True)
        ]
        if self._action_layout == 0:
            return columns[0]
        return [pack(self._action_layout, leaves) for leaves in zip(*columns, strict=True)]

    def _leaves(self, actions: Tensors) -> list[Array]:
        return [actions[ACTION + action.tensor].astype(action.dtype) for action in self._actions]
