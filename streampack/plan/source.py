"""One source at one width: what a pass delivers, the order in which it is read, and its segments.

A source that is neither read in chunks nor shuffled in full keeps up to `open_shards` shards open, which take
turns. A pass shuffles the shards, the blocks within each and the samples within each block, and then nearby
turns. The order is cut into segments of at least 256 packs, and each is packed on its own.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.lru import Lru
from streampack.base.randomness import derive_key
from streampack.config.schema import AUTO, WRAPPED
from streampack.plan.begun import unread_pieces
from streampack.plan.chunks import ChunkOrder, chunk_size, count_lanes
from streampack.plan.cutting import PassTotals
from streampack.plan.lanes import MANY_OPEN_SHARDS, EqualLanes, Extent, Lanes, StretchLanes
from streampack.plan.order import Interleaving, ShardSamples
from streampack.plan.packs import Packs
from streampack.plan.pieces import PieceTable
from streampack.plan.progress import (
    LARGEST_WINDOW,
    SMALLEST_WINDOW,
    LaneProgress,
    Mixing,
    PassOrder,
    SourceProgress,
    Unread,
)
from streampack.plan.segment import Segment, owners_of, spread_long_samples
from streampack.plan.segment_packing import pack_segment, packer_arguments
from streampack.plan.shard_pieces import Gathered
from streampack.plan.wrapping import wrap

_NONE = np.empty(0, np.int64)
Begun = tuple[PassOrder, tuple[LaneProgress, ...]]


# Saved states depend on all of these.
_MIN_OPEN_SHARDS, _MAX_OPEN_SHARDS = 16, 256
_OPEN_SAMPLES = 16 << 20  # in the open shards of all sources, whose indexes readers hold
_WINDOW_TOKENS = 1 << 21  # that are shuffled among themselves, where few shards are open
_LANE_PACKS = 32  # a lane has at least so many, since its last one is seldom full
_SEGMENT_PACKS, _SEGMENT_PIECES, _PIECES_PER_OPEN_SHARD = 256, 8192, 256
_SEGMENT_POSITIONS = 384, 1 << 22
# A source with no more than this is shuffled in full: a reader can hold its indexes, and a node its bytes.
_SMALL = PassTotals(samples=1 << 18, tokens=1 << 26)


def is_small(totals: PassTotals, sources: int = 1) -> bool:
    """Whether so many sources of this size are small together."""
    return totals.samples * sources <= _SMALL.samples and totals.tokens * sources <= _SMALL.tokens


class SourcePacker:
    def __init__(
        self, table: PieceTable, number: int, shuffle_name: str, count_totals: Callable[[], PassTotals]
    ) -> None:
        self._table, self._config, self._count_totals = table, table.config, count_totals
        self.source, self._source_count = table.catalog.sources[number], len(table.catalog.sources)
        counts = [table.catalog.shards[shard].summary.samples for shard in self.source.shards]
        self._counts = np.array(counts, np.int64)
        self._before = offsets_of(self._counts).tolist()
        self._ahead: set[tuple[int, int]] = set()
        self._known_lanes: Lru[PassOrder, Lanes] = Lru(2)
        self.name, self.shards, self._shuffle_name = self.source.name, len(counts), shuffle_name

    @functools.cached_property
    def totals_per_pass(self) -> PassTotals:
        """The samples and tokens that one pass delivers."""
        return self._count_totals()

    @functools.cached_property
    def _packer(self) -> dict[str, Any]:
        return packer_arguments(self._config)

    def stored(self, first: int = 0) -> PassTotals:
        """What the shards from `first` on hold, whether it is selected or not."""
        shards = self._table.catalog.shards[self.source.shards.start + first : self.source.shards.stop]
        return PassTotals(self._before[-1] - self._before[first], sum(each.summary.tokens for each in shards))

    def _lies_on_every_node(self, first: int) -> bool:
        """Shards that were made from a raw source do, and there any sample costs one read."""
        catalog = self._table.catalog
        raw = {name for name, _ in catalog.prepared}
        return all(
            catalog.entries[catalog.entry_of[shard]].name in raw for shard in self.source.shards[first:]
        )

    @functools.cached_property
    def suits_chunks(self) -> bool:
        """Whether a part of it can be read without the rest, and a node would otherwise fetch all of it."""
        is_solid = any(self._table.catalog.shards[shard].is_solid for shard in self.source.shards)
        return not (is_solid or self._lies_on_every_node(0))

    def _given_by(self, samples: int) -> PassTotals:
        """About what a pass takes from so many of the stored samples."""
        return PassTotals(*(total * samples // max(self._before[-1], 1) for total in self.totals_per_pass))

    def _count_lanes(self, pass_order: PassOrder, seats: int, batch_size: int) -> int:
        samples = self._positions(pass_order)
        return count_lanes(
            -(-samples // pass_order.chunk), self._given_by(samples).samples, seats, batch_size
        )

    def chunked(self, first: int = 0) -> PassOrder | None:
        """What the orders of all passes have in common, if the shards from `first` on make enough chunks."""
        samples = self._before[-1] - self._before[first]
        if not (size := chunk_size(samples, self._given_by(samples), self._table.width)):
            return None
        key = derive_key(self._config.data.seed, f"chunks {self._shuffle_name}")
        turns = Interleaving(1, 1, shuffle=True)
        return PassOrder(first, self.shards, 0, turns, 1, mixing=Mixing.CHUNKS, chunk=size, chunk_key=key)

    def _key(self, passes: int, first: int) -> int:
        data = self._config.data
        return derive_key(data.seed, f"source {self._shuffle_name}", passes if data.shuffle else 0, first)

    def _at_its_start(self, pass_order: PassOrder) -> Begun:
        lanes = (self.lane(pass_order, lane) for lane in range(pass_order.lanes))
        return pass_order, tuple(LaneProgress(Unread(lane.start)) for lane in lanes)

    def begin_chunks(self, passes: int, first: int, seats: int, batch_size: int) -> Begun:
        """As `begin_order`, for a source that gives so many `seats` of a step's packs."""
        if (common := self.chunked(first)) is None:
            return self.begin_order(passes, first)
        lanes = self._count_lanes(common, seats, batch_size)
        return self._at_its_start(common._replace(key=self._key(passes, first), lanes=lanes))

    def with_enough_lanes(self, source: SourceProgress, seats: int, batch_size: int) -> SourceProgress:
        """The same unread samples, with each lane of chunks cut into several if there are far too few."""
        if not ((old := source.pass_order) and old.chunk):
            return source
        if (factor := self._count_lanes(old, seats, batch_size) // old.lanes) < 2:
            return source
        pass_order, lanes = old._replace(lanes=old.lanes * factor), []
        for lane in range(pass_order.lanes):
            positions, before = self.lane(pass_order, lane), source.lanes[lane // factor]
            first = min(max(before.anchor.first, positions.start), positions.stop)
            lanes.append(before if before.anchor.first in positions else LaneProgress(Unread(first)))
        return source._replace(pass_order=pass_order, lanes=tuple(lanes), turn=source.turn * factor)

    def begin_order(self, passes: int, first: int, takes_turns: bool = False) -> Begun:
        """From shard `first` to the last that there is now."""
        data, shards = self._config.data, self.shards - first
        samples = self._before[-1] - self._before[first]
        packs = self.totals_per_pass.tokens * samples // max(self._before[-1], 1) // self._table.width
        lanes = max(1, min(data.lanes, samples, packs // _LANE_PACKS))
        open_shards = data.open_shards
        if open_shards == AUTO:
            affordable = _OPEN_SAMPLES // max(self._source_count, 4) * shards // max(samples, 1)
            open_shards = max(_MIN_OPEN_SHARDS, -(-min(_MAX_OPEN_SHARDS, affordable) // lanes))
        interleaving = Interleaving(
            min(open_shards, shards), data.max_samples_per_sequence or 1, data.shuffle
        )
        key, window = self._key(passes, first), self._window(interleaving.open_shards * lanes)
        mixing = Mixing.TURNS if takes_turns else self._mixing(first, interleaving, lanes)
        return self._at_its_start(
            PassOrder(first, self.shards, key, interleaving, lanes, window, mixing=mixing)
        )

    def _mixing(self, first: int, interleaving: Interleaving, lanes: int) -> Mixing:
        """The best order that the settings allow. It is the same wherever the data lies."""
        if not interleaving.shuffle or interleaving.run > 1 or interleaving.open_shards < self.shards - first:
            return Mixing.TURNS
        is_at_hand = is_small(self.stored(first)) or self._lies_on_every_node(first)
        return Mixing.FULL if is_at_hand and lanes == 1 else Mixing.EVEN

    def _window(self, open_shards: int) -> int:
        """How many samples are shuffled among themselves. Many open shards mix them well without that."""
        if open_shards >= MANY_OPEN_SHARDS:
            return SMALLEST_WINDOW
        samples, tokens = self.totals_per_pass
        return min(max(_WINDOW_TOKENS * samples // max(tokens, 1), SMALLEST_WINDOW), LARGEST_WINDOW)

    def _positions(self, pass_order: PassOrder) -> int:
        """The number of positions in an order."""
        own = self._before[pass_order.end] - self._before[pass_order.first]
        return own + sum(pass_order.before) + sum(pass_order.after)

    def _segment_size(self, pass_order: PassOrder) -> int:
        """Positions that have enough pieces for many packs, and for many from each open shard."""
        totals, width = self.totals_per_pass, self._table.width
        pieces = max(totals.samples, totals.tokens // width, 1)
        for_packs = _SEGMENT_PACKS * width * pieces // max(totals.tokens, 1)
        wanted = max(_SEGMENT_PIECES, _PIECES_PER_OPEN_SHARD * pass_order.interleaving.open_shards, for_packs)
        positions = self._before[-1] + sum(pass_order.before) + sum(pass_order.after)
        return min(max(wanted * positions // pieces, _SEGMENT_POSITIONS[0]), _SEGMENT_POSITIONS[1])

    def _lanes(self, pass_order: PassOrder) -> Lanes:
        if (lanes := self._known_lanes.get(pass_order)) is not None:
            return lanes
        own = self._counts[pass_order.first : pass_order.end]
        counts = np.concatenate([pass_order.before, own, pass_order.after]).astype(np.int64)
        first_shard = self.source.shards.start + pass_order.first - len(pass_order.before)
        if pass_order.chunk:
            return self._known_lanes.put(pass_order, ChunkOrder(first_shard, counts, pass_order))
        kind = StretchLanes if pass_order.stretches else EqualLanes
        lanes = kind(first_shard, counts, pass_order, self._segment_size(pass_order))
        return self._known_lanes.put(pass_order, lanes)

    def chunks(self, pass_order: PassOrder) -> ChunkOrder:
        lanes = self._lanes(pass_order)
        assert isinstance(lanes, ChunkOrder)
        return lanes

    def lane(self, pass_order: PassOrder, lane: int) -> range:
        """The positions that a lane reads."""
        return self._lanes(pass_order).lane(lane)

    def can_hold(self, pass_order: PassOrder, lane: int, unread: Unread) -> bool:
        """Whether a lane can have come to this, which may come from a damaged state."""
        positions = self.lane(pass_order, lane)
        if positions.stop > self._positions(pass_order) or not unread.lies_in(positions):
            return False
        return not unread.spans or unread.lies_in(self._lanes(pass_order).reach(lane, unread.first))

    def read(self, pass_order: PassOrder, lane: int, anchor: Unread) -> tuple[range, Packs, np.ndarray]:
        """The next segment's positions, the unread pieces of each, and each one's uncut length."""
        extent, _, (samples, lengths) = self._read(pass_order, lane, anchor)
        return extent.positions, samples, lengths

    def _read(
        self, pass_order: PassOrder, lane: int, anchor: Unread
    ) -> tuple[Extent, ShardSamples, Gathered]:
        extent = (lanes := self._lanes(pass_order)).extent(lane, anchor)
        runs, places = self._ours(pass_order, *lanes.addresses(lane, extent.positions))
        samples, lengths = self._gather(runs, places)
        if anchor.spans:
            samples = unread_pieces(self._table, anchor, samples, runs, places)
        return extent, runs, Gathered(samples, lengths)

    def _ours(
        self, pass_order: PassOrder, runs: ShardSamples, places: np.ndarray
    ) -> tuple[ShardSamples, np.ndarray]:
        """Without the samples of the paths that have left this source's pool."""
        if pass_order.before or pass_order.after:
            return runs.within(self.source.shards[pass_order.first : pass_order.end], places)
        return runs, places

    def _gather(self, runs: ShardSamples, places: np.ndarray) -> Gathered:
        """The pieces of the sample at each place. A place of -1 is another source's, and has none."""
        if (is_ours := places >= 0).all():
            return self._table.gather(runs, places)
        numbers, lengths = np.where(is_ours, np.cumsum(is_ours) - 1, -1), np.zeros(len(places), np.int32)
        if not is_ours.any():
            return Gathered(Packs.join([]).take(numbers), lengths)
        samples, lengths[is_ours] = self._table.gather(runs, places[is_ours])
        return Gathered(samples.take(numbers), lengths)

    @staticmethod
    def pieces_in_order(pass_order: PassOrder, samples: Packs) -> tuple[np.ndarray, np.ndarray]:
        """As they enter the packing buffer, and the number of each one's sample."""
        counts = np.diff(samples.offsets)
        owners = owners_of(counts)
        if (
            pass_order.interleaving.shuffle
            and (order := spread_long_samples(counts, pass_order.buffers)) is not None
        ):
            return samples.pieces.take(order), owners[order]
        return samples.pieces, owners

    def _packed(
        self, pass_order: PassOrder, runs: ShardSamples, samples: Packs, key: int, *, is_last: bool
    ) -> tuple[Packs, np.ndarray]:
        """The packs, and the number of each piece's sample. With `is_last`, nothing is left over."""
        if self._config.packing.algorithm == WRAPPED:
            masked = self._table.masked(runs.shards)
            return wrap(samples, self._config.packing, masked, pass_order, is_last=is_last)
        return self._fitted(pass_order, samples, key)

    def _fitted(self, pass_order: PassOrder, samples: Packs, key: int) -> tuple[Packs, np.ndarray]:
        pieces, owners = self.pieces_in_order(pass_order, samples)
        slots, owner = pieces["slots"].astype(np.int64), f"source {self.name}"
        bins = pack_segment(slots, self._packer, pass_order, key, owner, self._table.span_cap(pieces))
        return Packs(bins.offsets, pieces.take(bins.indices)), owners.take(bins.indices)

    def pack(self, pass_order: PassOrder, lane: int, anchor: Unread) -> Segment:
        """The segment that holds what is unread first in a lane."""
        (positions, key, is_last), runs, (samples, lengths) = self._read(pass_order, lane, anchor)
        packs, owners = self._packed(pass_order, runs, samples, key, is_last=is_last)
        is_chunk = pass_order.chunk and len(runs.samples)
        chunk = (int(runs.shards[0]), int(runs.samples[0]), len(runs.samples)) if is_chunk else None
        return Segment(anchor, positions, packs, owners, lengths, chunk)

    def count_chunks(self, pass_order: PassOrder, numbers: range) -> np.ndarray:
        """A row for each of these chunks, with the packs and tokens that it gives."""
        chunks, rows = self.chunks(pass_order), []
        self._table.warm_runs(self._ours(pass_order, chunks.runs_of(each), _NONE)[0] for each in numbers)
        for chunk in numbers:
            runs, places = self._ours(pass_order, *chunks.shuffled(chunk))
            samples = self._gather(runs, places).samples
            packs = self._packed(pass_order, runs, samples, chunks.key_of(chunk), is_last=True)[0]
            rows.append((len(packs), packs.pieces["length"].sum(dtype=np.int64)))
        return np.array(rows, np.int64)

    def chunks_ahead(self, source: SourceProgress) -> Iterator[ShardSamples]:
        """Each lane's open chunk, and once that is begun the next. None is named twice in a row."""
        if not (pass_order := source.pass_order) or not pass_order.chunk:
            return
        chunks, before, self._ahead = self.chunks(pass_order), self._ahead, set()
        for lane, (anchor, packs) in enumerate(source.lanes):
            first = chunks.place_of(anchor.first)
            for place in range(first, min(first + 1 + (packs > 0), chunks.places(lane).stop)):
                self._ahead.add(key := (pass_order.key, place))
                if key not in before:
                    yield self._ours(pass_order, chunks.runs_of(chunks.chunk_at(place)), _NONE)[0]
