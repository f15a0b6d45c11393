"""Files on any storage that fsspec knows, with timeouts, patient retries and errors free of secrets."""

import contextlib
import functools
import io
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

from streampack.base.waiting import beat, pause
from streampack.config.schema import StorageConfig
from streampack.errors import ShardError, StorageError, StreampackError
from streampack.storage import filesystems, retry
from streampack.storage.cache import DiskCache, cache_folder
from streampack.storage.http import HttpFile
from streampack.storage.retry import (
    FEW_RETRIES,
    RetryPolicy,
    ShortAnswerError,
    is_denial,
    is_full,
    pause_after,
)
from streampack.storage.stamps import Stamp, Version
from streampack.storage.urls import absolute, host_of, is_http, is_local, join, redact, split

T = TypeVar("T")

_DEFAULTS = StorageConfig()
_STREAM_BLOCK = 8 << 20


class MissingFileError(StorageError):
    """A file does not exist."""


class DeniedError(StorageError):
    """Storage refuses access to a file."""


class ChangedFileError(StorageError):
    """A remote file is no longer the version that was opened."""


class _WriteError(StreampackError):
    """It carries a fault of the local disk past the retries that are meant for remote storage."""


class Entries(NamedTuple):
    """The names in one folder, sorted. A link counts as what it leads to."""

    files: list[str]
    folders: list[str]
    dangling: list[str]


