"""A loaded policy, and `load`."""

import copy
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from rlserve_runtime.agent import Agent, restore_agent
from rlserve_runtime.decision import Decision
from rlserve_runtime.errors import InputError
from rlserve_runtime.executor import Executor, open_executor
from rlserve_runtime.group import Group, restore_group
from rlserve_runtime.handover import StateChoice
from rlserve_runtime.noise import AgentId, checked_counter, checked_id, checked_seed
from rlserve_runtime.options import Options, grant, wishes_of
from rlserve_runtime.policy_file import PolicyFile, Source, read_policy_file
from rlserve_runtime.snapshot import decode
from rlserve_runtime.stepper import Stepper

if TYPE_CHECKING:
    from rlserve_runtime.spec import SpecSource


class Policy:
    """Made by `load`. It is immutable, and safe to share between threads."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._idle: dict[tuple[str, ...], list[Stepper]] = {}  # Buffers that `decide` uses again.

    @property
    def manifest(self) -> dict[str, Any]:
        """A copy of the file's manifest, as JSON data."""
        return copy.deepcopy(self._executor.file.document)

    @property
    def device(self) -> str:
        return self._executor.engine.device

    @property
    def engine(self) -> str:
        return self._executor.engine.name

    def agent(
        self,
        seed: int | None = None,
        *,
        id: AgentId = 0,
        t: int = 0,
        deterministic: bool = False,
        temperature: float | None = None,
        epsilon: float | None = None,
        extras: Iterable[str] = (),
    ) -> Agent:
        """An agent at the start of an episode. It samples as the manifest's `defaults` say, unless told.

        The same seed, id and `t` give the same noise. So keep an agent for as long as it lives: a new
        one for each request would make the same draw every time.

        Args:
            seed: None picks one, which `.seed` shows.
            id: A string, or a whole number below 2**53. Agents with other ids get independent noise.
            t: The number of the first decision.
            deterministic: Temperature 0 and epsilon 0.
            extras: Names from the manifest's `extras`, to compute on every decision.
        """
        options = grant(self._executor, wishes_of(deterministic, temperature, epsilon, extras))
        return self._agent(options, Stepper(self._executor, options, None), seed, id, t)

    def group(
        self,
        ids: int | Iterable[AgentId],
        seed: int | None = None,
        *,
        t: int = 0,
        deterministic: bool = False,
        temperature: float | None = None,
        epsilon: float | None = None,
        extras: Iterable[str] = (),
    ) -> Group:
        """Agents that act in one batch. `ids` is their ids, or a count for the ids 0, 1, and so on.

        The other arguments are those of `agent`, and each member acts as that agent would alone.
        """
        options = grant(self._executor, wishes_of(deterministic, temperature, epsilon, extras))
        if isinstance(ids, int | np.integer):
            ids = range(checked_counter("The number of agents", ids))
        group = Group(self._executor, options, checked_seed(seed))
        group.add(ids, t=t)
        return group

    def restore(self, snapshot: bytes, *, state: StateChoice = None) -> Any:
        """The `Agent` or `Group` that made this snapshot, to go on as it would have.

        Args:
            state: "reset" or "keep". It is needed when another policy made the snapshot in mid-episode.

        Raises:
            InputError: The snapshot is damaged.
            IncompatibleModelError: Its state is another policy's, and `state` does not say what to do.
        """
        saved = decode(snapshot)
        return (restore_agent if saved.header.kind == "agent" else restore_group)(self._executor, saved, state)

    def decide(
        self,
        obs: Any,
        mask: Any = None,
        *,
        id: AgentId,
        seed: int | None = None,
        t: int = 0,
        deterministic: bool = False,
        temperature: float | None = None,
        epsilon: float | None = None,
        extras: Iterable[str] = (),
    ) -> Decision:
        """One decision of a policy without state, from any thread.

        `id` should be unique to the decision, such as a request id: it is what makes the noise differ.
        """
        if self._executor.manifest.state:
            raise InputError(
                "This policy is recurrent, and decide() would forget its state after each call. "
                "Keep a policy.agent() or a policy.group() for the episode."
            )
        options = grant(self._executor, wishes_of(deterministic, temperature, epsilon, extras))
        idle = self._idle.setdefault(options.extras, [])
        try:
            stepper = idle.pop()
        except IndexError:
            stepper = Stepper(self._executor, options, None)
        try:
            return self._agent(options, stepper, seed, id, t).act(obs, mask)
        finally:
            idle.append(stepper)

    def __repr__(self) -> str:
        return f"<rlserve.Policy {self._executor.manifest.id} on {self.engine} ({self.device})>"

    def _agent(self, options: Options, stepper: Stepper, seed: int | None, id: AgentId, t: int) -> Agent:
        return Agent(self._executor, options, stepper, checked_seed(seed), checked_id(id), checked_counter("t", t))


def file_of(policy: Policy) -> PolicyFile:
    """For rlserve's own commands, which want the typed manifest."""
    return policy._executor.file


def load(
    source: Source,
    *,
    device: str = "cpu",
    engine: str = "auto",
    threads: int = 1,
    expect: "SpecSource | None" = None,
    verify: bool = True,
) -> Policy:
    """Opens a policy: an ONNX file or its bytes, or a SavedModel folder.

    Args:
        device: "cpu", or "auto" to let rlserve choose.
        engine: "onnxruntime" for ONNX, "tensorflow" for a SavedModel, or "auto" for whichever fits.
        threads: How many threads one onnxruntime call may use. TensorFlow keeps its own pool.
        expect: A contract, as a path or a dict. A policy that breaks it is refused.
        verify: Check the checksum, and replay the file's reference trajectory here.

    Raises:
        InvalidModelError: The file is damaged, or is not a policy.
        IncompatibleModelError: It is in a format that this release does not read, or it breaks `expect`.
        DeviceError: The device or engine cannot run it.
    """
    file = read_policy_file(source, verify=verify)
    if expect is not None:
        _require_contract(file, expect)
    return Policy(open_executor(file, device=device, engine=engine, threads=threads, verify=verify))


def _require_contract(file: PolicyFile, expect: "SpecSource") -> None:
    from rlserve_runtime.compatibility.compare import against_contract, read_contract, require_fit

    contract = read_contract(expect)
    report = require_fit(file.name, "the contract", against_contract(contract, file.manifest), contract.waivers)
    for finding in report.findings:
        if finding.level == "warning" and not finding.waived:
            warnings.warn(f"{file.name}: {finding}", stacklevel=3)
