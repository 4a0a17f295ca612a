"""What `python -m benchmarks.gpu` runs, each in a process: `["NAME", argument, ...]`. A job yields rows."""

import importlib.metadata
import importlib.util
import itertools
import json
import os
import sys
import tempfile
import threading

import numpy as np

import rlserve
from rlserve_runtime.engines.gpu import discovery
from tests.gpu.parity import compare
from tests.support.policies import stored

NETWORKS = ["8-64-64-4", "others/48-512-256-128-12", "48-256-LSTM128-12"]


def machine():
    import onnxruntime

    discovery.require_gpu("cuda:0")
    card, found = discovery.open_cuda("cuda:0").card, {each.device: each.detail for each in discovery.survey()}
    versions = {name: importlib.metadata.version(name) for name in ("cuda-bindings", "torch")}
    yield {"card": found["cuda:0"], "processors": card.processors, "onnxruntime": onnxruntime.__version__, **versions}


def compared(check, name, device="cuda", **options):
    policy = rlserve.load(stored(name), device=device)
    found = compare(stored(name), policy, **options)
    detail = (
        f"{policy.engine}: actions {found.action_gap:.1e}, log_prob {found.log_prob_gap:.1e}, "
        f"state {found.state_gap:.1e}; of {found.choices} choices, {found.wrong_choices} wrong and "
        f"{found.near_ties} near-ties"
    )
    return {"check": f"{name}, {check}", "result": "ok" if found.holds else "FAILED", "detail": detail}


def skipped(check, reason):
    return {"check": check, "result": "skipped", "detail": str(reason)}


def parity(name, steps):
    try:
        yield compared(f"{steps} steps", name, steps=steps)
    except rlserve.DeviceError as error:
        if "built without CUDA" not in str(error):
            raise
        yield skipped(name, "The compiler lacks one of its ops, and onnxruntime-gpu is not installed.")


def webgpu(names, steps):
    try:
        discovery.require_gpu("webgpu")
    except rlserve.DeviceError as error:
        yield skipped("WebGPU", error)
        return
    yield from (compared("on WebGPU", name, "webgpu", steps=steps) for name in names)


def tiles(name, shim):
    """Larger groups have larger tiles, and so other kernels. The shim's second card has one processor."""
    from tests.cuda.tiles import split_into_launches

    device, counts = ("cuda:1", (37, 131)) if shim else ("cuda:0", (2051, 4099, 20_011))
    yield from (compared(f"{count} agents", name, device, agents=count, steps=5) for count in counts)
    with split_into_launches():
        yield compared("split into launches", name, device, agents=counts[0], steps=5)


def kernels(quick):
    """For compute-sanitizer: each kind of layer and loop, in a small tile and a large one."""
    from tests.cuda.tiles import split_into_launches

    for name in ["gaussian"] if quick else ["recurrent", "48-256-LSTM128-12"]:
        yield from (compared("", name, agents=count, steps=1) for count in (5, 40 if quick else 3900))
    with split_into_launches():
        yield compared("", "gaussian" if quick else "recurrent", agents=5, steps=1)


def conversions(library, shim):
    """To the device and back, or None if the library is missing. Over the shim, each has its stand-in."""
    if shim:
        from tests.cuda.arrays import OnDevice, WithExchange, on_host

        return WithExchange if library == "torch" else OnDevice, on_host
    if not importlib.util.find_spec(library):
        return None
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], os.environ["JAX_ENABLE_X64"] = "false", "1"
    module = importlib.import_module("jax.numpy" if library == "jax" else library)
    if library == "torch":
        return lambda array: module.from_numpy(
            np.array(array)
        ).cuda(), lambda result: module.from_dlpack(result).cpu().numpy()
    to_host = module.asnumpy if library == "cupy" else np.asarray
    return lambda array: module.asarray(np.array(array)), lambda result: to_host(module.from_dlpack(result))


def arrays(library, shim):
    if not (found := conversions(library, shim)):
        yield skipped(f"{library}'s arrays", "It is not installed.")
        return
    yield compared(f"{library}'s arrays", "recurrent", steps=8, to_device=found[0], from_device=found[1])


def faults(shim):
    """A flag that the kernel raises reaches the host, and another thread's allocations do no harm."""
    to_device, name = conversions("torch", shim)[0], "48-256-LSTM128-12"
    group, obs = rlserve.load(stored(name), device="cuda").group(9, seed=0), np.ones((9, 48), np.float32)
    group.act(to_device(obs))
    before, obs[7, 3], blamed = group.snapshot(), np.nan, None
    try:
        group.act(to_device(obs), on_device=True)
    except rlserve.InputError as error:
        blamed = error.ids
    holds = blamed == (7,) and group.snapshot() == before
    yield {"check": "NaN on the device", "result": "ok" if holds else "FAILED", "detail": f"It blamed {blamed}."}

    done, cuda = threading.Event(), discovery.open_cuda("cuda:0")

    def allocate():
        while not done.wait(0.0005):
            with cuda:
                cuda.allocate(2**22)

    threading.Thread(target=allocate, daemon=True).start()
    yield compared("while a thread allocates", "recurrent", steps=20)
    done.set()


def streams(shim):
    """The step must wait for slow work on PyTorch's current stream."""
    if shim:
        yield skipped("PyTorch's streams", "The shim has none.")
        return
    import torch

    policies = [rlserve.load(stored("gaussian"), device=device) for device in ("cuda", "cpu")]
    (ours, theirs), same = (policy.group(64, seed=0) for policy in policies), []
    obs, ones = torch.ones((64, 4), device="cuda"), np.ones((64, 4))
    for stream, on_device in itertools.product((torch.cuda.default_stream(), torch.cuda.Stream()), (False, True)):
        ours.act(obs, on_device=on_device), theirs.act(ones)  # So the next step allocates little, and repeats this.
        obs.fill_(torch.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            obs.fill_(1)
            action = torch.from_dlpack(ours.act(obs, on_device=on_device).action)
            same.append(np.allclose(action.cpu().numpy(), theirs.act(ones).action, atol=1e-4))
    yield {
        "check": "PyTorch's streams",
        "result": "ok" if all(same) else "FAILED",
        "detail": f"The default stream and another, each with results on the host and on the device: {same}",
    }


def on_atari(batches, seconds):
    import torch

    from benchmarks.gpu.speed import timed_on_atari

    try:
        from benchmarks import atari
    except ImportError:
        yield {"network": "Atari", "note": "Skipped, since building it needs the onnx package."}
        return

    to_device = conversions("torch", not torch.cuda.is_available())[0]
    with tempfile.TemporaryDirectory() as folder:
        policy = rlserve.load(atari.policy(folder), device="cuda")
    yield from (timed_on_atari(policy, rows, seconds, to_device) for rows in batches)


def speed(name, batches, seconds, peer, quick):
    import torch

    from benchmarks.gpu.speed import timed

    policy = rlserve.load(stored(name), device="cuda")
    to_device = conversions("torch", not torch.cuda.is_available())[0]
    yield from (timed(name, policy, rows, seconds, to_device, peer, quick) for rows in batches)


if __name__ == "__main__":
    job, *arguments = json.loads(sys.argv[1])
    for row in globals()[job](*arguments):
        print("row", json.dumps(row), flush=True)
