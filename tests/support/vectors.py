"""Plays conformance vectors through the public Python API, and judges any host's results against them."""

import numpy as np

from rlserve_runtime.acting.policy import file_of
from rlserve_runtime.format.nesting import layout_of, pack, unpack


def group_for(policy, vectors):
    options = {key: vectors[key] for key in ("seed", "t", "temperature", "epsilon", "extras") if key in vectors}
    return policy.group(vectors["ids"], **options)


def play(policy, group, steps):
    """In the layout of the vectors."""
    manifest, results = file_of(policy).manifest, []
    for step in steps:
        leaves = [np.array(step["obs"][entry.name]).reshape(-1, *entry.shape) for entry in manifest.observations]
        decision = group.act(pack(layout_of(manifest.observations), leaves), step["mask"], reset=step["reset"])
        parts = unpack(layout_of(manifest.actions), decision.action, "action")
        actions = {manifest.actions[position].name: part.reshape(len(group), -1) for position, part in parts}
        results.append({"action": actions, "log_prob": decision.log_prob})
    return results


def worst_gap(vectors, results, rows=None):
    """Asserts that the results pass. Returns the largest gap in a continuous action, as a share of its tolerance."""
    assert len(results) == len(vectors["steps"])
    assert [each for each in results if "error" in each] == []
    clear = ~np.array([step["near_tie"][:rows] for step in vectors["steps"]])
    assert clear.mean() > 0.99
    worst = 0.0
    for name, tolerance in vectors["tolerance"].items():
        expected, actual = (np.array([s["action"][name][:rows] for s in each]) for each in (vectors["steps"], results))
        if actual.dtype == np.float16:  # Python rounds to the environment's dtype.
            tolerance += np.spacing(np.abs(actual).max())
        gap = np.abs(actual.astype(float) - expected)[clear].max()
        assert gap <= tolerance, name
        worst = max(worst, gap / (tolerance or 1))
    actual, expected = (np.array([s["log_prob"][:rows] for s in each])[clear] for each in (results, vectors["steps"]))
    assert (np.abs(actual - expected) <= 1e-5 * np.maximum(1, np.abs(expected))).all(), "log_prob"
    return float(worst)
