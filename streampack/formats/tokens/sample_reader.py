"""From the bytes of token files to a task's tokens, masks and keys."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streampack.base.arrays import make_table, row_type, span_indices
from streampack.base.jit import lean_kernel
from streampack.base.lru import Lru
from streampack.base.waiting import ThreadPool, beat
from streampack.errors import ShardError
from streampack.formats.names import key_prefix
from streampack.formats.samples.record import KEY
from streampack.formats.shard import Wanted
from streampack.formats.tar.kernels import read_bytes
from streampack.formats.target import DAMAGE_ADVICE, Target
from streampack.formats.tokens.byte_file import EXTENT_BYTES, local_stamp
from streampack.formats.tokens.checksums import CHUNK_BYTES, DATA, STALE_CHECKSUMS, chunk_problem
from streampack.formats.tokens.token_file import TokenFile

# `count` ids from `start` on in a file, and their `place` among the tokens of the task.
READ = row_type(np.int64, "descriptor", "start", "count", "place", "top_id")
# Neighbours are read together up to this many ids, across gaps that cost less than a system call.
TOGETHER, _GAP = 1 << 15, 1 << 11


@lean_kernel
def _copy_ids(source: np.ndarray, target: np.ndarray) -> Any:
    """Copy ids, and return the largest."""
    top = source.dtype.type(0)
    for step in range(len(source)):
        top = max(top, source[step])
        target[step] = target.dtype.type(source[step])
    return top


@lean_kernel
def read_ids(
    reads: np.ndarray,
    scratch: np.ndarray,
    raw: np.ndarray,
    tokens: np.ndarray,
    mask: np.ndarray,
    failed: np.ndarray,
) -> None:
    """Copy ids from files to `tokens`. A read has `failed` if it is short, or has an id above `top_id`.

    `scratch` is unsigned, so that negative ids are large, and has room for TOGETHER and for any read. `raw`
    is its bytes.
    """
    width, first = scratch.itemsize, 0
    while first < len(reads):
        descriptor, start = reads[first]["descriptor"], reads[first]["start"]
        stop, end = start + reads[first]["count"], first + 1
        while end < len(reads) and reads[end]["descriptor"] == descriptor:
            next_start, next_stop = reads[end]["start"], reads[end]["start"] + reads[end]["count"]
            if next_start < start or next_start > stop + _GAP or next_stop > start + TOGETHER:
                break
            stop, end = max(stop, next_stop), end + 1
        filled = read_bytes(descriptor, start * width, raw[: (stop - start) * width]) // width
        for at in range(first, end):
            skip, count, place = reads[at]["start"] - start, reads[at]["count"], reads[at]["place"]
            top = _copy_ids(scratch[skip : skip + count], tokens[place : place + count])
            mask[place : place + count] = 1
            failed[at] = skip + count > filled or np.uint64(top) > np.uint64(reads[at]["top_id"])
        first = end


@lean_kernel
def apply_edges(
    cuts: np.ndarray, samples: np.ndarray, offsets: np.ndarray, edges: np.ndarray, mask: np.ndarray
) -> None:
    for at in range(len(cuts)):
        first, count, place = cuts[at]["first"], cuts[at]["count"], cuts[at]["place"]
        mask[place : place + count] = 0
        for edge in range(offsets[samples[at]], offsets[samples[at] + 1], 2):
            low, high = max(edges[edge] - first, 0), min(edges[edge + 1] - first, count)
            if low < high:
                mask[place + low : place + high] = 1


@lean_kernel
def append_numbers(numbers: np.ndarray, text: np.ndarray, sizes: np.ndarray) -> None:
    """Write each number's digits after the `sizes` bytes that its row of `text` holds."""
    ten = np.uint64(10)
    for at in range(len(numbers)):
        number, digits, power = np.uint64(numbers[at]), 1, ten
        while number >= power:
            digits, power = digits + 1, power * ten
        sizes[at] += digits
        for digit in range(digits):
            text[at, sizes[at] - 1 - digit] = np.uint64(48) + number % ten
            number //= ten


_OPEN_FILES = 64
_TABLE_BYTES = 16 << 20  # beyond those that the last few tasks used
_REQUESTS = 16
_MAX_DIGITS = 19
_TRIES = 3  # to read from a file whose status changes meanwhile


class _OpenFile(NamedTuple):
    descriptor: int
    stamp: str  # as it was opened

    def close(self) -> None:
        os.close(self.descriptor)

    def is_touched(self) -> bool:
        return local_stamp(os.fstat(self.descriptor)) != self.stamp


