"""Byte ranges of remote files, many at a time: blocks that the node's cache keeps, and exact ranges."""

import functools
import io
import os
from collections.abc import Callable
from concurrent import futures
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from streampack.base.arrays import row_type
from streampack.base.jit import lean_kernel
from streampack.base.lru import Lru
from streampack.base.waiting import ThreadPool, check_in
from streampack.storage.cache import DiskCache

_BLOCK_BYTES, _BLOCK_MULTIPLE = 4 << 20, 64 << 10  # the second is that of any format's checksums
# Bytes that are wanted, the block around them, and whether all of that is worth fetching.
SPAN = row_type(np.int64, "start", "end", "block_start", "block_end", "is_kept")
_REQUESTS = 32  # at a time, of each of the two kinds
_GAP_SHARE = 4  # a gap is fetched if that saves a request for this many times its bytes


class RemoteFile(NamedTuple):
    key: str  # names this version of it in the cache
    copy: Callable[[int, int, BinaryIO], object]  # from a start to an end, into an empty file, in any thread
    cache: DiskCache


class Range(NamedTuple):
    """Bytes that are opened as one file."""

    start: int
    end: int
    is_cached: bool
    parts: tuple[tuple[int, int], ...] = ()  # if only these of its bytes are fetched

    def requests(self) -> tuple[tuple[int, int], ...]:
        return self.parts or ((self.start, self.end),)


def block_sizes(run_sizes: np.ndarray) -> np.ndarray:
    """Return for each run of bytes the size of its blocks, which are even: 5 MiB are one, and 7 are two."""
    counts = np.maximum((run_sizes + _BLOCK_BYTES // 2) // _BLOCK_BYTES, 1)
    return (run_sizes // (counts * _BLOCK_MULTIPLE) + 1) * _BLOCK_MULTIPLE


def _entry(file: RemoteFile, start: int, end: int) -> str:
    return f"{file.key}-{start}-{end}"


def ranges_for(
    file: RemoteFile, spans: np.ndarray, is_alone: np.ndarray | None = None
) -> list[tuple[Range, int, int]]:
    """Return ranges that hold rising rows of SPAN, each with the first and the end of its rows.

    A span is read from its block if that is kept, or is in the cache already. The others get exact ranges,
    which close neighbours share unless one `is_alone`.
    """
    is_cached = spans["is_kept"] != 0
    if not is_cached.all():
        is_first = np.zeros(len(spans), bool)
        for column in ("block_start", "block_end"):
            is_first |= np.diff(spans[column], prepend=-1) != 0
        blocks = spans[is_first].tolist()
        in_cache = [file.cache.has(_entry(file, start, end)) for _, _, start, end, _ in blocks]
        is_cached |= np.array(in_cache)[np.cumsum(is_first) - 1]
    is_alone = np.zeros(len(spans), bool) if is_alone is None else is_alone
    joined = np.empty((len(spans), 4), np.int64)
    count = _join_spans(spans, is_cached, is_alone, _BLOCK_BYTES, joined)
    return [
        (Range(start, stop, bool(is_cached[first])), first, end)
        for start, stop, first, end in joined[:count].tolist()
    ]


@lean_kernel
def _join_spans(
    spans: np.ndarray, is_cached: np.ndarray, is_alone: np.ndarray, block_bytes: int, joined: np.ndarray
) -> int:
    """Return the number of ranges. Each gets a row of `joined`: its start and end in bytes, then in spans."""
    count = 0
    for at in range(len(spans)):
        span, last = spans[at], joined[max(count - 1, 0)]
        start, end = (span.block_start, span.block_end) if is_cached[at] else (span.start, span.end)
        if at == 0 or is_cached[at] != is_cached[at - 1]:
            is_apart = True
        elif is_cached[at]:
            is_apart = start != last[0] or end != last[1]
        else:
            is_apart = is_alone[at] or is_alone[at - 1] or (start - last[1]) * _GAP_SHARE > end - start
            is_apart |= start // block_bytes > spans[at - 1].start // block_bytes
        if is_apart:
            last = joined[count]
            last[0], last[1], last[2] = start, end, at
            count += 1
        last[1], last[3] = max(last[1], end), at + 1
    return count


def _result(future: futures.Future[Any]) -> Any:
    while not futures.wait([future], 0.1).done:
        check_in()
    return future.result()


class RangeFetcher:
    """For one thread at a time. A fork must `close` it first."""

    def __init__(self) -> None:
        self._blocks: Lru[str, futures.Future[None]] = Lru(1024, grace=6)
        self._exact: dict[str, futures.Future[bytes]] = {}
        # Exact ranges are needed now, so they do not queue behind the blocks of later tasks.
        self._pools: dict[bool, ThreadPool] = {}
        self._getpid, self._owner = os.getpid, os.getpid()  # at exit, `close` may find `os` gone

    def close(self) -> None:
        """Let go of threads and bytes. It stays usable."""
        pools, self._pools, self._exact = self._pools, {}, {}
        if self._owner == self._getpid():  # a fork has none of the threads
            for pool in pools.values():
                pool.abandon()
        self._owner = self._getpid()
        self._blocks.clear()

    def start_task(self) -> None:
        """Drop the exact ranges of the task before."""
        self._blocks.next_round()
        self._exact = {}

    def _pool(self, is_cached: bool) -> ThreadPool:
        if is_cached not in self._pools:
            self._pools[is_cached] = ThreadPool(_REQUESTS, "streampack-read")
        return self._pools[is_cached]

    def request(self, file: RemoteFile, wanted: Range) -> None:
        """Start fetching a range. Errors wait for `open`."""
        for start, end in wanted.requests():
            name = _entry(file, start, end)
            if not wanted.is_cached:
                if name not in self._exact:
                    self._exact[name] = self._pool(False).submit(_read, file, start, end)
            elif self._blocks.get(name) is None and not file.cache.has(name):
                self._blocks.put(name, self._pool(True).submit(file.cache.warm, name, _fill(file, wanted)))

    def open(self, file: RemoteFile, wanted: Range) -> int:
        """Return a descriptor of a file that begins with the range's first byte. The caller closes it."""
        if wanted.is_cached:
            name = _entry(file, wanted.start, wanted.end)
            # An old failure may have passed. A block that is still queued is better fetched here.
            if (future := self._blocks.get(name)) and not future.done() and not future.cancel():
                _result(future)
            return file.cache.open(name, _fill(file, wanted))
        self.request(file, wanted)
        parts = [(start, _result(self._exact[_entry(file, start, end)])) for start, end in wanted.requests()]

        def fill(out: BinaryIO) -> None:
            for start, data in parts:
                out.seek(start - wanted.start)
                out.write(data)

        return file.cache.temporary(fill)

    def forget(self, file: RemoteFile, wanted: Range) -> None:
        """Drop bytes that may be spoilt, so that `open` fetches them again."""
        for start, end in wanted.requests():
            self._exact.pop(name := _entry(file, start, end), None)
            file.cache.discard(name)


def _fill(file: RemoteFile, block: Range) -> Callable[[BinaryIO], object]:
    return functools.partial(file.copy, block.start, block.end)


def _read(file: RemoteFile, start: int, end: int) -> bytes:
    file.copy(start, end, out := io.BytesIO())
    return out.getvalue()
