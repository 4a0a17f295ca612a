"""The command itself, with other people's clients."""

import json
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import rlserve
from tests.support.cli import ROOT, python
from tests.support.episodes import embedded_actions
from tests.support.needs import need
from tests.support.server import served, until

TOOLS = ROOT / "build/serve-tools/bin"


def run_tool(name, *arguments, cwd=None):
    need((TOOLS / name).exists(), "Run .ci/serve-tools to test with tritonclient and Schemathesis.")
    done = subprocess.run([TOOLS / name, *arguments], capture_output=True, text=True, cwd=cwd, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_tritonclient_plays_as_the_embedded_agent_and_the_log_survives_a_kill(recurrent_cartpole, cli, tmp_path):
    with served(recurrent_cartpole, "--seed", 7, "--log", tmp_path / "log") as server:
        script = Path(__file__).with_name("triton_client.py")
        played = json.loads(run_tool("python", script, server.url.removeprefix("http://"), "pole"))
        server.process.kill()
    assert played["episodes"] == embedded_actions(rlserve.load(recurrent_cartpole), 7, "player", 3)
    assert played["refusal"][0] == "400"
    assert "Observation 'obs' is nan" in played["refusal"][1]
    steps = sum(map(len, played["episodes"]))
    assert cli("replay", recurrent_cartpole, tmp_path / "log").out == f"{steps} decisions replayed, 0 differ.\n"


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(exported, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with served(exported("recurrent")) as server:
        flags = ["--checks", checks, "--max-examples", "50", "--seed", "0", "--phases", "examples,fuzzing"]
        run_tool("schemathesis", "run", f"{server.url}/openapi.json", *flags, cwd=tmp_path)
        assert server.metric('rlserve_requests_total{route="act",status="200"}') > 1
        assert server.metric('rlserve_requests_total{route="act",status="400"}') > 1


def test_a_stop_finishes_the_request_under_way(exported):
    with served(exported("ten_classes")) as server:
        address, body = ("127.0.0.1", int(server.url.rpartition(":")[2])), json.dumps({"obs": [0] * 10}).encode()

        def closed():
            with socket.socket() as probe:
                return probe.connect_ex(address)

        with socket.create_connection(address) as client:
            client.sendall(
                b"POST /act HTTP/1.1\r\nhost: x\r\nexpect: 100-continue\r\ncontent-length: %d\r\n\r\n" % len(body)
            )
            assert b" 100 " in client.recv(1000)
            server.process.send_signal(signal.SIGTERM)
            until(closed)
            client.sendall(body)
            assert client.recv(1000).startswith(b"HTTP/1.1 200")
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--replicas", 2], "--ray local"),
        (["--epsilon", 0.1], "no discrete action"),
        (["--temperature", "nan"], "temperature is nan"),
        (["--log", "absent/log"], "Cannot write the log"),
        (["--token-file", "/dev/null"], "must hold the token"),
        (["--ray", "nonsense"], "HOST:PORT"),
        ([], "Cannot listen"),
    ],
)
def test_a_mistake_is_named_at_the_start(exported, cli, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("serve", exported("gaussian"), "--port", taken.getsockname()[1], *flags)
    assert (result.status, cause in result.err) == (2, True), result.err


def test_nothing_imports_ray_unasked_nor_the_server_for_help():
    code = """
import sys, rlserve.cli
print(sorted({"starlette", "uvicorn", "sqlite3"} & set(sys.modules)))
import rlserve.serving.local, rlserve.evaluation.episodes, rlserve.training.train
print("ray" in sys.modules)
"""
    assert python(code).split() == ["[]", "False"]
