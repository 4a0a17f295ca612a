"""Parity and speed on every GPU that is usable here, as a Markdown report: python -m benchmarks.gpu

It needs rlserve's base install and the device's provider. PyTorch is a peer where it can use the same GPU.
"""

import argparse
import importlib.util
import platform
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

import rlserve
from rlserve.cli.output import printable
from rlserve_exporters.atomic import write_bytes
from rlserve_runtime.acting.policy import file_of
from rlserve_runtime.engines.gpu.discovery import open_device, survey
from rlserve_runtime.format.shortcuts import prune
from tests.gpu.parity import compare
from tests.support.policies import every_kind, stored

NETWORKS = ["8-64-64-4", "48-256-LSTM128-12"]
BATCHES = [1, 16, 256, 4096, 65_536]


def plain(name, device, rows):
    """`InferenceSession.run` on the network alone, with the state and the sampling on the host."""
    manifest = file_of(rlserve.load(stored(name))).manifest
    state = {f"state__{each.tensor}": np.zeros((rows, *each.shape), np.float32) for each in manifest.state}
    outputs, rng = ["params__action", *(f"next_{key}" for key in state)], np.random.default_rng(0)
    model, options = prune(stored(name).read_bytes(), {}, outputs).SerializeToString(), ort.SessionOptions()
    if device == "webgpu":
        session = open_device(device).session(model, options, capture=False, tf32=False)
    else:  # As it comes, and so with TF32.
        provider = ("CUDAExecutionProvider", {"device_id": device.partition(":")[2]})
        session = ort.InferenceSession(model, options, providers=[provider])
    assert session.get_providers()[0] == open_device(device).provider
    observation = f"obs__{manifest.observations[0].tensor}"

    def act(obs, reset):
        for values in state.values():
            values[reset] = 0
        results = session.run(outputs, {observation: obs, **state})
        state.update(zip(state, results[1:], strict=True))
        if not state:
            scores = results[0] - results[0].max(axis=1, keepdims=True)
            sums = np.exp(scores).cumsum(axis=1)
            action = (sums > rng.random((rows, 1), np.float32) * sums[:, -1:]).argmax(axis=1)
            return action, scores[np.arange(rows), action] - np.log(sums[:, -1])
        mean, stddev, z = results[0][:, 0], results[0][:, 1], rng.standard_normal((rows, 12), np.float32)
        return np.clip(mean + stddev * z, -1, 1), (-0.5 * z * z - np.log(stddev) - 0.9189385).sum(axis=1)

    return act


def eager(torch, name, device, rows):
    """The same layers in PyTorch, with the state and the sampling on the device. It takes and gives tensors."""
    nn = torch.nn
    if name == "8-64-64-4":
        layers = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)).to(device)

        def act(obs, reset):
            choice = torch.distributions.Categorical(logits=layers(obs), validate_args=False)
            return (action := choice.sample()), choice.log_prob(action)

        return torch.inference_mode()(act)
    first, cell, last = (each.to(device) for each in (nn.Linear(48, 256), nn.LSTMCell(256, 128), nn.Linear(128, 12)))
    state, stddev = [torch.zeros(rows, 128, device=device)] * 2, torch.full((12,), 0.5, device=device)

    def act(obs, reset):
        state[:] = cell(nn.functional.elu(first(obs)), [each.masked_fill(reset[:, None], 0) for each in state])
        mean, z = last(state[0]), torch.randn(rows, 12, device=device)
        return (mean + stddev * z).clamp(-1, 1), (-0.5 * z * z - stddev.log() - 0.9189385).sum(1)

    return torch.inference_mode()(act)