class Storage:
    """Picklable access to local and remote files. `options` go to the fsspec file system."""

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        timeout: float = _DEFAULTS.timeout,
        retries: int | None = None,
        cache_dir: str | None = None,
        cache_size: int = _DEFAULTS.cache_size,
        give_up_after: float = _DEFAULTS.give_up_after,
        plan_dir: str | None = None,
    ) -> None:
        self.options = dict(options or {})
        self.timeout = timeout
        self.cache_dir = cache_folder(cache_dir)
        self.plan_dir = plan_dir and absolute(plan_dir)  # where nodes share what is derived from the data
        self.cache = DiskCache(os.path.join(self.cache_dir, "blocks"), cache_size, patience=timeout)
        self.read_densely: set[str] = set()  # the digests of shards whose indexes this node fetches whole
        self._filesystems = filesystems.FileSystems(self.options, timeout)
        self._policy = RetryPolicy(retries, give_up_after, timeout)

    def filesystem(self, url: str) -> tuple[Any, str]:
        """This process's fsspec file system for the URL, and the path within it."""
        import fsspec

        if is_local(url):
            return fsspec.filesystem("file"), absolute(url)
        try:
            return self._filesystems.get(url)
        except (ValueError, ImportError, TypeError) as error:
            if isinstance(error, StreampackError):
                raise
            raise StorageError(self._clean(f"Cannot open {url}: {error}")) from None

    def http_file(self, url: str) -> HttpFile:
        return HttpFile(*self.filesystem(url), self.timeout)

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
        host, failures, began = None if is_local(url) else host_of(url), 0, retry.clock()
        while True:
            try:
                result = action()
                if host:
                    self._policy.answered(host)
                    beat()
                return result
            except (StreampackError, CancelledError):
                raise
            except (FileNotFoundError, NotADirectoryError):
                if host:
                    self._policy.answered(host)
                raise MissingFileError(f"Cannot {verb} {redact(url)}: it does not exist.") from None
            except Exception as error:
                failures += 1
                cause = f"{type(error).__name__}: {error}".removesuffix(": ")
                if host and not is_denial(error) and not is_full(error):
                    problem = self._clean(f"Cannot {verb} {url} ({cause})")
                    if self._policy.wait(host, error, failures, retry.clock() - began, problem):
                        self._filesystems.disconnect()
                        continue
                tries = f" after {failures} tries" if failures > 1 else ""
                kind = DeniedError if is_denial(error) else StorageError
                # The original error is not chained, since it may quote credentials.
                raise kind(self._clean(f"Cannot {verb} {url}{tries} ({cause}).{_fix(error)}")) from None

    def before_blaming(self, url: str, action: Callable[[], T]) -> T:
        """Run an action that fetches a file and checks it. A spoilt answer is no damage, unless it lasts."""
        for failures in range(1, 1 if is_local(url) else FEW_RETRIES + 1):
            with contextlib.suppress(ShardError):
                return action()
            pause(pause_after(failures, 0.5))
        return action()

    def _call(self, verb: str, url: str, action: Callable[[Any, str], T]) -> T:
        return self.attempt(verb, url, lambda: action(*self.filesystem(url)))

    def _info(self, filesystem: Any, path: str, **options: Any) -> dict[str, Any]:
        return filesystems.call(filesystem, "info", 2 * self.timeout, path, **options)

    def read(self, url: str, *, confirm_end: bool = False) -> bytes:
        """Pass `confirm_end` for a file that does not show by itself whether it is whole."""
        with self.open(url, confirm_end=confirm_end) as stream:
            return self.attempt("read", url, stream.read)

    def read_if_present(self, url: str, *, confirm_end: bool = False) -> bytes | None:
        return self.if_present(url, lambda: self.read(url, confirm_end=confirm_end))

    def if_present(self, url: str, action: Callable[[], T]) -> T | None:
        """The action's result, or None if the file that it reads is absent.

        Storage that may not be listed denies any name that it lacks: so do buckets that grant only
        GetObject, and servers whose URLs are signed one by one. So a denial counts as absence, unless a
        listing shows the file.
        """
        try:
            return action()
        except MissingFileError:
            return None
        except DeniedError:
            folder, name = split(url)
            if is_local(url) or ((entries := self.entries_if_allowed(folder)) and name in entries.files):
                raise
            return None

    def read_range(
        self, url: str, start: int, end: int, stamp: Stamp | None = None
    ) -> tuple[bytes, int | None]:
        """Remote bytes start..end (fewer only where the file ends), and the file's size if it is told.

        With a `stamp`, bytes of any other version raise a ChangedFileError.
        """
        size = self.copy_range(url, start, end, out := io.BytesIO(), stamp)
        return out.getvalue(), size

    def copy_range(
        self,
        url: str,
        start: int,
        end: int,
        out: BinaryIO,
        stamp: Stamp | None = None,
        in_doubt: Callable[[], object] | None = None,
    ) -> int | None:
        """As `read_range`, into an empty file. An HTTP answer is written as it arrives, and never held.

        Where an answer names no version, `in_doubt` is called in place of `check_unchanged`.
        """
        versions: list[Version] = []

        def write(data: bytes) -> int:
            try:
                return out.write(data)
            except OSError as error:
                raise _WriteError from error

        def read(filesystem: Any, path: str) -> int | None:
            at, size = start, None
            versions.clear()
            if out.tell():
                out.truncate(out.seek(0))
            while at < (end if size is None else min(end, size)):
                if file:
                    count = file.copy_range(at, end, write)
                    size, version = file.told_size, file.told_version
                else:
                    part, version = filesystems.read_range(filesystem, path, at, end, self.timeout)
                    count = write(part)
                versions.append(version)
                at += count
                if size is None and at < end:
                    size = file.size() if file else self._info(filesystem, path)["size"]
                if not count and at < min(end, size or 0):
                    raise ShortAnswerError(f"the answer ended after {at - start:,} of {end - start:,} bytes")
            return size

        file = self.http_file(url) if is_http(url) else None
        try:
            result = self._call("read", url, read)
        except _WriteError as error:
            raise error.__cause__ or error from None
        if stamp:
            matches = [stamp.version.matches(version) for version in versions]
            if False in matches:
                raise _changed(url)
            if None in matches and in_doubt:
                in_doubt()
            elif None in matches:
                self.check_unchanged(url, stamp)
        return result

    def open(self, url: str, *, confirm_end: bool = True) -> BinaryIO:
        """A stream of the file's bytes. A remote one goes on where it was after a failure."""
        if is_local(url):
            return self.attempt("read", url, lambda: open(absolute(url), "rb"))
        return cast(BinaryIO, io.BufferedReader(_RemoteStream(self, url, confirm_end=confirm_end), 1 << 16))

    def size(self, url: str) -> int:
        if is_local(url):
            return self.attempt("read", url, lambda: os.stat(absolute(url)).st_size)
        if is_http(url):
            return self.attempt("read", url, self.http_file(url).size)
        return self._call("read", url, self._info)["size"]

    def stamp(self, url: str, **options: Any) -> Stamp:
        if is_http(url):
            return Stamp.of_http(self.attempt("read", url, self.http_file(url).stamp))
        return Stamp.of_info(self._call("read", url, functools.partial(self._info, **options)))

    def check_unchanged(self, url: str, stamp: Stamp) -> None:
        """Raise a ChangedFileError unless a remote file is still the version that has this stamp."""
        now = self.stamp(url, **filesystems.uncached(url, "info"))
        if not (stamp.version.etag and stamp.version.matches(now.version)) and now.text != stamp.text:
            raise _changed(url)

    def exists(self, url: str) -> bool:
        """Whether a file exists. Storage that does not answer is an error, never a no."""
        try:
            self.size(url)
        except MissingFileError:
            return False
        return True

    def entries(self, folder: str) -> Entries:
        """Returns the names in a folder, or no names if there is no such folder."""

        def remote(filesystem: Any, path: str) -> Entries:
            root, entries = f"{path.rstrip('/')}/".lstrip("/"), Entries([], [], [])
            try:
                listed = filesystem.ls(path, detail=True, **filesystems.uncached(folder, "ls"))
            except NotImplementedError:
                raise DeniedError(f"Cannot list {redact(folder)}: its file system has no listings.") from None
            for entry in listed:
                whole = entry["name"].lstrip("/")
                if whole.startswith(root) and (name := whole[len(root) :].strip("/")) not in ("", ".", ".."):
                    (entries.folders if entry["type"] == "directory" else entries.files).append(name)
            return entries

        try:
            if is_local(folder):
                entries = self.attempt("list", folder, lambda: _local_entries(absolute(folder)))
            else:
                entries = self._call("list", folder, remote)
        except MissingFileError:
            return Entries([], [], [])
        return Entries(*map(sorted, entries))

    def entries_if_allowed(self, folder: str) -> Entries | None:
        """Returns the names in a folder, or None for remote storage that cannot be listed."""
        try:
            return None if is_http(folder) else self.entries(folder)
        except DeniedError:
            if is_local(folder):
                raise
            return None

    def list(self, folder: str, *, recursive: bool = False) -> list[str]:
        """Returns the files in a folder of ours, sorted and relative to it. For a user's, see `listing`."""
        entries = self.entries(folder)
        names = entries.files + entries.dangling
        for inner in entries.folders if recursive else ():
            names += [f"{inner}/{name}" for name in self.list(join(folder, inner), recursive=True)]
        return sorted(names)

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[Callable[[Any], None]]:
        """Yields a function that appends bytes. The file appears whole on exit, or not at all."""
        _refuse_http(url)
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

    def write_if_absent(self, url: str, data: bytes) -> None:
        """Write a small remote file unless it exists, as one request. Read it to learn who came first."""
        _refuse_http(url)
        self._call("write", url, lambda fs, path: filesystems.write_if_absent(fs, path, data))

    def move(self, source: str, target: str) -> None:
        if is_local(source):
            self.attempt("write", target, lambda: os.replace(absolute(source), absolute(target)))
        else:
            self.copy(source, target)
            self.remove(source)

    def copy(self, source: str, target: str) -> None:
        """Copy a file within one remote storage."""
        self._call("write", target, lambda fs, path: fs.cp_file(self.filesystem(source)[1], path))
        self._await_copy(target, self.size(source))

    def _await_copy(self, url: str, size: int) -> None:
        """Azure only starts a copy. Until it has ended, the new file is empty and needs the old one."""

        def check(filesystem: Any, path: str) -> None:
            if (copied := self._info(filesystem, path)["size"]) != size:
                raise ShortAnswerError(f"its copy is pending, with {copied:,} of {size:,} bytes")

        self._call("write", url, check)

    def remove(self, url: str) -> None:
        """Delete a file if it exists."""
        with contextlib.suppress(MissingFileError):
            if is_local(url):
                self.attempt("delete", url, lambda: os.unlink(absolute(url)))
            else:
                self._call("delete", url, lambda fs, path: fs.rm_file(path))

    def remove_folder(self, folder: str) -> None:
        if is_local(folder):
            shutil.rmtree(absolute(folder), ignore_errors=True)
        else:
            for name in self.list(folder, recursive=True):
                self.remove(join(folder, name))


