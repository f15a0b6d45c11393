"""HTTP reads on the session of fsspec's file system.

Its own methods hide the status: they would take a whole shard for a range that a server ignored, and
a failed request for a missing file.
"""

import asyncio
import itertools
import os
import re
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from xxhash import xxh3_64_hexdigest

from streampack.errors import StorageError, require
from streampack.storage.retry import ShortAnswerError, StatusError
from streampack.storage.stamps import Version
from streampack.storage.urls import redact

# The options that only this file system takes.
OPTIONS = ("headers", "auth", "cookies", "params", "proxy", "proxy_auth", "proxy_headers", "ssl", "encoded")
_LEAST_BYTES = 16 << 10  # fewer than these within the timeout count as silence
_READ_BYTES = 1 << 20
_LOOPS = 2
_loops: dict[tuple[int, int], asyncio.AbstractEventLoop] = {}  # by process and number
_thread, _threads_seen = threading.local(), itertools.count()


class NoRangesError(StorageError):
    """The server sends whole files only."""


def proxies() -> list[str]:
    names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
    return [value for name in names if (value := os.environ.get(name))]


def loop_of_thread() -> asyncio.AbstractEventLoop:
    """Return the event loop that serves the calling thread.

    A loop receives, decrypts and writes on one core, so threads share out a few. fsspec has only one.
    """
    if not hasattr(_thread, "number"):
        _thread.number = next(_threads_seen) % _LOOPS
    if (key := (os.getpid(), _thread.number)) not in _loops:
        if _loops.setdefault(key, loop := asyncio.SelectorEventLoop()) is loop:
            threading.Thread(target=loop.run_forever, name="streampack-http", daemon=True).start()
        else:
            loop.close()
    return _loops[key]


def filesystem_options(timeout: float) -> dict[str, Any]:
    aiohttp = require("aiohttp", "http")
    session = {
        "timeout": aiohttp.ClientTimeout(total=None, sock_connect=timeout, sock_read=timeout),
        "auto_decompress": False,
        "read_bufsize": _READ_BYTES,
        "requote_redirect_url": False,
        "trust_env": bool(proxies()),
    }
    return {"client_kwargs": session, "loop": loop_of_thread()}


def _exact(fs: Any, url: str) -> Any:
    """A signature may cover a URL's very text, so its escapes are sent as they were written."""
    from yarl import URL

    if "%" not in url or not (parts := re.fullmatch(r"(\w+://[^/?#]*)([^#]*).*", url, re.DOTALL)):
        return fs.encode_url(url)
    rest = quote(re.sub("%(?![0-9a-fA-F]{2})", "%25", parts[2]), safe="%/:?&=@!$'()*+,;[]")
    return URL(str(URL(parts[1])).rstrip("/") + rest, encoded=True)


def _span(response: Any) -> tuple[int, int] | None:
    match = re.match(r"bytes (\d+)-(\d+)/", response.headers.get("Content-Range", ""))
    return (int(match[1]), int(match[2]) + 1) if match else None


def _file_size(response: Any) -> int | None:
    if response.status == 200:
        return response.content_length
    total = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(total) if total.isdecimal() else None


def _version(response: Any) -> Version:
    return Version(response.headers.get("ETag"), response.headers.get("Last-Modified"))


