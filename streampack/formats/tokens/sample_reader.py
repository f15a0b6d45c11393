"""From the bytes of token files to a task's tokens, masks and keys."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streampack.base.arrays import span_indices
from streampack.base.lru import Lru
from streampack.base.tables import make_table
from streampack.base.waiting import ThreadPool, beat
from streampack.errors import ShardError
from streampack.formats.samples.record import KEY
from streampack.formats.shard import Wanted
from streampack.formats.target import DAMAGE_ADVICE, Target
from streampack.formats.tokens.byte_file import EXTENT_BYTES, local_stamp
from streampack.formats.tokens.checksums import CHUNK_BYTES, DATA, STALE_CHECKSUMS
from streampack.formats.tokens.kernels import READ, TOGETHER, append_numbers, apply_edges, read_ids
from streampack.formats.tokens.names import key_prefix
from streampack.formats.tokens.token_file import TokenFile
from streampack.formats.tokens.upkeep import chunk_problem

_OPEN_FILES = 64
_TABLE_BYTES = 16 << 20  # beyond those that the last few tasks used
_REQUESTS = 16
_MOST_DIGITS = 19


class _Placed(NamedTuple):
    """A shard's samples."""

    base: int
    offsets: np.ndarray  # of each one's first id from `base`; uint32 where that holds them
    lengths: np.ndarray | None  # only in a remote file, to fetch ahead
    numbers: np.ndarray | None  # in the shard's run; None if no document there is empty
    edges: tuple[np.ndarray, np.ndarray] | None
    prefix: bytes  # of their keys

    def starts(self, samples: np.ndarray) -> np.ndarray:
        return np.add(self.offsets.take(samples), self.base, dtype=np.int64)


class _Pieces(NamedTuple):
    """What is to be read from some files with ids of one width."""

    files: list[TokenFile]
    owners: np.ndarray  # each one's place among the files
    numbers: np.ndarray  # of their documents
    rows: np.ndarray  # in the target
    reads: np.ndarray

    def take(self, which: np.ndarray) -> "_Pieces":
        return _Pieces(
            self.files, self.owners[which], self.numbers[which], self.rows[which], self.reads[which]
        )


