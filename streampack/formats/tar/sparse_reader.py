"""Reading a few samples of remote shards without their whole indexes.

Whatever is unusual or wrong is left to the reader that has the whole index, and so is reported by that.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import copy_bytes, make_table, offsets_of
from streampack.base.checks import check
from streampack.base.lru import Lru
from streampack.base.waiting import beat, in_threads
from streampack.errors import ShardError, StreampackError
from streampack.formats.samples.record import KEY
from streampack.formats.shard import Wanted
from streampack.formats.tar import npy
from streampack.formats.tar.frames import unpack_from
from streampack.formats.tar.headers import BLOCK
from streampack.formats.tar.index import CHUNK_BYTES, SAMPLE
from streampack.formats.tar.index_columns import PART_ERRORS, from_parts, is_read_in_parts
from streampack.formats.tar.kernels import checksum_spans, copy_cuts, read_to_places
from streampack.formats.tar.measure import describe_arrays
from streampack.formats.tar.reader import ShardReader
from streampack.formats.tar.remote import sample_spans, with_parts
from streampack.formats.tar.scan import Chunk, parse_chunk
from streampack.formats.tar.sparse_index import Gap, SparseIndex, check_same_index
from streampack.formats.target import Target
from streampack.storage.files import Storage
from streampack.storage.ranges import Range, ranges_for

_INDEX_BYTES = 64 << 20  # beyond those that the last few tasks used
_REQUESTS = 32


class _Reading(NamedTuple):
    """One shard's pieces, and the ranges that hold them, each with the first and the end of its pieces."""

    wanted: Wanted
    sparse_index: SparseIndex
    ranges: list[tuple[Range, int, int]]


