"""Run by `test_provider_placement.py` where onnxruntime-gpu is installed, over the stand-in libraries. Prints JSON."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

import rlserve
from rlserve_runtime.acting.policy import file_of
from rlserve_runtime.engines.gpu.providers.io_graph import CallVariant
from rlserve_runtime.engines.gpu.stepper import RESET
from tests.cuda import shim
from tests.cuda.arrays import OnDevice
from tests.support.policies import every_kind, random_inputs, stored

LOG = Path(os.environ["CUDA_CALLS"])


def load(name, device="cuda", **options):
    return rlserve.load(stored(name), device=device, engine="onnxruntime", verify=False, **options)


def placement():
    """For each policy, the providers of all nodes: in the whole graph, and with all that can go around it."""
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
        policy = load(name)
        agent, _ = policy.agent(), policy.agent(deterministic=True)
        manifest = file_of(policy).manifest
        given = {n: kind.dtype for n, kind in manifest.inputs.items() if n.startswith("obs__")}
        given |= {n: "bool" for n in manifest.inputs if n.startswith("mask__")}
        agent._stepper._session((), CallVariant((*given.items(), (RESET, "bool")), results=True))
    return placed


def calls():
    """The calls of a step of each kind."""
    policy, rng = load("48-256-LSTM128-12"), np.random.default_rng(0)
    group, obs = policy.group(64), random_inputs(file_of(policy).manifest, rng, 64)[0]
    there = OnDevice(obs), OnDevice(np.zeros(64, bool))
    steps = {
        "plain": lambda: group.act(obs),
        "resets": lambda: (group.reset([3]), group.act(obs, reset=rng.random(64) < 0.5)),
        "subset": lambda: group.act(obs[:16], ids=rng.permutation(64)[:16]),
        "on_device": lambda: group.act(there[0], reset=there[1], on_device=True),
    }
    seen = {}
    for name, step in steps.items():
        for _ in range(2):
            shim.take_calls(LOG)
            result = step()
        seen[name] = shim.take_calls(LOG)
    value = ort.OrtValue.from_dlpack(result.action)
    return seen | {"result": [value.device_name(), value.shape(), value.data_type()]}


def settings():
    agents = [load("gaussian").agent(), load("gaussian", "cuda:1", tf32=True).agent()]
    sessions = [next(iter(agent._stepper._variants.values())).handle.value for agent in agents]
    return [session.get_provider_options()["CUDAExecutionProvider"] for session in sessions]


def outcome(path, device="cuda", verify=""):
    try:
        policy = rlserve.load(path, device=device, verify=bool(verify))
    except rlserve.DeviceError as error:
        return str(error)
    return f"{policy.engine} on {policy.device}"


if __name__ == "__main__":
    shim.install(os.environ["SHIM_DRIVER"])
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