def torch_on(device):
    if device == "webgpu" or not importlib.util.find_spec("torch"):
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def contenders(policy, name, rows):
    """Each makes one step of `rows` agents, of which 1% are reset, and returns when its results are complete."""
    rng, device, torch = np.random.default_rng(0), policy.device, torch_on(policy.device)
    obs, reset = rng.standard_normal((rows, int(name.partition("-")[0])), np.float32), rng.random(rows) < 0.01
    group, by_hand = policy.group(rows, seed=0), plain(name, device, rows)
    steps = {"rlserve": lambda: group.act(obs, reset=reset), "plain": lambda: by_hand(obs, reset)}
    if torch:
        model = eager(torch, name, device, rows)
        there = [torch.from_numpy(each).to(device) for each in (obs, reset)]
        steps["PyTorch"] = lambda: [x.cpu() for x in model(*(torch.from_numpy(a).to(device) for a in (obs, reset)))]
        steps["rlserve, tensors"] = lambda: torch.from_dlpack(
            group.act(there[0], reset=there[1], on_device=True).action
        )
        steps["PyTorch, tensors"] = lambda: (model(*there), torch.cuda.synchronize(device))
    return steps


def medians(steps, seconds):
    """Microseconds, from calls that take turns."""
    times, deadline = {name: [] for name in steps}, None
    while deadline is None or time.perf_counter() < deadline or len(times["plain"]) < 8:
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
        if len(times["plain"]) == 4:  # The first rounds compile and capture.
            deadline = time.perf_counter() + seconds
    return {name: 1e6 * np.median(each[4:]) for name, each in times.items()}


def markdown(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(printable(str(cell)) for cell in line)} |\n" for line in lines)


def parity_rows(device, steps):
    ways = {"numpy": {}}
    if torch := torch_on(device):
        ways["PyTorch tensors"] = {
            "to_device": lambda array: torch.from_numpy(np.ascontiguousarray(array)).to(device),
            "from_device": lambda result: torch.from_dlpack(result).cpu().numpy(),
        }
    for name in every_kind():
        for way, options in ways.items():
            # The last group is large enough for CUDA to make its noise.
            for agents, count in ((11, steps), *[(5000, 4)] * (name == "recurrent")):
                try:
                    found = compare(
                        stored(name), rlserve.load(stored(name), device=device), steps=count, agents=agents, **options
                    )
                    detail = (
                        f"actions {found.action_gap:.1e}, state {found.state_gap:.1e}; of {found.choices} choices, "
                        f"{found.wrong_choices} wrong and {found.near_ties} near-ties"
                    )
                    result = "ok" if found.holds else "FAILED"
                except rlserve.Error as error:
                    result, detail = "FAILED", error
                yield {"policy": name, "agents": agents, "arrays": way, "result": result, "detail": detail}


def speed_rows(device, batches, seconds):
    for name in NETWORKS:
        policy = rlserve.load(stored(name), device=device)
        for rows in batches:
            times = medians(contenders(policy, name, rows), seconds)
            shown = {f"{each} (µs)": f"{time:,.0f}" for each, time in times.items()}
            yield {
                "network": name,
                "batch": rows,
                **shown,
                "plain / rlserve": f"{times['plain'] / times['rlserve']:.2f}",
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("build/gpu-report.md"))
    parser.add_argument("--steps", type=int, default=200, help="of each parity run")
    parser.add_argument("--batch", type=int, action="append")
    parser.add_argument("--seconds", type=float, default=2, help="for each batch size")
    options, found = parser.parse_args(), survey()[1:]
    if not any(each.usable for each in found):
        sys.exit("\n".join(["No GPU is usable.", *(f"{each.device}: {each.detail}" for each in found)]))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    report = f"# rlserve {rlserve.__version__} on GPUs\n\nonnxruntime {ort.__version__}, {platform.platform()}\n"
    for each in (each for each in found if each.usable):
        report += f"\n## {each.device}: {printable(each.detail)}\n\n"
        report += markdown(list(parity_rows(each.device, options.steps))) + "\n"
        write_bytes(options.output, report.encode())  # So that a failure below does not lose it.
        if open_device(each.device).software:
            report += "This adapter runs on the CPU. Its times say nothing about a GPU.\n\n"
        report += markdown(list(speed_rows(each.device, options.batch or BATCHES, options.seconds)))
        write_bytes(options.output, report.encode())
    print(f"{report}\nWrote {options.output}")
    sys.exit("FAILED" in report)


if __name__ == "__main__":
    main()
