"""Races `act` on images, attention and smaller weights against onnxruntime and OpenVINO by hand, on one thread.

    python -m benchmarks.large_networks [FOLDER]

It needs `pip install openvino`, and ML-Agents' example policies in ../shared/policies. A peer runs only the nodes of
the original file that lead to its action.
"""

import sys
from pathlib import Path

import numpy as np
import onnx.utils

import rlserve
from benchmarks import atari, networks
from benchmarks.by_hand import ByHand
from benchmarks.peers import OnOpenVino
from benchmarks.timing import race
from rlserve_runtime.acting.policy import file_of
from rlserve_runtime.format.nesting import layout_of, unpack
from tests.support.inputs import first_row
from tests.support.originals import adopted, shared
from tests.support.policies import random_inputs

BATCHES, PEERS, SECONDS = (1, 64), (ByHand, OnOpenVino), 2
ML_AGENTS = [
    "v2_continuous_visual",
    "v2_discrete_visual",
    "v3_visual_gridworld",
    "v3_attention_sorter",
]


def sampled_by_hand(bare, **settings):
    return lambda kind, rows, leaves: (kind(bare, rows, **settings).act, leaves)


def as_published(name, folder):
    """A peer for one of ML-Agents' files, which draw their own actions where they can."""
    graph = onnx.load(original := shared(f"mlagents/{name}.onnx")).graph
    outputs = [each.name for each in graph.output if each.name in ("continuous_actions", "discrete_actions")]
    onnx.utils.extract_model(original, path := folder / f"{name}.bare.onnx", [x.name for x in graph.input], outputs)

    def peer(kind, rows, leaves):
        feed, leaves = {}, list(leaves)
        for each in graph.input:
            shape = (rows, *(axis.dim_value for axis in each.type.tensor_type.shape.dim[1:]))
            feed[each.name] = np.ones(shape, "f") if each.name == "action_masks" else np.resize(leaves.pop(0), shape)
        session = kind(path, rows).session
        return (lambda feed: session.run(outputs, feed)), [feed]

    return peer


def cell(policy, peer, rows):
    manifest = file_of(policy).manifest
    obs, mask = random_inputs(manifest, np.random.default_rng(0), rows)
    leaves = [leaf for _, leaf in sorted(unpack(layout_of(manifest.observations), obs, "obs"), key=lambda x: x[0])]
    given = (obs, mask if any(action.masked for action in manifest.actions) else None)
    act, given = (policy.agent(0).act, first_row(given)) if rows == 1 else (policy.group(rows, 0).act, given)
    ours, *others = race([(lambda _: act(*given), [None]), *(peer(kind, rows, leaves) for kind in PEERS)], SECONDS)
    return f"{1e6 * ours.p50:,.1f} µs: {' and '.join(f'{each.ratio:.2f}' for each in others)}"


def contests(folder):
    for name in ML_AGENTS:
        yield name, rlserve.load(adopted(f"mlagents/{name}.onnx").path), as_published(name, folder)
    yield "Atari", rlserve.load(atari.policy(folder)), sampled_by_hand(atari.bare(folder))
    case = networks.CASES[1]
    if not case.bare(folder).exists():
        networks.build(case, folder)
    for weights in ("float32", "float16", "int8"):
        peer = sampled_by_hand(case.bare(folder), log_stddev=networks.LOG_STDDEV)
        yield f"{case.name}, {weights}", rlserve.load(case.policy(folder), weights=weights), peer


if __name__ == "__main__":
    (folder := Path([*sys.argv, "build/benchmarks"][1])).mkdir(parents=True, exist_ok=True)
    print("| network | batch 1, over onnxruntime and OpenVINO | batch 64 |\n|---|---|---|")
    for name, policy, peer in contests(folder):
        print(f"| {name} | {' | '.join(cell(policy, peer, rows) for rows in BATCHES)} |", flush=True)
