"""A loaded policy, and `load`."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlserve_runtime.agent import Agent
from rlserve_runtime.decision import Decision
from rlserve_runtime.errors import InputError
from rlserve_runtime.executor import Executor, open_executor
from rlserve_runtime.group import Group
from rlserve_runtime.noise import AgentId, checked_counter, checked_id, checked_seed
from rlserve_runtime.options import Options, checked_options
from rlserve_runtime.policy_file import Source, read_policy_file
from rlserve_runtime.stepper import Stepper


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
        options = checked_options(self._executor, deterministic, temperature, epsilon, extras)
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
        options = checked_options(self._executor, deterministic, temperature, epsilon, extras)
        if isinstance(ids, int | np.integer):
            ids = range(checked_counter("The number of agents", ids))
        return Group(self._executor, options, checked_seed(seed), ids, checked_counter("t", t))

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
        options = checked_options(self._executor, deterministic, temperature, epsilon, extras)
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


def load(source: Source, *, device: str = "cpu", engine: str = "auto", threads: int = 1, verify: bool = True) -> Policy:
    """Opens a policy: an ONNX file or its bytes, or a SavedModel folder.

    Args:
        device: "cpu", or "auto" to let rlserve choose.
        engine: "onnxruntime" for ONNX, "tensorflow" for a SavedModel, or "auto" for whichever fits.
        threads: How many threads one onnxruntime call may use. TensorFlow keeps its own pool.
        verify: Check the checksum, and replay the file's reference trajectory here.

    Raises:
        InvalidModelError: The file is damaged, or is not a policy.
        IncompatibleModelError: It is in a format that this release does not read.
        DeviceError: The device or engine cannot run it.
    """
    file = read_policy_file(source, verify=verify)
    return Policy(open_executor(file, device=device, engine=engine, threads=threads, verify=verify))
