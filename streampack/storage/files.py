"""Files on any storage that fsspec knows, with timeouts, bounded retries and errors free of secrets."""

import contextlib
import errno
import io
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, TypeVar, cast

from streampack.config.schema import StorageConfig
from streampack.errors import StorageError, StreampackError, require
from streampack.storage import http
from streampack.storage.cache import DiskCache, default_cache_dir
from streampack.storage.urls import absolute, is_http, is_local, join, redact, split

T = TypeVar("T")

DEFAULT_CACHE_SIZE = 20 << 30
_STREAM_BLOCK = 8 << 20
# One for each process. Those inherited by a fork stay here unused: collecting them would close
# connections that belong to the parent.
_FILESYSTEMS: dict[tuple[int, str, str], Any] = {}


class MissingFileError(StorageError):
    """A file does not exist."""


class DeniedError(StorageError):
    """Storage refuses access to a file."""


class Storage:
    """Picklable access to local and remote files. `options` go to the fsspec file system."""

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        timeout: float = 30.0,
        retries: int = 4,
        cache_dir: str | None = None,
        cache_size: int = DEFAULT_CACHE_SIZE,
    ) -> None:
        self.options = dict(options or {})
        self.timeout = timeout
        self.retries = retries
        self.cache_dir = absolute(cache_dir or default_cache_dir())
        self.cache = DiskCache(os.path.join(self.cache_dir, "blocks"), cache_size, patience=timeout)

    def filesystem(self, url: str) -> tuple[Any, str]:
        """This process's fsspec file system for the URL, and the path within it."""
        import fsspec

        if is_local(url):
            return fsspec.filesystem("file"), absolute(url)
        protocol = "http" if is_http(url) else url.partition("://")[0]
        key = os.getpid(), protocol, repr((self.options, self.timeout))
        if key not in _FILESYSTEMS:
            options = self._defaults(protocol)
            for name, value in self.options.items():
                options[name] = {**options[name], **value} if isinstance(options.get(name), dict) else value
            try:
                _FILESYSTEMS[key] = fsspec.filesystem(protocol, skip_instance_cache=True, **options)
            except (ValueError, ImportError, TypeError) as error:
                raise StorageError(self._clean(f"Cannot open {url}: {error}")) from None
        filesystem = _FILESYSTEMS[key]
        return filesystem, url if protocol == "http" else filesystem._strip_protocol(url)

    def _defaults(self, protocol: str) -> dict[str, Any]:
        if protocol == "http":
            return http.filesystem_options(self.timeout)
        if protocol in ("s3", "s3a"):
            require("s3fs", "s3")
            limits = {"connect_timeout": self.timeout, "read_timeout": self.timeout}
            limits |= {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}  # type: ignore[dict-item]
            return {"use_listings_cache": False, "config_kwargs": limits}
        return {"use_listings_cache": False}

    def _clean(self, text: str) -> str:
        def secrets(value: Any) -> Iterator[str]:
            if isinstance(value, Mapping):
                for inner in value.values():
                    yield from secrets(inner)
            elif isinstance(value, str) and len(value) >= 4 and "://" not in value:
                yield value

        for secret in secrets(self.options):
            text = text.replace(secret, "***")
        return redact(text)

    def attempt(self, verb: str, url: str, action: Callable[[], T]) -> T:
        """Run an action that is safe to repeat; remote failures that may pass are retried."""
        failures = 0
        while True:
            try:
                return action()
            except StreampackError:
                raise
            except (FileNotFoundError, NotADirectoryError):
                raise MissingFileError(f"Cannot {verb} {redact(url)}: it does not exist.") from None
            except Exception as error:
                final = is_local(url) or isinstance(error, PermissionError) or _is_full(error)
                failures += 1
                if final or failures > self.retries:
                    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
                    tries = f" after {failures} tries" if failures > 1 else ""
                    fix = " Free some space and run it again." if _is_full(error) else ""
                    # The original error is not chained, since it may quote credentials.
                    message = f"Cannot {verb} {url}{tries} ({cause}).{fix}"
                    kind = DeniedError if isinstance(error, PermissionError) else StorageError
                    raise kind(self._clean(message)) from None
            time.sleep(min(0.05 * 3 ** (failures - 1), 5.0))

    def _call(self, verb: str, url: str, action: Callable[[Any, str], T]) -> T:
        return self.attempt(verb, url, lambda: action(*self.filesystem(url)))

    def read(self, url: str) -> bytes:
        with self.open(url) as stream:
            return self.attempt("read", url, stream.read)

    def read_range(self, url: str, start: int, end: int) -> tuple[bytes, int | None]:
        """Remote bytes start..end (fewer where the file ends), and the file's size if it is told."""
        if is_http(url):
            return self._call("read", url, lambda fs, path: http.read_range(fs, path, start, end))
        return self._call("read", url, lambda fs, path: fs.cat_file(path, start=start, end=end)), None

    def open(self, url: str) -> BinaryIO:
        """A stream of the file's bytes. A remote one goes on where it was after a failure."""
        if is_local(url):
            return self.attempt("read", url, lambda: open(absolute(url), "rb"))
        return cast(BinaryIO, io.BufferedReader(_RemoteStream(self, url), 1 << 16))

    def size(self, url: str) -> int:
        if is_local(url):
            return self.attempt("read", url, lambda: os.stat(absolute(url)).st_size)
        return self._call("read", url, http.size if is_http(url) else lambda fs, path: fs.size(path))

    def exists(self, url: str) -> bool:
        """Whether a file exists. Storage that does not answer is an error, never a no."""
        try:
            self.size(url)
        except MissingFileError:
            return False
        return True

    def list(self, folder: str, *, recursive: bool = False) -> list[str]:
        """The files in a folder, sorted and relative to it; none if there is no such folder."""

        def names(fs: Any, path: str) -> Any:
            root = path.rstrip("/") + "/"
            if is_local(folder):  # counts links to files too
                walk = os.walk(path, onerror=_refuse_unreadable, followlinks=True)
                levels = list(walk) if recursive else [next(walk, (path, [], []))]
                found = [os.path.join(parent, name) for parent, _, files in levels for name in files]
            else:
                found = fs.find(path, maxdepth=None if recursive else 1)
            return sorted(name[len(root) :] for name in found if name.startswith(root) and name != root)

        try:
            return self._call("list", folder, names)
        except MissingFileError:
            return []

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[Callable[[Any], None]]:
        """Yields a function that appends bytes. The file appears whole on exit, or not at all."""
        if is_http(url):
            raise StorageError(f"Cannot write {redact(url)}: HTTP is read-only. Use a folder or s3://.")
        folder, name = split(absolute(url)) if is_local(url) else (tempfile.gettempdir(), "upload")
        draft = os.path.join(folder, f".{name[:100]}.{uuid.uuid4().hex[:12]}.draft")

        def append(data: Any) -> None:
            view = memoryview(data).cast("B")
            while len(view):
                view = view[file.write(view) :]

        self.attempt("write", folder, lambda: os.makedirs(folder, exist_ok=True))
        file = self.attempt("write", url, lambda: open(draft, "wb", buffering=0))  # noqa: SIM115
        try:
            yield lambda data: self.attempt("write", url if is_local(url) else draft, lambda: append(data))
            self.attempt("write", url, file.close)
            if is_local(url):
                self.move(draft, url)
            else:
                self._call("write", url, lambda fs, path: fs.put_file(draft, path))
        finally:
            file.close()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    def write(self, url: str, data: bytes) -> None:
        with self.create(url) as append:
            append(data)

    def move(self, source: str, target: str) -> None:
        if is_local(source):
            self.attempt("write", target, lambda: os.replace(absolute(source), absolute(target)))
        else:
            self._call("write", target, lambda fs, path: fs.cp_file(self.filesystem(source)[1], path))
            self.remove(source)

    def remove(self, url: str) -> None:
        """Delete a file if it exists."""
        with contextlib.suppress(MissingFileError):
            self._call("delete", url, lambda fs, path: fs.rm_file(path))

    def remove_folder(self, folder: str) -> None:
        if is_local(folder):
            shutil.rmtree(absolute(folder), ignore_errors=True)
        else:
            for name in self.list(folder, recursive=True):
                self.remove(join(folder, name))


