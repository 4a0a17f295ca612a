"""The base class of the fused engine's stepper and the providers' stepper."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlserve_runtime.engines import Programs, Stepper
from rlserve_runtime.engines.decision import Results, action_reader, unknown_log_prob
from rlserve_runtime.engines.inputs import Ids, checked_resets
from rlserve_runtime.engines.options import ResolvedOptions, Sampling, Specialization
from rlserve_runtime.format.manifest import ACTION
from rlserve_runtime.format.nesting import Layout, pack
from rlserve_runtime.support.arrays import Array

RESET = "reset"
"""The key of `reset` among a call's arrays, which are keyed by tensor name."""


class GpuStepper(Stepper):
    """A stepper whose state stays on the device."""

    def __init__(self, programs: Programs, options: ResolvedOptions, capacity: int | None) -> None:
        self._programs, self._options = programs, options
        self._manifest, self._signature = programs.manifest, programs.signature
        self._unbatched, self.capacity = capacity is None, 1 if capacity is None else capacity
        self._actions = {ACTION + action.tensor: action for action in self._manifest.actions}
        self._arranged = _arranger(
            self._signature.action_layout, list(self._actions), options.extras, self._manifest.has_log_prob
        )

    def _by_tensor(self, obs: Any, mask: Any, reset: Any) -> dict[str, Any]:
        given = self._signature.by_tensor(obs, mask)
        if reset is not None:
            given[RESET] = reset
        return given

    def _specialization(self, given: Mapping[str, Any], sampling: Sampling) -> Specialization:
        return self._signature.specialization(map(given.get, self._signature.masks), sampling)

    def _checked(self, given: Mapping[str, Any], ids: Ids) -> tuple[dict[str, Array], Array | None]:
        """Returns checked copies of the observations and masks, and the rows to reset."""
        arrays = self._signature.converted({k: x for k, x in given.items() if k != RESET}, ids, self._unbatched)
        return arrays, checked_resets(given[RESET], ids) if RESET in given else None

    def _copied_out(self, arrays: Mapping[str, Array]) -> Results:
        """Returns copies of the host results, which the caller owns. Actions get the environment's dtypes."""
        views = {name: array[0, ...] for name, array in arrays.items()} if self._unbatched else arrays
        own = {name: action_reader(action, views[name])() for name, action in self._actions.items()}
        own["log_prob"] = views["log_prob"].item() if self._unbatched else views["log_prob"].copy()
        return self._arranged(own | {name: views[name].copy() for name in self._options.extras})


def _arranger(
    layout: Layout, actions: Sequence[str], extras: Sequence[str], has_log_prob: bool
) -> Callable[[Mapping[str, Any]], Results]:
    """Returns a function that turns arrays, keyed by tensor name, into a step's results."""
    if layout == 0 and has_log_prob and not extras:
        return lambda arrays: (arrays[actions[0]], arrays["log_prob"], {})
    return lambda arrays: (
        pack(layout, [arrays[x] for x in actions]),
        arrays["log_prob"] if has_log_prob else unknown_log_prob(arrays["log_prob"]),
        {x: arrays[x] for x in extras},
    )
