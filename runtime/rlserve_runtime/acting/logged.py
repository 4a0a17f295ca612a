"""Agents and groups that log each decision. They are subclasses, so that the others pay nothing for it."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rlserve_runtime.acting.agent import Agent, restore_agent
from rlserve_runtime.acting.batch import BatchInputs, BatchOutputs, leaves
from rlserve_runtime.acting.group import Group
from rlserve_runtime.acting.log import DecisionLog, open_log
from rlserve_runtime.acting.swap import StateChoice
from rlserve_runtime.engines import inputs
from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.engines.options import Knobs, knobs_by_row, override
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.noise import AgentId
from rlserve_runtime.format.snapshot import Snapshot
from rlserve_runtime.support.arrays import Array

if TYPE_CHECKING:
    from rlserve_runtime.acting.policy import Policy
    from rlserve_runtime.compatibility.report import Report


def with_log(actor: Agent | Group, path: str | os.PathLike[str], state: StateChoice) -> Any:
    """Takes over from a new agent or group, or one restored with `state`. A swap keeps the log, and a copy has none."""
    logged: _Logging = object.__new__(LoggedAgent if isinstance(actor, Agent) else LoggedGroup)
    vars(logged).update(vars(actor), _log=open_log(path), _were_reset=set())
    logged._note_handover(logged._ids, state)
    return logged


class _Logging:
    """What logged agents and groups share. `_were_reset` has those whose next line is to say so."""

    _verified: VerifiedPolicy
    _ids: Any
    _log: DecisionLog
    _were_reset: set[AgentId]

    def swap(self, new: "Policy", *, state: StateChoice = None, waivers: Mapping[str, str] | None = None) -> "Report":
        report: Report = super().swap(new, state=state, waivers=waivers)  # type: ignore[misc]
        self._note_handover(self._ids, state)
        return report

    def _note_handover(self, ids: Iterable[AgentId], state: StateChoice) -> None:
        if state == "reset" and self._verified.manifest.state:
            self._were_reset.update(ids)


class LoggedAgent(_Logging, Agent):
    def act(
        self, obs: Any, mask: Any = None, *, temperature: float | None = None, epsilon: float | None = None
    ) -> Decision:
        before = _detached(self._snapshot())
        decision = super().act(obs, mask, temperature=temperature, epsilon=epsilon)
        try:
            knobs = override(self._options.knobs, temperature, epsilon, None)
            _write(self._log, self._verified, before, knobs, obs, mask, [bool(self._were_reset)], decision)
        except BaseException:
            vars(self).update(vars(restore_agent(self._verified, before, None)))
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
            knobs = knobs_by_row(self._verified, self._options, before.records, acting)
            knobs = override(knobs, temperature, epsilon, acting)
            _write(self._log, self._verified, start, knobs, obs, mask, resets, decision)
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
    verified: VerifiedPolicy,
    start: Snapshot,
    knobs: Knobs,
    obs: Any,
    mask: Any,
    resets: list[bool],
    decision: Decision,
) -> None:
    manifest, ids = verified.manifest, start.header.ids
    if not ids:
        return

    def as_rows(write: Any, entry: Any, value: Any, shape: tuple[int, ...], dtype: str) -> Array:
        out = np.empty((len(ids), *shape), dtype)
        write(entry, value, out[0, ...] if start.header.kind == "agent" else out, ids)
        return out

    discrete = manifest.discrete_actions
    observations = zip(manifest.observations, leaves(verified.observation_layout, obs, "obs"), strict=True)
    masks = zip(discrete, inputs.masks_by_action(discrete, mask), strict=True)
    actions = zip(manifest.actions, leaves(verified.action_layout, decision.action, "action"), strict=True)
    rows = BatchInputs(
        seeds=start.records["seed"].tolist(),
        ids=ids,
        t=start.records["t"].tolist(),
        knobs=knobs,
        state=list(start.state.values()),
        obs=[as_rows(inputs.write_observation, e, x, e.shape, e.tensor_type.dtype) for e, x in observations],
        masks={a.name: as_rows(inputs.write_mask, a, x, (a.choices,), "bool") for a, x in masks if x is not None},
    )
    taken = [np.reshape(value, (len(ids), *action.shape)) for action, value in actions]
    log.write(manifest, rows, resets, BatchOutputs(taken, np.reshape(decision.log_prob, len(ids)), [], {}))
