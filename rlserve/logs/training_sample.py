"""A sample of the decisions that a policy was trained on, by which its file recognises its training log.

The sample is the smallest hashes (a bottom-k sketch), so it is uniform, and its size does not grow with the log. A log
that has 2% of the training decisions is recognised over 99% of the time, and any other log never is.
"""

import base64
import hashlib
from collections.abc import Sequence

import numpy as np

from rlserve.logs.joining import digest_of_inputs
from rlserve.logs.reading import Line
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.policy_file import PolicyFile
from rlserve_runtime.support.arrays import Array

KEY = "training_sample"
"""Where the manifest's `source` has the sample, as base64 of little-endian uint64."""

_SIZE = 256


def decision_hashes(lines: Sequence[Line]) -> Array:
    """Hashes each id with its inputs, since another log may reuse ids. The time is left out, so a retry matches."""
    texts = (f"{line.record['decision_id']!a} {digest_of_inputs(line.record)}" for line in lines)
    return np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts), "<u8")


def source_entry(hashes: Array) -> dict[str, str]:
    """Returns what the manifest's `source` gets for a policy that was trained on these decisions."""
    sample = np.sort(hashes)[:_SIZE].astype("<u8")
    return {KEY: base64.b64encode(sample.tobytes()).decode()} if sample.size else {}


def read_sample(file: PolicyFile) -> Array:
    """Returns the sampled hashes. There are none unless the policy was trained on a log."""
    try:
        return np.frombuffer(base64.b64decode(file.manifest.source.get(KEY, ""), validate=True), "<u8")
    except (TypeError, ValueError):
        raise InvalidModelError(f"{file.name} has a damaged source.{KEY}. Export it again.") from None
