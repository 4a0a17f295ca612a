"""Conformance vectors: inputs for a policy, and the results that any host must give. See docs/format.md."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlserve.checking.recordings import typical_observations
from rlserve_exporters import atomic
from rlserve_exporters.destination import require_marked
from rlserve_exporters.verification.trajectory import SourcePolicy, draw_inputs, near_ties
from rlserve_runtime.engines.select import open_verified
from rlserve_runtime.engines.verified import VerifiedPolicy, run_once
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import noise
from rlserve_runtime.format.manifest import ACTION, MASK, NEXT_STATE, OBSERVATION, STATE, Action
from rlserve_runtime.format.policy_file import read_policy_file
from rlserve_runtime.support.arrays import Array, all_finite

VERSION = 1
TOLERANCE = 1e-5

IDS = (0, 2**53 - 1, "player-é")
"""Agent ids that test the edge cases: the smallest, the largest, and non-ASCII text."""

_CASES = {
    "default": {},
    "deterministic": {"temperature": 0.0, "epsilon": 0.0},
    "exploring": {"temperature": 0.7, "epsilon": 0.1},
}
_FIRST_T = 2**32 - 50  # So that a host that counts in 32 bits fails.
_RESET_CHANCE = 0.04
_TIE_MARGIN = 2e-5
_ATTEMPTS = 20


def write_vectors(path: Path, folder: Path, *, steps: int, seed: int) -> list[Path]:
    """Writes a file for each sampling mode that the policy has, and returns their paths."""
    file = read_policy_file(path)
    engine = "tensorflow" if isinstance(file.content, Path) else "onnxruntime"
    verified, manifest = open_verified(file, engine=engine), file.manifest
    head = {"vectors_version": VERSION, "policy_id": manifest.id, "seed": noise.checked_seed(seed), "ids": IDS}
    head |= {"t": _FIRST_T, "tolerance": {action.name: _tolerance(action) for action in manifest.actions}}
    texts = {}
    for case, requested in _CASES.items():
        sampling = {name: value for name, value in requested.items() if name in manifest.sampling}
        if sampling or case == "default":
            lines = (json.dumps(each, separators=(",", ":")) for each in _steps(verified, sampling, steps, seed))
            texts[folder / f"{case}.json"] = (
                json.dumps(head | sampling)[:-1] + ', "steps": [\n' + ",\n".join(lines) + "\n]}\n"
            )
    for destination in texts:
        require_marked(destination, b'{"vectors_version"')
    with atomic.staging(folder / "default.json") as staging:  # A full disk must not leave a mix of old and new files.
        for destination, text in texts.items():
            (staging / destination.name).write_bytes(text.encode())
        for destination in texts:
            atomic.commit(staging / destination.name, destination)
    return list(texts)


def _steps(verified: VerifiedPolicy, sampling: Mapping[str, float], count: int, seed: int) -> Iterator[dict[str, Any]]:
    manifest, rng, rows = verified.manifest, np.random.default_rng(seed), len(IDS)
    policy, keys, typical = _whole_graph(verified), noise.agent_keys(seed, IDS), typical_observations(verified)
    state = {STATE + entry.tensor: np.zeros((rows, *entry.shape), np.float32) for entry in manifest.state}
    for number in range(count):
        reset = rng.random(rows) < _RESET_CHANCE
        for values in state.values():
            values[reset] = 0
        masks = [action for action in manifest.discrete_actions if action.masked or number % 2]
        fixed = {MASK + a.tensor: 1.0 for a in manifest.actions if a not in masks} | manifest.sampling | dict(sampling)
        uniforms = noise.uniforms(keys, np.full(rows, _FIRST_T + number, np.int64), manifest.noise)
        inputs = (
            draw_inputs(rng, manifest, typical, fixed, rows) | state | ({"noise": uniforms} if uniforms.size else {})
        )
        # Near a tie, rounding decides the action, so those rows are drawn again.
        for attempts_left in reversed(range(_ATTEMPTS)):
            outputs = policy(inputs)
            tied = near_ties(policy, manifest, inputs, outputs, _TIE_MARGIN)
            if not tied.any() or not attempts_left:
                break
            for name, fresh in draw_inputs(rng, manifest, typical, fixed, rows).items():
                if name.startswith((OBSERVATION, MASK)):
                    inputs[name][tied] = fresh[tied]
        if not all(all_finite(outputs[name]) for name in manifest.outputs):
            raise InputError(
                f"{verified.file.name} computes NaN or infinity from made-up observations. "
                "Export it with a spec that gives their low and high."
            )
        state = {STATE + entry.tensor: outputs[NEXT_STATE + entry.tensor] for entry in manifest.state}
        yield {
            "obs": {entry.name: _rows(inputs[OBSERVATION + entry.tensor]) for entry in manifest.observations},
            "mask": {action.name: _rows(inputs[MASK + action.tensor].astype(np.uint8)) for action in masks},
            "reset": reset.tolist(),
            "noise": _rows(uniforms),
            "action": {action.name: _rows(outputs[ACTION + action.tensor]) for action in manifest.actions},
            "log_prob": [each if manifest.has_log_prob else None for each in outputs["log_prob"].tolist()],
            "near_tie": tied.tolist(),
        }


def _whole_graph(verified: VerifiedPolicy) -> SourcePolicy:
    program, types = verified.program((), verified.manifest.extras), verified.types

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs = {name: np.zeros((len(IDS), *types[name].shape), types[name].dtype) for name in program.outputs}
        run_once(program, dict(inputs), outputs)
        return outputs

    return run


def _tolerance(action: Action) -> float:
    ranges = zip(action.low or (), action.high or (), strict=False)
    widest = max((high - low for low, high in ranges if low is not None and high is not None), default=1.0)
    return 0.0 if action.sizes else TOLERANCE * max(1.0, widest)


def _rows(array: Array) -> Any:
    return [row.ravel().tolist() for row in array]
