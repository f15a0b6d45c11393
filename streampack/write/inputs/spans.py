"""A span of one file's records, read without the rest. The spans of a file hold each record once.

Which records a span holds is part of what saved states rest on: never change it.
"""

import io
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, cast

from xxhash import xxh3_128_hexdigest

from streampack.storage.files import Stamp, Storage
from streampack.storage.urls import absolute, is_local, redact

_BLOCK_BYTES = 1 << 20
_EXPANSION = 4  # bytes of text that a byte of a compressed file stands for
_END = 1 << 62


class Span(NamedTuple):
    """Bytes start..stop of a stored file, and the records that they stand for.

    Those are the same share of a Parquet file's rows, or the lines that begin there. In any other format,
    the first span has all records.
    """

    start: int
    stop: int
    size: int  # of the file
    counts_lines: bool = False  # whether places count from the file's start, which takes reading up to here

    def rows(self, total: int) -> range:
        return range(total * self.start // self.size, total * self.stop // self.size)

    def text(self, *, is_compressed: bool) -> range:
        """Return the bytes of text in which its lines begin. The last span takes all that is left."""
        factor = _EXPANSION if is_compressed else 1
        return range(self.start * factor, _END if self.stop == self.size else self.stop * factor)


def lines_in(stream: io.BufferedReader, position: int, wanted: range, *, keep_numbers: bool) -> BinaryIO:
    """Return the lines that begin in a range of bytes. The stream is at `position`, before any of them.

    With `keep_numbers`, an empty line stands for each that is passed over.
    """

    def blocks() -> Iterator[bytes]:
        at, has_begun = position, not wanted.start
        while not has_begun:  # up to the first line break from the byte before the range on
            before = wanted.start - 1 - at
            block = stream.read(min(before, _BLOCK_BYTES)) if before > 0 else stream.readline(_BLOCK_BYTES)
            if not block or at >= wanted.stop:
                return
            at, has_begun = at + len(block), before <= 0 and block.endswith(b"\n")
            yield b"\n" * block.count(b"\n") if keep_numbers else b""
        block = b"\n"
        while at < wanted.stop and (block := stream.read(min(wanted.stop - at, _BLOCK_BYTES))):
            at += len(block)
            yield block
        while block and not block.endswith(b"\n"):
            yield (block := stream.readline(_BLOCK_BYTES))

    return cast(BinaryIO, io.BufferedReader(_Joined(blocks())))


class _Joined(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._pending = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self._pending = self._pending or memoryview(next(self._blocks, b""))
        count = min(len(target), len(self._pending))
        target[:count], self._pending = self._pending[:count], self._pending[count:]
        return count


def open_seekable(url: str, stamp: Stamp | None, storage: Storage) -> io.BufferedReader:
    """Return a file in which one can seek. A remote one needs its stamp, and is read in that version only."""
    if is_local(url):
        return storage.attempt("read", url, lambda: open(absolute(url), "rb"))
    assert stamp
    return io.BufferedReader(_RemoteFile(url, stamp, storage), 1 << 16)


class _RemoteFile(io.RawIOBase):
    """Its blocks go through the node's cache, since the spans of one row group or stream share them."""

    def __init__(self, url: str, stamp: Stamp, storage: Storage) -> None:
        self._url, self._stamp, self._storage = url, stamp, storage
        self._size, self._position = stamp.size or 0, 0
        self._name = xxh3_128_hexdigest(ascii([redact(url), stamp.with_query(url).text]).encode())

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, target: Any) -> int:
        if self._position >= self._size:
            return 0
        number, offset = divmod(self._position, _BLOCK_BYTES)
        start, end = number * _BLOCK_BYTES, min((number + 1) * _BLOCK_BYTES, self._size)
        descriptor = self._storage.cache.open(
            f"{self._name}-{number}.raw",
            lambda file: file.write(self._storage.read_range(self._url, start, end, self._stamp)[0]),
        )
        try:
            count = os.preadv(descriptor, [target], offset)
        finally:
            os.close(descriptor)
        self._position += count
        return count
