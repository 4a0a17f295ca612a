"""A policy with Stable-Baselines3's `predict`. It does not need that library."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlserve_runtime.acting import unseeded
from rlserve_runtime.acting.group import Group
from rlserve_runtime.acting.policy import Policy, file_of
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.noise import checked_seed


class Predictor:
    """Replaces a Stable-Baselines3 model, as in `evaluate_policy(rlserve.Predictor(policy), env)`.

    It takes raw observations, so leave VecNormalize out of the environment. Use it from one thread at a time.

    Args:
        seed: The seed for sampled actions. With None, one is chosen and stored in `.seed`.
    """

    def __init__(self, policy: Policy, seed: int | None = None) -> None:
        if not isinstance(policy, Policy):
            raise InputError(f"A Predictor takes a policy, not a {type(policy).__name__}. Pass rlserve.load(path).")
        self._policy, self._seed = policy, checked_seed(seed)
        self._manifest = file_of(policy).manifest
        self._group: Group = policy.group(0, self._seed)
        self._state: bytes | None = None
        self._calls = 0
        if seed is None:
            unseeded.track(self)

    @property
    def seed(self) -> int:
        return self._seed

    def _replace_seed(self, seed: int) -> None:
        self._seed = seed
        self._group._replace_seed(seed)

    def predict(
        self,
        observation: Any,
        state: bytes | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, bytes | None]:
        """Returns the action for one observation or a batch, and the state to pass to the next call.

        Args:
            state: What the last call returned. None begins an episode in every row.
            episode_start: True in the rows that begin an episode.
            action_masks: True where a choice is allowed, as MaskablePPO takes them.
        """
        entry, first = self._manifest.observations[0], observation
        try:
            for key in entry.path:
                first = first[key]
        except (KeyError, IndexError, TypeError):
            raise InputError(f"The observation has nothing at {list(entry.path)}, where the policy reads.") from None
        unbatched = np.ndim(first) <= len(entry.shape)
        rows = 1 if unbatched else len(first)
        if state is not None and state is not self._state:
            self._group, self._state = self._policy.restore(state), None
        elif state is None and len(self._group.ids) != rows:
            self._group = self._policy.group(rows, self._seed, t=self._calls)
        reset = np.ones(rows, np.bool_) if state is None else episode_start
        setting = 0.0 if deterministic else None
        decision = self._group.act(
            _each(lambda x: np.asarray(x)[None], observation) if unbatched else observation,
            mask=None if action_masks is None else _each(lambda x: np.reshape(x, (rows, -1)), action_masks),
            reset=None if reset is None else np.ravel(reset).astype(np.bool_),
            temperature=setting,
            epsilon=setting,
        )
        self._calls += 1
        self._state = self._group.snapshot() if self._manifest.state else None
        return _each(lambda x: x[0, ...], decision.action) if unbatched else decision.action, self._state


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to every array in an observation, mask or action."""
    if isinstance(value, Mapping):
        return {key: _each(function, each) for key, each in value.items()}
    return tuple(_each(function, each) for each in value) if isinstance(value, tuple) else function(value)
