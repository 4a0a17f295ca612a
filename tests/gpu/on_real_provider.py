"""Run by `test_cuda_placement.py` where onnxruntime-gpu is installed, over the stand-in libraries. Prints JSON."""

import gc
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort

import rlserve
from rlserve_runtime.acting.policy import file_of
from rlserve_runtime.engines.gpu.providers.io_graph import RESET, Route
from tests.gpu.stand_in import OnDevice, take_calls
from tests.support.policies import every_kind, random_inputs, stored

LOG = Path(os.environ["CUDA_CALLS"])


def placement():
    """For each policy, the providers of all nodes: in the whole graph, and with everything that a frame can add."""
    placed, create = {}, ort.InferenceSession

    def recording(model, options, **settings):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = create(model, options, **settings)
        parts = session.get_provider_graph_assignment_info()
        placed[name] += [part.ep_name for part in parts for _ in part.get_nodes()]
        return session

    ort.InferenceSession = recording
    for name in every_kind():
        placed[name] = []
        policy = rlserve.load(stored(name), device="cuda", verify=False)
        policy.agent(), policy.agent(deterministic=True)
        manifest = file_of(policy).manifest
        given = {n: kind.dtype for n, kind in manifest.inputs.items() if n.startswith("obs__")}
        given |= {n: "bool" for n in manifest.inputs if n.startswith("mask__")}
        route = Route(subset=bool(manifest.state), resident=(*given.items(), (RESET, "bool")), results_stay=True)
        policy._verified.engine.routed({}, list(manifest.outputs), route)
    return placed


def calls():
    """The calls of a step of each kind, once its graphs are captured."""
    policy, rng = rlserve.load(stored("48-256-LSTM128-12"), device="cuda", verify=False), np.random.default_rng(0)
    few, many = policy.group(64), policy.group(65_536)
    obs, large = (random_inputs(file_of(policy).manifest, rng, rows)[0] for rows in (64, 65_536))
    steps = {
        "plain": lambda: few.act(obs),
        "resets": lambda: (few.reset([3]), few.act(obs, reset=rng.random(64) < 0.5)),
        "subset": lambda: few.act(obs[:16], ids=rng.permutation(64)[:16]),
        "resident": lambda: many.act(OnDevice(large), reset=OnDevice(np.zeros(65_536, bool)), on_device=True),
    }
    seen = {}
    for name, step in steps.items():
        for _ in range(40 if name == "resident" else 4):
            take_calls(LOG)
            result = step()
        seen[name] = take_calls(LOG)
    value = ort.OrtValue.from_dlpack(result.action)
    seen["result"] = [value.device_name(), value.shape(), value.data_type()]
    for _ in range(20):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(steps["plain"]).result()
    seen["threads"] = take_calls(LOG)
    return seen


def captures():
    """For each policy that needs no cuDNN, the calls of groups that take turns: while they capture, and after."""
    seen, rng = {}, np.random.default_rng(0)
    for name in (name for name in every_kind() if b"Conv" not in stored(name).read_bytes()):
        policy = rlserve.load(stored(name), device="cuda", verify=False)
        groups, seen[name] = [policy.group(count) for count in (3, 64)], []
        for _ in range(2):
            gc.collect()
            take_calls(LOG)
            [group.act(*random_inputs(file_of(policy).manifest, rng, len(group))) for group in groups * 2]
            seen[name].append(" ".join(call[0] for call in take_calls(LOG)))
    return seen


def settings():
    policies = [rlserve.load(stored("gaussian"), device="cuda", verify=False, tf32=tf32) for tf32 in (False, True)]
    sessions = [each._verified.program((), ()).routes[Route()].session.value for each in policies]
    return [session.get_provider_options()["CUDAExecutionProvider"] for session in sessions]


def refusal(path=None, device="cuda", verify=""):
    try:
        return rlserve.load(path or stored("gaussian"), device=device, verify=bool(verify)).device
    except rlserve.DeviceError as error:
        return str(error)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
