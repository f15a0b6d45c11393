"""Counts of a source that depend on the settings and take a pass over its indexes. They are stored."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.base.container import Container, Format
from streampack.base.parallel import Parallelism, run_parts
from streampack.errors import StorageError
from streampack.plan.cutting import PassTotals
from streampack.plan.overlong import OverlongCounts
from streampack.plan.pieces import PieceTable
from streampack.storage.urls import join

_FORMAT = Format(b"SPTOTAL\0")
_WORTH_STORING = 64, 1 << 18  # indexes, or samples in them
_PARTS_PER_PROCESS, _PARTS_ON_RAY = 4, 256  # each carries the catalog


class _Count(NamedTuple):
    name: str
    size: int
    reads: Callable[[PieceTable, int], bool]  # whether it reads the index of a shard
    of: Callable[[PieceTable, Sequence[int]], Sequence[int]]


def _totals(table: PieceTable, shards: Sequence[int]) -> Sequence[int]:
    return table.totals_of(shards)


def _overlong(table: PieceTable, shards: Sequence[int]) -> Sequence[int]:
    return dataclasses.astuple(table.overlong_in(shards))


_TOTALS = _Count("totals", len(PassTotals._fields), PieceTable.loses_tokens, _totals)
_OVERLONG = _Count("overlong", len(dataclasses.fields(OverlongCounts)), PieceTable.is_cut, _overlong)


def _count_part(count: _Count, table: PieceTable, shards: list[int]) -> list[tuple[int, Sequence[int]]]:
    """Return the count of each source among these shards, with the source's number."""
    by_source = itertools.groupby(shards, lambda shard: int(table.catalog.source_of[shard]))
    return [(source, count.of(table, list(own))) for source, own in by_source]


class SourceCounts:
    """Those at one width. Each source's digest must cover all else that decides them."""

    def __init__(self, table: PieceTable, folder: str, digests: list[str], parallelism: Parallelism) -> None:
        self._table, self._folder, self._digests, self._parallelism = table, folder, digests, parallelism
        self._known: dict[tuple[str, int], Sequence[int]] = {}

    def totals(self, source: int) -> PassTotals:
        """What one pass over a source delivers."""
        return PassTotals(*self._get(_TOTALS, source))

    def overlong_in(self, shards: Sequence[int]) -> OverlongCounts:
        """What `packing.overlong` does in one pass over the sources that have these shards."""
        sources = np.unique(self._table.catalog.source_of[list(shards)]).tolist()
        return sum((OverlongCounts(*self._get(_OVERLONG, source)) for source in sources), OverlongCounts())

    def _get(self, count: _Count, source: int) -> Sequence[int]:
        if self._needs_a_pass(count, source):
            together = [source]
            if self._parallelism != Parallelism():  # so that the processes start once
                sources = enumerate(self._table.catalog.sources)
                together = [at for at, each in sources if not each.lazy and self._needs_a_pass(count, at)]
            self._count(count, together)
        if (count.name, source) not in self._known:
            self._known[count.name, source] = count.of(self._table, self._shards(source))
        return self._known[count.name, source]

    def _url(self, count: _Count, source: int) -> str:
        return join(self._folder, f"{self._digests[source]}-{self._table.width}.{count.name}")

    def _shards(self, source: int) -> range:
        return self._table.catalog.sources[source].shards

    def _needs_a_pass(self, count: _Count, source: int) -> bool:
        """Whether the count is worth storing, and is not stored. One that is stored is known afterwards."""
        if (count.name, source) in self._known:
            return False
        table, shards = self._table, self._table.catalog.shards
        read = [shards[shard].summary.samples for shard in self._shards(source) if count.reads(table, shard)]
        if len(read) < _WORTH_STORING[0] and sum(read) < _WORTH_STORING[1]:
            return False
        with contextlib.suppress(StorageError, FormatError):  # a damaged file is made again
            data = table.catalog.storage.read(self._url(count, source))
            stored = Container.from_buffer(_FORMAT, data).get(count.name, np.int64)
            check(len(stored) == count.size, "it holds other counts")
            self._known[count.name, source] = stored.tolist()
            return False
        return True

    def _count(self, count: _Count, sources: list[int]) -> None:
        processes, ray_address = self._parallelism.processes, self._parallelism.ray_address
        shards = [shard for source in sources for shard in self._shards(source)]
        part_count = _PARTS_ON_RAY if ray_address else 1 if processes == 1 else _PARTS_PER_PROCESS * processes
        size = -(-len(shards) // part_count)
        results = run_parts(
            functools.partial(_count_part, count, self._table),
            [shards[at : at + size] for at in range(0, len(shards), size)],
            processes=processes,
            ray_address=ray_address,
            describe=lambda part: f"the count of {self._table.catalog.labels[part[0]]}",
        )
        sums = {source: np.zeros(count.size, np.int64) for source in sources}
        for source, values in itertools.chain.from_iterable(results):
            sums[source] += values
        for source, summed in sums.items():
            self._known[count.name, source] = summed.tolist()
            with contextlib.suppress(StorageError):  # it only saves time
                data = b"".join(_FORMAT.encode({}, {count.name: summed}))
                self._table.catalog.storage.write(self._url(count, source), data)