class _RemoteStream(io.RawIOBase):
    """A remote file as a stream, which goes on where it was after a failure and never ends early.

    With `confirm_end`, the size is asked for where an HTTP answer neither tells it nor marks its end.
    """

    def __init__(self, storage: Storage, url: str, *, confirm_end: bool) -> None:
        self._storage, self._url, self._confirm_end = storage, url, confirm_end
        self._position = 0
        self._pending = memoryview(b"")
        self._download = storage.http_file(url) if is_http(url) else None
        self._stamp = None if self._download else storage.stamp(url)
        self._size = self._stamp.size if self._stamp else None

    def readable(self) -> bool:
        return True

    def _next_of_download(self) -> bytes:
        download = self._download
        assert download
        if block := download.read_on(self._position):
            return block
        size = download.told_size
        if self._confirm_end and not download.end_is_marked:
            size = self._size = max(download.size(), self._size or 0)
            self._confirm_end = self._position < size
        if self._position < (size or 0):
            download.close()
            raise ShortAnswerError(f"the answer ended after {self._position:,} of {size:,} bytes")
        return b""

    def _next_block(self) -> bytes:
        if self._download:
            return self._storage.attempt("read", self._url, self._next_of_download)
        assert self._size is not None
        end = min(self._position + _STREAM_BLOCK, self._size)
        if end <= self._position:
            return b""
        # One block is of one version, and a small file such as a manifest may be replaced at any time.
        stamp = self._stamp if self._size > _STREAM_BLOCK else None
        return self._storage.read_range(self._url, self._position, end, stamp)[0]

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


