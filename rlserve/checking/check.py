"""`rlserve.check`: checks that a policy is undamaged, and compatible with the code that calls it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlserve.checking.drift import DriftSettings, drift_settings, measure
from rlserve.checking.value import Paths, compare_values, value_settings
from rlserve.training.checkpoints.run_folder import checkpoint_at
from rlserve_runtime.acting.policy import Policy, file_of, verified_of
from rlserve_runtime.acting.successor import against_policy
from rlserve_runtime.compatibility.compare import (
    against_contract,
    is_contract,
    read_contract,
)
from rlserve_runtime.compatibility.report import Finding, Report, checked_waivers, found, judged
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.engines.select import checked_device, open_engine, open_verified
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import DeviceError, IncompatibleModelError, InputError, InvalidModelError
from rlserve_runtime.format.policy_file import PolicyFile, Source, read_policy_file
from rlserve_runtime.format.spec import Spec, SpecSource
from rlserve_runtime.support.extras import prepare_tensorflow, require_extra


@dataclass
class _Progress:
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    drift: dict[str, float] = field(default_factory=dict)

    def add(self, checked: str, measured: Mapping[str, float], findings: Iterable[Finding]) -> None:
        self.checked.append(checked)
        self.drift |= measured
        self.findings += findings


def check(
    file: Source | Policy,
    against: Source | SpecSource | Policy | None = None,
    *,
    env: Any = None,
    drift: bool | Mapping[str, Any] = False,
    strict: bool = False,
    waivers: Mapping[str, str] | None = None,
    spec: SpecSource | None = None,
    device: str = "cpu",
    robot: str | os.PathLike[str] | None = None,
    logs: Paths | None = None,
    rewards: Paths | None = None,
    log_settings: Mapping[str, Any] | None = None,
) -> Report:
    """Checks that a policy is undamaged and replays on this machine, and reports differences that affect a caller.

    A damaged or incompatible policy is a finding. An error is raised only when the check itself cannot run.

    Args:
        file: A policy's path or bytes, a loaded policy, or a training run or checkpoint.
        against: An older policy, or a contract as a path or a dict.
        env: A Gymnasium id, or a function that makes an environment, whose spaces it must fit.
        drift: True, or a dict of settings (docs/check.md), to compare its behaviour with the older policy's.
        strict: Fail on warnings too.
        waivers: A reason for each rule, by id, whose findings are accepted.
        spec: For a checkpoint, the spec that it will be exported with.
        device: Where it must also load and replay. It is an error if this machine lacks that device.
        robot: An MJCF or URDF file. The policy must walk on it in MuJoCo, and about as well as the older policy.
        logs, rewards: Decision logs and their rewards. They must be able to judge the policy, and must not show that
            it earns significantly less than the older one.
        log_settings: How to read the rewards, and the `epsilon` or `temperature` of both policies (docs/check.md).
    """
    waived, device = checked_waivers(waivers), checked_device(device)
    old: Spec | PolicyFile | None = None
    if against is not None:
        old = read_contract(against) if is_contract(against) else _policy_file(against)  # type: ignore[arg-type]
    waived = old.waivers | waived if isinstance(old, Spec) else waived
    settings = drift_settings(drift)
    if settings and not isinstance(old, PolicyFile):
        raise InputError("--drift compares two policies. Pass the older one with --against.")
    on_log = value_settings(logs, rewards, log_settings)
    if on_log and not isinstance(old, PolicyFile):
        raise InputError(
            "--logs compares two policies. Pass the older one with --against, or estimate one with `eval --logs`."
        )

    name = os.fspath(file) if isinstance(file, str | os.PathLike) else "The policy"
    progress = _Progress()
    source = _exported(file, spec, progress)
    policy = None if source is None else _opened(source, progress)
    if policy:
        manifest = file_of(policy).manifest
        if manifest.source.get("step") == 0:
            progress.findings.append(found(Rule.POLICY_UNTRAINED, "source.step"))
        if device != "cpu":
            _try_on(device, file_of(policy), progress)
        if isinstance(old, Spec):
            progress.findings += against_contract(old, manifest)
        elif old:
            progress.findings += against_policy(old, verified_of(policy))
        if old:
            unnamed = "the contract" if isinstance(old, Spec) else "the older policy"
            named = against if isinstance(against, str | os.PathLike) else unnamed
            progress.checked.append(f"against {named}")
        older = _on_reference_engine(old) if isinstance(old, PolicyFile) and (settings or robot) else None
        if env is not None or settings:
            _play(policy, env, older, settings, progress)
        if robot:
            _walk(policy, Path(robot), older, progress)
        if on_log and isinstance(old, PolicyFile):
            progress.add("value", *compare_values(open_verified(old), open_verified(file_of(policy)), on_log))
    findings = judged(progress.findings, waived if policy else {})
    return Report(name, findings, strict, tuple(progress.checked), progress.drift)


def _policy_file(source: Source | Policy) -> PolicyFile:
    if not isinstance(source, Policy):
        return read_policy_file(source)
    if (weights := verified_of(source).weights) != "float32":
        raise InputError(f"`check` is for a file, and would not see these {weights} weights. `compile` measures them.")
    loaded = file_of(source)  # It may have been loaded without its checksum.
    return dataclasses.replace(read_policy_file(loaded.content), name=loaded.name)


def _exported(file: Source | Policy, spec: SpecSource | None, progress: _Progress) -> Source | Policy | None:
    """Exports a checkpoint and returns the bytes, or None if that fails. Any other source is returned as it is."""
    prefix = checkpoint_at(Path(file)) if isinstance(file, str | os.PathLike) else None
    if prefix is None:
        if spec is not None:
            raise InputError("--spec is for checking a checkpoint. To compare with a contract, use --against.")
        return file
    prepare_tensorflow("Checking a checkpoint")
    from rlserve.checking.checkpoints import try_checkpoint

    findings, exported = try_checkpoint(prefix, spec)
    if prefix.name == "ckpt-0" and isinstance(file, str | os.PathLike) and Path(file).is_dir():
        findings.append(found(Rule.EXPORT_FAILED, "checkpoint", detail="The run is untrained. Go on with --resume."))
    progress.findings += findings
    progress.checked += ["resume", "export"]
    return exported


def _opened(source: Source | Policy, progress: _Progress) -> Policy | None:
    """Loads the policy with the same steps as `load`, and reports a failure under the rule of the step that failed."""
    progress.checked.append("file")
    rule = Rule.FILE_DAMAGED
    try:
        file = _policy_file(source)
        rule = Rule.GRAPH_MISMATCH
        verified = VerifiedPolicy(file, open_engine(file), verify=True)
        rule = Rule.REPLAY_FAILED
        progress.checked.append("replay")
        verified.replay()
        policy = Policy(verified)
        _replay_usual_calls(policy)
    except (InvalidModelError, IncompatibleModelError) as error:
        rule = Rule.FORMAT_UNSUPPORTED if isinstance(error, IncompatibleModelError) else rule
        progress.findings.append(found(rule, "file", detail=str(error)))
        return None
    return policy


def _try_on(device: str, file: PolicyFile, progress: _Progress) -> None:
    from rlserve_runtime.engines.gpu.discovery import require_gpu

    # A missing device is not the file's fault, so it is raised as an error and is not a finding.
    if isinstance(file.content, bytes):
        require_gpu(device)
    else:
        open_engine(file, device=device)
    progress.checked.append(f"on {device}")
    try:
        _replay_usual_calls(Policy(open_verified(file, device=device)))
    except DeviceError as error:
        progress.findings.append(found(Rule.DEVICE_UNSUPPORTED, "file", detail=str(error)))


def _replay_usual_calls(policy: Policy) -> None:
    policy.agent(), policy.agent(deterministic=True)  # Each replays the pruned graph that it would run.


def _on_reference_engine(file: PolicyFile) -> Policy:
    """Opens the older policy as the new one is opened, since another engine's rounding would count as drift."""
    verified = VerifiedPolicy(file, open_engine(file), verify=True)
    verified.replay()
    return Policy(verified)


def _walk(policy: Policy, robot: Path, old: Policy | None, progress: _Progress) -> None:
    require_extra("mujoco", "Checking on a robot")
    from rlserve.checking.walking import compare_walks

    progress.add(f"on {robot}", *compare_walks(robot, old, policy))


def _play(policy: Policy, env: Any, old: Policy | None, settings: DriftSettings | None, progress: _Progress) -> None:
    """Runs the checks that need an environment or recorded observations."""
    with contextlib.ExitStack() as stack:
        opened = None
        if env is not None or not (settings and settings.observations):
            require_extra("gym", "Checking against an environment")
            from rlserve.environments import from_factory, policy_env
            from rlserve.environments.contract import against_env

            # With no environment named, drift is measured on the one that the older policy was trained on.
            origin = file_of(old if env is None and old else policy)
            label, opened = (
                ("the environment", from_factory(env))
                if callable(env)
                else policy_env(origin.manifest, origin.name, env)
            )
            stack.callback(opened.close)
            progress.findings += [
                each for each in against_env(opened, file_of(policy).manifest) if each not in progress.findings
            ]
            progress.checked.append(f"against {label}")
        if settings and old:
            progress.add("drift", *measure(old, policy, opened, settings))