def _refuse_unreadable(error: OSError) -> None:
    """Left to itself, `os.walk` passes over a folder that it cannot list, and so over the data in it."""
    name = os.path.basename(error.filename or "")
    holds_no_data = name == "lost+found" or name.startswith(".")
    if not (holds_no_data or isinstance(error, FileNotFoundError | NotADirectoryError)):
        raise error


def _is_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _RemoteStream(io.RawIOBase):
    def __init__(self, storage: Storage, url: str) -> None:
        self._storage, self._url = storage, url
        self._position = 0
        self._pending = memoryview(b"")
        self._download = http.Download(*storage.filesystem(url)) if is_http(url) else None
        self._size = None if self._download else storage.size(url)

    def readable(self) -> bool:
        return True

    def _next_block(self) -> bytes:
        if download := self._download:
            return self._storage.attempt("read", self._url, lambda: download.read(self._position))
        assert self._size is not None
        end = min(self._position + _STREAM_BLOCK, self._size)
        return self._storage.read_range(self._url, self._position, end)[0] if end > self._position else b""

    def readinto(self, target: Any) -> int:
        if not self._pending:
            self._pending = memoryview(self._next_block())
            self._position += len(self._pending)
        count = min(len(target), len(self._pending))
        memoryview(target).cast("B")[:count] = self._pending[:count]
        self._pending = self._pending[count:]
        return count

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(1 << 20), b""))

    def close(self) -> None:
        if download := getattr(self, "_download", None):
            download.close()
        super().close()


def open_storage(config: StorageConfig) -> Storage:
    return Storage(config.options, config.timeout, config.retries, config.cache_dir, config.cache_size)