def _local_entries(folder: str) -> Entries:
    entries = Entries([], [], [])
    with os.scandir(folder) as scan:
        for entry in scan:
            if entry.is_symlink() and not os.path.exists(entry.path):
                entries.dangling.append(entry.name)
            else:
                (entries.folders if entry.is_dir() else entries.files).append(entry.name)
    return entries


def _fix(error: Exception) -> str:
    if isinstance(error, TypeError):
        return " Check storage.options. Those for one protocol go under its name, as in {s3: {anon: true}}."
    return " Free some space and run it again." if is_full(error) else ""


def _refuse_http(url: str) -> None:
    if is_http(url):
        raise StorageError(f"Cannot write {redact(url)}: HTTP is read-only. Use a folder or s3://.")


def _changed(url: str) -> ChangedFileError:
    return ChangedFileError(f"{redact(url)} changed while it was being read. Run it again.")


def open_storage(config: StorageConfig, urls: Iterable[str] = ()) -> Storage:
    """Returns the storage that the config describes, with its options sorted for these URLs."""
    options = filesystems.sort_options(config.options, [*urls, config.plan_dir or ""])
    return Storage(
        options,
        config.timeout,
        config.retries,
        config.cache_dir,
        config.cache_size,
        config.give_up_after,
        config.plan_dir,
    )
