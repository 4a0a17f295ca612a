"""A real `rlserve serve` on a free loopback port."""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.cli import ROOT


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    http: httpx.Client
    output: Path

    def act(self, **fields):
        reply = self.http.post("/act", json=fields)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (.*)", self.http.get("/metrics").text, re.MULTILINE)[1])


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The wait ran out."
        time.sleep(0.01)
    return result


def replace(path, data):
    path.with_suffix(".new").write_bytes(data)
    path.with_suffix(".new").replace(path)


@contextlib.contextmanager
def started(*arguments):
    """Runs Python with these arguments until it prints its URL, and stops it afterwards."""
    with tempfile.NamedTemporaryFile() as file:
        output = Path(file.name)
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=file, stderr=file, cwd=ROOT)

        def url():
            assert process.poll() is None, output.read_text()
            return re.search(r"(http://127\.0\.0\.1:\d+)/docs", output.read_text())

        try:
            address = until(url)[1]
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as http:
                yield Server(process, address, http, output)
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(60)
            finally:
                process.kill()


def served(path, *flags):
    return started("-m", "rlserve", "serve", path, "--port", 0, *flags)
