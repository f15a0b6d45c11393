"""The pieces of any samples of a catalog, from whole indexes that are kept or from parts of them."""

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from streampack.base.arrays import join_tables, make_table
from streampack.base.lru import Lru
from streampack.catalog.catalog import Catalog
from streampack.config.schema import WRAPPED, Config
from streampack.media.kinds import kinds_under
from streampack.plan.cutting import Cutter, PassTotals
from streampack.plan.groups import Sequences
from streampack.plan.order import ShardSamples
from streampack.plan.overlong import Edges, OverlongCounts
from streampack.plan.packs import BRANCH, PIECE, WHOLE_GROUP, slots_of
from streampack.plan.parts import (
    cut_part,
    edges_for_cuts,
    has_parts,
    joined,
    may_have_masks,
    read_part,
    warm_parts,
)
from streampack.plan.shard_pieces import Gathered, ShardPieces, gather
from streampack.plan.spans import MediaLoad, ShardSpans, SpanCap

_CACHE_BYTES = 8 << 20  # beyond the open shards of each source
_FEW_SHARDS, _FEW_SAMPLES = 256, 1 << 19  # whose indexes may be read without being asked for
_NEAR = 256  # samples that a part may hold beyond twice those that are wanted


class Largest(NamedTuple):
    """The most slots that a sequence takes, and that a piece takes in each layout."""

    sequence: int
    packed: int
    unshared: int
    padded: int


