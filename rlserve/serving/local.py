"""Runs the app in this process."""

import gc
import signal
import socket
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from rlserve.serving.app import make_app
from rlserve.serving.connections import impatient_protocol
from rlserve.serving.reload import Watcher, logger
from rlserve.serving.settings import Settings
from rlserve_runtime.errors import Error

GRACE = 20
"""Seconds that running requests get to finish at shutdown."""


def serve(path: Path, settings: Settings, host: str, port: int) -> None:
    """Serves the policy until SIGINT or SIGTERM."""
    watcher = Watcher(path, settings)
    app = make_app(watcher, settings)
    with listening(host, port) as listener:
        announce(watcher, settings, host, listener.getsockname()[1])
        run(app, listener, settings.read_timeout)


def run(app: ASGIApp, listener: socket.socket, read_timeout: float = Settings.read_timeout) -> None:
    config = uvicorn.Config(
        app,
        http=impatient_protocol(read_timeout),
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=GRACE,
    )
    server = uvicorn.Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # After its stop, uvicorn raises the signal again.
        signal.signal(number, server.handle_exit)
    gc.freeze()  # A full collection of all that is imported would hold up a batch for tens of milliseconds.
    gc.set_threshold(20_000)  # Requests that wait for a batch are not garbage, but would trigger a collection.
    server.run([listener])


def listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, UnicodeError, TypeError) as error:
        raise Error(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None


def announce(watcher: Watcher, settings: Settings, host: str, port: int) -> None:
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    logger.info(
        "Serving %r, policy %s, with seed %d at %s/docs", settings.name, watcher.file.manifest.id, settings.seed, url
    )
