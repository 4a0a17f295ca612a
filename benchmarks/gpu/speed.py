"""A sampled step through `group.act`, with arrays on the device and all checks on, against the same in PyTorch.

PyTorch's step checks nothing, draws from its own generator, and copies no input in. Each step ends with one wait.
"""

import gc
import itertools

import numpy as np
import torch
from cuda.bindings import driver
from torch import nn

import rlserve
from benchmarks.networks import CASES
from benchmarks.timing import race
from rlserve_runtime.acting.policy import file_of
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.engines.gpu.discovery import open_cuda
from tests.support.policies import stored

ON_A_CARD = torch.cuda.is_available()
DEVICE = "cuda" if ON_A_CARD else "cpu"


class Step(nn.Module):
    """One of `benchmarks.networks`, with its sampler, log-probability and state."""

    def __init__(self, case, rows):
        super().__init__()
        self.case, widths = case, (case.inputs, *case.hidden)
        activation = nn.Tanh if case.discrete else nn.ELU
        self.layers = nn.Sequential(
            *(x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), activation()))
        )
        self.cell = nn.LSTMCell(widths[-1], case.memory) if case.memory else None
        self.head = nn.Linear(case.memory or widths[-1], case.outputs)
        self.register_buffer("state", torch.zeros(2, rows, case.memory))
        self.register_buffer("stddev", torch.full((case.outputs,), 0.5))
        self.peak = -case.outputs * float(np.log(0.5 * np.sqrt(2 * np.pi)))

    def forward(self, obs, reset):
        x = self.layers(obs)
        if self.cell:
            x, c = self.cell(x, self.state.masked_fill(reset[:, None], 0).unbind())
            self.state[0], self.state[1] = x, c
        out = self.head(x)
        if self.case.discrete:
            return sampled(out)
        z = torch.randn_like(out)
        return torch.addcmul(out, self.stddev, z).clamp(-1, 1), self.peak - 0.5 * z.square().sum(1)


def sampled(logits):
    action = (logits - torch.empty_like(logits).exponential_().log()).argmax(1, keepdim=True)
    return action, logits.log_softmax(1).gather(1, action)


def finished(step):
    """`step` and its wait, as `race` calls a contender."""
    return lambda _: (step(), torch.cuda.synchronize() if ON_A_CARD else None)


def captured(step, tf32):
    if not ON_A_CARD:
        return step
    graph = torch.cuda.CUDAGraph()
    torch.backends.cuda.matmul.allow_tf32 = tf32
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    gc.collect()  # Freeing an earlier batch's memory would spoil the capture.
    with torch.cuda.graph(graph):
        step()
    torch.backends.cuda.matmul.allow_tf32 = False
    return graph.replay


def peak_flops():
    card = open_cuda("cuda:0").card
    kilohertz = driver.cuDeviceGetAttribute(driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 0)[1]
    return 2 * (64 if card.arch in ("sm_75", "sm_80") else 128) * card.processors * 1e3 * kilohertz


@torch.no_grad()
def timed(name, policy, rows, seconds, to_device, peer, quick):
    """One row of the report. 1% of the agents of a recurrent network are reset in each step."""
    rng, case = np.random.default_rng(0), next(each for each in CASES if name.endswith(each.name))
    obs, reset = rng.standard_normal((rows, case.inputs), np.float32), rng.random(rows) < 0.01
    model, tensors = Step(case, rows).to(DEVICE), [torch.from_numpy(each).to(DEVICE) for each in (obs, reset)]
    group, there = policy.group(rows, seed=0), (to_device(obs), to_device(reset) if case.memory else None)
    contenders = {"rlserve": lambda _: group.act(there[0], reset=there[1], on_device=True)}
    if peer == "torch.compile":  # Inside a CUDA graph, which is its fastest form.
        compiled = torch.compile(model, dynamic=False, backend="eager" if quick else "inductor")
        contenders[peer] = finished(captured(lambda: compiled(*tensors), tf32=False))
    else:
        cpu = rlserve.load(stored(name))
        on_cpu = cpu.group(rows, seed=0)
        contenders["eager"] = finished(lambda: model(*tensors))
        contenders["CUDA graphs"] = finished(captured(lambda: model(*tensors), tf32=False))
        contenders["CUDA graphs with TF32"] = finished(captured(lambda: model(*tensors), tf32=True))
        if ON_A_CARD:
            contenders["itself with from_dlpack"] = lambda _: torch.from_dlpack(contenders["rlserve"](None).action)
    for step in contenders.values():
        for _ in range(80 if ON_A_CARD else 1):  # The clocks rise, and rlserve's results begin to reuse their memory.
            step(None)
    ours, *others = race([(step, [None]) for step in contenders.values()], seconds)
    ratios = {each: timing.ratio for each, timing in zip(list(contenders)[1:], others, strict=True)}
    if peer != "torch.compile":  # Apart, as the card's clocks would fall while it waits for the CPU.
        (slow,) = race([(lambda _: on_cpu.act(obs, reset=reset), [None])], 0)
        ratios[f"one CPU core ({cpu.engine})"] = slow.p50 / ours.p50
    return report_row(case.name, policy, rows, ours, ratios)


@torch.no_grad()
def timed_on_atari(policy, rows, seconds, to_device):
    """Against PyTorch with cuDNN, which picks its fastest algorithms, in float32."""
    from benchmarks import atari  # Only this needs the onnx package.

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    layers = [x for sizes in atari.CONVOLUTIONS for x in (nn.Conv2d(*sizes), nn.ReLU())]
    head = [nn.Flatten(), nn.Linear(atari.FEATURES, atari.HIDDEN), nn.ReLU(), nn.Linear(atari.HIDDEN, atari.CHOICES)]
    model, obs = (
        nn.Sequential(*layers, *head).to(DEVICE),
        np.random.default_rng(0).integers(256, size=(rows, *atari.SHAPE), dtype="u1"),
    )
    group, there, tensor = policy.group(rows, seed=0), to_device(obs), torch.from_numpy(obs).to(DEVICE)

    def step():
        return sampled(model(tensor / 255))

    contenders = [lambda _: group.act(there, on_device=True), finished(step), finished(captured(step, tf32=False))]
    ours, eager, graphs = race([(each, [None]) for each in contenders], seconds)
    return report_row("Atari", policy, rows, ours, {"eager": eager.ratio, "CUDA graphs": graphs.ratio})


def report_row(network, policy, rows, ours, ratios):
    file = file_of(policy)
    flops = 2 * rows * Compiler(file.content).graph({}, list(file.manifest.outputs)).multiply_adds / ours.p50
    return {
        "network": network,
        "batch": rows,
        "microseconds": 1e6 * ours.p50,
        "ratios": ratios,
        "share": flops / peak_flops(),
    }