class PieceTable(Cutter):
    """Reads lengths from shards as they are needed, and keeps those of the shards in use."""

    def __init__(self, catalog: Catalog, config: Config) -> None:
        super().__init__(catalog, config)
        self._cache: Lru[tuple[int, int], ShardPieces] = Lru(_CACHE_BYTES, grace=len(catalog.sources) + 1)
        self._sequences: Lru[tuple[int, int], Sequences] = Lru(_CACHE_BYTES, grace=8)
        self._spans: Lru[int, ShardSpans] = Lru(_CACHE_BYTES, grace=len(catalog.sources) + 8)
        # Those of lazy sources' units, which other tables load, since each pass has other waves.
        self.of_units: Lru[tuple[int, int], ShardPieces] = Lru(_CACHE_BYTES)
        self._keeps_all = catalog.totals.samples <= _FEW_SAMPLES
        self._by_width = {self.width: self}

    def at(self, width: int) -> "PieceTable":
        """The table for another width. It shares this one's caches."""
        if width not in self._by_width:
            other = self._by_width[width] = copy.copy(self)
            other.config, other.width = self.config.with_packing(max_input_seq_length=width), width
            for cached in ("largest", "overlong", "_has_few_cut_samples"):
                vars(other).pop(cached, None)
        return self._by_width[width]

    def totals_of(self, shards: Sequence[int]) -> PassTotals:
        """What one pass over these shards delivers. It reads the index of each that loses tokens."""
        samples, tokens, losing = 0, 0, []
        for number in shards:
            summary = self.catalog.shards[number].summary
            if not (summary.samples and self.loses_tokens(number)):
                samples, tokens = samples + summary.samples, tokens + summary.tokens
            elif not self.selection.is_left_out(number):
                losing.append(number)
        self._warm(losing)
        return PassTotals(*map(sum, zip((samples, tokens), *map(self._totals_of_shard, losing), strict=True)))

    def _of_open(self, shards: Sequence[int]) -> list[ShardPieces]:
        tables = {shard: self._cache.get((self.width, shard)) for shard in shards}
        if missing := [shard for shard, known in tables.items() if known is None]:
            for shard, loaded in zip(missing, self.each(missing), strict=True):
                tables[shard] = self._cache.put((self.width, shard), loaded, loaded.nbytes)
        return cast(list[ShardPieces], [tables[shard] for shard in shards])

    def _range_to_read(self, number: int, samples: np.ndarray) -> range | None:
        """The part of a shard's index that is read for these samples, or None if its whole table is cheaper.

        That is so if it is at hand, if the samples are scattered, or if the cache holds all the tables.
        """
        shard = self.catalog.shards[number]
        if (self._keeps_all and not shard.is_remote) or (self.width, number) in self._cache:
            return None
        if not (len(samples) and has_parts(shard)):
            return None
        first, end = int(samples.min()), int(samples.max()) + 1
        return range(first, end) if end - first <= 2 * len(samples) + _NEAR else None

    def _ranges_to_read(self, runs: ShardSamples) -> list[tuple[int, np.ndarray, range]]:
        """Each run's shard, its samples and their range; or nothing, unless all are read in part."""
        ranges, bounds = [], runs.offsets.tolist()
        for at, number in enumerate(runs.shards.tolist()):
            samples = runs.samples[bounds[at] : bounds[at + 1]]
            if (span := self._range_to_read(number, samples)) is None:
                return []
            ranges.append((number, samples, span))
        return ranges

    def warm_runs(self, all_runs: Iterable[ShardSamples]) -> None:
        """Fetch together what `gather` will read of remote indexes for each of these. The node keeps it."""
        if not self.catalog.is_remote:
            return
        parts, whole = list[tuple[int, range]](), set[int]()
        for runs in all_runs:
            if ranges := self._ranges_to_read(runs):
                parts += [(number, span) for number, _, span in ranges]
            else:
                whole.update(
                    number for number in runs.shards.tolist() if (self.width, number) not in self._cache
                )
        self._warm([number for number in sorted(whole) if not self.selection.is_left_out(number)])
        warm_parts(self.catalog, parts, self.selection)

    def gather(self, runs: ShardSamples, places: np.ndarray) -> Gathered:
        """The pieces of some samples of one source. Shards that are read whole are kept for the next call."""
        packing, shards = self.config.packing, self.catalog.shards
        if not (ranges := self._ranges_to_read(runs)):
            self._cache.next_round()
            tables = self._of_open(runs.shards.tolist())
            return gather(tables, runs, places, packing.make_sequence_length_divisible_by)
        if len(ranges) > 1:
            warm_parts(self.catalog, [(number, span) for number, _, span in ranges], self.selection)
        parts = []
        for number, samples, span in ranges:
            part = read_part(shards[number], number, span, self.selection)
            in_order = samples if len(ranges) > 1 else samples.take(places)
            parts.append(cut_part(shards[number], part, in_order, packing, self.limit))
        return joined(parts, places) if len(parts) > 1 else parts[0]

    def each(self, shards: Sequence[int]) -> Iterator[ShardPieces]:
        """The pieces of each of any number of shards, none of which is kept in the cache."""
        self._warm([shard for shard in shards if not self.selection.is_left_out(shard)])
        return map(self._load, shards)

    def _warm(self, shards: Sequence[int]) -> None:
        cuts_any = self.config.packing.algorithm == WRAPPED
        self.catalog.warm(shards, edges={shard for shard in shards if cuts_any or self.is_cut(shard)})
        self.selection.warm(shards, lengths=False)

    def of_begun(
        self, number: int, samples: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None, Edges | None]:
        """Some samples' lengths, which are selected (None if all are), and the loss edges for their cuts."""
        shard = self.catalog.shards[number]
        # The gaps between them do not count, since they are few in any order.
        between = np.arange(samples.min(), samples.max() + 1)
        if (span := self._range_to_read(number, between)) is None:
            (loaded,) = self._of_open([number])
            edges = loaded.edges if self.config.packing.algorithm == WRAPPED else shard.loss_edges()
            return (
                loaded.lengths[samples],
                None if loaded.is_wanted is None else loaded.is_wanted[samples],
                edges,
            )
        _, first, lengths, losses, is_wanted = read_part(shard, number, span, self.selection)
        places = samples - first
        edges = edges_for_cuts(shard, lengths[places], losses[places])
        return lengths[places], None if is_wanted is None else is_wanted[places], edges

    def masked(self, shards: np.ndarray) -> dict[int, Edges]:
        """Under `wrapped`, the loss edges of those open shards in which not every token trains."""
        numbers = [number for number in shards.tolist() if may_have_masks(self.catalog.shards[number])]
        pairs = zip(numbers, self._of_open(numbers), strict=True)
        return {shard: loaded.edges for shard, loaded in pairs if loaded.edges}

    def media_of(self, pieces: np.ndarray) -> MediaLoad:
        self._spans.next_round()
        load = np.zeros((len(self._caps) + 1, len(pieces)), np.int64)
        order = np.argsort(pieces["shard"], kind="stable")
        shards, firsts = np.unique(pieces["shard"][order], return_index=True)
        for number, rows in zip(shards.tolist(), np.split(order, firsts[1:]), strict=False):
            if self.catalog.shards[number].summary.kinds:
                if (spans := self._spans.get(number)) is None:
                    spans = self.spans_of(number)
                    self._spans.put(number, spans, spans.nbytes)
                own = pieces.take(rows)
                load[:, rows] = [
                    *(spans.counts_in(own, kinds_under(cap)) for cap in self._caps),
                    spans.costs_in(own),
                ]
        return MediaLoad(load[:-1].T.copy(), load[-1])

    def span_cap(self, pieces: np.ndarray) -> SpanCap | None:
        """For packing these pieces; None if only tokens limit a pack."""
        most = np.array(list(self._caps.values()), np.int64)
        return SpanCap(self.media_of(pieces).counts, most) if self._caps else None

    def sequences_of(self, pieces: np.ndarray, widths: np.ndarray | None = None) -> Sequences:
        """The sequences of each piece: a whole group has several, and any other piece is one.

        `widths` are those that the pieces were cut for.
        """
        self._sequences.next_round()
        is_group = pieces["start"] == WHOLE_GROUP
        numbers = [np.flatnonzero(~is_group)]
        parts = [
            Sequences(
                np.ones(len(numbers[0]), np.int64), pieces[numbers[0]], make_table(BRANCH, len(numbers[0]))
            )
        ]
        kinds = (np.int64(self.width) if widths is None else widths) << 32 | pieces["shard"]
        for kind in np.unique(kinds[is_group]).tolist():
            width, shard = key = divmod(kind, 1 << 32)
            if (known := self._sequences.get(key)) is None:
                loaded = self.at(width)._load(shard).sequences
                assert loaded
                known = self._sequences.put(key, loaded, sum(array.nbytes for array in loaded))
            numbers.append(np.flatnonzero(is_group & (kinds == kind)))
            parts.append(known.of(pieces["sample"][numbers[-1]]))
        counts, sequence_pieces, branches = zip(*parts, strict=True)
        joined = Sequences(
            np.concatenate(counts),
            join_tables(PIECE, list(sequence_pieces)),
            join_tables(BRANCH, list(branches)),
        )
        result = joined.of(np.argsort(np.concatenate(numbers)))
        result.branches["group"] = np.repeat(np.arange(len(pieces)), result.counts)
        return result

    @property
    def longest_bound(self) -> int:
        """No sequence takes more slots. This is known without reading an index."""
        packing, known = self.config.packing, self.catalog.totals.max_length
        longest = np.array(self.limit if self.catalog.lazy else min(known, self.limit))
        slots = int(slots_of(longest, packing.make_sequence_length_divisible_by))
        return min(slots, self.width) if packing.document_masking else self.width

    @functools.cached_property
    def largest(self) -> Largest:
        """Once over-long samples are cut or dropped. It reads the index of every altered shard."""
        shards, multiple = self.catalog.shards, self.config.packing.make_sequence_length_divisible_by
        if self.config.packing.algorithm == WRAPPED:
            return Largest(*[self.longest_bound] * 4)
        lengths = [each.summary.max_length for at, each in enumerate(shards) if not self.is_altered(at)]
        sizes = [[int(slots_of(np.array(max(lengths, default=0)), multiple))] * 4]
        sizes += [[self.longest_bound] * 4] * bool(self.catalog.lazy)
        for loaded in self.each([at for at in self.altered_shards() if shards[at].summary.samples]):
            is_group = loaded.others["start"] == WHOLE_GROUP
            single = np.append(slots_of(loaded.whole_lengths, multiple), loaded.others["slots"][~is_group])
            sizes.append([int(single.max(initial=0))] * 4)
            if loaded.sequences and is_group.any():
                groups = loaded.sequences.of(loaded.others["sample"][is_group])
                longest = groups.longest()
                ways = (
                    longest,
                    loaded.others["slots"],
                    groups.sums(groups.pieces["slots"]),
                    longest * groups.counts,
                )
                sizes.append([int(way.max()) for way in ways])
        return Largest(*map(max, zip(*sizes, strict=True)))

    def altered_shards(self) -> list[int]:
        return [shard for shard in range(len(self.catalog.shards)) if self.is_altered(shard)]

    @functools.cached_property
    def overlong(self) -> OverlongCounts:
        return self.overlong_in(range(len(self.catalog.shards)))

    @functools.cached_property
    def _has_few_cut_samples(self) -> bool:
        counts = [shard.summary.samples for at, shard in enumerate(self.catalog.shards) if self.is_cut(at)]
        return len(counts) <= _FEW_SHARDS and sum(counts) <= _FEW_SAMPLES

    @property
    def is_overlong_cheap(self) -> bool:
        """Whether `overlong` is known already, or reads only a few small indexes."""
        return "overlong" in vars(self) or self._has_few_cut_samples

    def overlong_in(self, shards: Sequence[int]) -> OverlongCounts:
        cut = [shard for shard in shards if self.is_cut(shard)]
        return sum((loaded.overlong for loaded in self.each(cut)), OverlongCounts())
