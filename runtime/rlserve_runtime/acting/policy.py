"""A loaded policy, and `load`."""

import copy
import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from rlserve_runtime.acting import unseeded
from rlserve_runtime.acting.agent import Agent, restore_agent
from rlserve_runtime.acting.group import Group, restore_group
from rlserve_runtime.acting.log import DecisionLog, open_log
from rlserve_runtime.acting.swap import StateChoice
from rlserve_runtime.engines import Stepper
from rlserve_runtime.engines.decision import Decision
from rlserve_runtime.engines.options import ResolvedOptions, requested_options, resolve
from rlserve_runtime.engines.select import open_verified
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.noise import AgentId, checked_counter, checked_id, checked_seed
from rlserve_runtime.format.policy_file import PolicyFile, Source, read_policy_file
from rlserve_runtime.format.snapshot import decode

if TYPE_CHECKING:
    from rlserve_runtime.format.spec import SpecSource

LogPath = str | os.PathLike[str]


class Policy:
    """A loaded policy, made by `load`. It is immutable, and safe to share between threads."""

    def __init__(self, verified: VerifiedPolicy) -> None:
        self._verified = verified
        self._idle: dict[tuple[str, ...], list[Stepper]] = {}  # Idle steppers, which `decide` reuses.

    @property
    def manifest(self) -> dict[str, Any]:
        """A copy of the file's manifest, as JSON data."""
        return copy.deepcopy(self._verified.file.document)

    @property
    def device(self) -> str:
        return self._verified.engine.device

    @property
    def engine(self) -> str:
        return self._verified.engine.name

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
        log: LogPath | None = None,
    ) -> Agent:
        """Returns an agent at the start of an episode. By default it samples with the manifest's `defaults`.

        The same seed, id and `t` give the same noise. So reuse the agent: a new agent for each
        request would draw the same random numbers every time.

        Args:
            seed: None picks a random seed, which `.seed` shows. A copy or a forked process then picks a new one.
            id: A string, or an integer from 0 to 2**53 - 1. Agents with different ids get independent noise.
            t: The number of the first decision.
            deterministic: Temperature 0 and epsilon 0.
            extras: Names from the manifest's `extras`, to compute on every decision.
            log: A file to append each decision to, for `rlserve replay`, `eval --logs` and `train --logs`.
        """
        options = resolve(self._verified.manifest, requested_options(deterministic, temperature, epsilon, extras))
        agent = self._agent(options, self._verified.stepper(options, None), seed, id, t, log)
        return unseeded.track(agent) if seed is None else agent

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
        log: LogPath | None = None,
    ) -> Group:
        """Returns a group of agents that act in one batch. `ids` is their ids, or a count N for 0 to N - 1.

        The other arguments are those of `agent`, and each member acts as that agent would alone.
        """
        options = resolve(self._verified.manifest, requested_options(deterministic, temperature, epsilon, extras))
        if isinstance(ids, int | np.integer):
            ids = range(checked_counter("The number of agents", ids))
        group = Group(self._verified, options, checked_seed(seed), self._opened(log))
        group.add(ids, t=t)
        return unseeded.track(group) if seed is None else group

    def restore(self, snapshot: bytes, *, state: StateChoice = None, log: LogPath | None = None) -> Any:
        """Recreates the `Agent` or `Group` that made this snapshot. It continues exactly as the original would.

        Args:
            state: "reset" or "keep". It is needed when another policy made the snapshot in mid-episode.
            log: The same as for `agent`. A snapshot does not store the log's path.

        Raises:
            InputError: The snapshot is damaged.
            IncompatibleModelError: The state comes from another policy, and `state` does not say what to do.
        """
        saved = decode(snapshot)
        return (restore_agent if saved.header.kind == "agent" else restore_group)(
            self._verified, saved, state, self._opened(log)
        )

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
        log: LogPath | None = None,
    ) -> Decision:
        """Makes one decision with a policy that has no recurrent state. Any thread may call it.

        `id` should be unique to the decision, such as a request id: it is what makes the noise differ. The seed is 0
        unless one is given, so a retry is the same decision in any process.
        """
        if self._verified.manifest.state:
            raise InputError(
                "This policy is recurrent, and decide() would forget its state after each call. "
                "Keep a policy.agent() or a policy.group() for the episode."
            )
        options = resolve(self._verified.manifest, requested_options(deterministic, temperature, epsilon, extras))
        idle = self._idle.setdefault(options.extras, [])
        try:
            stepper = idle.pop()
        except IndexError:
            stepper = self._verified.stepper(options, None)
        try:
            return self._agent(options, stepper, 0 if seed is None else seed, id, t, log).act(obs, mask)
        finally:
            idle.append(stepper)

    def __repr__(self) -> str:
        return f"<rlserve.Policy {self._verified.manifest.id} on {self.engine} ({self.device})>"

    def _agent(
        self, options: ResolvedOptions, stepper: Stepper, seed: int | None, id: AgentId, t: int, log: LogPath | None
    ) -> Agent:
        return Agent(
            self._verified,
            options,
            stepper,
            checked_seed(seed),
            checked_id(id),
            checked_counter("t", t),
            self._opened(log),
        )

    def _opened(self, log: LogPath | None) -> DecisionLog | None:
        if log is not None and (weights := self._verified.weights) != "float32":
            raise InputError(f"The file could not replay a log of {weights} weights. Leave out one or the other.")
        return None if log is None else open_log(log)


def file_of(policy: Policy) -> PolicyFile:
    """Returns the policy's file, for rlserve's own commands, which need the typed manifest."""
    return policy._verified.file


def verified_of(policy: Policy) -> VerifiedPolicy:
    return policy._verified


def load(
    source: Source,
    *,
    device: str = "cpu",
    engine: str = "auto",
    threads: int = 1,
    expect: "SpecSource | None" = None,
    verify: bool = True,
    tf32: bool = False,
    weights: str = "float32",
) -> Policy:
    """Opens a policy: an ONNX file or its bytes, or a SavedModel folder.

    Args:
        device: "cpu", "cuda", "cuda:N" or "webgpu". "auto" chooses a device, and prefers a GPU.
        engine: "auto" for the fastest that fits. Else "native" (CPU), "fused" (CUDA) or "onnxruntime" for ONNX, and
            "tensorflow" for a SavedModel.
        threads: How many threads one call may use. TensorFlow keeps its own pool.
        expect: A contract, as a path or a dict. A policy that breaks it is refused.
        verify: Check the checksum, and replay the file's reference trajectory here.
        tf32: Let onnxruntime or TensorFlow round the inputs of matrix products to 10 bits on CUDA, for speed.
        weights: "float16" or "int8" rounds them on the native engine. That is faster, and moves the actions a little.

    Raises:
        InvalidModelError: The file is damaged, or is not a policy.
        IncompatibleModelError: It is in a format that this release does not read, or it breaks `expect`.
        DeviceError: The device or engine cannot run it.
    """
    file = read_policy_file(source, verify=verify)
    if expect is not None:
        _require_contract(file, expect)
    verified = open_verified(
        file, device=device, engine=engine, threads=threads, verify=verify, tf32=tf32, weights=weights
    )
    return Policy(verified)


def _require_contract(file: PolicyFile, expect: "SpecSource") -> None:
    from rlserve_runtime.compatibility.compare import against_contract, read_contract, require_fit

    contract = read_contract(expect)
    report = require_fit(file.name, "the contract", against_contract(contract, file.manifest), contract.waivers)
    for finding in report.findings:
        if finding.level == "warning" and not finding.waived:
            warnings.warn(f"{file.name}: {finding}", stacklevel=3)