def _spanned(starts: np.ndarray, counts: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The blocks of `size` that each span touches, end to end, and the span that each is for."""
    firsts = starts // size
    touched = (starts + np.maximum(counts, 1) - 1) // size - firsts + 1
    return span_indices(firsts, touched), np.repeat(np.arange(len(starts)), touched)


class TokenFileReader:
    """Local files are read in place, and remote ones through the node's cache."""

    def __init__(self) -> None:
        self._shards: Lru[Any, _Placed] = Lru(_TABLE_BYTES, grace=3)
        self._descriptors: Lru[TokenFile, int] = Lru(_OPEN_FILES, os.close)
        # A file's checksums, and which of its chunks have passed.
        self._checked: Lru[TokenFile, tuple[np.ndarray, np.ndarray]] = Lru(_TABLE_BYTES, grace=3)
        self._requested: Lru[tuple[TokenFile, int], bool] = Lru(1024, grace=6)
        self._pool: ThreadPool | None = None
        self._owner, self._scratch = os.getpid(), np.empty(0, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenFileReader, ()

    def close(self) -> None:
        if self._pool and self._owner == os.getpid():  # a fork has none of the threads
            self._pool.abandon()
        self._pool, self._owner = None, os.getpid()
        for cache in (self._descriptors, self._checked, self._requested):
            cache.clear()

    __del__ = close

    def start_task(self, coming: Sequence[Wanted]) -> None:
        if self._owner != os.getpid():
            self.close()
        for cache in (self._shards, self._checked, self._requested):
            cache.next_round()
        for shard, samples, _ in coming:
            if shard.is_remote:
                self._fetch_ahead(shard.file, self._locate(shard), samples)

    def _fetch_ahead(self, file: TokenFile, found: _Placed, samples: np.ndarray) -> None:
        """Of a long document only the start: which of its pieces are coming is not known here."""
        assert found.lengths is not None
        size = EXTENT_BYTES // file.dtype.itemsize
        extents, _ = _spanned(found.starts(samples), np.minimum(found.lengths[samples], size), size)
        for extent in np.unique(extents).tolist():
            if not self._requested.get((file, extent)):
                self._requested.put((file, extent), True)
                self._pool = self._pool or ThreadPool(_REQUESTS)
                self._pool.submit(file.data.warm_extent, extent)  # a failure is met again when it is read

    def _locate(self, shard: Any) -> _Placed:
        if (found := self._shards.get(shard)) is None:
            documents, numbers = shard.file.documents(shard.run, thorough=True)
            prefix = key_prefix(shard.file.data.url).encode(errors="surrogateescape")
            lengths = documents.lengths if shard.is_remote else None
            base = int((starts := documents.starts()).min())
            offsets = (starts - base).astype(np.uint32 if starts.max() - base < 1 << 32 else np.int64)
            found = _Placed(base, offsets, lengths, numbers, documents.edges, prefix)
            arrays = [offsets, lengths, numbers, *(found.edges or ())]
            self._shards.put(shard, found, 1024 + sum(each.nbytes for each in arrays if each is not None))
            beat()
        return found

    def read_into(self, wanted: Wanted, target: Target) -> None:
        self.read_all([wanted], target)

    def read_all(self, all_wanted: Sequence[Wanted], target: Target) -> None:
        by_file = defaultdict[TokenFile, list[Wanted]](list)
        for wanted in all_wanted:
            by_file[wanted.shard.file].append(wanted)
        alike = defaultdict[Any, list[TokenFile]](list)
        for file in by_file:
            alike[file if file.data.is_remote else file.dtype.itemsize].append(file)
        for files in alike.values():
            for first in range(0, len(files), _OPEN_FILES):
                some = files[first : first + _OPEN_FILES]
                self._read_files(some, [by_file[file] for file in some], target)
                beat()

    def _read_files(self, files: list[TokenFile], by_file: list[list[Wanted]], target: Target) -> None:
        shards = [(wanted, self._locate(wanted.shard)) for own in by_file for wanted in own]
        counts = [len(wanted.rows) for wanted, _ in shards]
        rows = np.concatenate([wanted.rows for wanted, _ in shards])
        starts = np.concatenate([found.starts(wanted.samples) for wanted, found in shards])
        numbers = np.repeat([wanted.shard.run.first for wanted, _ in shards], counts) + np.concatenate(
            [own.samples if found.numbers is None else found.numbers[own.samples] for own, found in shards]
        )
        owners = np.repeat([at for at, own in enumerate(by_file) for _ in own], counts)
        _put_keys([self._locate(own[0].shard).prefix for own in by_file], owners, numbers, rows, target)

        cuts, tops = target.cuts.take(rows), np.array([file.top_id for file in files])
        starts += cuts["first"]
        reads = make_table(
            READ, len(rows), start=starts, count=cuts["count"], place=cuts["place"], top_id=tops[owners]
        )
        pieces = _Pieces(files, owners, numbers, rows, reads)
        faults = [fault for at in range(len(files)) for fault in self._check_chunks(pieces, at)]
        faults += (
            self._read_remote(pieces, target) if files[0].data.is_remote else self._read_local(pieces, target)
        )
        for wanted, found in shards:
            if found.edges is not None:
                apply_edges(target.cuts.take(wanted.rows), wanted.samples, *found.edges, target.mask)
        for damaged, problem in faults:
            target.damaged(damaged, problem, DAMAGE_ADVICE)

    def _descriptor(self, file: TokenFile) -> int:
        if (descriptor := self._descriptors.get(file)) is None:
            data = file.data
            descriptor = data.storage.attempt("read", data.url, lambda: os.open(data.url, os.O_RDONLY))
            try:
                status = os.fstat(descriptor)
                is_touched = local_stamp(status) != data.stamp
                if status.st_size != data.size or (is_touched and data.fingerprint() != file.fingerprint):
                    raise data.changed()
            except BaseException:
                os.close(descriptor)
                raise
            self._descriptors.put(file, descriptor)
        return descriptor

    def _read_local(self, pieces: _Pieces, target: Target) -> list[tuple[np.ndarray, str]]:
        descriptors = np.array([self._descriptor(file) for file in pieces.files])
        pieces.reads["descriptor"] = descriptors[pieces.owners]
        return self._read(pieces, 0, target)

    def _read_remote(self, pieces: _Pieces, target: Target) -> list[tuple[np.ndarray, str]]:
        (file,), faults = pieces.files, []
        size = EXTENT_BYTES // file.dtype.itemsize
        extents, owners = _spanned(pieces.reads["start"], pieces.reads["count"], size)
        for extent in np.unique(extents).tolist():
            own, base = pieces.take(owners[extents == extent]), extent * size
            reads = own.reads
            starts = np.maximum(reads["start"], base)
            reads["count"] = np.minimum(reads["start"] + reads["count"], base + size) - starts
            reads["place"] += starts - reads["start"]
            reads["start"] = starts - base
            reads["descriptor"] = descriptor = file.data.open_extent(extent)
            try:
                faults += self._read(own, base, target)
            finally:
                os.close(descriptor)
        return faults

    def _read(self, pieces: _Pieces, base: int, target: Target) -> list[tuple[np.ndarray, str]]:
        """Returns the rows that are damaged, and why. The descriptors' files begin at the id `base`."""
        reads, width = pieces.reads, pieces.files[0].dtype.itemsize
        size = max(TOGETHER, int(reads["count"].max())) * width
        if len(self._scratch) < size:
            self._scratch = np.empty(size, np.uint8)
        raw, failed = self._scratch[:size], np.empty(len(reads), np.bool_)
        read_ids(reads, raw.view(f"u{width}"), raw, target.tokens, target.mask, failed)
        faults = []
        for at in np.flatnonzero(failed).tolist():
            file, (_, start, count, place, top_id) = pieces.files[pieces.owners[at]], reads[at].item()
            try:  # a fault of the storage comes out here as what it is
                ids = np.frombuffer(file.data.read((base + start) * width, count * width), file.dtype)
            except ShardError as error:
                faults.append((pieces.rows[[at]], str(error)))
                continue
            if len(wrong := ids[(ids < 0) | (ids > top_id)]):
                faults.append((pieces.rows[[at]], file.wrong_id(int(pieces.numbers[at]), int(wrong[0]))))
            else:
                target.tokens[place : place + count] = ids
        return faults

    def _check_chunks(self, pieces: _Pieces, owner: int) -> list[tuple[np.ndarray, str]]:
        """Where a file has checksums, each chunk is checked before its first piece is read."""
        if (file := pieces.files[owner]).checksums is None:
            return []
        if (known := self._checked.get(file)) is None:
            checksums = file.checksums.of(DATA)
            known = self._checked.put(file, (checksums, np.zeros(len(checksums), bool)), 9 * len(checksums))
        (checksums, has_passed), faults = known, []
        own = np.arange(*np.searchsorted(pieces.owners, [owner, owner + 1]))
        size = CHUNK_BYTES // file.dtype.itemsize
        chunks, spans = _spanned(pieces.reads["start"][own], pieces.reads["count"][own], size)
        for chunk in np.unique(chunks[~has_passed[chunks]]).tolist():
            with contextlib.suppress(ShardError):
                file.data.storage.before_blaming(
                    file.data.url, functools.partial(_check_chunk, file, chunk, checksums)
                )
                has_passed[chunk] = True
                continue
            problem = f"{chunk_problem(file.data, chunk)} {STALE_CHECKSUMS}"
            faults.append((pieces.rows[own[spans[chunks == chunk]]], problem))
        return faults


def _check_chunk(file: TokenFile, chunk: int, checksums: np.ndarray) -> None:
    data, start = file.data, chunk * CHUNK_BYTES
    if xxh3_64_intdigest(data.read_cached(start, min(CHUNK_BYTES, data.size - start))) != int(
        checksums[chunk]
    ):
        data.forget_extent(start // EXTENT_BYTES)
        raise ShardError


def _put_keys(
    prefixes: list[bytes], owners: np.ndarray, numbers: np.ndarray, rows: np.ndarray, target: Target
) -> None:
    room = max(map(len, prefixes)) + _MOST_DIGITS
    padded = np.frombuffer(b"".join(prefix.ljust(room) for prefix in prefixes), np.uint8).reshape(-1, room)
    text, sizes = padded.take(owners, 0), np.array([len(prefix) for prefix in prefixes])[owners]
    append_numbers(numbers, text, sizes)
    target.put_files(KEY, rows, text.ravel(), np.arange(0, text.size, room), sizes)