class _SampleTable(NamedTuple):
    """A shard's samples from `first` on."""

    first: int
    base: int
    offsets: np.ndarray  # of each one's first id from `base`; uint32 where that holds them
    lengths: np.ndarray | None  # only in a remote file, to fetch ahead
    first_document: int
    kept: np.ndarray | None  # each one's document, counted from there; None if none is empty
    edges: tuple[np.ndarray, np.ndarray] | None
    prefix: bytes  # of their keys

    def starts(self, samples: np.ndarray) -> np.ndarray:
        return np.add(self.offsets.take(samples - self.first), self.base, dtype=np.int64)

    def counts(self, samples: np.ndarray) -> np.ndarray:
        assert self.lengths is not None
        return self.lengths.take(samples - self.first)

    def numbers(self, samples: np.ndarray) -> np.ndarray:
        """Return their numbers among the file's documents."""
        if self.kept is None:
            return samples + (self.first_document - self.first)
        return self.kept.take(samples - self.first) + self.first_document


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
    """Return the blocks of `size` that each span touches, end to end, and the span that each is for."""
    firsts = starts // size
    touched = (starts + np.maximum(counts, 1) - 1) // size - firsts + 1
    return span_indices(firsts, touched), np.repeat(np.arange(len(starts)), touched)


class TokenFileReader:
    """Local files are read in place, and remote ones through the node's cache."""

    def __init__(self) -> None:
        self._shards: Lru[Any, _SampleTable] = Lru(_TABLE_BYTES, grace=3)
        self._descriptors: Lru[TokenFile, _OpenFile] = Lru(_OPEN_FILES, _OpenFile.close)
        # By file and stamp: its checksums, and which of its chunks have passed.
        self._checked: Lru[tuple[TokenFile, str], tuple[np.ndarray, np.ndarray]] = Lru(_TABLE_BYTES, grace=3)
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
                self._fetch_ahead(shard.file, self._locate(shard, samples), samples)

    def _fetch_ahead(self, file: TokenFile, table: _SampleTable, samples: np.ndarray) -> None:
        """Request the samples' extents. Of a long one only the start, since its pieces are not known here."""
        size = EXTENT_BYTES // file.dtype.itemsize
        extents, _ = _spanned(table.starts(samples), np.minimum(table.counts(samples), size), size)
        for extent in np.unique(extents).tolist():
            if not self._requested.get((file, extent)):
                self._requested.put((file, extent), True)
                self._pool = self._pool or ThreadPool(_REQUESTS)
                self._pool.submit(file.data.warm_extent, extent)  # a failure is met again when it is read

    def _locate(self, shard: Any, samples: np.ndarray) -> _SampleTable:
        """Return a table that has these rising samples. Only a local shard that comes again is read whole."""
        first, end = int(samples[0]), int(samples[-1]) + 1
        if known := self._shards.get(shard):
            if known.first <= first and end <= known.first + len(known.offsets):
                return known
            if not shard.is_remote:
                first, end = 0, shard.run.samples
        first, documents, first_document, kept = shard.file.samples(shard.run, first, end, thorough=True)
        prefix = key_prefix(shard.file.data.url).encode(errors="surrogateescape")
        lengths = documents.lengths if shard.is_remote else None
        base = int((starts := documents.starts()).min())
        offsets = (starts - base).astype(np.uint32 if starts.max() - base < 1 << 32 else np.int64)
        table = _SampleTable(first, base, offsets, lengths, first_document, kept, documents.edges, prefix)
        arrays = [offsets, lengths, kept, *(table.edges or ())]
        beat()
        return self._shards.put(shard, table, 1024 + sum(each.nbytes for each in arrays if each is not None))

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
        shards = [
            (wanted, self._locate(wanted.shard, wanted.samples)) for of_file in by_file for wanted in of_file
        ]
        counts = [len(wanted.rows) for wanted, _ in shards]
        rows = np.concatenate([wanted.rows for wanted, _ in shards])
        starts = np.concatenate([table.starts(wanted.samples) for wanted, table in shards])
        numbers = np.concatenate([table.numbers(wanted.samples) for wanted, table in shards])
        owners = np.repeat([at for at, of_file in enumerate(by_file) for _ in of_file], counts)
        prefixes = {wanted.shard.file: table.prefix for wanted, table in shards}
        _put_keys(list(prefixes.values()), owners, numbers, rows, target)

        cuts, tops = target.cuts.take(rows), np.array([file.top_id for file in files])
        starts += cuts["first"]
        reads = make_table(
            READ, len(rows), start=starts, count=cuts["count"], place=cuts["place"], top_id=tops[owners]
        )
        pieces = _Pieces(files, owners, numbers, rows, reads)
        read = self._read_remote if files[0].data.is_remote else self._read_local
        faults = read(pieces, target)
        for wanted, table in shards:
            if table.edges is not None:
                samples = wanted.samples - table.first
                apply_edges(target.cuts.take(wanted.rows), samples, *table.edges, target.mask)
        for damaged, problem in faults:
            target.damaged(damaged, problem, DAMAGE_ADVICE)

    def _open(self, file: TokenFile) -> _OpenFile:
        """Open a local file, unless it has changed. Only checksums can tell a `touch` from an edit."""
        if (opened := self._descriptors.get(file)) is None:
            data = file.data
            descriptor = data.storage.attempt("read", data.url, lambda: os.open(data.url, os.O_RDONLY))
            try:
                status = os.fstat(descriptor)
                opened = _OpenFile(descriptor, local_stamp(status))
                if status.st_size != data.size:
                    raise data.changed()
                is_in_doubt = opened.stamp != data.stamp and file.checksums is None
                if is_in_doubt and (data.has_been_written(status) or data.fingerprint() != file.fingerprint):
                    raise data.changed()
            except BaseException:
                os.close(descriptor)
                raise
            self._descriptors.put(file, opened)
        return opened

    def _read_local(self, pieces: _Pieces, target: Target) -> list[tuple[np.ndarray, str]]:
        """A write changes a file's status before its bytes, so one look after the reads vouches for them."""
        for _ in range(_TRIES):
            opened = [self._open(file) for file in pieces.files]
            faults = [
                fault
                for at, each in enumerate(opened)
                for fault in self._check_chunks(pieces, at, each.stamp)
            ]
            pieces.reads["descriptor"] = np.array([each.descriptor for each in opened])[pieces.owners]
            faults += self._read(pieces, 0, target)
            touched = [file for file, each in zip(pieces.files, opened, strict=True) if each.is_touched()]
            if not touched:
                return faults
            for file in touched:
                self._descriptors.discard(file)
        raise touched[0].data.changed()

    def _read_remote(self, pieces: _Pieces, target: Target) -> list[tuple[np.ndarray, str]]:
        (file,) = pieces.files
        faults = self._check_chunks(pieces, 0, file.data.stamp)
        size = EXTENT_BYTES // file.dtype.itemsize
        extents, owners = _spanned(pieces.reads["start"], pieces.reads["count"], size)
        for extent in np.unique(extents).tolist():
            in_extent, base = pieces.take(owners[extents == extent]), extent * size
            reads = in_extent.reads
            starts = np.maximum(reads["start"], base)
            reads["count"] = np.minimum(reads["start"] + reads["count"], base + size) - starts
            reads["place"] += starts - reads["start"]
            reads["start"] = starts - base
            reads["descriptor"] = descriptor = file.data.open_extent(extent)
            try:
                faults += self._read(in_extent, base, target)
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

    def _check_chunks(self, pieces: _Pieces, owner: int, stamp: str) -> list[tuple[np.ndarray, str]]:
        """Where a file has checksums, each chunk is checked before its first piece is read."""
        if (file := pieces.files[owner]).checksums is None:
            return []
        if (known := self._checked.get((file, stamp))) is None:
            checksums = file.checksums.of(DATA)
            known = self._checked.put(
                (file, stamp), (checksums, np.zeros(len(checksums), bool)), 9 * len(checksums)
            )
        (checksums, has_passed), faults = known, []
        of_file = np.arange(*np.searchsorted(pieces.owners, [owner, owner + 1]))
        size = CHUNK_BYTES // file.dtype.itemsize
        chunks, spans = _spanned(pieces.reads["start"][of_file], pieces.reads["count"][of_file], size)
        for chunk in np.unique(chunks[~has_passed[chunks]]).tolist():
            with contextlib.suppress(ShardError):
                file.data.storage.before_blaming(
                    file.data.url, functools.partial(_check_chunk, file, chunk, checksums)
                )
                has_passed[chunk] = True
                continue
            problem = f"{chunk_problem(file.data, chunk)} {STALE_CHECKSUMS}"
            faults.append((pieces.rows[of_file[spans[chunks == chunk]]], problem))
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
    room = max(map(len, prefixes)) + _MAX_DIGITS
    padded = np.frombuffer(b"".join(prefix.ljust(room) for prefix in prefixes), np.uint8).reshape(-1, room)
    text, sizes = padded.take(owners, 0), np.array([len(prefix) for prefix in prefixes])[owners]
    append_numbers(numbers, text, sizes)
    target.put_files(KEY, rows, text.ravel(), np.arange(0, text.size, room), sizes)
