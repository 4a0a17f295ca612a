"""Clients that stop in the middle of a request."""

import contextlib
import select
import socket

import pytest

from tests.support.policies import stored
from tests.support.server import served, started, until

OBS = [0, 0, 1, 1]
HEAD = b"POST /act HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n"
FEW_DESCRIPTORS = (
    "import resource, rlserve.cli; resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200)); rlserve.cli.main()"
)


@pytest.fixture
def stall():
    with contextlib.ExitStack() as stack:

        def connect(server, data):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))))
            client.sendall(data)
            return client

        yield connect


def is_closed(client, data=b""):
    try:
        client.sendall(data)
        return bool(select.select([client], [], [], 0)[0]) and not client.recv(1000)
    except ConnectionError:
        return True


def test_a_silent_a_stalled_and_a_dripping_client_are_cut_off(stall):
    with served(stored("gaussian"), "--read-timeout", 0.5) as server:
        *stalled, dripping = (stall(server, data) for data in (b"", b"POST /a", HEAD % 9 + b"{", HEAD % 10**6))
        until(lambda: is_closed(dripping, b" ") and all(map(is_closed, stalled)), 20)
        assert server.act(obs=OBS)["t"] == 0


def test_stalled_clients_cannot_take_every_descriptor(stall):
    with started("-c", FEW_DESCRIPTORS, "serve", stored("gaussian"), "--port", 0, "--read-timeout", 999) as server:
        clients = [stall(server, b"POST /a") for _ in range(300)]
        assert server.act(obs=OBS)["t"] == 0
        assert is_closed(clients[0])


def test_unfinished_uploads_hold_bounded_memory_and_give_it_back(stall):
    with served(stored("gaussian"), "--max-body", 1000, "--read-timeout", 999) as server:
        clients = [stall(server, HEAD % 1000 + b" " * 999) for _ in range(12)]
        until(lambda: len(select.select(clients, [], [], 0)[0]) == 4, 20)
        assert {each.recv(12) for each in select.select(clients, [], [], 0)[0]} == {b"HTTP/1.1 429"}
        for each in clients:
            each.close()
        until(lambda: 'status="499"} 8' in server.http.get("/metrics").text, 20)
        assert (
            server.http.post(
                "/act", content=iter([b'{"obs": ', b"[0, 0, 1, 1]}"]), headers={"content-length": "21"}
            ).status_code
            == 200
        )