class SparseReader:
    """For one thread at a time."""

    def __init__(self, reader: ShardReader, storage: Storage) -> None:
        self._reader, self._storage = reader, storage
        self._indexes: Lru[str, SparseIndex] = Lru(_INDEX_BYTES, grace=3)

    def start_task(self, coming: Sequence[Wanted]) -> list[Wanted]:
        """Start fetching blocks for the samples that it will read, and return the others. Errors wait."""
        self._indexes.next_round()
        with contextlib.suppress(StreampackError):
            return self.request(coming, is_ahead=True)[1]
        return []

    def request(
        self, all_wanted: Sequence[Wanted], *, is_ahead: bool = False
    ) -> tuple[list[_Reading], list[Wanted]]:
        """Start fetching the samples that it can read, and return them and the others."""
        readings, others = [], []
        for wanted, index in zip(all_wanted, self._indexes_of(all_wanted), strict=True):
            if index is None:
                others.append(wanted)
                continue
            readings.append(_Reading(wanted, index, ranges := self._ranges_of(wanted, index)))
            for found, _, _ in ranges:
                if found.is_cached or not is_ahead:  # another process may get a later task
                    self._reader.request(wanted.shard.file, found)
        return readings, others

    def _indexes_of(self, all_wanted: Sequence[Wanted]) -> list[SparseIndex | None]:
        def load(url: str) -> SparseIndex | None:
            return from_parts(shards[url], self._storage, SparseIndex.if_possible)

        shards = {each.shard.file.url: each.shard.file for each in all_wanted if self._is_sparse(each)}
        indexes = {url: self._indexes.get(url) for url in shards}
        absent = [url for url, index in indexes.items() if index is None]
        for url, index in zip(absent, in_threads(load, absent, _REQUESTS), strict=True):
            if index is not None:
                indexes[url] = self._indexes.put(url, index, index.nbytes + 4096)
        return [indexes.get(each.shard.file.url) for each in all_wanted]

    def _is_sparse(self, wanted: Wanted) -> bool:
        shard, fetches = wanted.shard, wanted.fetches
        if fetches is None or not fetches["is_sparse"][0] or not shard.is_remote or shard.is_solid:
            return False
        return not self._reader.has_index(shard.file) and is_read_in_parts(shard.file, self._storage)

    def _ranges_of(self, wanted: Wanted, index: SparseIndex) -> list[tuple[Range, int, int]]:
        is_cut, spans = index.is_cut(wanted), sample_spans(index, wanted)
        ranges = ranges_for(self._reader.remote(wanted.shard.file), spans, is_cut)
        for at, (found, first, end) in enumerate(ranges):
            if is_cut[first] and not found.is_cached:
                start = int(index.starts[wanted.samples[first]])
                ranges[at] = with_parts(found, index, start, _parts(wanted, index, first)), first, end
        return ranges

    def read(self, readings: list[_Reading], target: Target) -> list[Wanted]:
        """Give the target the pieces of each shard in which all is sound, and return the others."""
        self._fetch_checksums(readings)
        failed = []
        for reading in readings:
            try:
                self._read(reading, target)
            except (*PART_ERRORS, ShardError, OSError):
                self._indexes.discard(reading.wanted.shard.file.url)
                failed.append(reading.wanted)
            beat()
        return failed

    def _fetch_checksums(self, readings: list[_Reading]) -> None:
        """Those that cannot be had stay 0, and so fail their samples."""

        def fetch(job: tuple[int, Gap]) -> np.ndarray | None:
            with contextlib.suppress(*PART_ERRORS):
                return job[1].fetch(readings[job[0]].wanted.shard.file, self._storage)
            return None

        def is_same_index(number: int) -> bool:
            with contextlib.suppress(*PART_ERRORS):
                check_same_index(readings[number].wanted.shard.file, self._storage)
                return True
            return False

        jobs = [(at, gap) for at, each in enumerate(readings) for gap in each.sparse_index.gaps(each.wanted)]
        answers, numbers = in_threads(fetch, jobs, _REQUESTS), sorted({at for at, _ in jobs})
        is_same = dict(zip(numbers, in_threads(is_same_index, numbers, _REQUESTS), strict=True))
        for (at, gap), values in zip(jobs, answers, strict=True):
            if is_same[at] and values is not None:
                gap.column.values[gap.first : gap.end] = values

    def _read(self, reading: _Reading, target: Target) -> None:
        """The samples are laid end to end, as a small tar file. Those that are cut come last, with holes."""
        wanted, index, ranges = reading
        is_cut, count = index.is_cut(wanted), len(index.sizes)
        codes, owners = np.unique(wanted.samples + count * is_cut, return_inverse=True)
        samples, whole = codes % count, int(np.searchsorted(codes, count))
        places = offsets_of(sizes := index.sizes[samples].astype(np.int64))
        raw, parts = np.zeros(places[-1], np.uint8), list[tuple[int, int, int]]()
        for found, first, end in ranges:
            descriptor, base, _ = self._reader.locate(wanted.shard.file, index, found)
            cut = [
                (owners[piece], *part)
                for piece in (first + np.flatnonzero(is_cut[first:end])).tolist()
                for part in _parts(wanted, index, piece)
            ]
            parts += cut
            rows = np.unique(owners[first:end][~is_cut[first:end]])
            uncut = np.column_stack([rows, np.zeros_like(rows), sizes[rows]])
            rows, lows, highs = np.vstack([uncut, *cut]).T
            spans = index.starts[samples[rows]] + lows, highs - lows
            _copy_spans(index, descriptor, base, *spans, raw, places[rows] + lows)
            self._reader.release()
        raw.flags.writeable = False
        checksums = checksum_spans(raw, places[:whole], sizes[:whole])
        check((checksums == index.checksums.values[samples[:whole]]).all(), "a sample fails its checksum")
        for row, low, high in parts:
            starts = np.arange(low, high, CHUNK_BYTES)
            checksums = checksum_spans(raw, places[row] + starts, np.minimum(high - starts, CHUNK_BYTES))
            known = index.chunks.values[index.chunk_offsets[samples[row]] + starts // CHUNK_BYTES]
            check((checksums == known).all(), "a chunk fails its checksum")
        tar = parse_chunk(raw.data, 0, "A sample")[0]
        table = _describe(tar, index, samples, places)
        width, slack = np.divmod(sizes[whole:], table["length"][whole:])
        is_foreseen = (table["ids_width"][whole:] == width) & (slack <= CHUNK_BYTES)
        check(is_foreseen.all(), "a cut lies in other chunks")
        cuts = target.cuts.take(wanted.rows)
        check((cuts["first"] + cuts["count"] <= table["length"][owners]).all(), "a cut is past its sample")
        keys, is_labels = tar.members.take(tar.bounds[owners]), index.header.mask_is_labels
        target.put_files(KEY, wanted.rows, tar.names, keys["name"].copy(), keys["key_size"].copy())
        copy_cuts(raw, places[owners], table.take(owners), cuts, is_labels, target.tokens, target.mask)


def _copy_spans(
    index: SparseIndex,
    descriptor: int,
    base: int,
    starts: np.ndarray,
    sizes: np.ndarray,
    out: np.ndarray,
    places: np.ndarray,
) -> None:
    """Copy spans of the tar to their places, from a file that holds its stored bytes from `base` on."""
    if index.frames is None:
        read_to_places(descriptor, starts - base, sizes, out, places)
    else:
        raw, firsts = unpack_from(index.frames, descriptor, base, starts, sizes)
        copy_bytes(raw, firsts, sizes, out, places)


def _parts(wanted: Wanted, index: SparseIndex, piece: int) -> list[tuple[int, int]]:
    """Return the spans of a sample's bytes, in whole chunks, that hold its headers and a cut of its ids.

    The ids end in the sample's last block. So 5,000 ids in 20,992 bytes have 4 bytes each and leave a slack
    of 992, and they begin between the bytes 480 and 992.
    """
    assert wanted.fetches is not None
    sample, (first, count) = wanted.samples[piece], wanted.fetches[["start", "length"]][piece].item()
    width, slack = divmod(size := int(index.sizes[sample]), int(index.lengths[sample]))
    low, high = max(slack - BLOCK + first * width, 0), slack + (first + count) * width
    low, high = low - low % CHUNK_BYTES, min(high + -high % CHUNK_BYTES, size)
    return [(0, CHUNK_BYTES), (low, high)] if low > CHUNK_BYTES else [(0, high)]


def _describe(tar: Chunk, index: SparseIndex, samples: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return a row of SAMPLE for each sample, from its headers. It is checked as a whole index would be."""
    header, members = index.header, tar.members
    check(len(tar) == len(samples), "the samples have other borders")
    firsts, lasts = members.take(tar.bounds[:-1]), members.take(tar.bounds[1:] - 1)
    ends = lasts["data"] + lasts["size"] + -lasts["size"] % BLOCK
    check(((firsts["header"] == places[:-1]) & (ends == places[1:])).all(), "the samples have other borders")
    table = make_table(SAMPLE, len(samples), length=index.lengths[samples])
    arrays, owners = describe_arrays(tar.raw, members), np.cumsum(members["opens_sample"]) - 1
    hashes, examples = np.unique(members["field_hash"], return_index=True)
    hash_of = {tar.field(member): value for value, member in zip(hashes, examples, strict=True)}
    for name, number in (("ids", header.ids_field), ("mask", header.mask_field)):
        if number is None or number >= len(header.names) or header.names[number] not in hash_of:
            continue
        chosen = np.flatnonzero(members["field_hash"] == hash_of[header.names[number]])
        files, found, rows = members.take(chosen), arrays.take(chosen), owners[chosen]
        kind, width = found["code"] >> 4, found["code"] & 15
        fits = (kind >= npy.BOOL) & (kind <= npy.SIGNED)
        fits &= files["size"] - found["skip"] == table["length"][rows] * width
        fits &= width >= (4 if name == "mask" and header.mask_is_labels else 1)
        check(fits.all(), "its tokens do not fit")
        table[name][rows], table[f"{name}_width"][rows] = files["data"] + found["skip"] - places[rows], width
    check(table["ids_width"].all(), "a sample has no tokens")
    return table
