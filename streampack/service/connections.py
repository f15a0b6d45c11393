"""Bounds on the number of connections, and on how long each may keep the worker waiting."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from streampack.service.limits import Limits


class Connections:
    """A connection's clock runs whenever it is the client's turn: to send a request, or to take an answer."""

    def __init__(self, limits: Limits, on_drop: Callable[[], object]) -> None:
        self._limits, self._on_drop = limits, on_drop
        self.open: set[asyncio.Transport] = set()
        self._clocks: dict[asyncio.Transport, asyncio.TimerHandle] = {}  # the longest running first

    def add(self, transport: asyncio.Transport) -> None:
        # Dropping the idlest, not the newest, means that idle clients cannot lock others out.
        if len(self.open) >= self._limits.max_connections and self._clocks:
            self._drop(next(iter(self._clocks)))
        self.open.add(transport)
        self.restart_clock(transport)

    def remove(self, transport: asyncio.Transport) -> None:
        self.open.discard(transport)
        self._stop_clock(transport)

    def _drop(self, transport: asyncio.Transport) -> None:
        self.remove(transport)
        self._on_drop()
        transport.abort()

    def _stop_clock(self, transport: asyncio.Transport) -> None:
        if clock := self._clocks.pop(transport, None):
            clock.cancel()

    def restart_clock(self, transport: Any) -> None:
        self._stop_clock(transport)
        if transport in self.open:
            loop = asyncio.get_running_loop()
            self._clocks[transport] = loop.call_later(self._limits.client_timeout, self._drop, transport)

    @contextlib.contextmanager
    def workers_turn(self, transport: Any) -> Iterator[None]:
        self._stop_clock(transport)
        try:
            yield
        finally:
            self.restart_clock(transport)


class Watched(asyncio.Protocol):
    """Passes everything on to the HTTP protocol, and tells `Connections` of the start and the end."""

    def __init__(self, http: asyncio.Protocol, connections: Connections) -> None:
        self._http, self._connections = http, connections

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._connections.add(transport)
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self._transport)
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()
