"""From the bytes of token files to a task's tokens, masks and keys."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streampack.base import jobs
from streampack.base.arrays import make_table, row_type
from streampack.base.jit import lean_kernel
from streampack.base.lru import Lru
from streampack.base.waiting import beat
from streampack.errors import ShardError
from streampack.formats.names import key_prefix
from streampack.formats.samples.record import KEY
from streampack.formats.shard import Wanted
from streampack.formats.tar.kernels import read_bytes
from streampack.formats.target import DAMAGE_ADVICE, Target
from streampack.formats.tokens.byte_file import local_stamp
from streampack.formats.tokens.checksums import CHUNK_BYTES, DATA, STALE_CHECKSUMS, chunk_problem
from streampack.formats.tokens.remote import RemoteIds, Requested, spanned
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
    lengths: np.ndarray | None  # only in a remote file, to find the ends of runs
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


class TokenFileReader:
    """Local files are read in place, and remote ones through the node's cache."""

    def __init__(self) -> None:
        self._shards: Lru[Any, _SampleTable] = Lru(_TABLE_BYTES, grace=3)
        self._descriptors: Lru[TokenFile, _OpenFile] = Lru(_OPEN_FILES, _OpenFile.close)
        # By file and stamp: its checksums, and which of its chunks have passed.
        self._checked: Lru[tuple[TokenFile, str], tuple[np.ndarray, np.ndarray]] = Lru(_TABLE_BYTES, grace=3)
        self._remote = RemoteIds()
        self._owner, self._scratch = os.getpid(), np.empty(0, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenFileReader, ()

    def close(self) -> None:
        self._remote.close()
        self._owner = os.getpid()
        for cache in (self._descriptors, self._checked):
            cache.clear()

    __del__ = close

    def start_task(self, coming: Sequence[Wanted]) -> None:
        if self._owner != os.getpid():
            self.close()
        for cache in (self._shards, self._checked):
            cache.next_round()
        self._remote.start_task()
        for wanted in sorted(coming, key=lambda each: each.rows.min()):
            # Only what the cache keeps is fetched ahead, since another process may get that task.
            if (
                wanted.shard.is_remote
                and (fetches := wanted.fetches) is not None
                and fetches["is_kept"].any()
            ):
                is_kept = fetches["is_kept"] != 0
                self._request(wanted.take(is_kept), fetches["start"][is_kept], fetches["length"][is_kept])

    def _request(self, wanted: Wanted, firsts: np.ndarray, counts: np.ndarray) -> Requested:
        """Start fetching these cuts of a remote shard's samples."""
        first, end, is_kept = wanted.runs()
        table = self._locate(wanted.shard, np.array([first.min(), end.max() - 1]))
        starts = table.starts(wanted.samples) + firsts
        runs = table.starts(first), table.starts(end - 1) + table.counts(end - 1)
        return self._remote.request(wanted.shard.file, (starts, starts + counts), runs, is_kept)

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
        requested = []
        for wanted in all_wanted:
            if wanted.shard.is_remote:
                cuts = target.cuts.take(wanted.rows)
                requested.append((wanted, self._request(wanted, cuts["first"], cuts["count"])))
            else:
                by_file[wanted.shard.file].append(wanted)
        alike = defaultdict[int, list[TokenFile]](list)
        for file in by_file:
            alike[file.dtype.itemsize].append(file)
        for files in alike.values():
            for first in range(0, len(files), _OPEN_FILES):
                some = files[first : first + _OPEN_FILES]
                self._read_files(some, [by_file[file] for file in some], target)
                beat()
        for wanted, ranges in requested:
            self._read_files([wanted.shard.file], [[wanted]], target, ranges)
            beat()
        self._remote.confirm()

    def _read_files(
        self,
        files: list[TokenFile],
        by_file: list[list[Wanted]],
        target: Target,
        ranges: Requested | None = None,
    ) -> None:
        """Read from local files, or from the ranges of one remote shard."""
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
        faults = self._read_remote(pieces, ranges, target) if ranges else self._read_local(pieces, target)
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

    def _read_remote(
        self, pieces: _Pieces, ranges: Requested, target: Target
    ) -> list[tuple[np.ndarray, str]]:
        (file,), faults = pieces.files, []
        width = file.dtype.itemsize
        for found, owners in ranges:
            in_range, base = pieces.take(owners), found.start // width
            reads = in_range.reads
            starts = np.maximum(reads["start"], base)
            reads["count"] = np.minimum(reads["start"] + reads["count"], found.end // width) - starts
            reads["place"] += starts - reads["start"]
            reads["start"] = starts - base
            chunks, spans = spanned(starts, reads["count"], CHUNK_BYTES // width)
            with self._remote.opened(file, found, chunks) as (descriptor, damaged):
                faults += [
                    _chunk_fault(file, chunk, in_range.rows[spans[chunks == chunk]]) for chunk in damaged
                ]
                reads["descriptor"] = descriptor
                faults += self._read(in_range, base, target)
        return faults

    def _read(self, pieces: _Pieces, base: int, target: Target) -> list[tuple[np.ndarray, str]]:
        """Returns the rows that are damaged, and why. The descriptors' files begin at the id `base`."""
        reads, width = pieces.reads, pieces.files[0].dtype.itemsize
        size = max(TOGETHER, int(reads["count"].max())) * width
        if len(self._scratch) < 2 * size:
            self._scratch = np.empty(2 * size, np.uint8)
        failed = np.empty(len(reads), np.bool_)

        def read(first: int, end: int, is_helper: bool) -> None:
            raw, rows = self._scratch[size * is_helper :][:size], slice(first, end)
            read_ids(reads[rows], raw.view(f"u{width}"), raw, target.tokens, target.mask, failed[rows])

        jobs.share(len(reads), read)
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
        chunks, spans = spanned(pieces.reads["start"][of_file], pieces.reads["count"][of_file], size)
        for chunk in np.unique(chunks[~has_passed[chunks]]).tolist():
            start = chunk * CHUNK_BYTES
            with contextlib.suppress(ShardError):
                data = file.data.read(start, min(CHUNK_BYTES, file.data.size - start), is_checked=True)
                has_passed[chunk] = xxh3_64_intdigest(data) == int(checksums[chunk])
            if not has_passed[chunk]:
                faults.append(_chunk_fault(file, chunk, pieces.rows[of_file[spans[chunks == chunk]]]))
        return faults


def _chunk_fault(file: TokenFile, chunk: int, rows: np.ndarray) -> tuple[np.ndarray, str]:
    return rows, f"{chunk_problem(file.data, chunk)} {STALE_CHECKSUMS}"


def _put_keys(
    prefixes: list[bytes], owners: np.ndarray, numbers: np.ndarray, rows: np.ndarray, target: Target
) -> None:
    room = max(map(len, prefixes)) + _MAX_DIGITS
    padded = np.frombuffer(b"".join(prefix.ljust(room) for prefix in prefixes), np.uint8).reshape(-1, room)
    text, sizes = padded.take(owners, 0), np.array([len(prefix) for prefix in prefixes])[owners]
    append_numbers(numbers, text, sizes)
    target.put_files(KEY, rows, text.ravel(), np.arange(0, text.size, room), sizes)
