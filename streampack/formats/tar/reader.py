"""Samples' bytes from any shard, checked against its index."""

import contextlib
import functools
import os
import resource
import shutil
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from streampack.base.lru import Lru
from streampack.base.recycling import Recycler
from streampack.base.waiting import ThreadPool, beat, in_threads, pause
from streampack.errors import ShardError, StorageError, StreampackError
from streampack.formats.shard import Wanted
from streampack.formats.tar.folder import IndexedShard, open_index
from streampack.formats.tar.frames import stored_spans, unpack_from
from streampack.formats.tar.headers import BLOCK
from streampack.formats.tar.index import ShardIndex
from streampack.formats.tar.kernels import checksum_spans, read_spans
from streampack.formats.tar.remote import sample_ranges
from streampack.formats.tar.sparse_index import SparseIndex
from streampack.storage.compression import GZIP, UnpackedStream, decompress_into, without_checksum
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.http import NoRangesError
from streampack.storage.ranges import Range, RangeFetcher, RemoteFile
from streampack.storage.retry import FEW_RETRIES, pause_after
from streampack.storage.urls import is_local

MAX_OPEN_FILES = 96
# Where a process may open this many files, a reader keeps more of them open while it reads them in turn.
_ROOMY_FILE_LIMIT, _MAX_OPEN_FILES_WITH_ROOM = 1 << 14, 256
_INDEX_BYTES, _INDEX_GROWTH = 16 << 20, 256 << 20  # beyond those that the last few tasks used
_FRAME_BYTES, _FRAME_CEILING = 128 << 20, 384 << 20  # the ceiling includes those
_RECENT_TASKS = 64
_FRAMED_FILES = 16
_REQUESTS, _DECOMPRESSORS = 32, 2  # threads
_WHOLE = -1  # in place of an extent's number
_ZEROS = bytes(BLOCK)
_FRAME_SUFFIX = "-frame"  # ends the name of a decompressed frame in the disk cache
STALE = (
    "It is damaged, or its index is stale: restore the shard, or accept it as it is with `streampack index`."
)


Extent = int | Range  # one of those that the index numbers, _WHOLE, or bytes of a remote tar file
AnyIndex = ShardIndex | SparseIndex  # the second will do only for a Range


class ExtentBytes(NamedTuple):
    """A run of a shard's bytes, from `base` on: in an open file, or else in a large frame in memory."""

    descriptor: int
    base: int
    frame: np.ndarray | None = None


class _OpenFile:
    """It is closed when the last thread has let go of it."""

    def __init__(self, descriptor: int, base: int) -> None:
        self.descriptor, self.base = descriptor, base
        weakref.finalize(self, os.close, descriptor)