class HttpFile:
    """One file on a web server. Each method makes one try, and leaves retrying to its caller."""

    def __init__(self, fs: Any, url: str, timeout: float) -> None:
        self._fs, self._url, self._timeout = fs, url, timeout
        self._response: Any = None
        self._identity: tuple[Any, ...] | None = None
        self.told_size: int | None = None
        self.told_version = Version()
        self.end_is_marked = True  # or a broken connection looks like the file's end

    def _run(self, function: Any, *arguments: Any) -> Any:
        from fsspec.asyn import sync

        return sync(self._fs.loop, function, *arguments)

    async def _get(self, start: int | None = None, end: int | None = None) -> Any:
        options = dict(self._fs.kwargs)
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if start is not None:
            headers["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
        session = await self._fs.set_session()
        async with asyncio.timeout(2 * self._timeout):
            response = await session.get(_exact(self._fs, self._url), headers=headers, **options)
        if transport := response.connection and response.connection.transport:
            transport.max_size = _READ_BYTES  # asyncio's quarter of that takes a third more processor time
        status, span = response.status, _span(response)
        if status in (200, 416) or (status == 206 and (span is None or span[0] == (start or 0))):
            return response
        response.close()
        if status == 206:
            raise ConnectionError("the server sent another range than was asked for")
        if status in (401, 403) or (status == 400 and "?" in self._url):  # some say 400 of a signature
            raise PermissionError(f"HTTP status {status}")
        raise FileNotFoundError() if status in (404, 410) else StatusError(status, response.headers)

    async def _take(self, response: Any, most: int) -> bytes:
        """So many bytes, or fewer where the body ends."""
        blocks: list[bytes] = []
        await self._pass_on(response, most, blocks.append)
        return b"".join(blocks)

    async def _pass_on(self, response: Any, most: int, write: Callable[[bytes], object]) -> int:
        """Write so many bytes as they arrive, or fewer where the body ends, and return their number."""
        from aiohttp import ClientPayloadError

        count, counted, now = 0, 0, asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(self._timeout) as limit:
                while count < most and (block := await response.content.read(most - count)):
                    write(block)
                    count += len(block)
                    if count - counted >= _LEAST_BYTES:
                        counted = count
                        limit.reschedule(now() + self._timeout)
        except ClientPayloadError:
            raise ShortAnswerError("the connection broke off") from None
        return count

    def copy_range(self, start: int, end: int, write: Callable[[bytes], object]) -> int:
        """Write what the server gives of the range, which need not be all, and return its size."""

        async def read() -> int:
            async with await self._get(start, end) as response:
                if response.status == 200 or response.headers.get("Content-Encoding") == "gzip":
                    raise NoRangesError(f"The server of {redact(self._url)} does not send ranges.")
                self.told_size, self.told_version = _file_size(response), _version(response)
                count = 0 if response.status == 416 else await self._pass_on(response, end - start, write)
                span = _span(response)
                if span and start + count < min(span[1], end, self.told_size or end):
                    raise ShortAnswerError(f"the answer ended after {count:,} of {end - start:,} bytes")
                return count

        return self._run(read)

    def size(self) -> int:
        """Asks with GET, since signed URLs often refuse HEAD."""

        async def ask() -> int:
            async with await self._get(0, 1) as response:
                known = 0 if response.status == 416 else _file_size(response)
                if known is not None:
                    return known
            async with await self._get() as response:
                if response.content_length is not None:
                    return response.content_length
                return sum([len(block) async for block in response.content.iter_any()])

        return self._run(ask)

    def stamp(self) -> list[Any]:
        """Times count whole seconds and many servers have no ETag, so the first bytes are part of it."""

        async def ask() -> list[Any]:
            async with await self._get(0, _LEAST_BYTES) as response:
                head = b"" if response.status == 416 else await self._take(response, _LEAST_BYTES)
                size = 0 if response.status == 416 else _file_size(response)
                if len(head) < min(size or 0, _LEAST_BYTES):
                    raise ShortAnswerError(f"the answer ended after {len(head):,} bytes")
                return [size, *_version(response), xxh3_64_hexdigest(head)]

        return self._run(ask)

    def read_on(self, position: int) -> bytes:
        """The next block of one long answer, which is asked for again from the same byte after a failure."""
        try:
            return self._run(self._read_on, position)
        except BaseException:
            self.close()
            raise

    async def _read_on(self, position: int) -> bytes:
        if self._response is None:
            response = self._response = await self._get(position or None)
            if response.status == 416:
                return b""
            version = _version(response)
            identity = _file_size(response), version.etag or version.modified
            for before, after in zip(self._identity or identity, identity, strict=True):
                if None not in (before, after) and before != after:
                    raise StorageError(f"{redact(self._url)} changed while it was being read. Run it again.")
            self._identity, self.told_size = identity, identity[0]
            self.end_is_marked = self.told_size is not None or "Transfer-Encoding" in response.headers
            unwanted = position if response.status == 200 else 0
            while unwanted:
                if not (block := await self._take(response, min(unwanted, 1 << 20))):
                    raise ShortAnswerError("the answer ended sooner than the one before")
                unwanted -= len(block)
        return b"" if self._response.status == 416 else await self._take(self._response, 1 << 20)

    def close(self) -> None:
        if self._response is not None:
            self._fs.loop.call_soon_threadsafe(self._response.close)
            self._response = None
