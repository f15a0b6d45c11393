"""Fetching a task's samples from shards into compact batches, and fetching one task ahead in a thread.

A sample costs one `pread`, one checksum and two copies, all in kernels. Shards with further fields, and any
damage, take a slower general path. A caller that would have to wait for the thread takes over some of its
reading. Tokens keep the narrow type in which they are stored, and the consumer widens them once.
"""

import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from streampack.base.arrays import sorted_with_places
from streampack.base.jobs import JobThread, QueuedJob
from streampack.base.recycling import Recycler
from streampack.base.waiting import beat
from streampack.batch.compact import CompactBatches
from streampack.catalog.catalog import Catalog
from streampack.errors import StateError, StreampackError
from streampack.formats.shard import SampleReader, Wanted
from streampack.formats.target import Target
from streampack.loader.feed.schedule import Task
from streampack.loader.feed.shared_media import with_shared_media


class Fetcher(Protocol):
    def fetch(self, task: Task) -> CompactBatches: ...


@runtime_checkable
class BulkReader(Protocol):
    """A `SampleReader` that is faster with all shards of a task at once."""

    def read_all(self, all_wanted: Sequence[Wanted], target: Target) -> None:
        """As `read_into` for each."""


class ShardFetcher:
    """Picklable, and for one thread at a time. With `skip`, damaged samples are masked in place."""

    def __init__(self, catalog: Catalog, *, skip: bool = False) -> None:
        self._shards, self._skip = catalog.shards, skip
        one_of_each = {type(shard): shard for shard in catalog.shards}
        self._readers: dict[type, SampleReader] = {
            kind: shard.new_reader(salvage=skip) for kind, shard in one_of_each.items()
        }
        self._memory = Recycler()
        self._token_type = np.uint16 if catalog.totals.max_token_id < 1 << 16 else np.int32

    def close(self) -> None:
        """Let go of files and threads until the next fetch."""
        for reader in self._readers.values():
            reader.close()

    def fetch(self, task: Task) -> CompactBatches:
        pieces = task.packs.pieces
        coming = [] if task.ahead is None else self._by_shard(task.ahead, task.ahead)
        for kind, reader in self._readers.items():
            reader.start_task([wanted for wanted in coming if type(wanted.shard) is kind])
        target = Target(
            pieces["start"],
            pieces["length"],
            task.shape.fields,
            self._token_type,
            self._skip,
            self._memory.take,
        )
        all_wanted = self._by_shard(pieces, task.fetches)
        for kind, reader in self._readers.items():
            of_kind = [wanted for wanted in all_wanted if type(wanted.shard) is kind]
            if isinstance(reader, BulkReader):
                reader.read_all(of_kind, target)
                continue
            for wanted in of_kind:
                reader.read_into(wanted, target)
                beat()
        batches = CompactBatches(
            shape=task.shape,
            steps=task.steps,
            pack_offsets=task.packs.offsets,
            lengths=pieces["length"].copy(),
            skipped=target.skipped,
            tokens=target.tokens,
            mask=target.mask,
            per_token=target.per_token,
            files=target.files(),
            epochs=task.epochs,
            totals=task.totals,
            branches=task.branches,
            provenance=task.provenance,
            end=task.end,
            dropped=task.dropped,
            damage=target.damage,
            notes=target.notes,
        )
        return with_shared_media(batches, self._shards, pieces, self._skip)

    def _by_shard(self, pieces: np.ndarray, fetches: np.ndarray | None) -> list[Wanted]:
        """For each shard with some of the pieces, their samples in order and their places in the task."""
        bits = int(pieces["sample"].max(initial=0)).bit_length()
        addresses = pieces["shard"].astype(np.int64) << bits | pieces["sample"]
        rows, addresses = sorted_with_places(addresses)
        shards, samples = addresses >> bits, addresses & (1 << bits) - 1
        firsts = np.flatnonzero(np.diff(shards, prepend=-1))
        bounds = itertools.pairwise([*firsts.tolist(), len(rows)])
        return [
            Wanted(
                self._shards[shard],
                samples[start:stop],
                rows[start:stop],
                None if fetches is None else fetches.take(rows[start:stop]),
            )
            for shard, (start, stop) in zip(shards[firsts].tolist(), bounds, strict=True)
        ]


def _raise(error: Exception) -> CompactBatches:
    raise error


def fetch_ahead(
    tasks: Iterator[Task], fetcher: Fetcher, afterwards: Callable[[], None], *, first_alone: bool = False
) -> Generator[CompactBatches, None, None]:
    """Each task's batches, and each error in its turn. `afterwards` is called once the fetcher is free.

    With `first_alone`, the first task's batches do not wait for the second to be planned.
    """
    thread, owner = JobThread("streampack-fetch", afterwards), os.getpid()

    def start_next() -> QueuedJob[CompactBatches] | None:
        try:
            task = next(tasks, None)
        except StreampackError as error:
            return thread.submit(functools.partial(_raise, error))
        return None if task is None else thread.submit(functools.partial(fetcher.fetch, task))

    try:
        current = start_next()
        while current:
            coming = None if first_alone else start_next()
            yield current.result()
            if os.getpid() != owner:
                raise StateError("This loop was begun before the process forked. Start a new loop in it.")
            current, first_alone = start_next() if first_alone else coming, False
    finally:
        thread.abandon()
