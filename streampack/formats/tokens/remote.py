"""Which bytes of a remote token file hold some pieces, and those bytes, checked where it has checksums."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64_intdigest

from streampack.base.arrays import make_table, span_indices
from streampack.base.lru import Lru
from streampack.base.waiting import in_threads
from streampack.errors import ShardError
from streampack.formats.tokens.checksums import CHUNK_BYTES, DATA
from streampack.formats.tokens.token_file import TokenFile
from streampack.storage.files import ChangedFileError
from streampack.storage.ranges import SPAN, Range, RangeFetcher, RemoteFile, block_sizes, ranges_for
from streampack.storage.stamps import Stamp

Requested = list[tuple[Range, np.ndarray]]  # each range, with the numbers of the pieces that it has a part of
_CHECKSUM_BYTES = 16 << 20
_THREADS = 32


def spanned(starts: np.ndarray, counts: np.ndarray, size: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the blocks of `size` that each span touches, end to end, and the span that each is for."""
    firsts = starts // size
    touched = (starts + np.maximum(counts, 1) - 1) // size - firsts + 1
    return span_indices(firsts, touched), np.repeat(np.arange(len(starts)), touched)


def _remote(file: TokenFile, in_doubt: Callable[[], object] | None = None) -> RemoteFile:
    data = file.data

    def copy(start: int, end: int, out: BinaryIO) -> None:
        assert isinstance(data.written, Stamp)
        try:
            size = data.storage.copy_range(data.url, start, end, out, data.written, in_doubt)
        except ChangedFileError:
            raise data.changed() from None
        if out.tell() < end - start or size not in (None, data.size):
            raise data.changed()

    return RemoteFile(data.key, copy, data.storage.cache)


def _in_bytes(file: TokenFile, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes to fetch for spans of ids. Only whole chunks can be checked."""
    starts, ends = starts * file.dtype.itemsize, ends * file.dtype.itemsize
    if file.checksums is None:
        return starts, ends
    return starts - starts % CHUNK_BYTES, np.minimum(ends + -ends % CHUNK_BYTES, file.data.size)


class RemoteIds:
    """For one thread at a time. What it has given may be used only after `confirm`."""

    def __init__(self) -> None:
        self._ranges = RangeFetcher()
        self._checksums: Lru[TokenFile, np.ndarray] = Lru(_CHECKSUM_BYTES, grace=3)
        self._passed: Lru[tuple[TokenFile, Range], set[int]] = Lru(4096)  # chunks of blocks in the cache
        self._in_doubt: set[TokenFile] = set()

    def close(self) -> None:
        self._ranges.close()
        self._passed.clear()

    def start_task(self) -> None:
        self._ranges.start_task()
        self._checksums.next_round()

    def confirm(self) -> None:
        """Raise if a file has changed whose answers name no version. One look vouches for all its ranges."""
        files, self._in_doubt = self._in_doubt, set()
        in_threads(lambda file: file.data.check_unchanged(), files, _THREADS)

    def _source(self, file: TokenFile, found: Range) -> RemoteFile:
        """A block cannot wait for `confirm`, since other processes find it in the cache."""
        return _remote(file, None if found.is_cached else lambda: self._in_doubt.add(file))

    def request(
        self,
        file: TokenFile,
        pieces: tuple[np.ndarray, np.ndarray],
        runs: tuple[np.ndarray, np.ndarray],
        is_kept: np.ndarray,
    ) -> Requested:
        """Start fetching pieces. They and their runs are given as first ids and ends."""
        starts, ends = _in_bytes(file, *pieces)
        lows, highs = _in_bytes(file, np.minimum(runs[0], pieces[0]), np.maximum(runs[1], pieces[1]))
        sizes = block_sizes(highs - lows)
        blocks, owners = spanned(starts - lows, ends - starts, sizes)
        block_starts = lows[owners] + blocks * sizes[owners]
        block_ends = np.minimum(block_starts + sizes[owners], highs[owners])
        spans = make_table(
            SPAN,
            len(owners),
            start=np.maximum(starts[owners], block_starts),
            end=np.minimum(ends[owners], block_ends),
            block_start=block_starts,
            block_end=block_ends,
            is_kept=is_kept[owners],
        )
        order = np.argsort(spans["start"], kind="stable")
        ranges = ranges_for(_remote(file), spans.take(order))
        for found, _, _ in ranges:
            self._ranges.request(self._source(file, found), found)
        return [(found, owners[order[first:end]]) for found, first, end in ranges]

    @contextlib.contextmanager
    def opened(self, file: TokenFile, found: Range, chunks: np.ndarray) -> Iterator[tuple[int, list[int]]]:
        """Yield a descriptor of a range, and those of these chunks of the file that fail their checksums."""
        remote, descriptors, damaged = self._source(file, found), list[int](), list[int]()

        def fetch() -> None:
            if descriptors:
                self._ranges.forget(remote, found)
                self._passed.discard((file, found))
            damaged.clear()
            descriptors.append(descriptor := self._ranges.open(remote, found))
            damaged.extend(self._damaged(file, found, descriptor, chunks))
            if damaged or os.fstat(descriptor).st_size != found.end - found.start:
                raise ShardError(
                    f"The cache {remote.cache.folder} does not keep what it is given. Delete it."
                )

        try:
            try:
                file.data.storage.before_blaming(file.data.url, fetch)
            except ShardError:
                if not damaged:
                    raise
            yield descriptors[-1], damaged
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _damaged(self, file: TokenFile, found: Range, descriptor: int, chunks: np.ndarray) -> list[int]:
        if file.checksums is None:
            return []
        if (checksums := self._checksums.get(file)) is None:
            checksums = file.checksums.of(DATA)
            self._checksums.put(file, checksums, checksums.nbytes)
        passed, wanted = self._passed.get((file, found)) or set(), set(chunks.tolist())
        for chunk in wanted - passed:
            data = os.pread(descriptor, CHUNK_BYTES, chunk * CHUNK_BYTES - found.start)
            if xxh3_64_intdigest(data) == int(checksums[chunk]):
                passed.add(chunk)
        if found.is_cached:
            self._passed.put((file, found), passed)
        return sorted(wanted - passed)
