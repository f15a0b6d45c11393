"""Runs of a token file's documents: counting them once, and then reading any blocks of one, checked."""

import functools
import os
from typing import BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streampack.base.arrays import offsets_of, row_type, run_sums
from streampack.base.locks import locked
from streampack.base.waiting import beat
from streampack.errors import ShardError
from streampack.formats.tokens.byte_file import ByteFile
from streampack.formats.tokens.documents import DocumentIndex, Documents
from streampack.formats.tokens.megatron import MegatronIndex

BLOCK_DOCUMENTS = 256  # the least that is read of an index
# A block's checksum, and the samples and tokens of its run that come before it.
BLOCK = row_type(np.uint32, "checksum", "samples", "tokens")
_BLOCK_BYTES = 4 * BLOCK_DOCUMENTS  # of lengths


class DocumentRun(NamedTuple):
    """The documents `first` to `end`, which make one virtual shard. Its counts leave out empty ones."""

    first: int
    end: int
    samples: int
    tokens: int
    loss_tokens: int
    longest: int
    digest: int
    start: int  # the place of its first id
    # Where the index has its lengths as int32, if they say all about its documents. Otherwise it is 0.
    lengths_at: int
    has_mask: int

    @property
    def blocks(self) -> int:
        return -(-(self.end - self.first) // BLOCK_DOCUMENTS)


def checksums_of(values: np.ndarray) -> list[int]:
    """Return the checksum of each block of an array that has a row for each document."""
    rows = values.data
    return [
        xxh3_64_intdigest(rows[at : at + BLOCK_DOCUMENTS]) & 0xFFFFFFFF
        for at in range(0, len(rows), BLOCK_DOCUMENTS)
    ]


def described(documents: Documents) -> np.ndarray:
    """Return a row for each document, which changes with its place, its length or its mask."""
    columns = [documents.starts(), documents.lengths]
    if documents.edges is not None:
        columns += [documents.losses(), run_sums(documents.edges[1], documents.edges[0])]
    return np.column_stack(columns).astype("<i8", copy=False)


def count_run(index: DocumentIndex, first: int, end: int) -> tuple[DocumentRun, np.ndarray]:
    """Return the run of these documents, and its rows of BLOCK."""
    try:
        documents, is_sound = index.read(first, end, thorough=True), True
    except ShardError:  # what only a thorough reading finds is an error once the tokens are wanted
        documents, is_sound = index.read(first, end), False
    lengths, cuts = documents.lengths, np.arange(0, end - first, BLOCK_DOCUMENTS)
    samples_before = offsets_of(np.add.reduceat(lengths > 0, cuts, dtype=np.int64))
    tokens_before = offsets_of(np.add.reduceat(lengths, cuts, dtype=np.int64))
    samples, tokens, lengths_at = int(samples_before[-1]), int(tokens_before[-1]), 0
    if isinstance(index, MegatronIndex) and is_sound and samples == end - first and tokens < 1 << 32:
        lengths_at = index.place_of_lengths(first, end)
    blocks = np.empty(len(cuts), BLOCK)
    blocks["checksum"] = checksums_of(lengths if lengths_at else described(documents))
    blocks["samples"], blocks["tokens"] = samples_before[:-1], tokens_before[:-1]
    losses = tokens - samples if documents.edges is None else int(documents.losses().sum())
    beat()
    counts = samples, tokens, losses, int(lengths.max())
    places = documents.start, lengths_at
    return DocumentRun(first, end, *counts, documents.digest(), *places, documents.edges is not None), blocks


def read_lengths(file: ByteFile, run: DocumentRun, low: int, checksums: list[int]) -> np.ndarray:
    """Return the lengths in the blocks from `low` on that have these checksums. `lengths_at` is set."""
    if file.is_remote:
        return _CachedLengths(file, run, low, checksums).read()
    start, size = _span(run, low, low + len(checksums))
    lengths = np.frombuffer(file.read(run.lengths_at + start, size, is_checked=True), "<i4")
    if checksums_of(lengths) != checksums:
        raise file.changed()
    return lengths


def _span(run: DocumentRun, low: int, high: int) -> tuple[int, int]:
    """Return where these blocks start among the bytes of the run's lengths, and their size."""
    return low * _BLOCK_BYTES, min(high * _BLOCK_BYTES, 4 * (run.end - run.first)) - low * _BLOCK_BYTES


class _CachedLengths:
    """The node's cache has a sparse file for each run, so that the node fetches a block only once.

    A block that has not been fetched is a hole, and fails its checksum.
    """

    def __init__(self, file: ByteFile, run: DocumentRun, low: int, checksums: list[int]) -> None:
        self._file, self._run, self._low, self._checksums = file, run, low, checksums
        self._cache, self._name = file.storage.cache, f"{file.key}-lengths-{run.first}-{run.end}"

    def read(self) -> np.ndarray:
        descriptor = self._cache.open(self._name, self._create)
        try:
            lengths, missing = self._stored(descriptor)
            if missing:
                lock = f"{self._name}-{self._low}.lock"
                with locked(os.path.join(self._cache.folder, lock), self._cache.patience):
                    lengths = self._completed(descriptor)
                    self._cache.discard(lock)
            return lengths
        finally:
            os.close(descriptor)

    def _create(self, out: BinaryIO) -> None:
        out.seek(self._low * _BLOCK_BYTES)
        out.write(self._fetch(0, len(self._checksums)))
        out.seek(out.truncate(4 * (self._run.end - self._run.first)))

    def _stored(self, descriptor: int) -> tuple[np.ndarray, list[int]]:
        """Return what the cache has, and which of the wanted blocks it lacks."""
        start, size = _span(self._run, self._low, self._low + len(self._checksums))
        lengths = np.frombuffer(os.pread(descriptor, size, start).ljust(size, b"\0"), "<i4")
        pairs = zip(checksums_of(lengths), self._checksums, strict=True)
        return lengths, [block for block, (found, wanted) in enumerate(pairs) if found != wanted]

    def _completed(self, descriptor: int) -> np.ndarray:
        lengths, missing = self._stored(descriptor)
        if not missing:  # another process has fetched them meanwhile
            return lengths
        data, lengths = self._fetch(missing[0], missing[-1] + 1), lengths.copy()
        lengths[missing[0] * BLOCK_DOCUMENTS :][: len(data) // 4] = np.frombuffer(data, "<i4")
        try:
            with open(os.path.join(self._cache.folder, self._name), "r+b") as out:
                out.seek((self._low + missing[0]) * _BLOCK_BYTES)
                out.write(data)
        except OSError:  # it was evicted, or the disk is full
            self._cache.discard(self._name)
        return lengths

    def _fetch(self, first: int, end: int) -> bytes:
        return self._file.storage.before_blaming(self._file.url, functools.partial(self._checked, first, end))

    def _checked(self, first: int, end: int) -> bytes:
        start, size = _span(self._run, self._low + first, self._low + end)
        data = self._file.read(self._run.lengths_at + start, size, is_checked=True)
        if checksums_of(np.frombuffer(data, "<i4")) != self._checksums[first:end]:
            raise self._file.changed()
        return data
