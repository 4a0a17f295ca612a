"""Closes the connections that stall, which uvicorn would keep for ever."""

import asyncio
import sys
import time
from collections import OrderedDict
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

_SPARE_DESCRIPTORS = 128  # For the log, the policy, and the connections that are still being accepted.


def impatient_protocol(timeout: float) -> type[asyncio.Protocol]:
    """Returns an HTTP protocol that gives a request `timeout` seconds from its first byte.

    When file descriptors run short, the connection that has waited longest is closed sooner.
    """
    waiting: OrderedDict[Any, float] = OrderedDict()  # When each connection started waiting, oldest first.
    most = _most_connections()
    timer: asyncio.TimerHandle | None = None

    def restart_clock(connection: Any) -> None:
        waiting[connection] = time.monotonic()
        waiting.move_to_end(connection)

    def close_longest_waiting() -> None:
        waiting.popitem(last=False)[0].transport.abort()

    def sweep() -> None:
        nonlocal timer
        while waiting and next(iter(waiting.values())) < time.monotonic() - timeout:
            close_longest_waiting()
        timer = asyncio.get_running_loop().call_later(timeout / 10, sweep) if waiting else None

    class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        is_between_requests = False

        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            restart_clock(self)
            if len(waiting) > most:
                close_longest_waiting()
            if timer is None:
                sweep()

        def data_received(self, data: bytes) -> None:
            if self.is_between_requests and self in waiting:
                self.is_between_requests = False
                restart_clock(self)
            super().data_received(data)

        def on_response_complete(self) -> None:
            self.is_between_requests = True
            if self in waiting:
                restart_clock(self)
            super().on_response_complete()

        def connection_lost(self, error: Exception | None) -> None:
            waiting.pop(self, None)
            super().connection_lost(error)

    return Protocol


def _most_connections() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(limit // 2, limit - _SPARE_DESCRIPTORS) if limit > 0 else sys.maxsize
