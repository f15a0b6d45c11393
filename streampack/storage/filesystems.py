"""From a URL and `storage.options` to an fsspec file system that neither hangs nor retries by itself."""

import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from streampack.errors import require, warn
from streampack.storage import http
from streampack.storage.retry import status_of
from streampack.storage.stamps import Version
from streampack.storage.urls import CACHE_PROTOCOLS, is_http, is_local, without_caches, without_query

_ALIASES = {"https": "http", "s3a": "s3", "gs": "gcs", "az": "abfs", "abfss": "abfs"}
# Unless it is expanded, a refreshed `info` of the Hub leaves out the file's hash.
_HUB_REFRESH = {"ls": {"refresh": True}, "info": {"refresh": True, "expand_info": True}}
# Those inherited by a fork stay here unused: collecting them would close connections of the parent.
_SHARED: dict[tuple[Any, ...], Any] = {}
_thread = threading.local()  # those that hold one connection, as FTP's does, serve one thread each


def _protocol(url: str) -> str:
    name = url.partition("://")[0] if "://" in url else "file"
    return _ALIASES.get(name, name)


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            both = isinstance(merged.get(name), dict) and isinstance(value, Mapping)
            merged[name] = {**merged[name], **value} if both else value
    return merged


def _by_protocol(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The options for all protocols, and those that stand under the name of one."""
    from fsspec import available_protocols

    known, general, specific = available_protocols(), {}, dict[str, dict[str, Any]]()
    for name, value in options.items():
        if name in known and isinstance(value, Mapping):
            protocol = _ALIASES.get(name, name)
            specific[protocol] = _merged(specific.get(protocol, {}), value)
        else:
            general[name] = value
    return general, specific


def sort_options(options: Mapping[str, Any], urls: Iterable[str]) -> dict[str, Any]:
    """Where HTTP is used beside other storage, each general option goes to the protocols that take it."""
    if not options:
        return {}
    general, specific = _by_protocol(options)
    for name in sorted(specific.keys() & set(CACHE_PROTOCOLS)):
        warn(f"storage.options.{name} is not used: storage.cache_dir is the cache.", stacklevel=2)
    protocols = {_protocol(url) for url in map(without_caches, urls) if not is_local(url)}
    if "http" not in protocols or len(protocols) == 1:
        return dict(options)
    for protocol in protocols:
        fitting = {
            name: value for name, value in general.items() if (name in http.OPTIONS) == (protocol == "http")
        }
        specific[protocol] = _merged(fitting, specific.get(protocol, {}))
    return specific


class FileSystems:
    def __init__(self, options: Mapping[str, Any], timeout: float) -> None:
        self._options, self._timeout = options, timeout
        # The Hub's file system keeps its listings for good, so each loader and command has one of its own.
        self._hubs: dict[tuple[Any, ...], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSystems, (self._options, self._timeout)

    def _arguments(self, protocol: str, *, is_outermost: bool) -> dict[str, Any]:
        """Ours give way to fsspec's own settings, those to the general options, and those to a protocol's."""
        from fsspec.config import conf

        general, specific = _by_protocol(self._options)
        ours: dict[str, Any] = {"use_listings_cache": False}
        if protocol == "http":
            ours = http.filesystem_options(self._timeout)
        elif protocol == "s3":
            require("s3fs", "s3")
            limits = {"connect_timeout": self._timeout, "read_timeout": self._timeout}
            ours["config_kwargs"] = limits | {
                "retries": {"total_max_attempts": 1},
                "max_pool_connections": 64,
            }
        elif protocol == "ftp":
            ours["timeout"] = self._timeout
        settings = [values for name, values in conf.items() if _ALIASES.get(name, name) == protocol]
        layers = [ours, *settings, general if is_outermost else {}, specific.get(protocol, {})]
        return _merged(*layers) | {"skip_instance_cache": True}

    def _make(self, url: str) -> Any:
        import fsspec

        if is_http(url):
            return fsspec.filesystem("http", **self._arguments("http", is_outermost=True))
        links = url.split("::") if without_query(url)[1] else [url]
        arguments = {
            link.partition("://")[0]: self._arguments(_protocol(link), is_outermost=link is links[-1])
            for link in links
            if "://" in link
        }
        filesystem = fsspec.core.url_to_fs(url, **arguments)[0]
        if _protocol(url) == "s3":
            filesystem.retries = 1  # s3fs nests two loops of so many tries
        return filesystem

    def _key(self, url: str) -> tuple[Any, ...]:
        from fsspec import get_filesystem_class

        place: Any
        if is_http(url):
            place = http.proxies(), id(http.loop_of_thread())
        else:
            base, chain = without_query(url)
            place = get_filesystem_class(url.partition("://")[0])._get_kwargs_from_urls(base), chain
        return os.getpid(), _protocol(url), repr((place, self._options, self._timeout))

    def get(self, url: str) -> tuple[Any, str]:
        """The file system for a remote URL, and the path within it."""
        key, of_thread = self._key(url), vars(_thread)
        is_hub = _protocol(url) == "hf"
        shared = self._hubs if is_hub else _SHARED
        if (filesystem := shared.get(key) or of_thread.get(key)) is None:  # type: ignore[call-overload]
            filesystem = self._make(url)
            (shared if filesystem.async_impl or is_hub else of_thread)[key] = filesystem  # type: ignore[index]
        return filesystem, url if is_http(url) else filesystem._strip_protocol(without_query(url)[0])

    def disconnect(self) -> None:
        """After a failure, so that this thread's next try has a new connection."""
        for key in [key for key in vars(_thread) if key[0] == os.getpid()]:
            del vars(_thread)[key]


def call(filesystem: Any, method: str, seconds: float, *arguments: Any, **keywords: Any) -> Any:
    """A file system's method, which is given up after so long if it can be cancelled."""
    from fsspec.asyn import AsyncFileSystem, sync

    if isinstance(filesystem, AsyncFileSystem):
        return sync(
            filesystem.loop, getattr(filesystem, f"_{method}"), *arguments, timeout=seconds, **keywords
        )
    return getattr(filesystem, method)(*arguments, **keywords)


def uncached(url: str, method: str) -> dict[str, bool]:
    """Return the options with which `ls` or `info` asks the storage itself."""
    return _HUB_REFRESH[method] if _protocol(url) == "hf" else {}


def read_range(filesystem: Any, path: str, start: int, end: int, timeout: float) -> tuple[bytes, Version]:
    from fsspec import AbstractFileSystem
    from fsspec.asyn import sync

    seconds = timeout * (2 + (end - start) / 2**20)
    if hasattr(filesystem, "_call_s3"):
        return sync(filesystem.loop, _read_s3_range, filesystem, path, start, end, timeout=seconds)
    # fsspec's own method opens the file, which would then read megabytes ahead.
    opens = not filesystem.async_impl and type(filesystem).cat_file is AbstractFileSystem.cat_file
    exact = {"cache_type": "none"} if opens else {}
    return call(filesystem, "cat_file", seconds, path, start=start, end=end, **exact), Version()


async def _read_s3_range(filesystem: Any, path: str, start: int, end: int) -> tuple[bytes, Version]:
    """`cat_file` drops the answer's ETag, and to ask for that would double the number of requests."""
    bucket, key, version = filesystem.split_path(path)
    options = {"Range": f"bytes={start}-{end - 1}"} | ({"VersionId": version} if version else {})
    answer = await filesystem._call_s3("get_object", Bucket=bucket, Key=key, **options, **filesystem.req_kw)
    try:
        return await answer["Body"].read(), Version(answer.get("ETag"))
    finally:
        answer["Body"].close()


def write_if_absent(filesystem: Any, path: str, data: bytes) -> None:
    if not filesystem.async_impl:  # unlike an object store, it has real folders
        filesystem.mkdirs(filesystem._parent(path), exist_ok=True)
    try:
        filesystem.pipe_file(path, data, mode="create")
    except FileExistsError:
        pass
    except OSError as error:
        status = status_of(error)
        if status == 501 and not filesystem.exists(path):  # an S3 server without conditional writes
            filesystem.pipe_file(path, data)
        elif status not in (409, 412, 501):  # s3fs knows only AWS's way to say that the file exists
            raise
