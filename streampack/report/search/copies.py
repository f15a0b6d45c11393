"""Exact copies: samples with the same tokens, the same of them trained, and the same media."""

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from streampack.base.arrays import join_tables, make_table, row_type
from streampack.base.jit import kernel, lean_kernel
from streampack.base.parallel import Parallelism
from streampack.errors import StreampackError
from streampack.formats.digests import mixed
from streampack.formats.tar.source import TarShard
from streampack.report.search.corpus import Corpus
from streampack.report.search.scan import Block, Scanner
from streampack.report.target import Target

# A digest of 128 bits. `address` has, from the top, how unfit a sample is to be kept, its shard and itself.
_ROW = row_type(np.uint64, "high", "low", "address")
# Both are `shard << 32 | sample`.
COPY = row_type(np.int64, "address", "original")
ROWS_IN_MEMORY = 1 << 22
_UNFITNESS = {"a weight of 0": 1, "data.holdout": 2, "data.exclude": 3}
_QUICK_TOKENS = 100_000_000
_ADDRESS = np.uint64((1 << 62) - 1)

_mixed = lean_kernel(mixed)


@kernel
def _digests(tokens: np.ndarray, mask: np.ndarray, bounds: np.ndarray, first: int) -> np.ndarray:
    """They are sums, so the parts of a long sample add up. A first token never has a loss."""
    sums, half = np.zeros((len(bounds) - 1, 2), np.uint64), np.uint64(32)
    for row in range(len(bounds) - 1):
        ids, trained = tokens[bounds[row] : bounds[row + 1]], mask[bounds[row] : bounds[row + 1]]
        high = low = np.uint64(0)
        for at in range(len(ids)):
            place = 2 * (first + at) + ((trained[at] != 0) & (first + at > 0))
            value = _mixed(np.uint64(place) << half | np.uint64(ids[at]))
            high += value
            low += (value >> half) * (value << half >> half)
        sums[row, 0], sums[row, 1] = high, low
    return sums


def _digest_block(block: Block) -> tuple[np.ndarray, np.ndarray]:
    sums = _digests(block.target.tokens, block.target.mask, block.bounds, block.first)
    files = block.target.files()
    for name in block.target.fields if not block.first else ():
        (places, data), seed = files[name], xxh3_64_intdigest(name.encode())
        for row in np.flatnonzero(places["size"] >= 0).tolist():
            start, size = places[row].item()
            sums[row] += np.uint64(xxh3_64_intdigest(data[start : start + size].data, seed))
    return block.samples, sums


def _rows(corpus: Corpus) -> Iterator[np.ndarray]:
    """What `where` leaves out is no part of the source, so it is no copy either."""
    fields = corpus.catalog.fields
    payloads = {name: fields[name] for kind in corpus.catalog.kinds for name in kind.payload_files(fields)}
    for job, results, _, damaged, _ in corpus.scan(Scanner(_digest_block, payloads=payloads)):
        if not results:
            continue
        samples, owners = np.unique(np.concatenate([each for each, _ in results]), return_inverse=True)
        sums = np.zeros((len(samples), 2), np.uint64)
        np.add.at(sums, owners, np.concatenate([each for _, each in results]))
        unfitness = np.zeros(len(samples), np.int64)
        for reason, flags in corpus.left_out(job.number).items():
            unfitness[flags[samples]] = _UNFITNESS.get(reason, -1)
        address = unfitness.astype(np.uint64) << np.uint64(62) | (job.number << 32 | samples).astype(
            np.uint64
        )
        rows = make_table(_ROW, len(samples), high=sums[:, 0], low=sums[:, 1], address=address)
        yield rows[(unfitness >= 0) & ~np.isin(samples, damaged)]


def _in_buckets(parts: Iterator[np.ndarray], count: int) -> Iterator[np.ndarray]:
    """Yield all rows in so many tables, with equal digests in the same one. They wait on disk."""
    if count == 1:
        yield join_tables(_ROW, list(parts))
        return
    with tempfile.TemporaryDirectory(prefix="streampack-find-") as folder:
        for rows in parts:
            buckets = rows["high"] % np.uint64(count)
            order = np.argsort(buckets)
            numbers, firsts = np.unique(buckets[order], return_index=True)
            for number, own in zip(numbers.tolist(), np.split(rows[order], firsts[1:]), strict=False):
                with open(os.path.join(folder, str(number)), "ab") as file:
                    file.write(own.tobytes())
        yield from (np.fromfile(entry.path, _ROW) for entry in os.scandir(folder))


def _copies_in(rows: Any) -> np.ndarray:
    rows = rows[np.lexsort((rows["address"], rows["low"], rows["high"]))]
    is_copy = np.zeros(len(rows), bool)
    is_copy[1:] = (np.diff(rows["high"]) | np.diff(rows["low"])) == 0
    addresses = (rows["address"] & _ADDRESS).astype(np.int64)
    originals = addresses[~is_copy][(~is_copy).cumsum() - 1]
    return make_table(COPY, int(is_copy.sum()), address=addresses[is_copy], original=originals[is_copy])


def find_copies(corpus: Corpus) -> np.ndarray:
    """Return rows of COPY, by address. The original is the first of its kind that is trained, if any is."""
    buckets = _in_buckets(_rows(corpus), corpus.samples // ROWS_IN_MEMORY + 1)
    copies = join_tables(COPY, list(map(_copies_in, buckets)))
    return copies[np.argsort(copies["address"])]


def _stored_rows(target: Target, number: int) -> np.ndarray:
    """Return rows from the digests that the writer stored. The samples of one record share theirs."""
    shard = target.catalog.shards[number]
    (lengths, losses), digests = shard.lengths(), shard.content_digests()
    low = (lengths.astype(np.int64) << 32 | losses).astype(np.uint64)
    if len(later := np.flatnonzero(digests[1:] == digests[:-1]) + 1):
        numbers = (key.partition("#")[2].lstrip("0").encode(errors="replace") for key in shard.keys(later))
        low[later] += np.array([xxh3_64_intdigest(each) * bool(each) for each in numbers], np.uint64)
    rows = make_table(_ROW, len(lengths), high=digests, low=low)
    return rows[target.table.selection.mask(number, lengths, losses) & (lengths > 0)]


def count_copies(target: Target) -> int | None:
    """Return how many selected samples repeat another, or None if that would take a long scan."""
    catalog, selection = target.catalog, target.table.selection
    numbers = [
        at for at, each in enumerate(catalog.shards) if each.summary.samples and not selection.is_left_out(at)
    ]
    try:
        if all(
            isinstance(shard := catalog.shards[at], TarShard) and shard.file.sidecar_url for at in numbers
        ):
            parts = [_stored_rows(target, number) for number in numbers]
        elif catalog.is_remote or catalog.totals.tokens > _QUICK_TOKENS:
            return None
        else:
            corpus = Corpus(target, Parallelism(), is_quiet=True)
            parts = [rows[rows["address"] >> np.uint64(62) <= 1] for rows in _rows(corpus)]
    except StreampackError:  # the rest of a report needs only the indexes
        return None
    return len(_copies_in(join_tables(_ROW, parts)))
