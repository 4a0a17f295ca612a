"""Moves running agents to another policy, for `swap` and `restore`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import IncompatibleModelError, InputError
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.format.snapshot import Snapshot
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import brief

if TYPE_CHECKING:
    from rlserve_runtime.compatibility.report import Report

StateChoice = Literal["reset", "keep"] | None


class Successor(Protocol):
    """Stands for `Policy`, which agent.py and group.py cannot import without a cycle."""

    _verified: VerifiedPolicy

    def restore(self, snapshot: bytes) -> object: ...


def checked_successor(
    old: VerifiedPolicy, new: Successor, extras: tuple[str, ...], waivers: Mapping[str, str] | None
) -> tuple[VerifiedPolicy, "Report"]:
    """Returns the new policy and a report of the differences. Raises if a difference would break the caller."""
    from rlserve_runtime.acting.successor import against_policy
    from rlserve_runtime.compatibility.compare import require_fit
    from rlserve_runtime.compatibility.report import checked_waivers

    verified = getattr(new, "_verified", None)
    if not isinstance(verified, VerifiedPolicy) or not hasattr(new, "restore"):
        raise InputError(f"swap takes a Policy, not a {type(new).__name__}. Open it with rlserve.load first.")
    findings = against_policy(old.file, verified, extras)
    return verified, require_fit(verified.file.name, "the running policy", findings, checked_waivers(waivers))


def carried_state(snapshot: Snapshot, new: Manifest, choice: StateChoice) -> list[Array]:
    """Returns the state that the agents continue with under `new`, in the order of that manifest.

    An agent is in mid-episode when its state is not all zeros. For other agents, "reset" and "keep" do the same.
    """
    if choice not in (None, "reset", "keep"):
        raise InputError(f"state is {brief(choice)}, but must be 'reset' or 'keep'.")
    header, count, states = snapshot.header, len(snapshot.ids), snapshot.state
    running = np.zeros(count, np.bool_)
    for state in states.values():
        running |= state.any(axis=tuple(range(1, state.ndim)))
    if choice == "reset" or not running.any():
        return [np.zeros((count, *entry.shape), np.float32) for entry in new.state]
    if header.state != new.state_shapes:
        had, needs = ({key: list(shape) for key, shape in each.items()} for each in (header.state, new.state_shapes))
        raise IncompatibleModelError(
            f"The agents' state has the shapes {had}, but policy {new.id} expects {needs}, so it cannot be kept. "
            "Pass state='reset', or let the episodes finish on the old policy."
        )
    if choice is None and header.policy_id != new.id:
        raise IncompatibleModelError(
            f"{running.sum()} of {count} agents are in mid-episode, with state that policy {header.policy_id} made. "
            f"It may mean nothing to policy {new.id}. Pass state='reset' or state='keep', or let the episodes finish."
        )
    return [states[entry.tensor] for entry in new.state]


def clears_state(new: Manifest, choice: StateChoice) -> bool:
    """Whether a log counts the change of policy as a reset."""
    return choice == "reset" and bool(new.state)
