"""HTTP reads on the session of fsspec's file system.

Its own methods hide the status: they would take a whole shard for a range that a server ignored, and
a failed request for a missing file.
"""

from typing import Any

from streampack.errors import StorageError, require
from streampack.storage.urls import redact


class NoRangesError(StorageError):
    """The server sends whole files only."""


def filesystem_options(timeout: float) -> dict[str, Any]:
    aiohttp = require("aiohttp", "http")
    limits = aiohttp.ClientTimeout(total=None, sock_connect=timeout, sock_read=timeout)
    return {"client_kwargs": {"timeout": limits, "auto_decompress": False, "read_bufsize": 1 << 20}}


def _run(fs: Any, function: Any, *arguments: Any) -> Any:
    from fsspec.asyn import sync

    return sync(fs.loop, function, *arguments)


async def _get(fs: Any, url: str, span: str | None) -> Any:
    options = dict(fs.kwargs)
    headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
    if span:
        headers["Range"] = f"bytes={span}"
    response = await (await fs.set_session()).get(fs.encode_url(url), headers=headers, **options)
    if response.status in (200, 206, 416):
        return response
    response.close()
    kinds = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}
    raise kinds.get(response.status, ConnectionError)(f"HTTP status {response.status}")


def _file_size(response: Any) -> int | None:
    if response.status == 200:
        return response.content_length
    total = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(total) if total.isdigit() else None


def read_range(fs: Any, url: str, start: int, end: int) -> tuple[bytes, int | None]:
    async def read() -> tuple[bytes, int | None]:
        async with await _get(fs, url, f"{start}-{end - 1}") as response:
            if response.status == 200:
                raise NoRangesError(f"The server of {redact(url)} does not send ranges.")
            return b"" if response.status == 416 else await response.read(), _file_size(response)

    return _run(fs, read)


def size(fs: Any, url: str) -> int:
    """Asks with GET, since signed URLs often refuse HEAD."""

    async def ask() -> int:
        async with await _get(fs, url, "0-0") as response:
            known = 0 if response.status == 416 else _file_size(response)
            if known is None and response.status == 200:
                return sum([len(block) async for block in response.content.iter_any()])
            return known or 0

    return _run(fs, ask)


class Download:
    """One response read block by block, and asked for again from the same byte after a failure."""

    def __init__(self, fs: Any, url: str) -> None:
        self._fs, self._url = fs, url
        self._response: Any = None
        self._identity: tuple[Any, ...] | None = None

    def read(self, position: int) -> bytes:
        try:
            return _run(self._fs, self._read, position)
        except BaseException:
            self.close()
            raise

    async def _read(self, position: int) -> bytes:
        if self._response is None:
            response = self._response = await _get(self._fs, self._url, f"{position}-" if position else None)
            if response.status == 416:
                return b""
            identity = _file_size(response), response.headers.get("ETag")
            if self._identity not in (None, identity):
                raise StorageError(f"{redact(self._url)} changed while it was being read. Run it again.")
            self._identity = identity
            while position and response.status == 200:
                position -= len(await response.content.readexactly(min(position, 1 << 20)))
        return b"" if self._response.status == 416 else await self._response.content.read(1 << 20)

    def close(self) -> None:
        if self._response is not None:
            self._fs.loop.call_soon_threadsafe(self._response.close)
            self._response = None
