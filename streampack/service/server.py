"""A data worker's life: listen, open the data, serve, and drain on a signal."""

import asyncio
import contextlib
import ctypes
import dataclasses
import ipaddress
import os
import resource
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any

from aiohttp import web

from streampack import __version__
from streampack.config.schema import Config
from streampack.errors import ConfigError
from streampack.loader.feed.protocol import TOKEN_VARIABLE
from streampack.service.engine import Engine
from streampack.service.limits import MAX_REQUEST_BYTES, Limits
from streampack.service.routes import Routes, WatchedProtocol
from streampack.service.telemetry import capture_library_logs, log

_LAST_SECONDS = 2.0
_TRIM_SECONDS = 1.0


def listen(host: str, port: int, *, is_guarded: bool) -> socket.socket:
    """A bound socket. Beyond loopback, only if there is a token or the operator has opted out."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda entry: entry[0])  # IPv4, where a name has both
        if not is_guarded and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"--host {host} lets other machines read the data, and there is no token. Set "
                f"${TOKEN_VARIABLE} or --token-file, or pass --no-auth on a network that you trust."
            )
        return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot listen on {host!r}, port {port}: {error}. Choose another --host or --port."
        ) from None


def tls_context(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key is not None:
            raise ConfigError("--tls-key is given without --tls-cert. Pass both.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # never a prompt
    except OSError as error:
        raise ConfigError(
            f"Cannot use --tls-cert and --tls-key: {error}. They name a PEM certificate and its key, "
            "which has no passphrase."
        ) from None
    return context


def _allow_descriptors(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _keep_heap_trim(loop: asyncio.AbstractEventLoop) -> None:
    """Answers leave holes between long-lived caches, and glibc keeps those pages unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):

        def again() -> None:
            trim(0)
            loop.call_later(_TRIM_SECONDS, again)

        again()


def _open(config: Config, limits: Limits) -> Engine:
    engine = Engine(config, limits)
    engine.warm_up()
    return engine


async def _serve(
    routes: Routes, config: Config, limits: Limits, bound: socket.socket, tls: ssl.SSLContext | None
) -> None:
    loop, began = asyncio.get_running_loop(), time.monotonic()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    http = web.Server(
        routes.handle,
        handler_cancellation=True,  # so that no work is done for a client that has left
        access_log=None,
        auto_decompress=False,
        max_headers=32,
        max_line_size=2048,
        max_field_size=2048,
        read_bufsize=MAX_REQUEST_BYTES,
        lingering_time=2,
    )
    server = await loop.create_server(
        lambda: WatchedProtocol(http(), routes.connections),
        sock=bound,
        ssl=tls,
        ssl_handshake_timeout=limits.client_timeout if tls else None,
        backlog=limits.max_connections,
    )
    host, port = bound.getsockname()[:2]
    url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    log("info", "listening", url=url, version=__version__, **dataclasses.asdict(limits))
    stopped: asyncio.Future[Any] = asyncio.ensure_future(stop.wait())
    opened = loop.run_in_executor(routes.threads, _open, config, limits)
    await asyncio.wait([stopped, opened], return_when=asyncio.FIRST_COMPLETED)
    if not stop.is_set():
        routes.engine = engine = opened.result()
        log("info", "ready", seconds=round(time.monotonic() - began, 2), **dataclasses.asdict(engine.facts))
        _keep_heap_trim(loop)
        await stopped
    await _drain(routes, server, limits.drain_timeout)


async def _wait_while(is_busy: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while is_busy() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


async def _drain(routes: Routes, server: asyncio.Server, seconds: float) -> None:
    """It listens until its requests are done, so that probes and new requests get a plain 503."""
    routes.is_draining = True
    log("info", "draining", requests=routes.in_progress)
    await _wait_while(lambda: routes.in_progress, seconds)
    abandoned = routes.in_progress
    server.close()
    for transport in list(routes.connections.open):
        transport.close()  # which first sends what is buffered
    await _wait_while(lambda: routes.connections.open, _LAST_SECONDS)
    log("info", "stopped", abandoned=abandoned)
    # A thread that waits on storage cannot be interrupted, and holds nothing that must be saved.
    last_resort = threading.Timer(_LAST_SECONDS, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()


def run(
    config: Config, limits: Limits, bound: socket.socket, token: str | None, tls: ssl.SSLContext | None
) -> None:
    """Serve until SIGTERM or SIGINT."""
    capture_library_logs()
    _allow_descriptors(limits.max_connections + 320 * limits.threads + 256)
    asyncio.run(_serve(Routes(limits, token), config, limits, bound, tls))
