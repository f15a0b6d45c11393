"""Some columns of a remote index, without the rest of it. Each has passed its checksum before it is used."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.checks import FormatError, check
from streampack.formats.names import INDEX_SUFFIX
from streampack.formats.tar.folder import IndexedShard, open_index
from streampack.formats.tar.headers import BLOCK
from streampack.formats.tar.index import IndexFile
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.http import NoRangesError
from streampack.storage.urls import is_local

T = TypeVar("T")

# After any of these, the whole index decides.
PART_ERRORS = FormatError, MissingFileError, NoRangesError
_HEADER_BYTES = 2 << 10  # more than all but unusual headers have
_NPY_HEADER_BYTES = 128
_FEW_SAMPLES = 1 << 10  # whose whole index costs less than a further request


def is_read_in_parts(shard: IndexedShard, storage: Storage) -> bool:
    """Whether the index is remote and large, and this node neither has all of it nor will need that."""
    is_large = not is_local(shard.index_url) and shard.entry.samples > _FEW_SAMPLES
    is_sparse = is_large and shard.entry.digest not in storage.read_densely
    return is_sparse and not storage.cache.has(shard.entry.index_digest + INDEX_SUFFIX)


def has_plain_losses(shard: IndexedShard) -> bool:
    """Whether its totals suggest that every token but a sample's first has a loss."""
    return shard.entry.loss_tokens == shard.entry.tokens - shard.entry.samples


class _CachedRanges:
    """Ranges of an index, which the node's cache keeps. The first holds the header and the lengths."""

    def __init__(self, shard: IndexedShard, storage: Storage) -> None:
        self._shard, self._storage, self._used = shard, storage, list[str]()
        column_bytes = shard.entry.samples * np.min_scalar_type(shard.entry.max_length).itemsize
        self._head_end = _HEADER_BYTES + column_bytes * (1 if has_plain_losses(shard) else 2)

    def file_size(self) -> int:
        return int.from_bytes(self._of_entry(0, self._head_end, 0, 8), "little")

    def read(self, start: int, count: int) -> bytes:
        first, end = (0, self._head_end) if start + count <= self._head_end else (start, start + count)
        data = self._of_entry(first, end, 8 + start - first, count) if count else b""
        check(len(data) == count, "it is cut short")
        return data

    def _of_entry(self, first: int, end: int, offset: int, count: int) -> bytes:
        """An entry holds the size of the whole index, in 8 bytes, and then its range."""

        def download(out: BinaryIO) -> None:
            url = self._shard.index_url
            data, size = self._storage.read_range(url, first, end)
            size = self._storage.size(url) if size is None and not first else size or 0
            out.write(size.to_bytes(8, "little") + data)

        self._used.append(name := f"{self._shard.entry.index_digest}-columns-{first}-{end}")
        descriptor = self._storage.cache.open(name, download)
        try:
            return os.pread(descriptor, count, offset)
        finally:
            os.close(descriptor)

    def discard(self) -> None:
        for name in self._used:
            self._storage.cache.discard(name)


class RemoteIndex(IndexFile):
    """A column that usually follows from the lengths is guessed, and fetched only if the guess is wrong."""

    def __init__(self, shard: IndexedShard, ranges: _CachedRanges) -> None:
        super().__init__(ranges.read, ranges.file_size())
        is_listed = vars(self.header.summary).items() <= vars(shard.entry).items()
        check(is_listed and self.digest == shard.entry.index_digest, "it is another index")

    def column(self, name: str, dtype: Any, ndim: int = 1) -> np.ndarray:
        guess = self._guess(name)
        if guess is None or not self.stored.holds(name, guess):
            return super().column(name, dtype, ndim)
        return self._narrowed(name, guess.astype(np.uint64), dtype)

    def _guess(self, name: str) -> np.ndarray | None:
        """Return the column of a shard without masks, as the writer lays it out."""
        if name == "starts":
            return offsets_of(self.per_sample("sizes", np.int32))[:-1]
        if name not in ("loss_tokens", "edges", "edge_offsets", "sizes"):
            return None
        lengths = self.per_sample("lengths", np.int32).astype(np.int64)
        if name == "sizes":
            narrow, wide = (
                BLOCK - (_NPY_HEADER_BYTES + lengths * width) // -BLOCK * BLOCK for width in (2, 4)
            )
            return narrow if narrow.sum() == self.header.end else wide
        if name == "edges":
            return np.column_stack([np.zeros_like(lengths), lengths]).ravel()
        return lengths - 1 if name == "loss_tokens" else 2 * np.arange(len(lengths) + 1)


def from_parts(shard: IndexedShard, storage: Storage, read: Callable[[IndexFile], T]) -> T | None:
    """Return what `read` makes of the columns that it asks for, or None if the whole index should be read."""
    if is_read_in_parts(shard, storage):
        ranges = _CachedRanges(shard, storage)
        with contextlib.suppress(*PART_ERRORS):
            return read(RemoteIndex(shard, ranges))
        ranges.discard()
    return None


def from_index(shard: IndexedShard, storage: Storage, read: Callable[[IndexFile], T]) -> T:
    """Return what `read` makes of an index, of which as little is fetched as will do."""
    if (result := from_parts(shard, storage, read)) is not None:
        return result
    with open_index(shard, storage) as index:
        return read(index)
