"""What a node that reads few of a remote shard's samples holds of its index."""

from typing import NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.checks import check
from streampack.base.container import PREFIX_BYTES, digest_in_prefix
from streampack.formats.shard import Wanted
from streampack.formats.tar.folder import IndexedShard
from streampack.formats.tar.index import IndexFile, check_spans, count_chunks
from streampack.storage.files import Storage

_GAP_ROWS = 512  # between two that are needed, which cost less than a request does
_MAX_UNCUT_TOKENS = 1 << 16  # of a sample that is read whole for each of its cuts


class Checksums:
    """A column of checksums, of which only some rows have been fetched. The others are 0.

    The rows have no checksum of their own, but a wrong one fits no sample.
    """

    def __init__(self, file: IndexFile, name: str, count: int) -> None:
        self.values = np.zeros(count, np.uint64)
        if count:
            dtype, shape, self.offset = file.stored.place(name)
            check((dtype, shape) == (np.uint64, (count,)), f"column {name!r} has the wrong type")

    def gaps(self, firsts: np.ndarray, ends: np.ndarray) -> list["Gap"]:
        """Return what must be fetched for these runs of rows."""
        is_needed = np.zeros(len(self.values), bool)
        for first, end in set(zip(firsts.tolist(), ends.tolist(), strict=True)):
            is_needed[first:end] = self.values[first:end] == 0
        rows = np.flatnonzero(is_needed)
        parts = np.split(rows, np.flatnonzero(np.diff(rows) > _GAP_ROWS) + 1) if len(rows) else []
        return [Gap(self, int(part[0]), int(part[-1]) + 1) for part in parts]


class Gap(NamedTuple):
    column: Checksums
    first: int
    end: int

    def fetch(self, shard: IndexedShard, storage: Storage) -> np.ndarray:
        start, size = self.column.offset + 8 * self.first, 8 * (self.end - self.first)
        data, _ = storage.read_range(shard.index_url, start, start + size)
        check(len(data) == size, "it is cut short")
        return np.frombuffer(data, np.uint64)


def check_same_index(shard: IndexedShard, storage: Storage) -> None:
    """Raise if the index has been replaced, since its checksums would then let a replaced shard pass."""
    prefix, _ = storage.read_range(shard.index_url, 0, PREFIX_BYTES)
    check(digest_in_prefix(prefix) == shard.entry.index_digest, "it is another index")


class SparseIndex:
    """The lengths and places of all samples, verified, and the checksums of some.

    A sample's key, and where its arrays lie, are in its own headers.
    """

    def __init__(self, file: IndexFile) -> None:
        header = self.header = file.header
        self.lengths = file.per_sample("lengths", np.int32)
        self.sizes, self.starts = file.per_sample("sizes", np.int32), file.per_sample("starts", np.int64)
        check_spans(self.starts, self.sizes, header.end, may_share=False)
        self.frames = file.frames()
        self.checksums = Checksums(file, "checksums", len(self.sizes))
        self.chunk_offsets = offsets_of(count_chunks(self.lengths, self.sizes) * _reads_cuts(file))
        check(self.chunk_offsets[-1] < 1 << 31, "its samples are too large")
        self.chunks = Checksums(file, "chunk_checksums", int(self.chunk_offsets[-1]))
        kept: tuple[np.ndarray | None, ...] = self.lengths, self.sizes, self.starts, self.chunk_offsets
        kept += self.checksums.values, self.chunks.values, self.frames
        self.nbytes = sum(array.nbytes for array in kept if array is not None)

    @classmethod
    def if_possible(cls, file: IndexFile) -> "SparseIndex | None":
        header = file.header
        is_plain = header.has_token_arrays and not header.fields and header.is_read_in_place
        has_cheap_cuts = _reads_cuts(file) or header.summary.max_length <= _MAX_UNCUT_TOKENS
        return cls(file) if is_plain and has_cheap_cuts and "places" not in file.stored.names else None

    def is_cut(self, wanted: Wanted) -> np.ndarray:
        """Return for each piece whether it is read by its chunks, without the rest of its sample."""
        assert wanted.fetches is not None
        samples, offsets = wanted.samples, self.chunk_offsets
        return (wanted.fetches["length"] < self.lengths[samples]) & (offsets[samples + 1] > offsets[samples])

    def gaps(self, wanted: Wanted) -> list[Gap]:
        """Return the checksums that these pieces lack, with those of the runs that are fetched for them."""
        first, end, is_kept = wanted.runs()
        first, end = np.where(is_kept, first, wanted.samples), np.where(is_kept, end, wanted.samples + 1)
        is_cut, offsets = self.is_cut(wanted), self.chunk_offsets
        of_cuts = self.chunks.gaps(offsets[first[is_cut]], offsets[end[is_cut]])
        return self.checksums.gaps(first[~is_cut], end[~is_cut]) + of_cuts


def _reads_cuts(file: IndexFile) -> bool:
    """Only where a sample is one array is it known beforehand which chunks hold its headers and a cut."""
    return len(file.header.names) == 1 and "chunk_checksums" in file.stored.names
