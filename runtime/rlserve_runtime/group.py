"""Many agents that act in one batch, each exactly as it would alone."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rlserve_runtime import noise
from rlserve_runtime.arrays import Array
from rlserve_runtime.decision import Decision
from rlserve_runtime.errors import InputError
from rlserve_runtime.executor import Executor
from rlserve_runtime.inputs import checked_resets
from rlserve_runtime.noise import AgentId, Lookahead
from rlserve_runtime.options import Knobs, Options, override
from rlserve_runtime.schema import brief
from rlserve_runtime.stepper import Stepper


class Group:
    """Made by `Policy.group`. It belongs to one thread at a time."""

    def __init__(self, executor: Executor, options: Options, seed: int, ids: Iterable[AgentId], t: int) -> None:
        self._executor, self._options, self._seed = executor, options, seed
        self._columns = executor.manifest.noise
        # Row i of the keys, the counters and the stepper's state belongs to agent `_ids[i]`.
        self._ids: tuple[AgentId, ...] = ()
        self._rows: dict[AgentId, int] = {}
        self._keys: Array = np.empty(0, np.uint64)
        self._t: Array = np.empty(0, np.int64)
        self._stepper = Stepper(executor, options, 0)
        self._scratch: Stepper | None = None  # For subsets, whose state is gathered and scattered.
        self._ahead: Lookahead | None = None  # While all step together, it counts in place of `_t`.
        self._append(ids, t)

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def ids(self) -> tuple[AgentId, ...]:
        """The agents, in the order in which they were added."""
        return self._ids

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, id: object) -> bool:
        return id in self._rows

    def act(
        self,
        obs: Any,
        mask: Any = None,
        *,
        ids: Iterable[AgentId] | None = None,
        reset: Any = None,
        temperature: Any = None,
        epsilon: Any = None,
    ) -> Decision:
        """Decides for every agent, or for `ids` alone. A failed call changes no agent.

        Args:
            obs: In the environment's structure, each array with one row for each acting agent.
            mask: One batched array, or a dict of them by action name.
            ids: The acting agents, in the order of the rows. The default is `group.ids`.
            reset: True in the rows whose observation starts a new episode.
            temperature, epsilon: For this call only: one number, or one for each row.

        Raises:
            InputError: An argument is wrong, or the policy computed NaN or infinity from it.
                Its `ids` are the agents at fault.
        """
        acting, rows = (self._ids, None) if ids is None else self._find(ids)
        knobs = self._options.knobs
        if temperature is not None or epsilon is not None:
            knobs = override(knobs, temperature, epsilon, acting)
        resets = None if reset is None else checked_resets(reset, acting)
        if rows is None:
            t, (action, log_prob, extras) = self._step_all(obs, mask, knobs, resets)
        else:
            t, (action, log_prob, extras) = self._step_some(obs, mask, knobs, resets, acting, rows)
        return Decision(action, log_prob, extras, self._executor.manifest.id, self._seed, acting, t)

    def reset(self, ids: Iterable[AgentId] | None = None) -> None:
        """Starts a new episode for every agent, or for `ids` alone."""
        rows = slice(None) if ids is None else self._find(ids)[1]
        for state in self._stepper.state:
            state[rows] = 0

    def add(self, ids: Iterable[AgentId]) -> None:
        """Adds agents after the others, each at the start of an episode and at decision 0."""
        self._append(ids, 0)

    def remove(self, ids: Iterable[AgentId]) -> None:
        """Forgets agents. The others keep their order, state and noise."""
        kept = np.ones(len(self._ids), np.bool_)
        kept[self._find(ids)[1]] = False
        self._ids = tuple(itertools.compress(self._ids, kept.tolist()))
        self._rows = dict(zip(self._ids, itertools.count(), strict=False))
        self._settle()
        self._keys, self._t = self._keys[kept], self._t[kept]
        for state in self._stepper.state:
            state[: len(self._ids)] = state[: len(kept)][kept]

    def __repr__(self) -> str:
        return f"<rlserve.Group of {len(self)} seed={self._seed} policy={self._executor.manifest.id}>"

    def _step_all(self, obs: Any, mask: Any, knobs: Knobs, resets: Array | None) -> tuple[Array, Any]:
        if self._ahead is None:
            self._ahead = Lookahead(self._keys, self._t, self._columns)
        ahead = self._ahead
        if ahead.index == ahead.steps:
            ahead.refill()
        cleared = []
        try:
            if resets is not None and resets.size:
                for state in self._stepper.state:
                    cleared.append((state, state[resets]))
                    state[resets] = 0
            results = self._stepper.step(obs, mask, knobs, self._ids, ahead.noise, ahead.index)
        except BaseException:
            for state, before in cleared:
                state[resets] = before
            raise
        ahead.index += 1
        return ahead.t[ahead.index - 1], results

    def _step_some(
        self, obs: Any, mask: Any, knobs: Knobs, resets: Array | None, ids: Sequence[AgentId], rows: Array
    ) -> tuple[Array, Any]:
        if self._scratch is None or self._scratch.capacity < len(rows):
            self._scratch = Stepper(self._executor, self._options, self._stepper.capacity)
        self._settle()
        for state, gathered in zip(self._stepper.state, self._scratch.state, strict=True):
            state.take(rows, axis=0, out=gathered[: len(rows)], mode="clip")  # "raise" would copy twice.
            if resets is not None:
                gathered[resets] = 0
        t = self._t[rows]
        block = noise.uniforms(self._keys[rows], t, self._columns)[None]
        results = self._scratch.step(obs, mask, knobs, ids, block, 0)
        for state, advanced in zip(self._stepper.state, self._scratch.state, strict=True):
            state[rows] = advanced[: len(rows)]
        self._t[rows] = t + 1
        return t, results

    def _settle(self) -> None:
        """Brings `_t` up to date and drops the noise made ahead, before agents go their own ways."""
        if self._ahead is not None:
            self._t, self._ahead = self._ahead.next_t(), None

    def _append(self, ids: Iterable[AgentId], t: int) -> None:
        new = tuple(map(noise.checked_id, _listed(ids)))
        _refuse_repeats(new)
        if present := [each for each in new if each in self._rows]:
            raise InputError(f"The group already has the ids {brief(present)}. Remove them first.", present)
        before, after = len(self._ids), len(self._ids) + len(new)
        if after > self._stepper.capacity:
            grown = Stepper(self._executor, self._options, max(after, before * 3 // 2))
            for state, moved in zip(self._stepper.state, grown.state, strict=True):
                moved[:before] = state[:before]
            self._stepper = grown
        for state in self._stepper.state:
            state[before:after] = 0
        self._settle()
        self._keys = np.concatenate([self._keys, noise.agent_keys(self._seed, new)])
        self._t = np.concatenate([self._t, np.full(len(new), t, np.int64)])
        self._rows.update(zip(new, itertools.count(before), strict=False))
        self._ids += new

    def _find(self, ids: Iterable[AgentId]) -> tuple[tuple[AgentId, ...], Array]:
        """The ids as plain ints and strings, and their rows."""
        listed = _listed(ids)
        if not set(map(type, listed)) <= {int, str}:  # True and 1.0 would find agent 1.
            listed = tuple(map(noise.checked_id, listed))
        try:
            rows = np.fromiter(map(self._rows.__getitem__, listed), np.intp, len(listed))
        except KeyError:
            unknown = [each for each in listed if each not in self._rows]
            raise InputError(f"The group lacks the ids {brief(unknown)}. Add them first.", unknown) from None
        _refuse_repeats(listed)
        return listed, rows


def _listed(ids: Any) -> tuple[Any, ...]:
    if isinstance(ids, np.ndarray):
        ids = ids.tolist()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InputError(f"ids is {brief(ids)}, but must be a list of ids, such as [{brief(ids)}].")
    return tuple(ids)


def _refuse_repeats(ids: Sequence[AgentId]) -> None:
    if len(set(ids)) != len(ids):
        repeated = [each for each, count in Counter(ids).items() if count > 1]
        raise InputError(f"The ids {brief(repeated)} are repeated. Name each agent once.", repeated)
