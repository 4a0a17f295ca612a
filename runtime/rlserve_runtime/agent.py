"""One agent: a stream of noise and a recurrent state, acting one observation at a time."""

from typing import Any

import numpy as np

from rlserve_runtime.decision import Decision
from rlserve_runtime.executor import Executor
from rlserve_runtime.noise import AgentId, Lookahead, agent_keys
from rlserve_runtime.options import Options, override
from rlserve_runtime.stepper import Stepper


class Agent:
    """Made by `Policy.agent`. It belongs to one thread at a time."""

    def __init__(self, executor: Executor, options: Options, stepper: Stepper, seed: int, id: AgentId, t: int) -> None:
        manifest = executor.manifest
        self._policy_id, self._options, self._stepper = manifest.id, options, stepper
        self._seed, self._ids, self._t = seed, (id,), t
        self._ahead = Lookahead(agent_keys(seed, self._ids), np.array([t], np.int64), manifest.noise)

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def id(self) -> AgentId:
        return self._ids[0]

    @property
    def t(self) -> int:
        """The number of the next decision. An episode's reset does not rewind it."""
        return self._t

    def act(
        self, obs: Any, mask: Any = None, *, temperature: float | None = None, epsilon: float | None = None
    ) -> Decision:
        """Decides on one observation, and advances the state and the noise. A failed call changes neither.

        Args:
            obs: Raw, in the environment's structure, with no batch axis.
            mask: True where a discrete choice is allowed: one array, or a dict by action name.
            temperature, epsilon: For this call only.

        Raises:
            InputError: An argument is wrong, or the policy computed NaN or infinity from it.
        """
        knobs, t, ids = self._options.knobs, self._t, self._ids
        if temperature is not None or epsilon is not None:
            knobs = override(knobs, temperature, epsilon, None)
        ahead = self._ahead
        if ahead.index == ahead.steps:
            ahead.refill()
        action, log_prob, extras = self._stepper.step(obs, mask, knobs, ids, ahead.noise, ahead.index)
        ahead.index += 1
        self._t = t + 1
        return Decision(action, log_prob, extras, self._policy_id, self._seed, ids[0], t)

    def reset(self) -> None:
        """Starts a new episode: the recurrent state goes back to zeros."""
        for state in self._stepper.state:
            state[...] = 0

    def __repr__(self) -> str:
        return f"<rlserve.Agent id={self.id!r} seed={self._seed} t={self._t} policy={self._policy_id}>"
