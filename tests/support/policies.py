"""The exports that are kept in `tests/policies`, for tests and benchmarks that should not need TensorFlow."""

from pathlib import Path

import numpy as np

from rlserve_runtime.format.nesting import layout_of, pack

POLICIES = Path(__file__).parents[1] / "policies"
MODELS = ("branches", "gaussian", "tanh_gaussian", "beta", "deterministic", "recurrent", "retrained")
"""Those that come from `tests.support.models`."""


def stored(name):
    return POLICIES / f"{name.replace(' ', '_')}.onnx"


def every_kind():
    return sorted(path.stem for path in POLICIES.glob("*.onnx"))


def random_inputs(manifest, rng, rows):
    """Observations of at most about 1 in size, as a group takes them, and masks for every discrete action."""
    leaves, masks = [], {}
    for entry in manifest.observations:
        size = (rows, entry.size)
        if entry.sizes:
            values = rng.integers(entry.sizes, size=size) + entry.start
        elif entry.dtype == "uint8":
            values = rng.integers(256, size=size, dtype=np.uint8)
        else:
            low = np.array([-np.inf if each is None else each for each in entry.low or [None]])
            values = (np.maximum(low, -1) + 2 * rng.random(size)).astype(np.float32)
        leaves.append(values.reshape(rows, *entry.shape))
    for action in manifest.actions:
        if action.sizes:
            mask = masks[action.name] = rng.random((rows, action.choices)) < 0.6
            certain = action.branch_starts + rng.integers(action.sizes, size=(rows, action.size))
            np.put_along_axis(mask, certain, True, axis=1)
    return pack(layout_of(manifest.observations), leaves), masks or None
