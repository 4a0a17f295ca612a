"""Plays a policy on a GPU and on the CPU side by side. The tests and `benchmarks/gpu.py` both use it."""

from dataclasses import dataclass

import numpy as np

import rlserve
from rlserve_runtime.acting.policy import file_of
from rlserve_runtime.format import noise, snapshot
from rlserve_runtime.format.nesting import layout_of, unpack
from tests.support.policies import random_inputs

TOLERANCE = 1e-4


@dataclass
class Parity:
    """Gaps are the largest over all steps. An action's is a share of its range, and the others' of the value,
    where that is above 1. `log_prob` is compared where the choices are equal, and is not promised on WebGPU.
    """

    action_gap: float = 0.0
    state_gap: float = 0.0
    log_prob_gap: float = 0.0
    choices: int = 0
    near_ties: int = 0
    wrong_choices: int = 0

    @property
    def holds(self):
        return max(self.action_gap, self.state_gap, self.log_prob_gap) <= TOLERANCE and not self.wrong_choices


def compare(path, gpu, *, steps=200, agents=11, to_device=np.asarray, from_device=None):
    """Every step has new observations and resets. Some have masks, a subset of agents, or a temperature by row.

    Args:
        to_device: Applied to each array that the GPU's group is given.
        from_device: If given, the actions stay on the device, and this brings each to the host.
    """
    cpu, manifest = rlserve.load(path, engine="onnxruntime"), file_of(gpu).manifest
    rng, result = np.random.default_rng(0), Parity()
    extras = [name for name in manifest.extras if name.startswith("probs__")]
    ours, theirs = gpu.group(agents, seed=3), cpu.group(agents, seed=3, extras=extras)
    for step in range(steps):
        ids = rng.permutation(agents)[: rng.integers(1, agents)] if step % 4 == 3 else None
        rows = agents if ids is None else len(ids)
        obs, mask = random_inputs(manifest, rng, rows)
        mask = mask if step % 2 or any(action.masked for action in manifest.actions) else None
        sampling = {name: rng.choice([0, 0.3, 1], rows) for name in manifest.sampling} if step % 10 == 9 else {}
        given = (obs, mask, rng.random(rows) < 0.1)
        expected = theirs.act(*given[:2], ids=ids, reset=given[2], **sampling)
        obs, mask, reset = (mapped(to_device, each) for each in given)
        actual = ours.act(obs, mask, ids=ids, reset=reset, **sampling, on_device=bool(from_device))
        actual.action = mapped(from_device or np.asarray, actual.action)
        alike = _compare_actions(manifest, actual, expected, result)
        np.testing.assert_array_equal([actual.t, actual.seed], [expected.t, expected.seed])
        if gpu.device != "webgpu":
            log_prob = (from_device or np.asarray)(actual.log_prob)
            result.log_prob_gap = max(result.log_prob_gap, _gap(log_prob[alike], expected.log_prob[alike]))
        if step % 5 != 4 and step != steps - 1:  # Between snapshots, a group keeps more on the device.
            continue
        for one, other in zip(*(snapshot.decode(g.snapshot()).state.values() for g in (ours, theirs)), strict=True):
            result.state_gap = max(result.state_gap, _gap(one, other))
    return result


def mapped(function, nest):
    if isinstance(nest, dict):
        return {key: mapped(function, value) for key, value in nest.items()}
    if isinstance(nest, tuple):
        return tuple(mapped(function, value) for value in nest)
    return None if nest is None else function(nest)


def _gap(ours, theirs):
    return float(np.nan_to_num(np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1), nan=np.inf).max(initial=0))


def _compare_actions(manifest, actual, expected, result):
    """Returns the rows whose discrete actions are equal."""
    alike = np.ones(len(expected.t), np.bool_)
    layout, rows = layout_of(manifest.actions), len(expected.t)
    ours, theirs = (dict(unpack(layout, each.action, "action")) for each in (actual, expected))
    uniforms = noise.uniforms(noise.agent_keys(3, expected.id), expected.t, manifest.noise)
    for position, action in enumerate(manifest.actions):
        one, other = (np.reshape(each[position], (rows, -1)) for each in (ours, theirs))
        assert one.dtype == other.dtype
        if not action.sizes:
            width = np.array(action.high or 1, float) - np.array(action.low or 0, float)
            # A float16 action can round either way from float32 values that agree.
            gap = np.abs(one.astype(float) - other) - (np.spacing(np.abs(other)) if other.dtype == np.float16 else 0)
            result.action_gap = max(result.action_gap, float((gap / np.fmax(width, 1)).max()))
            continue
        result.choices += one.size
        alike &= (one == other).all(axis=1)
        for row, branch in np.argwhere(one != other):
            start = action.branch_starts[branch]
            edges = expected.extras["probs__" + action.tensor][row, start : start + action.sizes[branch]].cumsum()
            if np.abs(edges[:, None] - uniforms[row]).min() < TOLERANCE:
                result.near_ties += 1
            else:
                result.wrong_choices += 1
    return alike
