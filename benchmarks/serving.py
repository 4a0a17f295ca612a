"""The server's requests per second beside empty endpoints on the same stack, and swaps under that load.

    python -m benchmarks.serving FEED_FORWARD.onnx RECURRENT.onnx [--rounds 15] [--seconds 1]

It needs wrk. Every server is up at once, and each round loads them in a new order with 64 connections.
"""

import argparse
import contextlib
import json
import re
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import rlserve
from tests.support.editing import edited
from tests.support.server import replace, served, started, until

EMPTY = """
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from rlserve.serving.local import listening, run

async def empty(request):
    return Response(b"{}", media_type="application/json")

router = Starlette(routes=[Route("/act", empty, methods=["POST"])])

async def app(scope, receive, send):
    if scope.get("path") != "/bare":
        return await router(scope, receive, send)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
    await send({"type": "http.response.body", "body": b"{}"})

listener = listening("127.0.0.1", 0)
print(f"http://127.0.0.1:{listener.getsockname()[1]}/docs", flush=True)
run(app, listener)
"""
SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = [==[%s]==]
done = function(s, latency)
  local e = s.errors
  io.write(string.format("RESULT %%d %%d %%d %%d\\n", s.requests, s.duration, latency:percentile(99),
    e.connect + e.read + e.write + e.status + e.timeout))
end
"""


def start_load(url, body, seconds, folder):
    (folder / "load.lua").write_text(SCRIPT % json.dumps(body))
    command = ["wrk", "-t1", "-c64", f"-d{seconds}s", "-s", folder / "load.lua", url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def result(load):
    """Requests, requests per second, the p99 in milliseconds, and failures."""
    requests, micros, p99, failed = map(int, re.search("RESULT (.*)", load.communicate()[0])[1].split())
    return requests, requests / micros * 1e6, p99 / 1e3, failed


def measured(server, path, body, seconds, folder):
    """`result`, and the server's own microseconds for a request, which other load on the machine disturbs less."""

    def busy():
        return int(Path(f"/proc/{server.process.pid}/schedstat").read_text().split()[0]) / 1e3

    before, found = busy(), result(start_load(server.url + path, body, seconds, folder))
    return *found, (busy() - before) / max(1, found[0])


def observation(path):
    return np.random.default_rng(0).normal(0, 0.1, rlserve.load(path).manifest["observations"][0]["shape"]).tolist()


def throughput(plain, recurrent, rounds, seconds, folder):
    with contextlib.ExitStack() as stack:
        empty, first, second, logging = map(
            stack.enter_context,
            (started("-c", EMPTY), served(plain), served(recurrent), served(plain, "--log", folder / "log.jsonl")),
        )
        body, memory = {"obs": observation(plain)}, {"obs": observation(recurrent)}
        tensor = {"name": "obs__obs", "shape": [1, len(body["obs"])], "datatype": "FP32", "data": body["obs"]}
        outputs = [{"name": name} for name in ("action__action", "log_prob", "snapshot", "decision_id")]
        cases = {
            "empty Starlette endpoint": (empty, "/act", body),
            "uvicorn alone": (empty, "/bare", body),
            "/act": (first, "/act", body),
            "/act, recurrent": (second, "/act", memory | {"snapshot": second.act(**memory)["snapshot"]}),
            "/act, with --log": (logging, "/act", body),
            "infer, JSON": (first, f"/v2/models/{plain.stem}/infer", {"inputs": [tensor], "outputs": outputs}),
        }
        runs, rng = [], np.random.default_rng(0)
        for _ in range(rounds):
            found = {name: measured(*cases[name], seconds, folder) for name in rng.permutation(list(cases))}
            runs.append([found[name] for name in cases])
    print("case | requests/s | of the empty endpoint: median (range) | p99 ms | server's CPU µs | failed")
    for name, column in zip(cases, zip(*runs, strict=True), strict=True):
        ratios = [each[1] / run[0][1] for each, run in zip(column, runs, strict=True)]
        _, rate, p99, _, cpu = map(statistics.median, zip(*column, strict=True))
        share = f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})"
        print(f"{name} | {rate:,.0f} | {share} | {p99:.1f} | {cpu:.0f} | {sum(each[3] for each in column)}")


def swaps(source, other, folder):
    """Twenty replacements. Every third is broken: cut short, empty, a bit flipped, or of other spaces."""
    path, data = Path(shutil.copy(source, folder / "live.onnx")), source.read_bytes()
    flipped = bytearray(data)
    flipped[len(data) // 3] ^= 1
    broken = [data[: len(data) // 2], b"", bytes(flipped), other.read_bytes()]
    versions = [
        edited(source, folder / "v.onnx", manifest=lambda m, n=n: m.update(id=f"v{n}")).read_bytes() for n in range(20)
    ]
    files = [broken[n // 3 % 4] if n % 3 == 2 else versions[n] for n in range(20)]
    with served(path, "--poll", 0.05, "--state", "keep") as server:
        body = {"obs": observation(source)}
        load = start_load(f"{server.url}/act", body | {"snapshot": server.act(**body)["snapshot"]}, 600, folder)

        def counts():
            return [server.metric(f'rlserve_swaps_total{{result="{each}"}}') for each in ("swapped", "refused")]

        try:
            for number, file in enumerate(files, 1):
                replace(path, file)
                until(lambda number=number: sum(counts()) == number)
        finally:
            load.send_signal(2)  # wrk prints its results on SIGINT.
        requests, _, p99, failed = result(load)
        print("{:.0f} swapped, {:.0f} refused:".format(*counts()), f"{failed} of {requests:,} failed, p99 {p99:.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plain", type=Path)
    parser.add_argument("recurrent", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        throughput(given.plain.resolve(), given.recurrent.resolve(), given.rounds, given.seconds, Path(scratch))
        swaps(given.recurrent.resolve(), given.plain.resolve(), Path(scratch))