class ShardReader:
    """For one thread at a time. Each process that it is copied to opens files of its own.

    Local tar files and small zstd frames are read in place. Remote bytes and shards that are compressed as a
    whole go through the disk cache. Large zstd frames are decompressed into memory, or into the disk cache
    where memory does not hold them until their next turn. With `salvage`, a shard of the wrong size is
    still read, and the checksums decide about each sample.
    """

    def __init__(self, storage: Storage, *, salvage: bool = False) -> None:
        self._storage, self._salvage = storage, salvage
        self._indexes: Lru[str, ShardIndex] = Lru(_INDEX_BYTES, grace=3)
        self.retired: list[ExtentBytes] = []  # files that `release` will close
        self._files: Lru[tuple[str, Extent], ExtentBytes] = Lru(
            MAX_OPEN_FILES, self.retired.append, grace=3, ceiling=_most_open_files()
        )
        self._frames: Lru[tuple[str, int], Future[np.ndarray]] = Lru(
            _FRAME_BYTES, grace=3, ceiling=_FRAME_CEILING
        )
        self._requested: Lru[tuple[str, int], bool] = Lru(1024, grace=6)
        self._loads: Lru[tuple[str, int], tuple[int, int]] = Lru(1 << 14)  # their count, and the last's task
        self._spilling: Lru[str, bool] = Lru(4096)  # shards whose frames go to the disk cache
        self._task, self._may_spill = 0, True
        self._damaged: Lru[tuple[str, Extent], bool] = Lru(1 << 16)  # so that lasting damage is fetched once
        self._ranges = RangeFetcher()
        self._pools: dict[int, ThreadPool] = {}
        self._owner, self._no_ranges = os.getpid(), False
        self._framed_files: dict[str, _OpenFile] = {}
        self._scratch, self._memory, self._stored_memory = np.empty(0, np.uint8), Recycler(), Recycler()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(ShardReader, salvage=self._salvage), (self._storage,)

    def close(self) -> None:
        """Let go of files and threads. The reader stays usable."""
        while self._pools:
            self._pools.popitem()[1].abandon()
        for cache in (self._files, self._frames, self._requested, self._loads, self._spilling, self._damaged):
            cache.clear()
        self._framed_files = {}
        self._ranges.close()
        self.release()

    __del__ = close

    def release(self) -> None:
        """Close the files that have made room for others. What `locate` gave is void after this."""
        while self.retired:
            os.close(self.retired.pop().descriptor)

    def start_task(self) -> None:
        """Let what recent tasks have not used leave memory."""
        self._task += 1
        self._ranges.start_task()
        self._framed_files.clear()
        for cache in (self._indexes, self._files, self._frames, self._requested):
            cache.next_round()
        if self._owner != os.getpid():  # a fork has the parent's threads' unfinished work, and no threads
            self._owner, self._pools = os.getpid(), {}
            self._memory, self._stored_memory = Recycler(), Recycler()
            self.close()

    def index(self, shard: IndexedShard) -> ShardIndex:
        if (index := self._indexes.get(shard.url)) is None:
            with open_index(shard, self._storage) as file:
                index = ShardIndex(file)
            beat()
            weight = index.nbytes + 4096
            if self._keeps_returning(shard, _WHOLE):
                self._indexes.limit = min(self._indexes.limit + weight, _INDEX_GROWTH)
            self._indexes.put(shard.url, index, weight)
        return index

    def has_index(self, shard: IndexedShard) -> bool:
        return shard.url in self._indexes

    def fetch_indexes(self, all_wanted: Sequence[Wanted]) -> None:
        """Download the remote indexes that `index` would wait for one by one."""

        def fetch(shard: IndexedShard) -> None:
            with open_index(shard, self._storage):
                pass

        shards = [each.shard.file for each in all_wanted if each.shard.is_remote]
        if len(absent := [shard for shard in shards if shard.url not in self._indexes]) > 1:
            in_threads(fetch, absent, _REQUESTS)

    def _keeps_returning(self, shard: IndexedShard, extent: int) -> bool:
        """Count a load of a frame, or of the index. Two may be one task's end and the next one's start."""
        count, task = self._loads.get((shard.url, extent)) or (0, 0)
        count = count + 1 if self._task - task <= _RECENT_TASKS else 1
        self._loads.put((shard.url, extent), (count, self._task))
        return count > 2

    def _by_range(self, shard: IndexedShard, index: ShardIndex) -> bool:
        return index.header.is_read_in_place and not self._no_ranges and not is_local(shard.url)

    def remote(self, shard: IndexedShard) -> RemoteFile:
        return RemoteFile(_cache_key(shard), functools.partial(self._download, shard), self._storage.cache)

    def _download(self, shard: IndexedShard, start: int, end: int, out: BinaryIO) -> None:
        self._check_size(shard, self._storage.copy_range(shard.url, start, end, out))

    def group(
        self, wanted: Wanted, index: ShardIndex, *, in_parts: bool = False
    ) -> Sequence[tuple[Extent, int, int]]:
        """Return the samples cut into runs that one `read` takes: the extent, the first and the end.

        With `in_parts`, an extent may hold only what a cut needs of its sample, which will not do for `read`.
        """
        shard, samples = wanted.shard.file, wanted.samples
        if self._by_range(shard, index):
            return sample_ranges(self.remote(shard), index, wanted, in_parts=in_parts)
        if index.header.compression != "zstd-frames":
            return [(_WHOLE, 0, len(samples))]
        cuts = np.searchsorted(samples, index.extents["first_sample"])
        extents = np.flatnonzero(cuts[1:] > cuts[:-1])
        return list(zip(extents.tolist(), cuts[extents].tolist(), cuts[extents + 1].tolist(), strict=True))

    def request(self, shard: IndexedShard, extent: Extent) -> None:
        """Start fetching an extent that this task needs."""
        if isinstance(extent, Range) and (shard.url, extent) not in self._files:
            self._ranges.request(self.remote(shard), extent)

    def locate(self, shard: IndexedShard, index: AnyIndex, extent: Extent) -> ExtentBytes:
        """Return where an extent's bytes are until the next `release` or `read`.

        They have not been checked.
        """
        key = shard.url, extent
        if known := self._files.get(key):
            return known
        if isinstance(extent, Range) or index.header.compression != "zstd-frames":
            return self._files.put(key, ExtentBytes(*self._open(shard, index, extent)))
        assert isinstance(index, ShardIndex)
        base = int(index.extents["raw"][extent])
        if self._goes_to_disk(shard, extent):
            try:
                descriptor = self._frame_on_disk(shard, index, extent, self._storage.cache.open)
                return self._files.put(key, ExtentBytes(descriptor, base))
            except StorageError:
                if not is_local(shard.url):
                    raise
                self._may_spill = False  # local shards need no cache that works
                self._spilling.clear()
        return ExtentBytes(-1, base, self._frame(shard, index, extent))

    def scratch(self, size: int) -> np.ndarray:
        """Return at least `size` bytes to read into, which last until the next read."""
        if len(self._scratch) < size:
            self._scratch = np.empty(size + size // 4, np.uint8)
        return self._scratch

    def read(
        self, shard: IndexedShard, index: ShardIndex, extent: Extent, samples: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return bytes that last until the next read, each sample's start in them, and which are damaged."""
        key, failures = (shard.url, extent), 0
        while True:
            try:
                result = self._read_once(shard, index, extent, samples)
                if not result[2].any() or not self._may_be_spoilt(shard, key, failures):
                    return result
            except ShardError:
                if not self._may_be_spoilt(shard, key, failures):
                    raise
            failures += 1
            self._forget(shard, extent)
            if failures > 1:
                pause(pause_after(failures - 1, 0.5))

    def _may_be_spoilt(self, shard: IndexedShard, key: tuple[str, Extent], failures: int) -> bool:
        """Whether to read again before the data is blamed. The cache's copy may be at fault too."""
        if failures > (0 if is_local(shard.url) else FEW_RETRIES) or self._damaged.get(key):
            self._damaged.put(key, True)
            return False
        return True

    def _read_once(
        self, shard: IndexedShard, index: ShardIndex, extent: Extent, samples: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        offsets, sizes = index.starts[samples], index.sizes[samples].astype(np.int64)
        descriptor, base, frame = self.locate(shard, index, extent)
        self.release()
        if frame is not None:
            starts = offsets - base
            return frame, starts, checksum_spans(frame, starts, sizes) != index.checksums[samples]
        if index.frames is None:
            raw = self.scratch(_bytes_needed(offsets, sizes)).view()
            starts = read_spans(descriptor, offsets - base, sizes, raw)
            raw.flags.writeable = False
        else:
            raw, starts = unpack_from(index.frames, descriptor, base, offsets, sizes)
        damaged = checksum_spans(raw, starts, sizes) != index.checksums[samples]
        for at in np.flatnonzero(damaged).tolist():  # the kernel takes a failing disk for zeros
            start, end = stored_spans(index.frames, offsets[at], offsets[at] + sizes[at])
            self._read_into(shard, descriptor, bytearray(end - start), int(start) - base)
        return raw, starts, damaged

    def _read_into(self, shard: IndexedShard, descriptor: int, out: Any, offset: int) -> int:
        place = shard.url if is_local(shard.url) else self._storage.cache_dir
        return self._storage.attempt("read", place, lambda: os.preadv(descriptor, [out], offset))

    def read_ahead(self, coming: Sequence[Wanted]) -> None:
        """Start fetching and decompressing for shards' samples, in the order of their turns.

        Errors wait for the read.
        """
        wanted = []
        with contextlib.suppress(StreampackError):
            self.fetch_indexes(coming)
            for each in coming:
                index = self.index(shard := each.shard.file)
                if not (index.header.is_read_in_place and is_local(shard.url)):
                    extents, firsts, _ = zip(*self.group(each, index), strict=True)
                    soonest = zip(np.minimum.reduceat(each.rows, firsts).tolist(), extents, strict=True)
                    wanted += [(turn, shard, extent, index) for turn, extent in soonest]
        for _, shard, extent, index in sorted(wanted, key=lambda entry: entry[0]):
            key = shard.url, extent
            if isinstance(extent, Range):
                if extent.is_cached:  # another process may get the task
                    self.request(shard, extent)
            elif not is_local(shard.url) or extent == _WHOLE:
                self._request(_REQUESTS, self._cached, shard, index, extent)
            elif self._frames.get(key) is None:
                size = _frame_size(index, extent)
                if shard.url not in self._spilling and not self._frames.make_room(size):
                    continue
                if self._goes_to_disk(shard, extent):
                    self._request(_DECOMPRESSORS, self._frame_on_disk, shard, index, extent)
                else:
                    future = self._pool(_DECOMPRESSORS).submit(self._decompress, shard, index, extent)
                    self._frames.put(key, future, size)

    def _request(
        self, threads: int, fill: Callable[..., Any], shard: IndexedShard, index: ShardIndex, extent: int
    ) -> None:
        if not self._requested.get((shard.url, extent)):
            self._requested.put((shard.url, extent), True)
            self._pool(threads).submit(fill, shard, index, extent, self._storage.cache.warm)

    def _pool(self, threads: int) -> ThreadPool:
        if threads not in self._pools:
            self._pools[threads] = ThreadPool(threads, "streampack-read")
        return self._pools[threads]

    def _forget(self, shard: IndexedShard, extent: Extent) -> None:
        self._files.discard((shard.url, extent))
        if self._no_ranges:
            self._storage.cache.discard(self._cache_name(shard, _WHOLE))
        if isinstance(extent, Range):
            self._ranges.forget(self.remote(shard), extent)
            return
        self._framed_files.clear()
        for cache in (self._frames, self._loads):
            cache.discard((shard.url, extent))
        for suffix in ("", _FRAME_SUFFIX):
            self._storage.cache.discard(self._cache_name(shard, extent) + suffix)

    def _cache_name(self, shard: IndexedShard, extent: int) -> str:
        return f"{_cache_key(shard)}-{'whole' if extent == _WHOLE else extent}"

    def _check_size(self, shard: IndexedShard, size: int | None) -> None:
        expected = shard.entry.size
        if size not in (None, expected) and not self._salvage:
            name = shard.name
            raise ShardError(
                f"Shard {name} has {size} bytes, but had {expected} when it was indexed. {STALE}"
            )

    def _missing(self, shard: IndexedShard) -> ShardError:
        return ShardError(f"Shard {shard.name} is missing. Restore it, or run `streampack index`.")

    def _cached(
        self, shard: IndexedShard, index: AnyIndex, extent: Extent, get: Callable[..., Any]
    ) -> tuple[Any, int]:
        """Return what `get` makes of the cache's entry for an extent, and the offset of its start."""
        url = shard.url

        def fill_whole(file: BinaryIO) -> None:
            with self._storage.open(url) as stored:
                is_plain = _is_kept_as_stored(index)
                if is_plain and stored.peek(3).startswith(GZIP):  # type: ignore[attr-defined]
                    unzipped = UnpackedStream(stored, f"Shard {shard.name}")  # the server's own doing
                    while file.tell() <= shard.entry.size and (data := unzipped.read(1 << 20)):
                        file.write(data)
                    return self._check_size(shard, file.tell())
                if is_plain:
                    shutil.copyfileobj(stored, file, 1 << 20)
                    return self._check_size(shard, file.tell())
                stream = UnpackedStream(stored, f"Shard {shard.name}")
                while file.tell() <= index.header.end + (1 << 24) and (data := stream.read(1 << 20)):
                    file.write(data)
                return self._check_size(shard, stream.stored_size)

        try:
            if extent != _WHOLE and not self._no_ranges:
                try:
                    if isinstance(extent, Range):
                        return self._ranges.open(self.remote(shard), extent), extent.start
                    assert isinstance(index, ShardIndex)
                    start, end = index.extents["stored"][extent : extent + 2].tolist()
                    name = self._cache_name(shard, extent)
                    return get(name, functools.partial(self._download, shard, start, end)), start
                except NoRangesError:
                    self._no_ranges = True
            return get(self._cache_name(shard, _WHOLE), fill_whole), 0
        except MissingFileError:
            raise self._missing(shard) from None

    def _open(self, shard: IndexedShard, index: AnyIndex, extent: Extent) -> tuple[int, int]:
        """Return a new descriptor that holds the extent, and the offset in the shard of its first byte."""
        url = shard.url
        beat()
        if not is_local(url):
            return self._cached(shard, index, extent, self._storage.cache.open)
        try:
            descriptor = self._storage.attempt("read", url, lambda: self._open_local(shard, index))
        except MissingFileError:
            raise self._missing(shard) from None
        if _is_kept_as_stored(index):
            return descriptor, 0
        os.close(descriptor)
        return self._cached(shard, index, extent, self._storage.cache.open)

    def _open_local(self, shard: IndexedShard, index: AnyIndex) -> int:
        descriptor, header = os.open(shard.url, os.O_RDONLY), index.header
        try:
            self._check_size(shard, os.lseek(descriptor, 0, os.SEEK_END))
            # Tar files are padded, so one that has gained a sample may have kept its size.
            is_checked = header.compression == "none" and not self._salvage
            if is_checked and not _ZEROS.startswith(os.pread(descriptor, BLOCK, header.end)):
                raise ShardError(f"Shard {shard.name} does not end where its index says. {STALE}")
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def _goes_to_disk(self, shard: IndexedShard, extent: int) -> bool:
        """Whether a wanted frame goes to the disk cache, as all of a shard's do once one keeps returning."""
        if not self._may_spill or (shard.url, extent) in self._frames:
            return False
        if not self._spilling.get(shard.url) and self._keeps_returning(shard, extent):
            self._spilling.put(shard.url, True)
        return shard.url in self._spilling

    def _frame_on_disk(
        self, shard: IndexedShard, index: ShardIndex, extent: int, get: Callable[..., Any]
    ) -> Any:
        """Return what `get` makes of the cache's entry for a decompressed frame."""
        name = self._cache_name(shard, extent) + _FRAME_SUFFIX
        return get(name, lambda file: file.write(self._decompress(shard, index, extent)))

    def _frame(self, shard: IndexedShard, index: ShardIndex, extent: int) -> np.ndarray:
        future = self._frames.get((shard.url, extent))
        # A frame that is needed now and still queued is better made here than waited for.
        if future is None or future.cancel() or future.exception():
            future = Future()
            future.set_result(self._decompress(shard, index, extent))
            self._frames.put((shard.url, extent), future, _frame_size(index, extent))
        return future.result()

    def _decompress(self, shard: IndexedShard, index: ShardIndex, extent: int) -> np.ndarray:
        """Return a frame, in any thread. A system call waits for the GIL, so a task's frames share a file."""
        start, end = index.extents["stored"][extent : extent + 2].tolist()
        if (file := self._framed_files.get(shard.url)) is None:
            file = _OpenFile(*self._open(shard, index, extent))
            if is_local(shard.url) and len(self._framed_files) < _FRAMED_FILES:
                self._framed_files[shard.url] = file
        stored = self._stored_memory.take(end - start).data
        count = self._read_into(shard, file.descriptor, stored, start - file.base)
        out = self._memory.take(_frame_size(index, extent))
        decompress_into(without_checksum(stored[:count]), out)
        out.flags.writeable = False
        return out


def _cache_key(shard: IndexedShard) -> str:
    return f"{shard.entry.digest[:16]}{shard.entry.index_digest}{shard.stamp}"


def _is_kept_as_stored(index: AnyIndex) -> bool:
    return index.header.is_read_in_place or index.header.compression == "zstd-frames"


def _bytes_needed(offsets: np.ndarray, sizes: np.ndarray) -> int:
    return int(min(sizes.sum(), offsets[-1] + sizes[-1] - offsets[0]))


def _frame_size(index: ShardIndex, extent: int) -> int:
    return int(index.extents["raw"][extent + 1] - index.extents["raw"][extent])


def _most_open_files() -> int:
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_OPEN_FILES if 0 <= allowed < _ROOMY_FILE_LIMIT else _MAX_OPEN_FILES_WITH_ROOM
