"""Agents and groups that log each decision. They are subclasses, so that the others pay nothing for it."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rlserve_runtime import inputs
from rlserve_runtime.agent import Agent, restore_agent
from rlserve_runtime.arrays import Array
from rlserve_runtime.decision import Decision
from rlserve_runtime.decision_log import DecisionLog, open_log
from rlserve_runtime.errors import InputError
from rlserve_runtime.executor import Executor
from rlserve_runtime.group import Group
from rlserve_runtime.handover import StateChoice
from rlserve_runtime.noise import AgentId
from rlserve_runtime.options import Knobs, knobs_by_row, override
from rlserve_runtime.snapshot import Snapshot
from rlserve_runtime.stateless import Outcome, Rows, leaves

if TYPE_CHECKING:
    from rlserve_runtime.compatibility.report import Report
    from rlserve_runtime.policy import Policy


def with_log(actor: Agent | Group, path: str | os.PathLike[str], state: StateChoice) -> Any:
    """Takes over from a new agent or group, or one restored with `state`. A swap keeps the log, and a copy has none."""
    logged: _Logging = object.__new__(LoggedAgent if isinstance(actor, Agent) else LoggedGroup)
    vars(logged).update(vars(actor), _log=open_log(path), _were_reset=set())
    logged._note_handover(logged._ids, state)
    return logged


class _Logging:
    """What logged agents and groups share. `_were_reset` has those whose next line is to say so."""

    _executor: Executor
    _ids: Any
    _log: DecisionLog
    _were_reset: set[AgentId]

    def swap(self, new: "Policy", *, state: StateChoice = None, waivers: Mapping[str, str] | None = None) -> "Report":
        report: Report = super().swap(new, state=state, waivers=waivers)  # type: ignore[misc]
        self._note_handover(self._ids, state)
        return report

    def _note_handover(self, ids: Iterable[AgentId], state: StateChoice) -> None:
        if state == "reset" and self._executor.manifest.state:
            self._were_reset.update(ids)


class LoggedAgent(_Logging, Agent):
    def act(
        self, obs: Any, mask: Any = None, *, temperature: float | None = None, epsilon: float | None = None
    ) -> Decision:
        before = _detached(self._snapshot())
        decision = super().act(obs, mask, temperature=temperature, epsilon=epsilon)
        try:
            knobs = override(self._options.knobs, temperature, epsilon, None)
            _write(self._log, self._executor, before, knobs, obs, mask, [bool(self._were_reset)], decision)
        except BaseException:
            vars(self).update(vars(restore_agent(self._executor, before, None)))
            raise
        self._were_reset.clear()
        return decision

    def reset(self) -> None:
        super().reset()
        self._were_reset.add(self.id)


class LoggedGroup(_Logging, Group):
    def act(
        self,
        obs: Any,
        mask: Any = None,
        *,
        ids: Iterable[AgentId] | None = None,
        reset: Any = None,
        temperature: Any = None,
        epsilon: Any = None,
        on_device: bool = False,
    ) -> Decision:
        if on_device:
            raise InputError("A log needs the results on the host. Leave out on_device, or the log.")
        before = _detached(self._snapshot(ids))
        acting = before.header.ids
        decision = super().act(
            obs, mask, ids=None if ids is None else acting, reset=reset, temperature=temperature, epsilon=epsilon
        )
        try:
            start, resets = _detached(before), [each in self._were_reset for each in acting]
            for row in () if reset is None else inputs.checked_resets(reset, acting).tolist():
                resets[row] = True
                for state in start.state.values():
                    state[row] = 0
            knobs = knobs_by_row(self._executor, self._options, before.records, acting)
            knobs = override(knobs, temperature, epsilon, acting)
            _write(self._log, self._executor, start, knobs, obs, mask, resets, decision)
        except BaseException:
            self._go_back(before)
            raise
        self._were_reset.difference_update(acting)
        return decision

    def reset(self, ids: Iterable[AgentId] | None = None) -> None:
        chosen = self.ids if ids is None else self._find(ids)[0]
        super().reset(chosen)
        self._were_reset.update(chosen)

    def remove(self, ids: Iterable[AgentId]) -> None:
        chosen = self._find(ids)[0]
        super().remove(chosen)
        self._were_reset.difference_update(chosen)

    def _take_in(self, saved: Snapshot, choice: StateChoice) -> None:
        super()._take_in(saved, choice)
        self._note_handover(saved.header.ids, choice)

    def _go_back(self, before: Snapshot) -> None:
        self._settle()
        rows = self._find(before.header.ids)[1]
        self._t[rows] = before.records["t"]
        for index, row in enumerate(rows.tolist()):
            self._stepper.write_state(slice(row, row + 1), [each[index : index + 1] for each in before.state.values()])


def _detached(snapshot: Snapshot) -> Snapshot:
    """Its arrays may be views of buffers that the next step writes."""
    return Snapshot(snapshot.header, snapshot.records.copy(), {key: x.copy() for key, x in snapshot.state.items()})


def _write(
    log: DecisionLog,
    executor: Executor,
    start: Snapshot,
    knobs: Knobs,
    obs: Any,
    mask: Any,
    resets: list[bool],
    decision: Decision,
) -> None:
    manifest, ids = executor.manifest, start.header.ids
    if not ids:
        return

    def as_rows(write: Any, entry: Any, value: Any, shape: tuple[int, ...], dtype: str) -> Array:
        out = np.empty((len(ids), *shape), dtype)
        write(entry, value, out[0, ...] if start.header.kind == "agent" else out, ids)
        return out

    discrete = manifest.discrete_actions
    observations = zip(manifest.observations, leaves(executor.observation_layout, obs, "obs"), strict=True)
    masks = zip(discrete, inputs.masks_by_action(discrete, mask), strict=True)
    actions = zip(manifest.actions, leaves(executor.action_layout, decision.action, "action"), strict=True)
    rows = Rows(
        seeds=start.records["seed"].tolist(),
        ids=ids,
        t=start.records["t"].tolist(),
        knobs=knobs,
        state=list(start.state.values()),
        obs=[as_rows(inputs.write_observation, e, x, e.shape, e.tensor_type.dtype) for e, x in observations],
        masks={a.name: as_rows(inputs.write_mask, a, x, (a.choices,), "bool") for a, x in masks if x is not None},
    )
    taken = [np.reshape(value, (len(ids), *action.shape)) for action, value in actions]
    log.write(manifest, rows, resets, Outcome(taken, np.reshape(decision.log_prob, len(ids)), [], {}))
