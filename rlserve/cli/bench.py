import time
from typing import Annotated, Any

import numpy as np
import typer

from rlserve.cli import completion
from rlserve.cli.arguments import AsJson, PolicyPath
from rlserve.cli.output import print_json, table
from rlserve_runtime.acting.policy import Policy, file_of, load
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import reference
from rlserve_runtime.format.manifest import OBSERVATION, Manifest
from rlserve_runtime.format.nesting import layout_of, pack
from rlserve_runtime.support.messages import printable

_BATCHES = [1, 64, 4096]


def command(
    path: PolicyPath,
    batch: Annotated[
        list[int], typer.Option(metavar="N", min=1, help="Agents in one call. May be repeated.")
    ] = _BATCHES,
    device: Annotated[
        str, typer.Option(metavar="D", help="cpu, cuda, cuda:N, webgpu or auto.", autocompletion=completion.devices)
    ] = "cpu",
    engine: Annotated[
        str,
        typer.Option(
            metavar="E", help="native, fused, onnxruntime, tensorflow or auto.", autocompletion=completion.engines
        ),
    ] = "auto",
    threads: Annotated[int, typer.Option(metavar="N", help="Threads for one call.")] = 1,
    seconds: Annotated[float, typer.Option(metavar="S", min=0, help="Time for each batch size.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Time decisions: p50, p99 and decisions per second.

    \b
    Example:
      rlserve bench cartpole.onnx --batch 1 --batch 256
    """
    policy = load(path, device=device, engine=engine, threads=threads)
    manifest = file_of(policy).manifest
    results = [_measure(policy, manifest, rows, seconds) for rows in batch]
    if as_json:
        print_json({"device": policy.device, "engine": policy.engine, "threads": threads, "results": results})
        return
    rows = [
        (
            each["batch"],
            f"{each['p50_us']:,.1f}",
            f"{each['p99_us']:,.1f}",
            f"{each['decisions_per_second']:,.0f}",
        )
        for each in results
    ]
    print(printable(f"{path} on {policy.engine} ({policy.device}), threads={threads}"))
    print(table([("batch", "p50 us", "p99 us", "decisions/s"), *rows], align=">>>>"))


def _measure(policy: Policy, manifest: Manifest, rows: int, seconds: float) -> dict[str, Any]:
    # The reference trajectory's observations are ones that this policy is known to accept.
    recorded = reference.decode(manifest.reference, manifest.inputs)[0].inputs
    index = np.arange(rows) % len(recorded[OBSERVATION + manifest.observations[0].tensor]) if rows > 1 else 0
    leaves = [recorded[OBSERVATION + entry.tensor][index] for entry in manifest.observations]
    obs = pack(layout_of(manifest.observations), leaves)
    mask = {a.name: np.ones((*np.shape(index), a.choices), np.bool_) for a in manifest.actions if a.masked} or None
    actor = policy.group(rows, seed=0) if rows > 1 else policy.agent(seed=0)

    def timed() -> float:
        start = time.perf_counter()
        try:
            actor.act(obs, mask)
        except InputError:  # One observation, over and over, can make a state diverge.
            actor.reset()
            start = time.perf_counter()
            actor.act(obs, mask)
        return time.perf_counter() - start

    for _ in range(3):
        timed()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times) < 10:
        times.append(timed())
    p50, p99 = np.percentile(times, [50, 99]) * 1e6
    rate = rows * len(times) / sum(times)
    return {"batch": rows, "calls": len(times), "p50_us": p50, "p99_us": p99, "decisions_per_second": rate}
