"""The result of acting."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlserve_runtime.format.labels import has_choice_labels, labels_of
from rlserve_runtime.format.manifest import Action
from rlserve_runtime.format.nesting import layout_of, pack, unpack
from rlserve_runtime.support.arrays import Array

Results = tuple[Any, Any, dict[str, Any]]
"""A step's action, log-probability and extras."""


class Origin(NamedTuple):
    """What a decision knows about its policy. All decisions of a policy share one, so a step pays nothing for it."""

    policy_id: str
    actions: tuple[Action, ...]


class Decision:
    """The result of one `act`. The caller owns the arrays: no later call overwrites them.

    From a group, `action`, `log_prob`, `extras`, `seed`, `id` and `t` have one row for each acting agent.

    Attributes:
        action: In the environment's structure, dtype, units and bounds.
        log_prob: The log-probability of the joint action, after the mask, temperature and epsilon are applied.
            It is NaN for a diffusion or flow policy, which has none.
        extras: The outputs that were asked for, by tensor name.
        seed, id, t: The seed, agent id and decision number that gave the noise.
    """

    # A frozen dataclass takes a microsecond to build, which is a tenth of a small policy's decision.
    __slots__ = ("_origin", "action", "extras", "id", "log_prob", "seed", "t")

    def __init__(
        self, action: Any, log_prob: Any, extras: dict[str, Array], origin: Origin, seed: Any, id: Any, t: Any
    ) -> None:
        self.action = action
        self.log_prob = log_prob
        self.extras = extras
        self._origin = origin
        self.seed = seed
        self.id = id
        self.t = t

    @property
    def policy_id(self) -> str:
        """The manifest id of the policy that decided."""
        return self._origin.policy_id

    @property
    def label(self) -> Any:
        """`action` with each choice's label in place of its number, and lists for arrays. None where there is none."""
        actions = self._origin.actions
        if not any(map(has_choice_labels, actions)):
            return None
        layout = layout_of(actions)
        values = dict(unpack(layout, self.action, "action"))
        return pack(layout, [labels_of(action, values[position]) for position, action in enumerate(actions)])

    @property
    def decision_id(self) -> Any:
        """The decision's id in a log, which rewards are joined on. For a group, it is a list."""
        if isinstance(self.id, int | str):
            return decision_id(self.seed, self.id, self.t)
        return list(map(decision_id, self.seed.tolist(), self.id, self.t.tolist()))

    def __repr__(self) -> str:
        names = ("action", "extras", "id", "log_prob", "policy_id", "seed", "t")
        return f"Decision({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


class DeferredDecision(Decision):
    """A decision of all agents in a group. Its `seed` and `t` are copied only if they are read.

    For a large group on a GPU, those two copies would take longer than the step.
    """

    __slots__ = ("_source",)

    def __init__(self, results: Results, origin: Origin, ids: Any, seeds: Array, t: Array, steps: int) -> None:
        """The decision numbers are `t + steps`. Nothing may write to `seeds` or `t` afterwards."""
        self.action, self.log_prob, self.extras = results
        self._origin, self.id, self._source = origin, ids, (seeds, t, steps)

    def __getattr__(self, name: str) -> Any:
        if name not in ("seed", "t"):
            raise AttributeError(f"'Decision' object has no attribute {name!r}")
        seeds, t, steps = self._source
        setattr(self, name, value := seeds.copy() if name == "seed" else t + steps)
        return value


def decision_id(seed: int, id: int | str, t: int) -> str:
    """Returns an id made from the noise's inputs, so a retry has the same id.

    Spreadsheets do not mistake it for a number, a date or a formula.
    """
    return f"s{seed}-t{t}{'-' if isinstance(id, str) else ':'}{id}"


def action_reader(action: Action, view: Array) -> Callable[[], Any]:
    """Returns a function that copies an action in the environment's dtype.

    A Discrete action is a scalar, as in Gymnasium.
    """
    dtype = np.dtype(action.dtype).type
    if action.sizes and not view.ndim:
        return lambda: dtype(view.item())
    return view.copy if view.dtype == dtype else functools.partial(view.astype, dtype)


def unknown_log_prob(log_prob: Any) -> Any:
    """Returns NaN in the place of a float or an array, for a policy that has no log-probability."""
    return math.nan if isinstance(log_prob, float) else np.full(log_prob.shape, np.nan, np.float32)
