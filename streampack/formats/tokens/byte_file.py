"""Ranges of a local or remote file, which must still be the version that was opened.

A local file is known by its size and times, so new permissions, owners and links do not change it. A remote
file is known by its ETag or time, or by samples of its bytes if the server gives neither. S3 and HTTP send
those with the data. Other storage is asked once more for each MiB.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from streampack.base.waiting import beat
from streampack.errors import ShardError, StorageError
from streampack.storage.files import ChangedFileError, Storage
from streampack.storage.stamps import Stamp, settled_status
from streampack.storage.urls import is_local, redact

EXTENT_BYTES, _SMALL_EXTENT_BYTES = 1 << 20, 32 << 10  # of an index, which are fetched and cached at once
_PASS_BYTES = 8 << 20
# Saved states and the holdout depend on these.
_WINDOWS, _WINDOW_BYTES = 8, 16 << 10


def local_stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


@dataclasses.dataclass(frozen=True)
class ByteFile:
    """It keeps nothing open."""

    url: str
    size: int
    stamp: str  # changes when the file does
    storage: Storage
    written: int | Stamp  # a local file's st_mtime_ns, which `chmod` and links leave alone
    has_small_extents: bool = False
    record_url: str | None = None  # of the record that its version was taken from, without asking

    @classmethod
    def if_present(cls, url: str, storage: Storage) -> "ByteFile | None":
        def look() -> ByteFile:
            stamp = storage.stamp(url)
            size = storage.size(url) if stamp.size is None else stamp.size
            file = cls(url, size, stamp.with_query(url).text, storage, stamp)
            if stamp.has_version or stamp.modified is not None or size <= _WINDOW_BYTES:
                return file
            # The server does not date the file, so all that can tell a change is a sample of its bytes.
            return dataclasses.replace(file, stamp=f"{file.stamp} {file.fingerprint().hex()}")

        def look_here() -> ByteFile | None:
            try:
                status = settled_status(url)
            except (FileNotFoundError, NotADirectoryError):
                return None
            return cls(url, status.st_size, local_stamp(status), storage, status.st_mtime_ns)

        return storage.attempt("read", url, look_here) if is_local(url) else storage.if_present(url, look)

    @property
    def name(self) -> str:
        return redact(self.url)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.written, Stamp)

    @property
    def key(self) -> str:
        """Names what the cache holds of this very file."""
        return xxh3_128_hexdigest(f"{self.name} {self.stamp}".encode(errors="surrogateescape"))

    def fault(self, problem: str, fix: str = "Copy or write it again.") -> ShardError:
        return ShardError(f"{self.name} " + problem + ". " + fix)

    def changed(self) -> ShardError:
        """Return the error to raise. A record of the old version is deleted, so that a new start succeeds."""
        if self.record_url:
            with contextlib.suppress(StorageError):
                self.storage.remove(self.record_url)
            return self.fault(
                "has changed since it was summarised",
                "Restore it if that was not meant. Then run `streampack plan`, and start again or resume.",
            )
        return self.fault(
            "has changed since it was opened", "Restore it if that was not meant, and start again or resume."
        )

    def is_current(self) -> bool:
        """Ask whether a remote file still has this version. With an ETag, one byte of it tells."""
        if isinstance(self.written, Stamp) and self.written.version.etag and self.size:
            with contextlib.suppress(ShardError):
                return self.storage.if_present(self.url, lambda: self.head(1)) is not None
            return False
        now = ByteFile.if_present(self.url, self.storage)
        return now is not None and now.stamp == self.stamp

    def has_been_written(self, status: os.stat_result) -> bool:
        return (status.st_size, status.st_mtime_ns) != (self.size, self.written)

    def check_unchanged(self) -> None:
        """Raise if the file has changed. It is for what was read by other means than `read`."""
        if isinstance(self.written, Stamp):
            try:
                self.storage.check_unchanged(self.url, self.written)
            except ChangedFileError:
                raise self.changed() from None
        elif self.has_been_written(self.storage.attempt("read", self.url, lambda: os.stat(self.url))):
            raise self.changed()

    def read(self, start: int, size: int, *, is_checked: bool = False) -> bytes:
        """Return a range of bytes from the storage itself, past any cache.

        `is_checked` says that the caller has a digest of the bytes, so the file's stamp may have changed.
        """
        if start < 0 or start + size > self.size:
            raise self.fault(f"is cut short: it has {self.size:,} bytes, and needs {start + size:,}")
        if not size:
            return b""
        if isinstance(self.written, Stamp):
            try:
                stamp = None if is_checked else self.written
                data, told = self.storage.read_range(self.url, start, start + size, stamp)
            except ChangedFileError:
                raise self.changed() from None
        else:
            data, status = self.storage.attempt("read", self.url, lambda: self._read_here(start, size))
            if not is_checked and self.has_been_written(status):
                raise self.changed()
            told = status.st_size
        if len(data) < size or told not in (None, self.size):
            raise self.changed()
        return data

    def _read_here(self, start: int, size: int) -> tuple[bytes, os.stat_result]:
        descriptor = os.open(self.url, os.O_RDONLY)
        try:
            data = os.pread(descriptor, size, start)
            while len(data) < size and (more := os.pread(descriptor, size - len(data), start + len(data))):
                data += more
            return data, os.fstat(descriptor)
        finally:
            os.close(descriptor)

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size))

    def in_small_extents(self) -> "ByteFile":
        """Return the file for a reader of scattered parts, unless one extent holds it."""
        return dataclasses.replace(self, has_small_extents=self.size > EXTENT_BYTES)

    def read_cached(self, start: int, size: int) -> bytes:
        """As `read`, for bytes that have a digest. A remote file is fetched once for the node."""
        if not self.is_remote or start < 0 or start + size > self.size:
            return self.read(start, size, is_checked=True)
        parts, end, step = [], start + size, _SMALL_EXTENT_BYTES if self.has_small_extents else EXTENT_BYTES
        for base in range(start - start % step, end, step):
            descriptor, first = self._open_extent(base, min(step, self.size - base)), max(start, base)
            try:
                parts.append(os.pread(descriptor, min(end, base + step) - first, first - base))
            finally:
                os.close(descriptor)
        return b"".join(parts)

    def array(self, dtype: str, start: int, count: int) -> np.ndarray:
        """Return `count` values from the byte `start` on."""
        return np.frombuffer(self.read_cached(start, count * np.dtype(dtype).itemsize), dtype)

    def blocks(self, start: int = 0) -> Iterator[bytes]:
        """Yield the file's bytes, in one pass over the storage itself."""
        for at in range(start, self.size, _PASS_BYTES):
            yield self.read(at, min(_PASS_BYTES, self.size - at))
            beat()

    def _download(self, start: int, size: int, out: BinaryIO) -> None:
        out.write(self.read(start, size))

    def _open_extent(self, start: int, size: int) -> int:
        """Return a descriptor of the cache's copy, which the caller closes."""
        name, fill = f"{self.key}-index-{start}-{size}", functools.partial(self._download, start, size)
        descriptor = self.storage.cache.open(name, fill)
        if os.fstat(descriptor).st_size == size:
            return descriptor
        os.close(descriptor)
        self.storage.cache.discard(name)
        return self.storage.cache.open(name, fill)

    def fingerprint(self) -> bytes:
        """Return a digest of the size, and of evenly spaced windows from the first byte to the last."""
        digest, size = xxh3_128(self.size.to_bytes(8, "little")), min(_WINDOW_BYTES, self.size)
        if self.size <= _WINDOWS * _WINDOW_BYTES:
            digest.update(self.read(0, self.size))
        else:
            for window in range(_WINDOWS):
                digest.update(self.read((self.size - size) * window // (_WINDOWS - 1), size))
        return digest.digest()
