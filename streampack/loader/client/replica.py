"""One data worker as a trainer sees it: its open connections, and whether it is thought to be up."""

import contextlib
import http.client
import logging
import os
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from streampack.base.checks import check
from streampack.errors import ConfigError

_MAX_ANSWER_BYTES = 4 << 30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0  # seconds between probes of a worker that is down

_log = logging.getLogger("streampack")


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: np.ndarray


class Interrupt(threading.Event):
    """Once it is set, a thread that waits on a watched socket wakes with an error."""

    def __init__(self) -> None:
        super().__init__()
        self._guard = threading.RLock()  # the collector may set it from the very thread that waits
        self._socket: socket.socket | None = None
        self._process = os.getpid()

    @contextlib.contextmanager
    def watching(self, watched: socket.socket) -> Iterator[None]:
        with self._guard:
            if self.is_set():
                raise ConnectionAbortedError
            self._socket = watched
        try:
            yield
        finally:
            with self._guard:
                self._socket = None

    def set(self) -> None:
        if self._process == os.getpid():  # a forked child must leave its parent's connection alone
            with self._guard, contextlib.suppress(OSError):
                super().set()
                if self._socket:
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # below TLS, which is in use


class Replica:
    """For any number of threads. It connects directly, whatever the proxy variables say."""

    def __init__(
        self, url: str, place: str, token: str | None, timeout: float, tls: ssl.SSLContext | None
    ) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
            plain = url.isascii() and url.isprintable() and not set(url) & set("@?# ")
            self._host.encode("idna")
            check(plain and self._host and parts.scheme in ("http", "https"), "")
        except ValueError:
            raise ConfigError(
                f"{place} must look like http://HOST:PORT or https://HOST:PORT, with no user, password or "
                "query. A token goes into $STREAMPACK_TOKEN or service.token_file."
            ) from None
        self.url, self._path = url.rstrip("/"), parts.path.rstrip("/")
        self._timeout, self._tls = timeout, tls if parts.scheme == "https" else None
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._guard = threading.Lock()
        self._idle: list[http.client.HTTPConnection] = []
        self._process, self._closings = os.getpid(), 0
        self.is_up, self.failures = True, 0
        self._pause, self._next_probe = _FIRST_PAUSE, 0.0

    def _connect(self) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(
                self._host, self._port or 443, timeout=self._timeout, context=self._tls
            )
        return http.client.HTTPConnection(self._host, self._port or 80, timeout=self._timeout)

    def ask(self, path: str, body: bytes | None, interrupt: Interrupt) -> Answer:
        """POST the body, or GET without one."""
        if self._process != os.getpid():
            self._process, self._idle, self._guard = os.getpid(), [], threading.Lock()
        # There may be no idle one, or the worker may have closed it, which says nothing about its health.
        with contextlib.suppress(IndexError, ConnectionError, ssl.SSLError):
            return self._exchange(self._idle.pop(), path, body, interrupt)
        if interrupt.is_set():
            raise ConnectionAbortedError
        return self._exchange(self._connect(), path, body, interrupt)

    def _exchange(
        self, connection: http.client.HTTPConnection, path: str, body: bytes | None, interrupt: Interrupt
    ) -> Answer:
        closings = self._closings
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(connection.close)
            if connection.sock is None:
                connection.connect()
            with interrupt.watching(connection.sock):
                connection.request("GET" if body is None else "POST", self._path + path, body, self._headers)
                with connection.getresponse() as response:
                    answer = Answer(response.status, response.headers, _read_body(response))
            if connection.sock and closings == self._closings and not interrupt.is_set():
                cleanup.pop_all()
                self._idle.append(connection)
            return answer

    def succeeded(self) -> None:
        self.is_up, self._pause = True, _FIRST_PAUSE

    def failed(self, problem: str) -> None:
        with self._guard:
            was_up, self.is_up = self.is_up, False
            self.failures += was_up
            if was_up:
                self._next_probe = time.monotonic() + self._pause
        if was_up:
            _log.warning("Data worker %s is set aside until it recovers: %s", self.url, problem)

    def probe_if_due(self) -> None:
        """Look in the background whether it is back, so that no batch waits for a frozen worker twice."""
        with self._guard:
            if self.is_up or time.monotonic() < self._next_probe:
                return
            self._next_probe, self._pause = float("inf"), min(2 * self._pause, _LONGEST_PAUSE)
        threading.Thread(target=self._probe, name="streampack-probe", daemon=True).start()

    def _probe(self) -> None:
        with contextlib.suppress(OSError, http.client.HTTPException, ValueError, MemoryError):
            if self.ask("/readyz", None, Interrupt()).status == 200:
                self.is_up = True
        self._next_probe = time.monotonic() + self._pause

    def close(self) -> None:
        if self._process == os.getpid():
            self._closings += 1
            with contextlib.suppress(IndexError):  # no lock, since the collector calls this from any thread
                while True:
                    self._idle.pop().close()


def _read_body(response: http.client.HTTPResponse) -> np.ndarray:
    if response.length is None:  # a proxy has cut it into chunks
        data = bytearray()
        while len(data) <= _MAX_ANSWER_BYTES and (chunk := response.read(1 << 20)):
            data += chunk
        check(len(data) <= _MAX_ANSWER_BYTES, "it is over 4 GiB")
        return np.frombuffer(data, np.uint8)
    check(response.length <= _MAX_ANSWER_BYTES, "it is over 4 GiB")
    body = np.empty(response.length, np.uint8)
    check(response.readinto(body.data) == len(body), "it is cut short")
    return body
