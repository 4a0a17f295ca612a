"""Prints a digest of each stored policy's decisions on each instruction set, for `.ci/native windows` to compare."""

import hashlib
import sys
from unittest import mock

import numpy as np

import rlserve
from rlserve_runtime.engines.native import _core
from rlserve_runtime.format.policy_file import read_policy_file
from tests.support.inputs import first_row
from tests.support.policies import every_kind, random_inputs, stored

ROWS = (1, 5, 61, 4099)  # The last is enough for the larger policies to start a thread.


def as_bytes(value):
    if isinstance(value, dict | tuple):
        return b"".join(map(as_bytes, value.values() if isinstance(value, dict) else value))
    return np.asarray(value).tobytes()


def digest(path, threads):
    policy, manifest = rlserve.load(path, engine="native", threads=threads), read_policy_file(path).manifest
    rng, found = np.random.default_rng(0), hashlib.sha256()
    for rows in ROWS:
        group = policy.group(rows, 2**40, extras=manifest.extras)
        agent = policy.agent(2**40, t=2**33, extras=manifest.extras)  # Neither number fits in Windows' long.
        for _ in range(3):
            obs, mask = random_inputs(manifest, rng, rows)
            for decision in group.act(obs, mask=mask), agent.act(first_row(obs), mask=first_row(mask)):
                found.update(as_bytes((decision.action, decision.log_prob, decision.extras, decision.seed, decision.t)))
    return found.hexdigest()[:16]


if __name__ == "__main__":
    sys.stdout.reconfigure(newline="\n")
    for instruction_set in _core.instruction_sets():
        with mock.patch.object(_core, "instruction_sets", return_value=[instruction_set]):
            for name in every_kind():
                print(instruction_set, name, *(digest(stored(name), threads) for threads in (1, 2)))
