"""Run by `test_sanitizers.py`: steps over the shim, with blocks in both orders, which must give the same bits.

python -m tests.cuda.under_sanitizer '[[path, device, agents, split], ...]' ['[text, replacement]']
"""

import contextlib
import json
import os
import sys

import numpy as np

import rlserve
from rlserve_runtime.acting.policy import file_of
from rlserve_runtime.engines.gpu.fused import nvrtc
from tests.cuda import shim
from tests.cuda.arrays import OnDevice, on_host
from tests.cuda.tiles import split_into_launches
from tests.gpu.parity import mapped
from tests.support.policies import random_inputs


def play(policy, agents):
    """With every input and extra, so that it runs the whole graph. Each array on the device has its exact size."""
    rng, manifest, seen = np.random.default_rng(0), file_of(policy).manifest, []
    group = policy.group(agents, 0, extras=manifest.extras, **dict.fromkeys(manifest.sampling, 0.5))
    for ids in (None, rng.permutation(agents)[1:]):
        rows, index = agents - (ids is not None), int(policy.device[-1])
        obs, mask, reset = mapped(
            lambda x, index=index: OnDevice(x, index), (*random_inputs(manifest, rng, rows), rng.random(rows) < 0.3)
        )
        decision = group.act(obs, mask, ids=ids, reset=reset, on_device=True)
        seen.append(mapped(on_host, (decision.action, decision.log_prob, decision.extras)))
    return seen, group.snapshot()


def plant(text, replacement):
    build = shim.kernel

    def faulty(source):
        assert text in source
        return build(source.replace(text, replacement))

    shim.kernel = faulty


if __name__ == "__main__":
    nvrtc.cached_cubin = lambda source, arch: b"\x7fELF" + source.encode()  # NVRTC cannot run under a sanitizer.
    shim.install()
    if sys.argv[2:]:
        plant(*json.loads(sys.argv[2]))
    for path, device, agents, split in json.loads(sys.argv[1]):
        print(path, device, agents, split, flush=True)
        with split_into_launches() if split else contextlib.nullcontext():
            policy = rlserve.load(path, device=device, verify=False)
            forwards = play(policy, agents)
            os.environ["SHIM_BACKWARDS"] = "1"
            backwards = play(policy, agents)
            del os.environ["SHIM_BACKWARDS"]
        np.testing.assert_equal(forwards, backwards, "The order of the blocks matters.")
